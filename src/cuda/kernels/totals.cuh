// Sums over all samples: parameter gradients and running statistics. Partial sums are added in a
// fixed order, never with atomics.
#pragma once

#include "block.cuh"
#include "math/totals.h"
#include "vectors.cuh"

namespace {

DEVICE void write_total(bool dense, const gpu_call &call, const gpu_vector &result,
                        int64_t parameter, double sum, int64_t offset = 0) {
    if (!result.data)
        return;
    const bool overwrites = call.backward && !call.accumulates;
    const double before = overwrites ? 0 : read(dense, result, parameter, offset);
    const double after = overwrites      ? sum
                         : call.backward ? before + sum
                                         : updated_running(before, sum, call.momentum);
    write(dense, result, parameter, after, offset);
}

template <typename T>
DEVICE T &partial(const gpu_job &job, int64_t row, int total, int64_t parameter) {
    return static_cast<T *>(job.partials)[(row * TOTALS + total) * job.call.parameters + parameter];
}

// For parameters by line. A total with only one partial sum is finished at once.
DEVICE void put_line_totals(bool dense, const gpu_job &job, int64_t line, double first,
                            double second, int totals = TOTALS) {
    const int64_t sample = sample_of(dense, job, line), channel = channel_of(dense, job, line);
    ROLLED_FOR (int total = 0; total < totals; total++) {
        const double sum = total == 0 ? first : second;
        if (job.partials)
            partial<double>(job, sample, total, channel) = sum;
        else
            write_total(dense, job.call, job.call.totals[total], channel, sum);
    }
}

// Running statistics are read just before they are written, with all else waiting.
DEVICE void prefetch_running_statistics(const gpu_job &job, int64_t channel) {
    if (!job.partials)
        UNROLLED_FOR (int total = 0; total < TOTALS; total++)
            prefetch_element(job.call.totals[total], channel);
}

template <typename T>
DEVICE void tally_partials(const gpu_job &job, int64_t parameter, tally (&tallies)[TOTALS]) {
    constexpr int AT_ONCE = 32 / sizeof(T); // loads in flight
    const int64_t rows = job.schedule.partial_rows;
    ROLLED_FOR (int64_t first = threadIdx.y; first < rows; first += AT_ONCE * blockDim.y) {
        T sums[AT_ONCE][TOTALS];
        UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
            UNROLLED_FOR (int total = 0; total < TOTALS; total++) {
                const int64_t row = first + i * blockDim.y;
                sums[i][total] = row < rows && job.call.totals[total].data
                                     ? partial<T>(job, row, total, parameter)
                                     : 0;
            }
        UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
            UNROLLED_FOR (int total = 0; total < TOTALS; total++)
                tally_add(&tallies[total], sums[i][total], IS_F64);
    }
}

// With padding, a running statistic is the average of only those instances that have one. Returns
// how many have which, over a block's threads.
DEVICE array<double, TOTALS> count_instances(const gpu_job &job, bool has_channel,
                                             int64_t channel) {
    array<double, TOTALS> instances = {};
    const int64_t chunks = job.schedule.chunks;
    ROLLED_FOR (int64_t sample = threadIdx.y; has_channel && sample < job.schedule.partial_rows;
                sample += blockDim.y) {
        double count = 0;
        ROLLED_FOR (int64_t chunk = 0; chunk < chunks; chunk++)
            count += job.counts[(sample * job.call.parameters + channel) * chunks + chunk];
        UNROLLED_FOR (int total = 0; total < TOTALS; total++)
            instances.at[total] += has_enough(count, total, job.call.unbiased);
    }
    sum_down(instances.at);
    return instances;
}

template <bool DENSE>
__global__ void __launch_bounds__(MOST_THREADS)
    finish_totals(const __grid_constant__ arguments<DENSE> given) {
    const gpu_job &job = job_in(given);
    await_previous_kernel();
    const int64_t parameter = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    const bool has_parameter = parameter < job.call.parameters;
    tally tallies[TOTALS] = {};
    if (has_parameter && job.call.by_position)
        tally_partials<real>(job, parameter, tallies);
    else if (has_parameter)
        tally_partials<double>(job, parameter, tallies);
    double sums[TOTALS] = {tallies[0].sum, tallies[1].sum};
    sum_down(sums);
    int totals = TOTALS;
    if (job.counts && !job.call.backward) {
        const auto instances = count_instances(job, has_parameter, parameter);
        totals = (instances.at[0] > 0) + (instances.at[1] > 0);
        UNROLLED_FOR (int total = 0; total < TOTALS; total++)
            sums[total] *= static_cast<double>(job.schedule.partial_rows) / instances.at[total];
    }
    if (has_parameter && threadIdx.y == 0)
        ROLLED_FOR (int total = 0; total < totals; total++)
            write_total(DENSE, job.call, job.call.totals[total], parameter, take_first(sums));
}

// A sample's own sums of dy * normal and of dy give all four gradients.
template <bool DENSE>
__global__ void __launch_bounds__(MOST_THREADS)
    finish_modulated(const __grid_constant__ arguments<DENSE> given) {
    const gpu_job &job = job_in(given);
    await_previous_kernel();
    const gpu_call &call = job.call;
    const int64_t parameter = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    const int64_t samples = parameter < call.parameters ? call.samples : 0;
    const int64_t runs = job.schedule.runs_per_sample;
    const auto value_of = [&](const gpu_vector &v, real if_absent, int64_t offset = 0) {
        return v.data ? read<real>(DENSE, v, parameter, offset) : if_absent;
    };
    tally tallies[TOTALS] = {};
    for (int64_t sample = threadIdx.y; sample < samples; sample += blockDim.y) {
        tally own[TOTALS] = {};
        for (int64_t row = sample * runs; row < (sample + 1) * runs; row++)
            UNROLLED_FOR (int total = 0; total < TOTALS; total++)
                tally_add(&own[total], partial<real>(job, row, total, parameter), IS_F64);
        const double scale = 1.0 + value_of(call.scale.first, 0, sample * call.scale.stride);
        const double dscale = modulated_dscale(
            own[0].sum, own[1].sum, value_of(call.weight, 1) + static_cast<real>(call.zero_centred),
            value_of(call.bias, 0));
        UNROLLED_FOR (int total = 0; total < TOTALS; total++) {
            const sample_vectors &result = call.sample_totals[total];
            write_total(DENSE, call, result.first, parameter, total == 0 ? dscale : own[1].sum,
                        sample * result.stride);
            tally_add(&tallies[total], scale * own[total].sum, IS_F64);
        }
    }
    double sums[TOTALS] = {tallies[0].sum, tallies[1].sum};
    sum_down(sums);
    if (samples > 0 && threadIdx.y == 0)
        UNROLLED_FOR (int total = 0; total < TOTALS; total++)
            write_total(DENSE, call, call.totals[total], parameter, sums[total]);
}

DEVICE void fill(const gpu_vector &v, int64_t count, double value, int64_t offset = 0) {
    const int64_t threads = int64_t{gridDim.x} * blockDim.x;
    for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; v.data && i < count;
         i += threads)
        write(false, v, i, value, offset);
}

__global__ void __launch_bounds__(MOST_THREADS, 1)
    finish_empty(const __grid_constant__ job_with_axes given) {
    const gpu_call &call = given.job.call;
    await_previous_kernel();
    if (!call.backward) {
        fill(call.mean, call.statistics, 0);
        fill(call.rstd, call.statistics, call.floor > 0 ? 1 / call.floor : rsqrt(call.eps));
    } else if (!call.accumulates) {
        UNROLLED_FOR (int total = 0; total < TOTALS; total++) {
            const sample_vectors &by_sample = call.sample_totals[total];
            fill(call.totals[total], call.parameters, 0);
            for (int64_t sample = 0; by_sample.first.data && sample < call.samples; sample++)
                fill(by_sample.first, call.parameters, 0, sample * by_sample.stride);
        }
    }
}

} // namespace
