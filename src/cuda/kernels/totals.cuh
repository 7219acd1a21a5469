// Sums over all samples: parameter gradients and running statistics. Partial sums are added in a
// fixed order, never with atomics.
#pragma once

#include "block.cuh"
#include "exact.h"
#include "memory.cuh"

namespace {

RARE void write_total(const plan &plan, int total, int64_t parameter, double sum) {
    const vector &result = plan.totals[total];
    if (!result.data)
        return;
    const bool overwrites = plan.backward && plan.totals_keep == 0;
    const double kept = overwrites ? 0 : plan.totals_keep * read(result, parameter);
    write(result, parameter, kept + plan.totals_gain * sum);
}

template <typename T>
DEVICE T &partial(const gpu_job &job, int64_t row, int total, int64_t parameter) {
    return static_cast<T *>(job.partials)[(row * TOTALS + total) * job.plan.parameters + parameter];
}

// A total with only one partial sum is finished at once.
template <typename T>
DEVICE void put_partial(const gpu_job &job, int64_t row, int total, int64_t parameter, T sum) {
    if (job.partials)
        partial<T>(job, row, total, parameter) = sum;
    else
        write_total(job.plan, total, parameter, sum);
}

// For parameters by line.
RARE void put_line_totals(const gpu_job &job, int64_t line, double first, double second) {
    const int64_t sample = line / job.plan.parameters, channel = line % job.plan.parameters;
    put_partial(job, sample, 0, channel, first);
    put_partial(job, sample, 1, channel, second);
}

__global__ void __launch_bounds__(MOST_THREADS) finish_totals(const __grid_constant__ gpu_job job) {
    const int64_t parameter = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    const int64_t rows = parameter < job.plan.parameters ? job.schedule.partial_rows : 0;
    tally tallies[TOTALS] = {};
    for (int64_t row = threadIdx.y; row < rows; row += blockDim.y)
        UNROLLED_FOR (int total = 0; total < TOTALS; total++)
            tally_add(&tallies[total],
                      job.plan.parameters_by_position ? partial<real>(job, row, total, parameter)
                                                      : partial<double>(job, row, total, parameter),
                      IS_F64);
    double sums[TOTALS] = {tallies[0].sum, tallies[1].sum};
    sum_down(sums);
    if (rows > 0 && threadIdx.y == 0)
        UNROLLED_FOR (int total = 0; total < TOTALS; total++)
            write_total(job.plan, total, parameter, sums[total]);
}

DEVICE void fill(const vector &v, int64_t count, double value) {
    const int64_t threads = int64_t{gridDim.x} * blockDim.x;
    for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; v.data && i < count;
         i += threads)
        write(v, i, value);
}

__global__ void __launch_bounds__(MOST_THREADS) finish_empty(const __grid_constant__ gpu_job job) {
    const plan &plan = job.plan;
    if (!plan.backward) {
        fill(plan.mean, plan.statistics, 0);
        fill(plan.rstd, plan.statistics, rsqrt(plan.eps));
    } else if (plan.totals_keep == 0) {
        fill(plan.totals[0], plan.parameters, 0);
        fill(plan.totals[1], plan.parameters, 0);
    }
}

} // namespace
