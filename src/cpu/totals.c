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

static void start_total(struct worker *worker, int total, char *high) {
    const size_t bytes =
        (size_t)(worker->totals.window.count * dtype_size(worker->job->schedule.totals_type));
    worker->totals.high[total] = memset(high, 0, bytes);
    memset(worker->totals.low[total], 0, bytes);
}

void normkit_open_totals(struct worker *worker, int64_t chunk, struct range window) {
    const struct job *job = worker->job;
    worker->totals.window = window;
    for (int total = 0; total < total_count(job->plan); total++)
        start_total(worker, total,
                    job->schedule.chunks > 1 ? partial_total(job, chunk, total, window.first)
                                             : worker->totals.own_high[total]);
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
    if (!plan->backward || plan->totals_keep != 0) {
        normkit_read_vector(kernels, result, window, before);
        if (plan->backward)
            kernels->carry(sums, before, NULL, window.count);
        for (int64_t i = 0; !plan->backward && i < window.count; i++)
            ((double *)sums)[i] =
                plan->totals_keep * ((double *)before)[i] + plan->totals_gain * ((double *)sums)[i];
    }
    normkit_write_vector(kernels, result, window, sums);
}

void normkit_close_totals(struct worker *worker) {
    for (int total = 0; total < total_count(worker->job->plan); total++) {
        normkit_add_to_total(worker, total, worker->totals.window, NULL);
        if (worker->job->schedule.chunks == 1)
            write_total(worker, total);
    }
}

void normkit_merge_totals(struct worker *worker, struct range window) {
    const struct job *job = worker->job;
    worker->totals.window = window;
    for (int total = 0; total < total_count(job->plan); total++) {
        start_total(worker, total, worker->totals.own_high[total]);
        for (int64_t chunk = 0; chunk < job->schedule.chunks; chunk++)
            normkit_add_to_total(worker, total, window,
                                 partial_total(job, chunk, total, window.first));
        write_total(worker, total);
    }
}
