// How a plan is cut into pieces of work.
//
// Positions are cut into leaves, which one kernel call reduces, and leaves are grouped into parts.
// Sums merge leaf by leaf and then part by part. These cuts depend only on the extents that are
// reduced, so neither threads nor batch size can change a result.
//
// Lines are cut into bands of whole statistics, and bands into slices. A slice of a leaf is a tile.
// A thread takes whole regions: runs of bands that add to the same partial totals.
#ifndef NORMKIT_SCHEDULE_H
#define NORMKIT_SCHEDULE_H

#include "integers.h"
#include "plan.h"

// RMSNorm as models use it has kernels of its own.
static inline bool is_plain(const struct plan *plan) {
    return !plan->centred && plan->walk == ROWS && !plan->bias.data && !plan->totals[1].data &&
           !plan->modulated && !plan->round_to && !plan->from_output;
}

// Whether rows would be too short to repay their horizontal sums, so that a column walk is faster.
// LayerNorm's are then transposed. BatchNorm's samples become the rows, in which a line has as many
// neighbouring columns as a plane has pixels.
static inline bool prefers_columns(const struct plan *plan) {
    const int64_t length = plan->position_span;
    if (plan->walk != ROWS || length > 32)
        return false;
    return plan->parameters_by_position ? length <= 4 && plan->centred && !plan->modulated
                                        : length > 1 && plan->positions >= 2 * length * length;
}

enum { WIDEST_VECTOR = 32 }; // in elements; cuts fall on its multiples where they can

struct schedule {
    int64_t span; // of positions, which no leaf crosses
    int64_t leaf_positions, leaves_per_span, leaves, leaves_per_part, parts;
    // A column walk over few lines reads this many positions as one row, to fill the vectors. The
    // positions that are left over make the last leaf.
    int64_t replicas;
    int64_t line_columns; // 1, unless planes are small

    int64_t band_lines, slice_lines, slices;
    // A region is one of `slots` bands in each sample of a chunk. With parameters by position there
    // is one slot, and a line is a sample.
    int64_t chunk_samples, chunks, slots;
    int64_t chunks_per_modulation; // the lines of a chunk share their scale and shift

    int64_t workers;
    // Normally a thread finishes a band while it is in cache. If there are too few regions for
    // that, each pass over the data is split by parts and slices, and all threads share it.
    bool split;
    // Or, if rows with totals by position make too few regions, this many threads share each: first
    // by bands, to find the factors, and then by windows of positions, which changes no sum.
    int64_t windows;

    bool pipelined;    // a band is one tile of complete rows, which one kernel call can finish
    bool joins_groups; // a group's lines are so short that they are measured as one row

    bool has_totals, merges_totals;
    bool carries; // otherwise a chunk is so short that `low` holds all of its totals
    normkit_dtype totals_type;
    int64_t totals_window;    // how many totals a thread works on at a time
    int64_t parameter_window; // how many parameters it keeps converted

    // Kernels need one type and adjacent elements. Other operands are copied tile by tile.
    normkit_dtype tile_type;
    bool staged[OPERANDS];
    bool stream, stream_sum; // an output would not stay in cache anyway
};

void normkit_schedule(const struct plan *plan, int64_t threads, int64_t cache_bytes,
                      struct schedule *schedule);

// Of a column walk.
static inline int64_t slice_columns(const struct schedule *s) {
    return s->slice_lines * s->replicas * s->line_columns;
}

// Of an operand that fits the walk, without replicas.
static inline int64_t row_stride(const struct plan *plan, const struct schedule *s,
                                 const struct operand *operand) {
    return plan->walk == ROWS ? operand->lines.at[0].stride
                              : operand->positions.at[s->line_columns > 1].stride;
}

static inline struct range leaf_range(const struct plan *plan, const struct schedule *schedule,
                                      int64_t leaf) {
    if (schedule->leaves == 1)
        return (struct range){0, plan->positions};
    const int64_t length = schedule->span - schedule->span % schedule->replicas;
    const int64_t span = leaf / schedule->leaves_per_span;
    const int64_t first = leaf % schedule->leaves_per_span * schedule->leaf_positions;
    if (span * schedule->span == plan->positions)
        return (struct range){length, plan->positions - length};
    return (struct range){span * schedule->span + first,
                          least(schedule->leaf_positions, length - first)};
}

static inline struct range part_leaves(const struct schedule *schedule, int64_t part) {
    const int64_t first = part * schedule->leaves_per_part;
    return (struct range){first, least(schedule->leaves_per_part, schedule->leaves - first)};
}

#endif
