// How the work is cut for caches and threads. Nothing here can change a result.
#ifndef NORMKIT_SCHEDULE_H
#define NORMKIT_SCHEDULE_H

#include "loops/loops.h"
#include "order.h"

// tuning.c has the values and their reasons. A test changes each, and demands the same bits.
struct tuning {
    int64_t worker_elements, line_elements, merge_elements, window_elements, window_bytes,
        chunks_per_worker;
    int64_t row_band_bytes, tile_bytes, stage_bytes, pass_bytes, most_band_lines, transposed_lines;
    int64_t forward_batch_bytes, backward_batch_bytes, few_rows_elements;
    int64_t shortest_pipelined, crowded_bytes, longest_paired;
    int64_t short_row, short_strip, narrow_bytes, narrow_strip, column_strip;
    int64_t parameter_window, output_ahead, stream_ahead, ragged_stream_bytes;
};
extern struct tuning normkit_tuning;

// How the driver groups the steps.
enum grouping {
    BY_BAND,    // a thread takes a band through all steps, while it is in cache
    WHOLE_ROWS, // the same, but one loop takes each few rows through all steps
    BY_STEP,    // all threads take all data through one step, and then through the next
    BY_SAMPLE,  // each sample has a plan of its own; see lengths.c
};

struct schedule {
    enum grouping grouping;
    int64_t workers;

    // Each run of `run_lines` lines is cut into bands of whole statistics.
    int64_t run_lines, band_lines, bands_per_run, bands;
    // A chunk's bands add to the same totals. Those of a `set` of chunks cover all parameters.
    int64_t chunk_bands, chunks, sets;
    // By step, `apply` is shared by windows of positions.
    int64_t windows, window_positions;

    // The most that a tile may have. It crosses no multiple of `tile_run` lines.
    int64_t tile_lines, tile_positions, tile_run;
    // Loops need one type and adjacent elements. Other operands are staged: copied tile by tile.
    normkit_dtype tile_type;
    operand_set staged;
    int64_t stage_padding;             // bytes after each row of a copy
    enum operand output;               // that the loops write; any other is a copy of it
    operand_set streamed;              // outputs that would not stay in cache anyway
    int64_t batch_rows;                // of WHOLE_ROWS
    bool pipelines;                    // forward writes each batch while it sums the next
    int64_t input_ahead, output_ahead; // how far to prefetch, in rows

    operand_set converted;    // parameters by position that the loops cannot read where they lie
    int64_t parameter_window; // how many of those a thread keeps
    int64_t totals_window;    // how many totals it sums at a time
    struct formula formula;
};

void normkit_find_schedule(const struct geometry *g, const struct order *order, int64_t threads,
                           struct schedule *schedule);

// The loop that sums dweight by position, or writes dshortcut, writes dx even if nobody wants it.
static inline bool discards_dx(const struct geometry *g) {
    return is_backward(g) && (g->by_position || has(g, OP_DSHORTCUT)) && !has(g, OP_DX);
}

// Whether a tile's rows differ in their parameters by position.
static inline bool has_parameter_offsets(const struct geometry *g, const struct order *order) {
    return g->groups > 1 || order->short_sample;
}

// Only a channel's shortcut and usual activations are forms of the loops. Any other epilogue is a
// pass over the tile.
static inline bool stages_epilogue(const struct geometry *g) {
    return has_epilogue(g) && (g->by_position || g->activation > NORMKIT_SILU);
}

static inline bool finds_z(const struct geometry *g) { return !is_backward(g) || has_epilogue(g); }

// Whether the loops write codes straight from x. Otherwise a quantized y waits in a copy of its
// band, until its blocks are whole.
static inline bool quantizes_tiles(const struct geometry *g) {
    return quantizes(g) && g->positions % g->block_size == 0 && g->positions <= LONGEST_SUM / 4 &&
           !is_f64(g) && !has_epilogue(g) && !is_padded(g);
}

static inline bool quantizes_bands(const struct geometry *g) {
    return quantizes(g) && !quantizes_tiles(g);
}

// RMSNorm as models use it has loops of its own.
static inline bool is_plain(const struct geometry *g) {
    return !g->centred && g->walk == ROWS && !has(g, OP_BIAS) && !has(g, OP_DBIAS) &&
           !is_modulated(g) && !g->round_to && !is_padded(g);
}

// A rounding's type, or 0 if it would change nothing.
static inline normkit_dtype if_narrower(const struct geometry *g, normkit_dtype type) {
    return type && dtype_size(type) < dtype_size(g->arithmetic) ? type : 0;
}

// Whether an operand's inner axes are adjacent elements of this type.
static inline bool is_dense(const struct geometry *g, enum operand operand, normkit_dtype type) {
    const struct layout *layout = &g->layouts[operand];
    return layout->type == type && layout->inner_rank == 1 &&
           layout->at[0].stride == dtype_size(type);
}

#endif
