// A merging block's way through the records of its statistic: lines run down, and chunks across.
#pragma once

#include "block.cuh"
#include "math/exact.h"

namespace {

template <typename Record>
DEVICE Record &record_at(const gpu_job &job, int64_t line, int64_t chunk) {
    static_assert(sizeof(Record) == ENTRY_REALS * sizeof(real));
    return static_cast<Record *>(job.records)[line * job.schedule.chunks + chunk];
}

DEVICE int64_t first_member(const gpu_job &job) { return blockIdx.x * job.call.members; }

// Adds the `terms(record, line, chunk)` of this thread's chunks of a line.
template <typename Record, int N, typename Terms>
DEVICE void tally_line(const gpu_job &job, int64_t line, tally (&tallies)[N], Terms terms) {
    const auto chunks = static_cast<unsigned>(job.schedule.chunks);
    _Pragma("unroll 2") for (unsigned chunk = threadIdx.x; chunk < chunks; chunk += blockDim.x) {
        const Record record = record_at<Record>(job, line, chunk);
        const array<double, N> values = terms(record, line, chunk);
        UNROLLED_FOR (int i = 0; i < N; i++)
            tally_add(&tallies[i], values.at[i], IS_F64);
    }
}

template <typename Record, int N, typename Terms>
DEVICE void sum_records(const gpu_job &job, double (&sums)[N], Terms terms) {
    tally tallies[N] = {};
    ROLLED_FOR (int64_t member = threadIdx.y; member < job.call.members; member += blockDim.y)
        tally_line<Record>(job, first_member(job) + member, tallies, terms);
    UNROLLED_FOR (int i = 0; i < N; i++)
        sums[i] = tallies[i].sum;
    sum_block(sums);
}

// Gives every line of the statistic the same entry.
template <typename Entry>
DEVICE void put_for_lines(const gpu_job &job, void *entries, const Entry &entry) {
    ROLLED_FOR (int64_t member = thread_rank(); member < job.call.members; member += block_size())
        static_cast<Entry *>(entries)[first_member(job) + member] = entry;
}

} // namespace
