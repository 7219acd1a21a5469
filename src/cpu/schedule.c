#include "schedule.h"

#include "codes.h"
#include "platform/features.h"

#define TUNED(number) (normkit_tuning.number)

// ---- Staging ----

static bool has_passes(const struct geometry *g) { return stages_epilogue(g) || has_prologue(g); }

// To copy it or to drop some of it, which must come before it is rounded.
static bool revisits_dx(const struct geometry *g) {
    return has(g, OP_DRESIDUAL) || (is_backward(g) && has_dropout(g));
}

// Whether every tile of the operand is evenly spaced rows of adjacent elements.
static bool fits_walk(const struct geometry *g, const struct order *o, enum operand operand) {
    const struct layout *layout = &g->layouts[operand];
    const struct axis line = outer_axes(layout).at[0], position = layout->at[0];
    const int64_t size = dtype_size(layout->type);
    if (layout->inner_rank > 1 && position.extent % g->position_run != 0)
        return false;
    if (o->short_sample && line.extent % o->short_sample != 0)
        return false;
    if (o->walk == COLUMNS && o->pixels == 1)
        return line.stride == size && line.extent % o->line_run == 0 &&
               (o->copies == 1 || position.stride == g->line_run * size);
    const bool needs_packing = o->pixels > 1 || (o->joins_members && operand == g->input);
    if (needs_packing && !(line.stride == g->position_run * size && line.extent % g->line_run == 0))
        return false;
    return position.stride == size &&
           (o->pixels == 1 || (layout->inner_rank == 2 && position.extent == o->pixels));
}

static int64_t common_divisor(int64_t a, int64_t b) {
    while (b != 0) {
        const int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

// Returns whether an operand lies across the walk.
static bool choose_staging(const struct geometry *g, const struct order *o, struct schedule *s) {
    const operand_set tiled =
        g->operands & operands_like_x() & ~(quantizes_tiles(g) ? BIT(OP_Y) : 0);
    const normkit_dtype type = type_of(g, g->input);
    bool transposed = false;
    operand_set other_types = 0, narrow = 0;
    s->staged = from_output(g) ? BIT(OP_Y) : 0;
    FOR_EACH_OPERAND (operand, tiled) {
        const bool fits = fits_walk(g, o, operand);
        s->staged |= fits ? 0 : BIT(operand);
        transposed |= !fits && outer_axes(&g->layouts[operand]).at[0].stride ==
                                   dtype_size(type_of(g, operand));
        other_types |= type_of(g, operand) != type ? BIT(operand) : 0;
        narrow |= type_of(g, operand) != g->arithmetic ? BIT(operand) : 0;
    }
    const bool uniform = !s->staged && !other_types && !has_passes(g) && !revisits_dx(g) &&
                         arithmetic_for(type) == g->arithmetic;
    const bool addition_widens_x = has(g, OP_RESIDUAL) && !is_f64(g);
    s->tile_type = uniform ? type : g->arithmetic;
    s->staged |= uniform ? 0 : narrow & ~(addition_widens_x ? BIT(OP_X) : 0);
    s->output = has(g, OP_DRESIDUAL) && !(s->staged & BIT(OP_DRESIDUAL)) ? OP_DRESIDUAL : g->output;

    s->tile_run = g->lines;
    FOR_EACH_OPERAND (operand, tiled & ~s->staged)
        if (g->layouts[operand].outer_rank > 1)
            s->tile_run =
                common_divisor(s->tile_run, outer_axes(&g->layouts[operand]).at[0].extent);
    return transposed;
}

static bool copies_tiles(const struct geometry *g, const struct schedule *s) {
    return s->staged || has(g, OP_RESIDUAL) || has_passes(g) || discards_dx(g) || is_padded(g);
}

// ---- Bands and tiles ----

static int64_t row_bytes(const struct geometry *g, const struct order *o,
                         const struct schedule *s) {
    const int64_t columns =
        o->walk == ROWS ? s->tile_positions : s->tile_lines * o->copies * o->pixels;
    return columns * dtype_size(s->tile_type);
}

// Threads that took a few small planes of each sample would prefetch each other's output.
static bool shares_by_samples(const struct geometry *g, const struct order *o,
                              const struct schedule *s) {
    enum { FEW_CHANNELS = 16 };
    return o->walk == ROWS && g->position_run < g->positions && g->lines <= FEW_CHANNELS &&
           row_bytes(g, o, s) <= TUNED(window_bytes) && s->workers > 1 && o->parts >= s->workers;
}

static int64_t lines_in_row_band(const struct geometry *g, const struct order *o,
                                 const struct schedule *s, bool transposed) {
    const int64_t bytes = row_bytes(g, o, s), band = TUNED(row_band_bytes),
                  tile = TUNED(tile_bytes);
    if (s->grouping == WHOLE_ROWS)
        return (copies_tiles(g, s) || o->short_sample ? TUNED(stage_bytes) : band) / bytes;
    if (has_passes(g) && !transposed) // which keep several copies
        return TUNED(pass_bytes) / bytes;
    if (transposed)
        return most(tile / bytes, least(TUNED(transposed_lines), band / bytes));
    // Forward has only x to keep in cache, and so can spread the cost of settling over more lines.
    const int64_t most_bytes = is_backward(g) || copies_tiles(g, s) ? tile : band / 2;
    return least(most_bytes / bytes,
                 most(band / (g->positions * dtype_size(s->tile_type)), tile / 4 / bytes));
}

// A large one, if not the largest.
static int64_t divisor_within(int64_t number, int64_t limit) {
    int64_t divisor = number;
    while (divisor > limit && divisor % 2 == 0)
        divisor /= 2;
    return divisor <= limit ? divisor : least(power_of_two_below(limit), number & -number);
}

static void cut_rows(const struct geometry *g, const struct order *o, bool transposed,
                     struct schedule *s) {
    s->tile_positions = least(least(o->longest_sum, o->part_positions), g->position_run);
    if (g->by_position && s->tile_positions == g->positions && has(g, g->output) && !transposed &&
        !has_epilogue(g) && !g->is_l2 && !has_prologue(g) && !is_padded(g))
        s->grouping = WHOLE_ROWS;
    int64_t lines = least(lines_in_row_band(g, o, s, transposed), TUNED(most_band_lines));
    if (s->workers > 1 && !sums_by_position(g, o))
        lines = least(lines, g->lines / (TUNED(chunks_per_worker) * s->workers * o->chunk_size));
    lines = most(lines, is_backward(g) && g->by_position ? 2 : 1);
    const bool in_chunks = sums_by_position(g, o) && o->chunk_size < s->run_lines;
    const int64_t grain = most(o->short_sample, 1), grains = most(lines / grain, 1);
    lines = grain * (in_chunks ? divisor_within(o->chunk_size / grain, grains)
                               : power_of_two_below(grains));
    if (shares_by_samples(g, o, s))
        lines = g->lines;
    s->tile_lines = least(lines, s->run_lines);
    s->band_lines =
        g->members == 1 ? s->tile_lines : most(s->tile_lines / g->members, 1) * g->members;
    if (o->joins_members || !copies_tiles(g, s))
        s->tile_lines = s->band_lines;
    if (quantizes_bands(g)) {
        s->band_lines = round_up(s->tile_positions < g->positions ? 1 : s->band_lines, g->groups);
        s->tile_lines = least(s->tile_lines, s->band_lines);
    }
}

static int64_t lines_in_column_band(const struct geometry *g, const struct order *o,
                                    const struct schedule *s) {
    const int64_t run = s->run_lines;
    if (o->copies > 1 || o->band_lines)
        return o->copies > 1 ? run : o->band_lines;
    if (o->line_run > g->line_run)
        return least(gathered_lines(g), run);
    int64_t widest = WIDEST_SUM / o->pixels;
    if (g->by_position)
        widest = clamp(TUNED(row_band_bytes) / 2 / (g->positions * dtype_size(s->tile_type)),
                       2 * WIDEST_VECTOR, widest);
    int64_t bands = divide_up(run, widest);
    if (!g->by_position && o->parts < s->workers) {
        const int64_t wanted = divide_up(s->workers, g->lines / run * o->parts);
        bands = most(bands, least(wanted, run * o->pixels / WIDEST_VECTOR));
    }
    if (o->pixels > 1)
        return divide_up(run, bands);
    int64_t grain = g->members;
    while (grain % WIDEST_VECTOR != 0 && 2 * grain <= run / bands)
        grain *= 2;
    const int64_t lines = least(round_up(divide_up(run, bands), grain), run);
    return o->joins_members ? least(lines, WIDEST_SUM / g->members * g->members) : lines;
}

static void cut_columns(const struct geometry *g, const struct order *o, struct schedule *s) {
    s->band_lines = lines_in_column_band(g, o, s);
    s->tile_lines = least(s->band_lines, WIDEST_SUM);
    s->tile_positions = g->positions;
    if (!copies_tiles(g, s) && !g->by_position)
        return;
    // Whole carries, which is what keeps the cut from changing a sum.
    // A band that is one tile goes through a backward's epilogue only once.
    const bool is_small = g->positions * row_bytes(g, o, s) <= TUNED(tile_bytes) * 2;
    const int64_t bytes = has_passes(g) && !(is_small && is_backward(g)) ? TUNED(pass_bytes)
                          : copies_tiles(g, s)                           ? TUNED(tile_bytes) * 2
                                               : TUNED(row_band_bytes) * 4;
    const int64_t carries = most(bytes / (ROWS_PER_CARRY * row_bytes(g, o, s)), 1);
    s->tile_positions = least(carries * ROWS_PER_CARRY * o->copies * o->pixels, g->positions);
}

// ---- Chunks and threads ----

static void count_chunks(const struct geometry *g, const struct order *o, struct schedule *s) {
    const int64_t runs = s->run_lines == g->lines ? 1 : g->lines / s->run_lines;
    s->bands_per_run = divide_up(s->run_lines, s->band_lines);
    s->bands = runs * s->bands_per_run;
    const bool counts_lines = g->by_position && o->walk == ROWS && o->sums_totals;
    s->chunk_bands = counts_lines ? divide_up(o->chunk_size, s->band_lines) : o->chunk_size;
    if (g->by_position) {
        s->chunks = s->sets = o->samples * divide_up(s->bands / o->samples, s->chunk_bands);
    } else {
        s->sets = divide_up(runs, s->chunk_bands);
        s->chunks = s->sets * s->bands_per_run;
    }
}

// The windows of a column walk are whole rows, and those of a row walk whole vectors.
static void cut_windows(const struct geometry *g, const struct order *o, struct schedule *s) {
    s->window_positions = o->part_positions;
    if (s->chunks * o->parts < s->workers || (o->walk == COLUMNS && o->parts < s->workers)) {
        const int64_t wanted = o->walk == COLUMNS ? s->workers : divide_up(s->workers, s->chunks);
        const int64_t grain = o->walk == COLUMNS ? o->copies * o->pixels : WIDEST_VECTOR;
        s->window_positions = round_up(divide_up(g->positions, wanted), grain);
    }
    if (sums_by_position(g, o))
        s->window_positions = least(s->window_positions, o->longest_sum);
    s->windows = divide_up(g->positions, s->window_positions);
}

static bool prefers_steps(const struct geometry *g, const struct order *o,
                          const struct schedule *s) {
    const int64_t workers = s->workers, bytes = row_bytes(g, o, s);
    if (workers == 1 || quantizes(g) || s->chunks >= TUNED(chunks_per_worker) * workers)
        return false;
    // It keeps numbers for every line and part, which short lines would not repay.
    const int64_t kept =
        g->lines * dtype_size(g->arithmetic) * (2 * SUM_FIELDS * o->parts + FACTORS + 1);
    if (kept > workers * TUNED(row_band_bytes) + g->lines * g->positions / 16)
        return false;
    if (o->walk == COLUMNS)
        return o->parts > 1;
    if (o->parts > 1)
        return s->chunks % workers != 0 || shares_by_samples(g, o, s);
    return sums_by_position(g, o) && !has_groups(g) && 2 * s->chunks <= workers &&
           bytes >= 2 * TUNED(window_bytes) &&
           o->chunk_size * g->positions >= 2 * TUNED(window_elements);
}

static void share_work(const struct geometry *g, const struct order *o, struct schedule *s) {
    // Totals for all positions of a long line would rival the tensor itself.
    const bool by_position = sums_by_position(g, o);
    s->windows = 1;
    s->window_positions = g->positions;
    if (prefers_steps(g, o, s) || (by_position && g->positions > o->longest_sum)) {
        s->grouping = BY_STEP;
        if (!has_groups(g)) // whose windows would not be ranges of the parameters
            cut_windows(g, o, s);
    }
    s->workers =
        least(s->workers, s->chunks * most(s->windows, s->grouping == BY_STEP ? o->parts : 1));
    s->totals_window = by_position ? g->groups * s->window_positions : s->band_lines;
}

// ---- The loops ----

static bool should_stream(const struct geometry *g, const struct order *o, const struct schedule *s,
                          enum operand operand) {
    const int64_t tensors = count_bits(g->operands & operands_like_x());
    const int64_t bytes = tensors * dtype_size(s->tile_type) * g->batch_elements;
    const int64_t cache = normkit_features().cache_bytes;
    // Past these shares of the cache, streaming wins even if the next layer reads the output at
    // once.
    if (bytes <= cache / 4 * (tensors > 2 ? 2 : 3) || !has(g, operand) ||
        s->staged & BIT(operand) || has_passes(g) || (operand == OP_Y && quantizes(g)))
        return false;
    if (operand == OP_SUM) // every pass must find the copy that stays in cache
        return s->grouping == WHOLE_ROWS && s->tile_run == g->lines &&
               g->positions % WIDEST_VECTOR == 0;
    return !revisits_dx(g);
}

static int64_t choose_strip(const struct geometry *g, const struct order *o,
                            const struct schedule *s) {
    if (o->walk == COLUMNS)
        return row_bytes(g, o, s) <= TUNED(narrow_bytes) ? TUNED(narrow_strip)
                                                         : TUNED(column_strip);
    if (has_parameter_offsets(g, o))
        return 1;
    if (s->tile_positions <= TUNED(short_row) / (s->streamed ? 3 : 1))
        return s->streamed ? TUNED(narrow_strip) : TUNED(short_strip);
    return 1;
}

static void choose_loops(const struct geometry *g, const struct order *o, struct schedule *s) {
    s->streamed = (should_stream(g, o, s, s->output) ? BIT(s->output) : 0) |
                  (should_stream(g, o, s, OP_SUM) ? BIT(OP_SUM) : 0);
    const normkit_dtype round_to = if_narrower(g, g->round_to);
    // Before a staged epilogue, or with a shortcut alone, a channel takes a leaky ReLU with a slope
    // of 1. That changes nothing, and lets it share the loops and factors of any activation.
    const bool is_neutral = stages_epilogue(g) || !g->activation;
    const unsigned activation = !has_epilogue(g) || g->by_position ? 0
                                : g->activation == NORMKIT_SILU    ? SMOOTH
                                                                   : RECTIFIES;
    s->formula = (struct formula){
        .form = (o->walk == COLUMNS ? BY_COLUMNS : 0) | (g->by_position ? BY_POSITION : 0) |
                (is_plain(g) ? PLAIN : 0) | (round_to ? ROUNDS : 0) | activation,
        .round_to = round_to,
        .leaks = is_neutral || g->activation == NORMKIT_LEAKY_RELU,
        .inference = g->source == RUNNING,
        .negative_slope = is_neutral ? 1 : g->negative_slope,
        .strip_rows = choose_strip(g, o, s)};
    if (quantizes(g))
        normkit_describe_codes(g, &s->formula);

    const int64_t bytes = row_bytes(g, o, s);
    const int64_t batch = is_backward(g) ? TUNED(backward_batch_bytes) : TUNED(forward_batch_bytes);
    s->batch_rows = power_of_two_below(clamp(batch / bytes, is_backward(g) ? 2 : 1, LARGEST_BATCH));
    if (o->short_sample)
        s->batch_rows = most(s->batch_rows / o->short_sample, 1) * o->short_sample;
    const bool overfills = dtype_size(s->tile_type) > 2 && !s->streamed &&
                           bytes > TUNED(crowded_bytes) && bytes <= 2 * TUNED(crowded_bytes);
    s->pipelines = s->grouping == WHOLE_ROWS && !overfills && !is_backward(g) && !round_to &&
                   !quantizes(g) && !has_parameter_offsets(g, o) && g->lines >= 2 * s->batch_rows &&
                   g->positions >= TUNED(shortest_pipelined) &&
                   (s->tile_type != NORMKIT_BF16 || g->positions <= TUNED(longest_paired));
    s->output_ahead = divide_up(TUNED(output_ahead), bytes);
    if (o->walk == COLUMNS) // the hardware does not foresee a walk down strips
        s->input_ahead = most(4, 2 * s->output_ahead);
    else if (s->grouping == WHOLE_ROWS)
        s->input_ahead = s->streamed ? divide_up(TUNED(stream_ahead), bytes) : 0;
    else
        s->input_ahead = s->streamed ? s->band_lines : 0;
}

static void choose_conversions(const struct geometry *g, const struct order *o,
                               struct schedule *s) {
    s->converted = s->parameter_window = 0;
    if (!g->by_position)
        return;
    const bool reads_bias = finds_z(g) ? !is_plain(g) : from_output(g) || o->short_sample;
    FOR_EACH_OPERAND (parameter, BIT(OP_WEIGHT) | (reads_bias ? BIT(OP_BIAS) : 0))
        if (!has(g, parameter) || !is_dense(g, parameter, g->arithmetic) || is_modulated(g) ||
            g->zero_centred || from_output(g) || g->repeats > 1)
            s->converted |= BIT(parameter);
    const bool reused = s->bands > 1 && s->grouping != BY_STEP;
    s->parameter_window =
        has_groups(g)
            ? parameter_positions(g)
            : most(s->tile_positions, reused ? least(g->positions, TUNED(parameter_window)) : 0);
}

void normkit_find_schedule(const struct geometry *g, const struct order *o, int64_t threads,
                           struct schedule *s) {
    s->grouping = BY_BAND;
    const int64_t work = g->lines * most(g->positions, TUNED(line_elements));
    s->workers = threads == 1 ? 1 : clamp(work / TUNED(worker_elements), 1, threads);
    s->run_lines = g->by_position && o->walk == ROWS ? o->sample_lines : o->line_run;
    const bool transposed = choose_staging(g, o, s);
    // A transposing copy goes down the rows, which must not lie a power of two apart.
    s->stage_padding =
        transposed && g->by_position && o->walk == ROWS && !quantizes_bands(g) ? CACHE_LINE : 0;
    if (o->walk == ROWS)
        cut_rows(g, o, transposed, s);
    else
        cut_columns(g, o, s);
    count_chunks(g, o, s);
    share_work(g, o, s);
    choose_loops(g, o, s);
    choose_conversions(g, o, s);
}
