// What a BatchNorm across processes does for each channel, apart from the passes over x.
#pragma once

#include "backward.cuh"
#include "math/batch.h"

namespace {

DEVICE line_slopes slopes_of_batch(const gpu_call &call, int64_t channel, const factors &f,
                                   double count) {
    const double weight = call.weight.data ? read<real>(false, call.weight, channel) : 1;
    const double product = read_table(&call.gradient_sums, 0, 0, channel);
    const double g = read_table(&call.gradient_sums, 0, 1, channel);
    const real damping = damping_for(product, g, weight);
    // The weight goes into the share, since the sums might overflow if they met it first.
    const slopes s = make_slopes(product, g, 0, weight * damping / count);
    return {damping, f.offset, static_cast<real>(s.level), static_cast<real>(s.slope)};
}

__global__ void __launch_bounds__(MOST_THREADS)
    settle_batch(const __grid_constant__ job_with_axes given) {
    const gpu_job &job = given.job;
    await_previous_kernel();
    const gpu_call &call = job.call;
    const int64_t channel = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    if (channel >= call.parameters)
        return;
    if (call.moments_out.data) {
        write_moments(&call.moments_out, channel, merge_parts(&call.moments, channel));
        return;
    }
    const channel_moments m = read_moments(&call.moments, 0, channel);
    ROLLED_FOR (int total = 0; call.has_batch_totals && total < TOTALS; total++)
        if (call.backward || has_enough(m.count, total, call.unbiased))
            write_total(false, call, call.totals[total], channel,
                        call.backward ? read_table(&call.gradient_sums, 0, total, channel)
                                      : batch_statistic(m, total, call.unbiased));
    if (!job.factors)
        return;
    const factors f = given_factors(m.mean, rstd_of(m, call.eps), m.mean_low);
    static_cast<factors *>(job.factors)[channel] = f;
    if (call.gradient_sums.data)
        static_cast<line_slopes *>(job.slopes)[channel] =
            slopes_of_batch(call, channel, f, m.count);
}

} // namespace
