// What a BatchNorm across processes writes for each channel, apart from the passes over x.
#include "../sync.h"

#include "worker.h"

enum { WINDOW = 256 };

static void write_batch_total(const struct kernels *f64_kernels, const struct plan *plan, int total,
                              struct range channels) {
    double values[WINDOW];
    normkit_read_vector(f64_kernels, &plan->totals[total], channels, values);
    for (int64_t i = 0; i < channels.count; i++) {
        double sum;
        if (find_batch_total(plan, total, channels.first + i, &sum))
            values[i] = updated_total(plan, values[i], sum);
    }
    normkit_write_vector(f64_kernels, &plan->totals[total], channels, values);
}

void normkit_write_batch_totals(const struct kernels *f64_kernels, const struct plan *plan) {
    for (int total = 0; total < TOTALS; total++)
        for (int64_t first = 0; plan->totals[total].data && first < plan->parameters;
             first += WINDOW)
            write_batch_total(f64_kernels, plan, total,
                              (struct range){first, least(WINDOW, plan->parameters - first)});
}

void normkit_merge_parts(const struct plan *plan) {
    for (int64_t channel = 0; channel < plan->parameters; channel++)
        write_moments(&plan->moments_out, channel, merge_parts(&plan->moments, channel));
}
