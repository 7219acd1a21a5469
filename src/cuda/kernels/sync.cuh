// What a BatchNorm across processes does for each channel, apart from the passes over x.
#pragma once

#include "backward.cuh"
#include "sync.h"

namespace {

DEVICE slopes slopes_of_batch(const plan &plan, int64_t channel, const factors &f, double count) {
    const double weight = plan.weight.data ? read<real>(false, plan.weight, channel) : 1;
    const double product = read_table(&plan.gradient_sums, 0, 0, channel);
    const double g = read_table(&plan.gradient_sums, 0, 1, channel);
    const bool fits = (fabs(product) + fabs(g)) * fmax(fabs(weight), 1.0) <= LARGEST_SUM;
    const real damping = fits ? 1 : DAMPING;
    const double factor = -weight * damping / count;
    return {damping, f.offset, static_cast<real>(g * factor), static_cast<real>(product * factor)};
}

__global__ void __launch_bounds__(MOST_THREADS) settle_batch(const __grid_constant__ gpu_job job) {
    const plan &plan = job.plan;
    const int64_t channel = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    if (channel >= plan.parameters)
        return;
    if (plan.moments_out.data) {
        write_moments(&plan.moments_out, channel, merge_parts(&plan.moments, channel));
        return;
    }
    ROLLED_FOR (int total = 0; total < TOTALS && has_batch_totals(&plan); total++) {
        double sum = 0;
        if (find_batch_total(&plan, total, channel, &sum))
            write_total(false, plan, plan.totals[total], channel, sum);
    }
    if (!job.factors)
        return;
    const channel_moments m = read_moments(&plan.moments, 0, channel);
    const factors f = given_factors(m.mean, rstd_of(m, plan.eps), m.mean_low);
    static_cast<factors *>(job.factors)[channel] = f;
    if (plan.gradient_sums.data)
        static_cast<slopes *>(job.slopes)[channel] = slopes_of_batch(plan, channel, f, m.count);
}

} // namespace
