// What becomes of the sums over all samples: parameter gradients and running statistics. Each chunk
// has its own, and they merge in order, whichever threads made them.
#include <string.h>

#include "steps.h"

// What it takes to read and write the small operands.
struct operands {
    const struct geometry *g;
    const struct addresses *at;
    const struct loops *loops;
};

static struct vector total_vector(struct operands call, int total) {
    if (writes(call.g, OP_GRADIENT_SUMS))
        return vector_of(call.g, call.at, OP_GRADIENT_SUMS, total);
    const enum operand forward[] = {OP_RUNNING_MEAN, OP_RUNNING_VAR},
                       backward[] = {OP_DWEIGHT, OP_DBIAS};
    return vector_of(call.g, call.at, (is_backward(call.g) ? backward : forward)[total], 0);
}

// A 16-bit result is the arithmetic's, rounded once.
static void write_doubles(struct operands call, struct vector result, struct range range,
                          const double *values) {
    if (is_f64(call.g) || dtype_size(result.layout->type) > 2) {
        normkit_write_vector(call.loops, result, range, NORMKIT_F64, values);
        return;
    }
    float rounded[WIDEST_MERGE];
    for (int64_t i = 0; i < range.count; i++)
        rounded[i] = (float)values[i];
    normkit_write_vector(call.loops, result, range, NORMKIT_F32, rounded);
}

// Overwrites a gradient or adds to it, or moves a running statistic towards the sums.
static void update(struct operands call, struct vector result, struct range range,
                   const double *sums) {
    const struct geometry *g = call.g;
    const bool overwrites = is_backward(g) && !g->accumulates;
    double values[WIDEST_MERGE];
    for (int64_t done = 0; result.data && done < range.count; done += WIDEST_MERGE) {
        const struct range piece = {range.first + done, least(WIDEST_MERGE, range.count - done)};
        const double momentum = g->momentum, *batch = sums + done;
        if (!overwrites)
            normkit_read_vector(call.loops, result, piece, 0, NORMKIT_F64, values);
        for (int64_t i = 0; g->accumulates && i < piece.count; i++)
            values[i] += batch[i];
        for (int64_t i = 0; !is_backward(g) && i < piece.count; i++)
            values[i] = updated_running(values[i], batch[i], momentum);
        write_doubles(call, result, piece, overwrites ? batch : values);
    }
}

// With padding, a running statistic is the average of only those instances that have one.
static NOINLINE void update_padded(struct operands call, int total, struct range range,
                                   double *sums) {
    const struct geometry *g = call.g;
    const int64_t all = g->lines / g->parameters;
    const int64_t alike = normkit_share_mask(g, (struct range){0, g->parameters}) ? range.count : 1;
    for (int64_t done = 0; done < range.count; done += alike) {
        const int64_t instances = normkit_count_instances(g, call.at, range.first + done, total);
        if (instances == 0)
            continue;
        for (int64_t i = done; i < done + alike; i++)
            sums[i] *= (double)all / (double)instances;
        update(call, total_vector(call, total), (struct range){range.first + done, alike},
               sums + done);
    }
}

static void update_total(struct operands call, int total, struct range range, double *sums) {
    if (is_padded(call.g) && !is_backward(call.g))
        update_padded(call, total, range, sums);
    else
        update(call, total_vector(call, total), range, sums);
}

void normkit_accumulate(const struct worker *w, struct vector result, struct range range,
                        const char *values) {
    double sums[WIDEST_MERGE];
    for (int64_t done = 0; done < range.count; done += WIDEST_MERGE) {
        const struct range piece = {range.first + done, least(WIDEST_MERGE, range.count - done)};
        for (int64_t i = 0; i < piece.count; i++)
            sums[i] = get_real(w->g, values, done + i);
        update((struct operands){w->g, w->at, w->loops}, result, piece, sums);
    }
}

static char *set_total_at(const struct geometry *g, const void *set_totals, int64_t set, int total,
                          int64_t parameter) {
    const int64_t index = (set * totals_of(g) + total) * g->parameters + parameter;
    return (char *)set_totals + index * dtype_size(set_totals_type(g));
}

void normkit_finish_chunk(const struct worker *w, const struct totals *totals, int64_t set,
                          void *set_totals) {
    const struct geometry *g = w->g;
    const struct operands call = {g, w->at, w->loops};
    const struct range window = has_groups(g) ? (struct range){0, g->parameters} : totals->window;
    if (g->repeats > 1)
        w->line_loops->join(totals->sums, totals->sums, TOTALS,
                            (struct repeat){g->parameters, g->repeats, 1});
    const bool is_pending = !totals->sums.data;
    const normkit_dtype type = is_pending ? g->arithmetic : NORMKIT_F64;
    for (int total = 0; total < totals_of(g); total++) {
        void *sums = is_pending ? totals->pending[total] : field(totals->sums, total);
        if (set_totals) {
            const struct block block = {set_total_at(g, set_totals, set, total, window.first),
                                        set_totals_type(g),
                                        1,
                                        window.count,
                                        0,
                                        dtype_size(set_totals_type(g))};
            normkit_narrow(w->loops, type, &block, sums, 0);
        } else if (is_pending) {
            normkit_write_vector(w->loops, total_vector(call, total), window, type, sums);
        } else {
            update_total(call, total, window, sums);
        }
        if (is_pending)
            memset(sums, 0, (size_t)(window.count * dtype_size(type)));
    }
}

// ---- Merging ----

static void add_sets(const struct worker *w, struct range parameters, const void *set_totals,
                     struct range sets, struct records sums) {
    int64_t set = sets.first; // there is at least one
    do {
        for (int total = 0; total < totals_of(w->g); total++) {
            const void *values = set_total_at(w->g, set_totals, set, total, parameters.first);
            if (set_totals_type(w->g) == NORMKIT_F64)
                w->line_loops->tally(sums, total, values, parameters.count, set == sets.first);
            else
                w->line_loops->carry(sums, total, values, parameters.count, set == sets.first);
        }
    } while (++set < end_of(sets));
}

// Rounded as forward saw it, or the gradients would be those of another function.
static void read_parameter(struct operands call, enum operand operand, int64_t sample,
                           struct range range, double *values) {
    const struct vector vector = vector_of(call.g, call.at, operand, sample);
    normkit_read_vector(call.loops, vector, range, operand == OP_WEIGHT, NORMKIT_F64, values);
    const bool adds_one = operand == OP_WEIGHT && call.g->zero_centred;
    const bool rounds = adds_one || (vector.data && vector.layout->type == NORMKIT_F64);
    for (int64_t i = 0; rounds && i < range.count; i++)
        values[i] =
            in_arithmetic(in_arithmetic(values[i], is_f64(call.g)) + adds_one, is_f64(call.g));
}

// It keeps more for each parameter than a plain merge, and the stack must stay small.
enum { WIDEST_MODULATED = WIDEST_MERGE / 2 };

void normkit_demodulate(const struct worker *w, int64_t sample, struct range parameters,
                        struct records sums) {
    const struct operands call = {w->g, w->at, w->loops};
    double values[WIDEST_MODULATED], bias[WIDEST_MODULATED];
    for (int64_t done = 0; done < parameters.count; done += WIDEST_MODULATED) {
        const struct range range = {parameters.first + done,
                                    least(WIDEST_MODULATED, parameters.count - done)};
        double *product = field(sums, 0) + done, *dy = field(sums, 1) + done;
        read_parameter(call, OP_WEIGHT, 0, range, values);
        read_parameter(call, OP_BIAS, 0, range, bias);
        for (int64_t i = 0; i < range.count; i++)
            values[i] = modulated_dscale(product[i], dy[i], values[i], bias[i]);
        update(call, vector_of(w->g, w->at, OP_DSCALE, sample), range, values);
        update(call, vector_of(w->g, w->at, OP_DSHIFT, sample), range, dy);
        read_parameter(call, OP_SCALE, sample, range, values);
        for (int64_t i = 0; i < range.count; i++) {
            product[i] = modulated_term(product[i], values[i]);
            dy[i] = modulated_term(dy[i], values[i]);
        }
    }
}

static void merge_samples(const struct worker *w, struct range range, const void *set_totals,
                          struct records sums) {
    const int64_t sets = w->schedule->sets / w->g->samples;
    double memory[2 * TOTALS][WIDEST_MODULATED];
    const struct records own = {memory[TOTALS], WIDEST_MODULATED};
    int64_t sample = 0; // there is at least one
    do {
        add_sets(w, range, set_totals, (struct range){sample * sets, sets}, own);
        normkit_demodulate(w, sample, range, own);
        for (int total = 0; total < TOTALS; total++)
            w->line_loops->tally(sums, total, field(own, total), range.count, sample == 0);
    } while (++sample < w->g->samples);
}

void normkit_merge(const struct worker *w, struct range parameters, const void *set_totals) {
    const struct operands call = {w->g, w->at, w->loops};
    double memory[2 * TOTALS][WIDEST_MERGE]; // a pair of totals, and their low parts
    const struct records sums = {memory[TOTALS], WIDEST_MERGE};
    if (merges_samples(w->g, w->order)) {
        for (int64_t done = 0; done < parameters.count; done += WIDEST_MODULATED) {
            const struct range some = {parameters.first + done,
                                       least(WIDEST_MODULATED, parameters.count - done)};
            merge_samples(w, some, set_totals, records_from(sums, done));
        }
    } else {
        add_sets(w, parameters, set_totals, (struct range){0, w->schedule->sets}, sums);
    }
    for (int total = 0; total < totals_of(w->g); total++)
        update_total(call, total, parameters, field(sums, total));
}

// ---- Without x ----

static void fill(struct operands call, struct vector vector, int64_t count, double value) {
    for (int64_t i = 0; vector.data && i < count; i++)
        normkit_write_vector(call.loops, vector, (struct range){i, 1}, NORMKIT_F64, &value);
}

static void write_empty_results(struct operands call) {
    const struct geometry *g = call.g;
    if (!is_backward(g)) {
        fill(call, vector_of(g, call.at, OP_MEAN, 0), g->statistics, 0);
        fill(call, vector_of(g, call.at, OP_RSTD, 0), g->statistics, rstd_of_constant(g));
    }
    if (!is_backward(g) || g->accumulates || g->parameters == 0)
        return;
    for (int total = 0; total < TOTALS && !has_batch_totals(g); total++)
        fill(call, total_vector(call, total), g->parameters, 0);
    FOR_EACH_OPERAND (operand, g->written & (BIT(OP_DSCALE) | BIT(OP_DSHIFT)))
        for (int64_t sample = 0; sample < g->samples; sample++)
            fill(call, vector_of(g, call.at, operand, sample), g->parameters, 0);
}

// A batch of no values leaves the running statistics as they were.
static void write_batch_totals(struct operands call) {
    const struct geometry *g = call.g;
    const struct table moments = normkit_table_of(g, call.at, OP_MOMENTS);
    const struct table sums = normkit_table_of(g, call.at, OP_GRADIENT_SUMS);
    for (int total = 0; total < TOTALS; total++) {
        const struct vector result = total_vector(call, total);
        for (int64_t channel = 0; result.data && channel < g->parameters; channel++) {
            const struct channel_moments m = read_moments(&moments, 0, channel);
            const double sum = is_backward(g) ? read_table(&sums, 0, total, channel)
                                              : batch_statistic(m, total, g->unbiased);
            if (is_backward(g) || has_enough(m.count, total, g->unbiased))
                update(call, result, (struct range){channel, 1}, &sum);
        }
    }
}

void normkit_write_constants(const struct geometry *g, const struct addresses *at,
                             const struct loops *loops) {
    const struct operands call = {g, at, loops};
    if (has_batch_totals(g))
        write_batch_totals(call);
    if (!is_empty(g))
        return;
    write_empty_results(call);
    const struct table parts = normkit_table_of(g, at, OP_PARTS);
    const struct table moments = normkit_table_of(g, at, OP_MOMENTS);
    for (int64_t channel = 0; writes(g, OP_MOMENTS) && channel < g->parameters; channel++)
        write_moments(&moments, channel, merge_parts(&parts, channel));
}
