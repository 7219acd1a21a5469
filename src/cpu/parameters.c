// Brings parameters by position into the form that the loops take. A zero-centred weight and a
// sample's scale and shift go into copies of them, and so cost the loops nothing.
#include <string.h>

#include "steps.h"

static void convert(const struct worker *w, enum operand operand, double if_absent, char *to) {
    const struct geometry *g = w->g;
    const struct staging *staging = &w->staging;
    if (!(w->schedule->converted & BIT(operand)))
        return;
    const bool repeats = g->repeats > 1;
    normkit_read_vector(w->loops, vector_of(g, w->at, operand, 0),
                        repeats ? (struct range){0, g->parameters} : staging->window, if_absent,
                        g->arithmetic, repeats ? staging->unrepeated : to);
    if (repeats)
        w->line_loops->spread(to, staging->unrepeated,
                              (struct repeat){g->parameters, g->repeats, 1});
}

static void list_offsets(const struct worker *w) {
    const struct geometry *g = w->g;
    const int64_t pitch = g->positions * dtype_size(g->arithmetic);
    const int64_t count = w->schedule->tile_lines + g->groups,
                  each = most(w->order->short_sample, 1);
    for (int64_t row = 0, owner = 0; row < count;
         owner = owner + 1 == g->groups && !w->order->short_sample ? 0 : owner + 1)
        for (const int64_t end = least(row + each, count); row < end; row++)
            w->staging.parameter_offsets[row] = (int64_t)(owner * pitch);
}

static NOINLINE void convert_window(struct worker *w, int64_t first) {
    struct staging *staging = &w->staging;
    const int64_t count = w->schedule->parameter_window;
    staging->window = (struct range){least(first, parameter_positions(w->g) - count), count};
    convert(w, OP_WEIGHT, 1, staging->weight);
    convert(w, OP_BIAS, -0.0, staging->bias); // adding -0 changes not even the sign of a zero
    if (w->g->zero_centred)
        w->line_loops->add_one(staging->weight, count);
    if (staging->parameter_offsets)
        list_offsets(w);
}

static const char *parameter_at(const struct worker *w, enum operand operand, const char *copy,
                                int64_t position) {
    const int64_t size = dtype_size(w->g->arithmetic);
    if (w->schedule->converted & BIT(operand))
        return copy + (position - w->staging.window.first) * size;
    return has(w->g, operand) && is_dense(w->g, operand, w->g->arithmetic)
               ? w->at->of[operand] + position * size
               : NULL;
}

// ---- Modulation ----

// An area whose `lines` count samples. With groups, it has all of their parameters.
static struct area samples_of(const struct worker *w, struct area area) {
    const int64_t lines = w->g->sample_lines;
    return (struct area){{area.lines.first / lines, divide_up(area.lines.count, lines)},
                         w->g->groups > 1 ? (struct range){0, w->g->parameters} : area.positions};
}

static int64_t table_pitch(const struct worker *w) {
    return w->schedule->tile_positions * dtype_size(w->g->arithmetic);
}

// The operand's rows where they lie if the loops can take them, or else `table`.
static struct matrix sample_rows(const struct worker *w, enum operand operand, struct area samples,
                                 char *table) {
    const struct geometry *g = w->g;
    if (!has(g, operand) || !is_dense(g, operand, g->arithmetic) ||
        (writes(g, operand) && g->accumulates))
        return (struct matrix){table, table_pitch(w), 0};
    const int64_t stride = outer_axes(&g->layouts[operand]).at[0].stride;
    return (struct matrix){w->at->of[operand] + samples.lines.first * stride +
                               samples.positions.first * dtype_size(g->arithmetic),
                           stride, 0};
}

static struct matrix read_sample_rows(const struct worker *w, enum operand operand,
                                      struct area samples, char *table) {
    const struct matrix rows = sample_rows(w, operand, samples, has(w->g, operand) ? table : NULL);
    if (rows.data == table)
        normkit_copy(w, operand, TO_STAGE, true, samples, table, rows.stride);
    return rows;
}

static struct modulation modulation_of(const struct worker *w, struct area samples) {
    const struct staging *staging = &w->staging;
    const int64_t first = samples.positions.first;
    return (struct modulation){.samples = samples.lines.count,
                               .count = samples.positions.count,
                               .weight = parameter_at(w, OP_WEIGHT, staging->weight, first),
                               .bias = w->schedule->converted & BIT(OP_BIAS)
                                           ? parameter_at(w, OP_BIAS, staging->bias, first)
                                           : NULL};
}

static NOINLINE void modulate(struct worker *w, struct area samples) {
    struct staging *staging = &w->staging;
    struct modulation job = modulation_of(w, samples);
    if (!finds_z(w->g) && !from_output(w->g))
        job.bias = NULL;
    job.scales = read_sample_rows(w, OP_SCALE, samples, staging->scales);
    if (job.bias)
        job.shifts = read_sample_rows(w, OP_SHIFT, samples, staging->sample_bias);
    job.to[0] = (struct matrix){staging->sample_weight, table_pitch(w), 0};
    job.to[1] = (struct matrix){staging->sample_bias, table_pitch(w), 0};
    w->line_loops->modulate(&job);
    staging->modulated = samples;
}

void normkit_open_parameters(struct worker *w, struct area area, struct tile *tile) {
    const struct geometry *g = w->g;
    const struct staging *staging = &w->staging;
    if (!g->by_position)
        return;
    if ((w->schedule->converted || staging->parameter_offsets) &&
        (area.positions.first < staging->window.first ||
         end_of(area.positions) > end_of(staging->window)))
        convert_window(w, area.positions.first);
    tile->parameter_offsets = staging->parameter_offsets;
    if (g->groups > 1)
        tile->parameter_offsets += area.lines.first % g->groups;
    if (!is_modulated(g)) {
        tile->weight = parameter_at(w, OP_WEIGHT, staging->weight, area.positions.first);
        tile->bias = parameter_at(w, OP_BIAS, staging->bias, area.positions.first);
        return;
    }
    const struct area samples = samples_of(w, area);
    if (!is_same_area(samples, staging->modulated))
        modulate(w, samples);
    const int64_t skipped =
        (area.positions.first - samples.positions.first) * dtype_size(g->arithmetic);
    tile->weight = staging->sample_weight + skipped;
    tile->bias = staging->sample_bias + skipped;
}

// ---- The gradients of short samples ----

struct row_totals normkit_open_samples(const struct worker *w, struct area area) {
    const struct area samples = samples_of(w, area);
    const size_t bytes = (size_t)(samples.lines.count * table_pitch(w));
    return (struct row_totals){.pending = {memset(w->staging.sample_totals[0], 0, bytes),
                                           memset(w->staging.sample_totals[1], 0, bytes)}};
}

static void write_table(const struct worker *w, enum operand operand, struct area samples,
                        char *table) {
    const int64_t pitch = table_pitch(w);
    if (has(w->g, operand) && !w->g->accumulates)
        normkit_copy(w, operand, FROM_STAGE, true, samples, table, pitch);
    for (int64_t i = 0; w->g->accumulates && i < samples.lines.count; i++)
        normkit_accumulate(w, vector_of(w->g, w->at, operand, samples.lines.first + i),
                           samples.positions, table + i * pitch);
}

void normkit_close_samples(const struct worker *w, struct area area, struct row_totals chunk) {
    static const enum operand results[TOTALS] = {OP_DSCALE, OP_DSHIFT};
    const struct staging *staging = &w->staging;
    const struct area samples = samples_of(w, area);
    const int64_t pitch = table_pitch(w), lines = w->order->short_sample;
    struct modulation job = modulation_of(w, samples);
    job.scales = sample_rows(w, OP_SCALE, samples, staging->scales); // as `modulate` left them
    if (!has(w->g, OP_SCALE))
        job.scales = (struct matrix){memset(staging->scales, 0, (size_t)pitch), 0, 0};
    for (int i = 0; i < TOTALS; i++) {
        job.from[i] = (struct matrix){staging->sample_totals[i], pitch, 0};
        job.to[i] = sample_rows(w, results[i], samples, staging->sample_totals[i]);
    }
    chunk.lines_before /= lines;
    chunk.lines /= lines;
    chunk.lines_per_carry /= lines;
    w->line_loops->demodulate(&job, &chunk);
    for (int i = 0; i < TOTALS; i++)
        if (job.to[i].data == staging->sample_totals[i])
            write_table(w, results[i], samples, staging->sample_totals[i]);
}
