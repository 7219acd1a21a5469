// Brings parameters by position into the form that the loops take. A zero-centred weight and a
// sample's scale and shift go into copies of them, and so cost the loops nothing.
#include <string.h>

#include "steps.h"

static NOINLINE void convert_window(struct worker *w, int64_t first) {
    const struct geometry *g = w->g;
    struct staging *staging = &w->staging;
    const int64_t count = w->schedule->parameter_window;
    staging->window = (struct range){least(first, g->positions - count), count};
    if (w->schedule->converted & BIT(OP_WEIGHT))
        normkit_read_vector(w->loops, vector_of(g, w->at, OP_WEIGHT, 0), staging->window, 1,
                            g->arithmetic, staging->weight);
    // Adding -0 changes nothing, not even the sign of a zero.
    if (w->schedule->converted & BIT(OP_BIAS))
        normkit_read_vector(w->loops, vector_of(g, w->at, OP_BIAS, 0), staging->window, -0.0,
                            g->arithmetic, staging->bias);
    if (g->zero_centred)
        w->line_loops->add_one(staging->weight, count);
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

// An area whose `lines` count samples.
static struct area samples_of(const struct worker *w, struct area area) {
    const int64_t lines = w->g->sample_lines;
    return (struct area){{area.lines.first / lines, divide_up(area.lines.count, lines)},
                         area.positions};
}

static int64_t table_pitch(const struct worker *w, struct area samples) {
    return samples.positions.count * dtype_size(w->g->arithmetic);
}

static struct modulation modulation_of(const struct worker *w, struct area samples,
                                       char *const tables[TOTALS]) {
    const struct staging *staging = &w->staging;
    const int64_t first = samples.positions.first;
    return (struct modulation){samples.lines.count,
                               samples.positions.count,
                               parameter_at(w, OP_WEIGHT, staging->weight, first),
                               w->schedule->converted & BIT(OP_BIAS)
                                   ? parameter_at(w, OP_BIAS, staging->bias, first)
                                   : NULL,
                               staging->scales,
                               {tables[0], tables[1]}};
}

static NOINLINE void modulate(struct worker *w, struct area samples) {
    const struct geometry *g = w->g;
    struct staging *staging = &w->staging;
    const int64_t pitch = table_pitch(w, samples);
    struct modulation job =
        modulation_of(w, samples, (char *[]){staging->sample_weight, staging->sample_bias});
    if (g->backward && !from_output(g))
        job.bias = NULL;
    if (has(g, OP_SCALE))
        normkit_copy(w, OP_SCALE, TO_STAGE, true, samples, staging->scales, pitch);
    else if (w->order->short_sample) // for normkit_close_samples
        memset(staging->scales, 0, (size_t)(samples.lines.count * pitch));
    if (has(g, OP_SHIFT) && job.bias)
        normkit_copy(w, OP_SHIFT, TO_STAGE, true, samples, staging->sample_bias, pitch);
    w->line_loops->modulate(&job, has(g, OP_SCALE), has(g, OP_SHIFT));
    staging->modulated = samples;
}

void normkit_open_parameters(struct worker *w, struct area area, struct tile *tile) {
    const struct staging *staging = &w->staging;
    if (!w->g->by_position)
        return;
    if (w->schedule->converted && (area.positions.first < staging->window.first ||
                                   end_of(area.positions) > end_of(staging->window)))
        convert_window(w, area.positions.first);
    if (!w->g->modulated) {
        tile->weight = parameter_at(w, OP_WEIGHT, staging->weight, area.positions.first);
        tile->bias = parameter_at(w, OP_BIAS, staging->bias, area.positions.first);
        return;
    }
    const struct area samples = samples_of(w, area);
    if (!is_same_area(samples, staging->modulated))
        modulate(w, samples);
    tile->weight = staging->sample_weight;
    tile->bias = staging->sample_bias;
    tile->sample_rows = w->order->short_sample;
    tile->sample_stride = table_pitch(w, samples);
}

// ---- The gradients of short samples ----

struct row_totals normkit_open_samples(const struct worker *w, struct area area) {
    const struct area samples = samples_of(w, area);
    const size_t bytes = (size_t)(samples.lines.count * table_pitch(w, samples));
    return (struct row_totals){.pending = {memset(w->staging.sample_totals[0], 0, bytes),
                                           memset(w->staging.sample_totals[1], 0, bytes)}};
}

static void write_table(const struct worker *w, enum operand operand, struct area samples,
                        char *table) {
    const int64_t pitch = table_pitch(w, samples);
    if (has(w->g, operand) && !w->g->accumulates)
        normkit_copy(w, operand, FROM_STAGE, true, samples, table, pitch);
    for (int64_t i = 0; w->g->accumulates && i < samples.lines.count; i++)
        normkit_accumulate(w, vector_of(w->g, w->at, operand, samples.lines.first + i),
                           samples.positions, table + i * pitch);
}

void normkit_close_samples(const struct worker *w, struct area area, const struct totals *totals) {
    const struct area samples = samples_of(w, area);
    const struct modulation job = modulation_of(w, samples, w->staging.sample_totals);
    const struct records sums =
        records_from(totals->sums, area.positions.first - totals->window.first);
    for (int which = is_f64(w->g) ? -TOTALS : 0;
         area.lines.first == totals->chunk.first && which < TOTALS; which++)
        memset(field(sums, which), 0, (size_t)job.count * sizeof(double));
    w->line_loops->demodulate(&job, sums);
    write_table(w, OP_DSCALE, samples, w->staging.sample_totals[0]);
    write_table(w, OP_DSHIFT, samples, w->staging.sample_totals[1]);
}
