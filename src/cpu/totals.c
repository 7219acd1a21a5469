// Sums over all samples: parameter gradients and running statistics.
//
// Terms are added to `low`, which is carried into `high` before its error can grow. Each chunk of
// samples has its own `high`, and the chunks merge in order, whichever threads made them.
#include <string.h>

#include "worker.h"

static const struct kernels *totals_kernels(const struct job *job) {
    return job->schedule.totals_type == NORMKIT_F64 ? job->f64_kernels : job->kernels;
}

static char *partial_total(const struct job *job, int64_t chunk, int total, int64_t parameter) {
    const struct plan *plan = job->plan;
    const int64_t index = (chunk * total_count(plan) + total) * plan->parameters + parameter;
    return job->partial_totals + index * dtype_size(job->schedule.totals_type);
}

static size_t window_bytes(const struct worker *worker) {
    return (size_t)(worker->totals.window.count * dtype_size(worker->job->schedule.totals_type));
}

static void start_total(struct worker *worker, int total, char *high, bool carries) {
    worker->totals.high[total] = carries ? memset(high, 0, window_bytes(worker)) : high;
    memset(worker->totals.low[total], 0, window_bytes(worker));
}

void normkit_open_totals(struct worker *worker, int64_t chunk, struct range window) {
    const struct job *job = worker->job;
    worker->totals.window = window;
    for (int total = 0; total < total_count(job->plan); total++)
        start_total(worker, total,
                    job->schedule.merges_totals ? partial_total(job, chunk, total, window.first)
                                                : worker->totals.own_high[total],
                    job->schedule.carries);
}

void normkit_add_to_total(struct worker *worker, int total, struct range range,
                          const void *values) {
    const struct kernels *kernels = totals_kernels(worker->job);
    const int64_t offset =
        (range.first - worker->totals.window.first) * dtype_size(kernels->arithmetic);
    kernels->carry(worker->totals.high[total] + offset, worker->totals.low[total] + offset, values,
                   range.count);
}

static void write_total(struct worker *worker, int total) {
    const struct plan *plan = worker->job->plan;
    const struct kernels *kernels = totals_kernels(worker->job);
    const struct vector *result = &plan->totals[total];
    const struct range window = worker->totals.window;
    void *sums = worker->totals.high[total], *before = worker->totals.low[total];
    if (!result->data)
        return;
    if (!plan->backward || plan->accumulates) {
        normkit_read_vector(kernels, result, window, before);
        if (plan->backward)
            kernels->carry(sums, before, NULL, window.count);
        for (int64_t i = 0; !plan->backward && i < window.count; i++)
            ((double *)sums)[i] = updated_total(plan, ((double *)before)[i], ((double *)sums)[i]);
    }
    normkit_write_vector(kernels, result, window, sums);
}

void normkit_close_totals(struct worker *worker) {
    for (int total = 0; total < total_count(worker->job->plan); total++) {
        if (worker->job->schedule.carries)
            normkit_add_to_total(worker, total, worker->totals.window, NULL);
        else
            memcpy(worker->totals.high[total], worker->totals.low[total], window_bytes(worker));
        if (!worker->job->schedule.merges_totals)
            write_total(worker, total);
    }
}

static void add_chunks(struct worker *worker, int total, struct range chunks) {
    const struct range window = worker->totals.window;
    start_total(worker, total, worker->totals.own_high[total], true);
    for (int64_t chunk = chunks.first; chunk < chunks.first + chunks.count; chunk++)
        normkit_add_to_total(worker, total, window,
                             partial_total(worker->job, chunk, total, window.first));
}

// ---- Modulated ----

// In doubles, for one window of parameters.
struct merge {
    const struct job *job;
    struct range window;
};

static double as_arithmetic(const struct plan *plan, double value) {
    return plan->arithmetic == NORMKIT_F64 ? value : (float)value;
}

// Rounded as forward saw it, or the gradients would be those of another function.
static void read_parameter(struct merge merge, const struct vector *vector, double if_absent,
                           double *values) {
    for (int64_t i = 0; !vector->data && i < merge.window.count; i++)
        values[i] = if_absent;
    if (vector->data)
        normkit_read_vector(merge.job->f64_kernels, vector, merge.window, values);
    for (int64_t i = 0; vector->data && vector->type == NORMKIT_F64 && i < merge.window.count; i++)
        values[i] = as_arithmetic(merge.job->plan, values[i]);
}

static void write_window(struct merge merge, const struct vector *vector, double *values) {
    if (!vector->data)
        return;
    double before[WIDEST_MERGE];
    if (merge.job->plan->accumulates) {
        normkit_read_vector(merge.job->f64_kernels, vector, merge.window, before);
        merge.job->f64_kernels->carry(values, before, NULL, merge.window.count);
    }
    normkit_write_vector(merge.job->f64_kernels, vector, merge.window, values);
}

// A sample's own sums of dy * normal and of dy give all four gradients.
static void merge_modulated(struct worker *worker) {
    const struct job *job = worker->job;
    const struct plan *plan = job->plan;
    const struct merge merge = {job, worker->totals.window};
    const int64_t count = merge.window.count, chunks = job->schedule.chunks_per_modulation;
    double weight[WIDEST_MERGE], bias[WIDEST_MERGE], scale[WIDEST_MERGE], terms[WIDEST_MERGE];
    double sums[TOTALS][WIDEST_MERGE], high[TOTALS][WIDEST_MERGE] = {0},
                                       low[TOTALS][WIDEST_MERGE] = {0};
    read_parameter(merge, &plan->weight, 1, weight);
    for (int64_t i = 0; plan->zero_centred && i < count; i++)
        weight[i] = as_arithmetic(plan, 1 + weight[i]);
    read_parameter(merge, &plan->bias, 0, bias);
    for (int64_t sample = 0; sample < plan->modulations; sample++) {
        const struct vector own_scale = of_sample(&plan->scale, sample);
        const struct vector dscale = of_sample(&plan->sample_totals[0], sample);
        const struct vector dshift = of_sample(&plan->sample_totals[1], sample);
        read_parameter(merge, &own_scale, 0, scale);
        for (int total = 0; total < TOTALS; total++) {
            add_chunks(worker, total, (struct range){sample * chunks, chunks});
            job->f64_kernels->widen(sums[total], 0,
                                    &(struct block){worker->totals.high[total],
                                                    job->schedule.totals_type, 1, count, 0,
                                                    dtype_size(job->schedule.totals_type)});
            for (int64_t i = 0; i < count; i++)
                terms[i] = (1 + scale[i]) * sums[total][i];
            job->f64_kernels->carry(high[total], low[total], terms, count);
        }
        for (int64_t i = 0; i < count; i++)
            terms[i] = weight[i] * sums[0][i] + bias[i] * sums[1][i];
        write_window(merge, &dscale, terms);
        write_window(merge, &dshift, sums[1]);
    }
    for (int total = 0; total < TOTALS; total++)
        write_window(merge, &plan->totals[total], high[total]);
}

void normkit_merge_totals(struct worker *worker, struct range window) {
    const struct job *job = worker->job;
    worker->totals.window = window;
    if (job->plan->modulated) {
        merge_modulated(worker);
        return;
    }
    for (int total = 0; total < total_count(job->plan); total++) {
        add_chunks(worker, total, (struct range){0, job->schedule.chunks});
        write_total(worker, total);
    }
}
