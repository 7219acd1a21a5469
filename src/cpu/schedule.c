#include "schedule.h"

#include "kernels/kernels.h"

enum {
    MOST_PIECES = 64,            // of parts and of chunks: enough for as many cores
    ELEMENTS_PER_WORKER = 16384, // fewer are done sooner than a thread wakes
    COLUMN_LEAF_ROWS = 256,
    MOST_ROWS = 256,
    ELEMENTS_PER_WINDOW = 65536, // fewer do not repay a second reading, by another core
    WINDOW_BYTES = 4096,         // in narrower ones, threads prefetch each other's output
    TILE_BYTES = 64 << 10,       // enough to hide the cost of a kernel call
    BAND_BYTES = 256 << 10,      // what stays in L2 between two passes, beside the output
    STAGE_BYTES = 32 << 10, // of copied rows: smaller ones would stay in L1, but cost more calls
    TRANSPOSED_LINES = 16,  // a transposing copy should use whole cache lines
};

static void cut_positions(const struct plan *plan, struct schedule *s) {
    int64_t replicas = 1, longest = LONGEST_ROW / dtype_size(plan->arithmetic);
    int64_t grain = WIDEST_VECTOR, shortest_part = 8192;
    s->span = plan->walk == COLUMNS ? plan->positions : plan->position_span;
    s->line_columns = s->span > plan->position_span ? plan->position_span : 1;
    if (s->line_columns > 1) {
        longest = s->line_columns * COLUMN_LEAF_ROWS;
        grain = 16 * s->line_columns;
        shortest_part = longest / 2 + 1;
    } else if (plan->walk == COLUMNS) {
        const int64_t lines = plan->line_span;
        if (!plan->parameters_by_position && lines < 2 * WIDEST_VECTOR)
            while (replicas * lines % WIDEST_VECTOR != 0 &&
                   2 * replicas * lines <= WIDEST_COLUMNS && 32 * replicas <= plan->positions)
                replicas *= 2;
        longest = replicas * COLUMN_LEAF_ROWS *
                  (lines <= 128 / replicas && !plan->parameters_by_position ? 2 : 1);
        grain = 16 * replicas;
        shortest_part = longest / 2 + 1;
    }

    const int64_t left_over = s->span & (replicas - 1);
    const int64_t length = s->span - left_over;
    s->replicas = replicas;
    s->leaf_positions =
        length <= longest ? length : round_up(divide_up(length, divide_up(length, longest)), grain);
    s->leaves_per_span = divide_up(length, s->leaf_positions);
    s->leaves = s->leaves_per_span * divide_up(plan->positions, s->span) + (left_over > 0);
    s->leaves_per_part = s->leaves == 1 ? 1
                                        : most(divide_up(s->leaves, MOST_PIECES),
                                               divide_up(shortest_part, s->leaf_positions));
    s->parts = divide_up(s->leaves, s->leaves_per_part);
}

static bool joins_groups(const struct plan *plan) {
    const int64_t members = plan->pooled_lines, positions = plan->positions;
    return members > 1 && needs_moments(plan) &&
           (plan->walk == ROWS ? positions <= 100 && members * positions <= LONGEST_ROW / 8
                               : positions == 1 && members <= WIDEST_COLUMNS);
}

// Whether every tile of the operand is evenly spaced rows of adjacent elements.
static bool fits_walk(const struct plan *plan, const struct schedule *s,
                      const struct operand *operand) {
    const int64_t size = dtype_size(operand->type);
    const struct axes *lines = &operand->lines, *positions = &operand->positions;
    if (positions->rank > 1 && positions->at[0].extent % plan->position_span != 0)
        return false;
    const bool packed = lines->at[0].stride == plan->position_span * size &&
                        lines->at[0].extent % plan->line_span == 0;
    if (s->line_columns > 1)
        return positions->at[0].stride == size && positions->rank == 2 &&
               positions->at[0].extent == s->line_columns && packed;
    if (plan->walk == ROWS)
        return positions->at[0].stride == size &&
               (packed || !s->joins_groups || operand != &plan->x);
    return lines->at[0].stride == size && lines->at[0].extent % plan->line_span == 0 &&
           (s->replicas == 1 || positions->at[0].stride == plan->line_span * size);
}

// Returns whether an operand lies across the walk.
static bool choose_staging(const struct plan *plan, struct schedule *s) {
    // x is recovered, and dresidual copied, in the arithmetic type.
    const bool copies_dx = plan->backward && plan->sum.data;
    const bool lanes_load_x = plan->arithmetic == NORMKIT_F32 || plan->x.type == NORMKIT_F64;
    bool uniform = lanes_load_x && !plan->from_output && !copies_dx, transposed = false;
    for (int i = 0; i < OPERANDS; i++) {
        const struct operand *operand = operand_at(plan, i);
        s->staged[i] = operand->data && !fits_walk(plan, s, operand);
        uniform &= !operand->data || (!s->staged[i] && operand->type == plan->x.type);
        transposed |= s->staged[i] && operand->lines.at[0].stride == dtype_size(operand->type);
    }
    s->tile_type = uniform ? plan->x.type : plan->arithmetic;
    if (uniform)
        return false;
    const bool addition_widens_x = adds_residual(plan) && plan->arithmetic == NORMKIT_F32;
    for (int i = addition_widens_x ? X + 1 : X; i < OPERANDS; i++)
        s->staged[i] |= operand_at(plan, i)->data && operand_at(plan, i)->type != s->tile_type;
    s->staged[X] |= plan->from_output;
    s->staged[SUM] |= copies_dx;
    s->staged[OUT] |= copies_dx && (uintptr_t)plan->out.data % (uintptr_t)dtype_size(s->tile_type);
    return transposed;
}

static bool copies_tiles(const struct plan *plan, const struct schedule *s) {
    return s->staged[X] || s->staged[DY] || s->staged[ADDEND] || s->staged[OUT] || s->staged[SUM] ||
           adds_residual(plan);
}

// Threads that took a few small planes of each sample would prefetch each other's output.
static bool shares_by_samples(const struct plan *plan, const struct schedule *s) {
    return plan->walk == ROWS && plan->position_span < plan->positions && plan->lines <= 16 &&
           plan->position_span * dtype_size(s->tile_type) <= WINDOW_BYTES && s->workers > 1 &&
           s->parts >= s->workers;
}

static void cut_rows(const struct plan *plan, struct schedule *s, bool transposed) {
    const bool by_position = plan->parameters_by_position;
    const int64_t size = dtype_size(s->tile_type), row_bytes = s->leaf_positions * size;
    s->pipelined =
        by_position && s->leaves == 1 && plan->out.data && !transposed && !plan->from_output;
    int64_t lines = 1;
    if (plan->line_span > 1) {
        if (s->pipelined)
            lines = (copies_tiles(plan, s) ? STAGE_BYTES : BAND_BYTES) / row_bytes;
        else if (transposed)
            lines =
                clamp(TILE_BYTES / row_bytes, least(TRANSPOSED_LINES, BAND_BYTES / row_bytes), 64);
        else
            lines = least(TILE_BYTES / row_bytes,
                          most(BAND_BYTES / (plan->positions * size), TILE_BYTES / 4 / row_bytes));
        // Two rows at once share the loads and stores of dweight.
        lines = power_of_two_below(clamp(lines, plan->backward && by_position ? 2 : 1, MOST_ROWS));
        if (shares_by_samples(plan, s))
            lines = plan->lines;
        else if (!by_position)
            lines = least(lines, most(plan->lines / (s->workers > 1 ? 4 * s->workers : 1), 1));
    }
    s->slice_lines = least(lines, plan->line_span);
    s->band_lines = plan->pooled_lines == 1
                        ? s->slice_lines
                        : most(s->slice_lines / plan->pooled_lines, 1) * plan->pooled_lines;
    s->slice_lines = s->joins_groups ? s->band_lines : s->slice_lines;
}

static void cut_planes(const struct plan *plan, struct schedule *s) {
    const int64_t widest = copies_tiles(plan, s) ? 4 * WIDEST_VECTOR : WIDEST_COLUMNS;
    const int64_t needed = divide_up(plan->lines, widest / s->line_columns);
    const int64_t wanted =
        least(divide_up(s->workers, s->parts), plan->lines * s->line_columns / WIDEST_VECTOR);
    s->band_lines = s->slice_lines = divide_up(plan->lines, most(needed, wanted));
}

static void cut_columns(const struct plan *plan, struct schedule *s) {
    const int64_t span = plan->line_span;
    if (!plan->parameters_by_position && plan->lines * plan->positions < 4 * ELEMENTS_PER_WINDOW) {
        const int64_t windows = most(span * dtype_size(s->tile_type) / WINDOW_BYTES, 1);
        s->workers = least(s->workers, plan->lines / span * s->parts * windows);
    }
    if (s->replicas > 1) {
        s->band_lines = s->slice_lines = span;
        return;
    }
    int64_t widest = WIDEST_COLUMNS;
    if (plan->parameters_by_position)
        widest = clamp(BAND_BYTES / 2 / (plan->positions * dtype_size(plan->x.type)), 64, widest);
    int64_t bands = divide_up(span, widest);
    if (!plan->parameters_by_position && s->parts < s->workers)
        bands = most(bands, least(divide_up(s->workers, plan->lines / span), span / WIDEST_VECTOR));

    int64_t grain = plan->pooled_lines;
    while (grain % WIDEST_VECTOR != 0 && 2 * grain <= span / bands)
        grain *= 2;
    s->band_lines = least(round_up(divide_up(span, bands), grain), span);
    // Totals by position are summed across a slice, so its width must not depend on the strides.
    s->slice_lines = least(s->band_lines, copies_tiles(plan, s) && !plan->parameters_by_position
                                              ? WIDEST_VECTOR
                                              : WIDEST_COLUMNS);
    if (s->joins_groups)
        s->band_lines = s->slice_lines =
            least(s->band_lines, WIDEST_COLUMNS / plan->pooled_lines * plan->pooled_lines);
}

// The chunks of a call with totals depend on its shape alone, since they fix the order of
// additions. Each is large enough that its partial totals are small beside it.
static void cut_samples(const struct plan *plan, struct schedule *s) {
    const bool by_position = plan->parameters_by_position;
    const int64_t samples = by_position ? plan->sample_lines : plan->lines / plan->line_span;
    s->slots = by_position ? 1 : divide_up(plan->line_span, s->band_lines);
    int64_t chunks = !by_position      ? samples
                     : s->workers == 1 ? 1
                                       : least(16 * s->workers,
                                               plan->lines * plan->positions / ELEMENTS_PER_WORKER);
    chunks = plan->modulated ? divide_up(chunks, plan->modulations) : chunks;
    if (s->has_totals) {
        const int64_t values_per_total = by_position ? samples : samples * plan->positions;
        const bool few_totals = plan->walk == ROWS && by_position && s->leaves == 1;
        chunks = least(values_per_total / (few_totals ? 32 : 256),
                       plan->sample_lines * plan->positions / ELEMENTS_PER_WORKER);
        chunks = power_of_two_below(clamp(chunks, 1, MOST_PIECES));
    }
    s->chunk_samples = chunks == 1 ? samples : divide_up(samples, chunks);
    if (by_position && plan->walk == COLUMNS)
        s->chunk_samples = round_up(
            s->chunk_samples, plan->line_span <= s->band_lines ? plan->line_span : WIDEST_VECTOR);
    else if (by_position && s->chunk_samples > 64)
        s->chunk_samples = round_up(s->chunk_samples, 16);
    s->chunks_per_modulation = divide_up(samples, s->chunk_samples);
    s->chunks = s->chunks_per_modulation * plan->modulations;
    s->carries = !(by_position && plan->walk == ROWS && s->chunk_samples <= LINES_PER_CARRY);
    s->merges_totals = s->has_totals && (s->chunks > 1 || plan->modulated);
}

static int64_t count_windows(const struct plan *plan, const struct schedule *s) {
    if (plan->walk != ROWS || 2 * s->chunks > s->workers)
        return 1;
    const int64_t repaid = least(s->leaf_positions * dtype_size(s->tile_type) / WINDOW_BYTES,
                                 s->chunk_samples * plan->positions / ELEMENTS_PER_WINDOW);
    return clamp(repaid, 1, divide_up(s->workers, s->chunks));
}

static void share_work(const struct plan *plan, struct schedule *s) {
    const int64_t regions = s->chunks * s->slots;
    const bool sums_positions = s->has_totals && plan->parameters_by_position;
    s->slices = divide_up(s->band_lines, s->slice_lines);
    const int64_t pieces = s->parts * s->slices;
    const bool unbalanced = s->workers > 1 && regions < 4 * s->workers &&
                            (regions % s->workers != 0 || plan->walk == COLUMNS);
    // Whole rows of totals would rival a tensor of a few long lines.
    const bool long_totals =
        sums_positions && s->chunks_per_modulation == 1 && plan->positions > 16384;
    // A split keeps some bytes for every line and part, which short lines would not repay.
    const bool affordable = plan->lines * (32 * s->parts + 80) <=
                            s->workers * BAND_BYTES + plan->lines * plan->positions / 16;
    s->split =
        (pieces > 1 && (unbalanced || shares_by_samples(plan, s)) && affordable) || long_totals;
    s->windows = sums_positions && !s->split && affordable ? count_windows(plan, s) : 1;
    if (s->windows > 1) // a band for each thread, at least
        s->band_lines = s->slice_lines = clamp(s->chunk_samples / s->windows, 1, s->band_lines);
    s->workers = least(s->workers, regions * (s->split ? pieces : s->windows));

    s->totals_type = sums_positions && plan->walk == ROWS ? plan->arithmetic : NORMKIT_F64;
    s->totals_window = !sums_positions ? s->band_lines
                       : s->split      ? s->leaf_positions
                                       : plan->positions;
    const int64_t needed = plan->parameters_by_position ? s->leaf_positions : s->band_lines;
    const bool reused = plan->parameters_by_position && plan->lines >= 16 && !s->split;
    s->parameter_window = most(needed, least(plan->parameters, reused ? 32768 : 1024));
}

static bool should_stream(const struct plan *plan, const struct schedule *s,
                          enum operand_index index, int64_t cache_bytes) {
    const struct operand *out = operand_at(plan, index);
    if (!out->data || s->staged[index])
        return false;
    int64_t tensors = 0;
    for (int i = 0; i < OPERANDS; i++) {
        const char *data = operand_at(plan, i)->data;
        if (i != (int)index && data == out->data)
            return false; // in place, the output is in cache from being read
        tensors += data != NULL;
    }
    const int64_t size = dtype_size(out->type);
    const int64_t bytes = tensors * size * plan->lines * plan->positions;
    // Past these shares of the cache, streaming wins even if the next layer reads the output at
    // once.
    if (bytes <= cache_bytes / 4 * (tensors > 2 ? 2 : 3))
        return false;

    // The ragged ends of a row are stored through the cache, and slowly, so they must be rare.
    const int64_t row_bytes = size * (plan->walk == ROWS ? s->leaf_positions : slice_columns(s));
    const int64_t stride = row_stride(plan, s, out);
    const uintptr_t misalignment =
        (uintptr_t)out->data | (uintptr_t)(row_bytes | stride * s->replicas);
    if (index == SUM) // the copy of it must serve every pass
        return s->pipelined && misalignment % 64 == 0 &&
               (uintptr_t)row_bytes % (uintptr_t)(WIDEST_VECTOR * size) == 0 &&
               out->lines.rank == 1;
    return (uintptr_t)out->data % (uintptr_t)size == 0 &&
           (misalignment % 64 == 0 || row_bytes >= (bytes > cache_bytes / 8 * 7 ? 2048 : 16384));
}

void normkit_schedule(const struct plan *plan, int64_t threads, int64_t cache_bytes,
                      struct schedule *s) {
    s->workers = clamp(plan->lines * plan->positions / ELEMENTS_PER_WORKER, 1, threads);
    s->pipelined = false;
    s->has_totals = has_totals(plan) || has_sample_totals(plan) ||
                    (plan->backward && plan->parameters_by_position && plan->walk == ROWS);
    s->joins_groups = joins_groups(plan);
    cut_positions(plan, s);
    const bool transposed = choose_staging(plan, s);
    if (plan->walk == ROWS)
        cut_rows(plan, s, transposed);
    else if (s->line_columns > 1)
        cut_planes(plan, s);
    else
        cut_columns(plan, s);
    cut_samples(plan, s);
    share_work(plan, s);
    s->stream = !s->staged[SUM] && should_stream(plan, s, OUT, cache_bytes);
    s->stream_sum = should_stream(plan, s, SUM, cache_bytes);
}
