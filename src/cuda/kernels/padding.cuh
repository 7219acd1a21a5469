// Padding, in the full form: which of a thread's elements are valid, and how many a line has.
#pragma once

#include "records.cuh"
#include "tile.cuh"

namespace {

DEVICE int64_t read_integer(bool dense, const gpu_vector &v, int64_t index) {
    const bool wide = v.type == NORMKIT_I64;
    const char *from = v.data + (dense ? index * (wide ? 8 : 4) : offset_along(v.axes, index));
    return wide ? read_as<int64_t>(from) : read_as<int32_t>(from);
}

// Comparing an index with a length clamps the length.
template <typename Tile>
DEVICE bool is_within_length(const Tile &t, typename Tile::index line,
                             typename Tile::index position) {
    using index = std::make_unsigned_t<typename Tile::index>;
    const gpu_call &call = t.job.call;
    const auto own = static_cast<index>(position);
    const int64_t sample =
        sample_of(Tile::DENSE, t.job, line) + own / static_cast<index>(call.pixels);
    const index along =
        own / static_cast<index>(call.length_step) % static_cast<index>(call.longest);
    return static_cast<int64_t>(along) < read_integer(Tile::DENSE, call.lengths, sample);
}

template <typename Tile>
DEVICE bool is_valid(const Tile &t, typename Tile::index line, typename Tile::index position) {
    const gpu_tensor &mask = t.job.call.mask;
    const route &route = t.job.schedule.routes[MASK];
    if (!Tile::BY_POSITION && !mask.data)
        return is_within_length(t, line, position);
    if (!t.is_direct(MASK))
        return mask.data[offset_along(mask.lines, line) + offset_along(mask.positions, position)];
    return mask.data[line * route.lines.stride + jumps_at(route.lines, line) +
                     position * route.positions.stride + jumps_at(route.positions, position)];
}

template <typename Tile>
DEVICE void find_valid(Tile &t) {
    if constexpr (Tile::IS_FULL) {
        if (!has_padding(&t.job.call))
            return;
        t.valid = 0;
        ROLLED_FOR (int step = 0; step < Tile::STEPS && t.has(step); step++)
            UNROLLED_FOR (int lane = 0; lane < Tile::LANES; lane++)
                t.valid |= uint32_t{is_valid(t, t.line + lane % Tile::LINES,
                                             t.position_at(step) + lane % Tile::SPOTS)}
                           << (step * Tile::LANES + lane);
    }
}

template <typename Tile>
DEVICE void clear_padding(const Tile &t, typename Tile::packs &values) {
    if constexpr (Tile::IS_FULL)
        t.each_word(nothing{}, [&](int step, int word) {
            values[step].words[word] = t.if_valid(step, word, values[step].words[word]);
        });
}

// Of the thread's own line, in this chunk. Later kernels find it in the job's counts.
template <typename Tile>
DEVICE int count_valid(const Tile &t) {
    if (!Tile::IS_FULL || !t.job.counts)
        return t.count();
    t.share(real{0}); // for its barrier, since the sums use shared memory again
    const auto count = static_cast<int>(t.template sum<1>([&](int step, int lane, real *sums) {
                                             sums[0] += t.if_valid(step, lane, 1);
                                         }).at[0]);
    if (t.leads())
        t.job.counts[t.own_line() * t.job.schedule.chunks + t.chunk] = count;
    return count;
}

// How many values a statistic has, and what its sums are multiplied by.
struct population {
    double count, per_value;
};

DEVICE population population_of(const gpu_job &job, bool may_be_padded, double count) {
    const bool differs = may_be_padded && job.counts && !job.call.is_l2;
    return {count, differs ? 1 / fmax(count, 1.0) : job.schedule.per_value};
}

// For a block that merges.
DEVICE population merge_counts(const gpu_job &job) {
    double count[1] = {static_cast<double>(job.call.positions * job.call.members)};
    if (job.counts) {
        const int64_t entries = job.call.members * job.schedule.chunks;
        count[0] = 0;
        ROLLED_FOR (int64_t i = thread_rank(); i < entries; i += block_size())
            count[0] += job.counts[blockIdx.x * entries + i];
        sum_block(count);
    }
    return population_of(job, true, count[0]);
}

} // namespace
