// Finds an operand's part of a tile: where it lies if the loops can take that, or else as a copy.
#ifndef NORMKIT_MATRICES_H
#define NORMKIT_MATRICES_H

#include "steps.h"

static inline int64_t count_rows(const struct worker *w, struct area area) {
    const int64_t each = row_positions(w, area);
    return w->order->walk == ROWS ? area.lines.count
           : each == 1            ? area.positions.count
                                  : area.positions.count / each;
}

static inline int64_t count_columns(const struct worker *w, struct area area) {
    return w->order->walk == ROWS ? area.positions.count
                                  : area.lines.count * row_positions(w, area);
}

static inline bool is_staged(const struct worker *w, enum operand operand) {
    return w->schedule->staged >> operand & 1;
}

INLINE struct matrix in_place(const struct worker *w, enum operand operand, struct area area) {
    const struct layout *layout = &w->g->layouts[operand];
    const struct axes lines = outer_axes(layout), positions = inner_axes(layout);
    const int64_t stride = w->order->walk == ROWS ? lines.at[0].stride
                           : w->order->pixels > 1 ? positions.at[1].stride
                                                  : positions.at[0].stride * row_positions(w, area);
    return (struct matrix){w->at->of[operand] + axes_offset(lines, area.lines.first) +
                               axes_offset(positions, area.positions.first),
                           stride, stride * w->schedule->input_ahead};
}

static inline struct matrix in_stage(const struct worker *w, char *memory, struct area area) {
    const struct schedule *s = w->schedule;
    return (struct matrix){memory,
                           count_columns(w, area) * dtype_size(s->tile_type) + s->stage_padding, 0};
}

void normkit_copy_tile(const struct worker *w, enum operand operand, enum direction direction,
                       struct area area, struct matrix copy);
struct matrix normkit_read_staged(const struct worker *w, enum operand operand, struct area area,
                                  struct stage *stage);

INLINE struct matrix read_matrix(const struct worker *w, enum operand operand, struct area area,
                                 struct stage *stage) {
    return is_staged(w, operand) ? normkit_read_staged(w, operand, area, stage)
                                 : in_place(w, operand, area);
}

INLINE struct mask open_mask(struct worker *w, struct area area) {
    return is_padded(w->g) ? normkit_open_mask(w, area) : (struct mask){NULL, 0, false};
}

// A quantized y waits in a copy of its whole band.
static inline struct matrix in_band(const struct worker *w, struct area area) {
    const struct schedule *s = w->schedule;
    const int64_t size = dtype_size(s->tile_type), stride = w->g->positions * size;
    const int64_t row = area.lines.first % s->run_lines % s->band_lines;
    return (struct matrix){w->staging.output.memory + row * stride + area.positions.first * size,
                           stride, 0};
}

INLINE struct matrix write_matrix(const struct worker *w, enum operand operand, struct area area,
                                  char *stage) {
    const struct schedule *s = w->schedule;
    if (quantizes_bands(w->g))
        return in_band(w, area);
    struct matrix out = has(w->g, operand) && !is_staged(w, operand) ? in_place(w, operand, area)
                                                                     : in_stage(w, stage, area);
    // Past a window of a row lies another thread's output.
    const bool is_shared = s->windows > 1 && w->g->by_position;
    out.ahead = w->order->walk == COLUMNS
                    ? most(s->output_ahead, s->formula.strip_rows) * out.stride
                : is_shared ? 0
                            : normkit_tuning.output_ahead;
    return out;
}

// Streaming pays only for an output that is not in cache from being read, and takes whole elements.
static inline bool streams(const struct worker *w, enum operand operand, struct matrix out,
                           int64_t columns) {
    if (!(w->schedule->streamed >> operand & 1))
        return false;
    FOR_EACH_OPERAND (other, w->g->operands & ~w->g->written)
        if (w->at->of[other] == w->at->of[operand])
            return false;
    const int64_t size = dtype_size(w->schedule->tile_type), bytes = columns * size;
    if (((uintptr_t)out.data | (uintptr_t)(out.stride | bytes)) % CACHE_LINE == 0)
        return true;
    // Cut at their ends, rows no longer share the loads and stores of dweight, and so need more.
    const int64_t cost = is_backward(w->g) && w->g->by_position ? 4 : 1;
    return operand != OP_SUM && (uintptr_t)out.data % (uintptr_t)size == 0 &&
           bytes / cost >= normkit_tuning.ragged_stream_bytes;
}

#endif
