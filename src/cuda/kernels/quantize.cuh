// The full form's last pass, for a quantized y.
#pragma once

#include "math/quantize.h"
#include "tile.cuh"

namespace {

// Sums over threads find the largest of these.
struct magnitude {
    int32_t bits;

    DEVICE magnitude(int32_t given = 0) : bits(given) {}
    DEVICE void operator+=(magnitude other) { bits = other.bits > bits ? other.bits : bits; }
};

DEVICE magnitude exchange(magnitude value, unsigned lanes) { return exchange(value.bits, lanes); }

template <int LANES>
DEVICE magnitude largest_in(const pack<LANES> &values) {
    magnitude largest;
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++)
        largest += magnitude_of(static_cast<float>(values[lane]));
    return largest;
}

// A pack lies within one block.
template <typename Tile>
DEVICE int64_t element_at(const Tile &t, int step) {
    return t.line * t.job.call.positions + t.position_at(step);
}

// A maximum is the same in any order.
template <typename Tile>
DEVICE void table_magnitudes(const Tile &t, typename Tile::packs &y) {
    ROLLED_FOR (int step = 0; t.has(step); step++)
        atomicMax(&t.job.largest[element_at(t, step) / t.job.call.block_size],
                  largest_in(take_first(y)).bits);
}

template <typename Tile>
DEVICE float find_row_scale(const Tile &t, const typename Tile::packs &y) {
    magnitude largest[1];
    UNROLLED_FOR (int step = 0; step < Tile::STEPS; step++)
        if (t.has(step))
            largest[0] += largest_in(y[step]);
    sum_across(largest);
    const float scale = scale_for(largest[0].bits, t.job.call.out.type);
    if (t.leads())
        write(Tile::DENSE, t.job.call.y_scales, t.line, scale);
    return scale;
}

template <typename Tile>
DEVICE float find_block_scale(const Tile &t, int step) {
    const gpu_call &call = t.job.call;
    const int64_t element = element_at(t, step),
                  block = t.job.schedule.one_scale ? 0 : element / call.block_size;
    if (!call.finds_scales)
        return read<float>(Tile::DENSE, call.y_scales, block);
    const float scale = scale_for(t.job.largest[block], call.out.type);
    if (element == block * call.block_size)
        write(Tile::DENSE, call.y_scales, block, scale);
    return scale;
}

template <typename Tile>
DEVICE void store_codes(const Tile &t, int step, const array<uint8_t, Tile::LANES> &codes) {
    const route &route = t.job.schedule.routes[OUT];
    if (t.is_direct(OUT))
        *reinterpret_cast<array<uint8_t, Tile::LANES> *>(
            t.job.call.out.data + t.line * route.lines.stride + jumps_at(route.lines, t.line) +
            t.position_at(step) * route.positions.stride +
            jumps_at(route.positions, t.position_at(step))) = codes;
    else
        UNROLLED_FOR (int lane = 0; lane < Tile::LANES; lane++)
            *t.locate(OUT, step).address(lane) = static_cast<char>(codes.at[lane]);
}

template <typename Tile>
DEVICE void quantize(const Tile &t, typename Tile::packs &y) {
    const gpu_job &job = t.job;
    if (job.largest && job.stage != APPLY)
        return table_magnitudes(t, y);
    const bool by_row = job.call.finds_scales && !job.largest;
    float multiplier = by_row ? multiplier_for(find_row_scale(t, y)) : 0;
    ROLLED_FOR (int step = 0; t.has(step); step++) {
        const auto values = take_first(y);
        if (!by_row)
            multiplier = multiplier_for(find_block_scale(t, step));
        array<uint8_t, Tile::LANES> codes;
        UNROLLED_FOR (int lane = 0; lane < Tile::LANES; lane++)
            codes.at[lane] = static_cast<uint8_t>(
                code_of(static_cast<float>(values[lane]) * multiplier, job.call.out.type));
        store_codes(t, step, codes);
    }
}

__global__ void __launch_bounds__(MOST_THREADS)
    clear_magnitudes(const __grid_constant__ gpu_job job) {
    await_previous_kernel();
    const int64_t blocks = job.call.lines * job.call.positions / job.call.block_size;
    for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < blocks;
         i += int64_t{gridDim.x} * blockDim.x)
        job.largest[i] = 0;
}

} // namespace
