// Sums over a block's threads, in a fixed order. Every thread takes part and gets the result.
//
// A block's width is a power of two or a multiple of WARP, and its size is a multiple of WARP.
#pragma once

#include "launch.cuh"

namespace {

constexpr unsigned ALL_LANES = 0xffffffff;

template <typename T>
DEVICE T *shared_memory() {
#ifdef __CUDACC__
    extern __shared__ uint4 dynamic_shared_memory[];
#endif
    return reinterpret_cast<T *>(dynamic_shared_memory);
}

DEVICE unsigned thread_rank() { return threadIdx.y * blockDim.x + threadIdx.x; }
DEVICE unsigned block_size() { return blockDim.x * blockDim.y; }

template <typename T>
DEVICE T exchange(T value, unsigned lanes) {
    return __shfl_xor_sync(ALL_LANES, value, static_cast<int>(lanes));
}

// Adds the lanes whose numbers differ only in the bits from `first` up to `end`.
template <typename T, int N>
DEVICE void sum_lanes(T (&values)[N], unsigned first, unsigned end) {
    UNROLLED_FOR (unsigned bit = 1; bit < WARP; bit *= 2) {
        if (bit >= end)
            break;
        if (bit >= first)
            UNROLLED_FOR (T &value : values)
                value += exchange(value, bit);
    }
}

// Over `warps` neighbouring warps, each of which has added its lanes.
template <typename T, int N>
DEVICE void sum_warps(T (&values)[N], unsigned first_warp, unsigned warps) {
    T *slots = shared_memory<T>();
    if (thread_rank() % WARP == 0)
        UNROLLED_FOR (int i = 0; i < N; i++)
            slots[thread_rank() / WARP * N + i] = values[i];
    __syncthreads();
    const unsigned warp = thread_rank() & (ALL_LANES >> __clz(static_cast<int>(warps - 1)));
    UNROLLED_FOR (int i = 0; i < N; i++)
        values[i] = warp < warps ? slots[(first_warp + warp) * N + i] : T{};
    __syncthreads();
    sum_lanes(values, 1, warps);
}

template <typename T, int N>
DEVICE void sum_across(T (&values)[N]) {
    if (blockDim.x < WARP)
        return sum_lanes(values, 1, blockDim.x);
    sum_lanes(values, 1, WARP);
    if (blockDim.x > WARP)
        sum_warps(values, threadIdx.y * (blockDim.x / WARP), blockDim.x / WARP);
}

template <typename T, int N>
DEVICE void sum_block(T (&values)[N]) {
    sum_lanes(values, 1, WARP);
    if (block_size() > WARP)
        sum_warps(values, 0, block_size() / WARP);
}

// Over the threads whose ranks are `width` apart; `column` is the least of those ranks.
template <typename T, int N>
DEVICE void sum_down(T (&values)[N], unsigned width = blockDim.x, unsigned column = threadIdx.x) {
    sum_lanes(values, width, WARP);
    const unsigned layer = width > WARP ? width : unsigned{WARP};
    if (layer == block_size())
        return;
    T *slots = shared_memory<T>();
    UNROLLED_FOR (int i = 0; i < N; i++)
        slots[i * block_size() + thread_rank()] = values[i];
    __syncthreads();
    UNROLLED_FOR (int i = 0; i < N; i++)
        values[i] = slots[i * block_size() + column];
    ROLLED_FOR (unsigned rank = column + layer; rank < block_size(); rank += layer)
        UNROLLED_FOR (int i = 0; i < N; i++)
            values[i] += slots[i * block_size() + rank];
    __syncthreads();
}

// Where each thread has sums for LANES columns, it posts them lane by lane. It then collects the
// totals of one: lane threadIdx.y % LANES. The posts lie after the slots of `sum_down`, and a
// barrier must come before they are used again.
template <int LANES, typename T, int N>
DEVICE T &post_at(int term, unsigned lane, unsigned rank) {
    return shared_memory<T>()[N * MOST_THREADS + (term * LANES + lane) * POSTS_PER_LANE + rank];
}

template <int LANES, typename T, int N>
DEVICE void post_lane(const T (&values)[N], unsigned lane) {
    UNROLLED_FOR (int i = 0; i < N; i++)
        post_at<LANES, T, N>(i, lane, thread_rank()) = values[i];
}

template <int LANES, typename T, int N>
DEVICE void collect_lane(T (&values)[N]) {
    __syncthreads();
    const unsigned lane = threadIdx.y % LANES, first = thread_rank() - lane * blockDim.x;
    UNROLLED_FOR (int i = 0; i < N; i++) {
        T terms[LANES];
        UNROLLED_FOR (int row = 0; row < LANES; row++)
            terms[row] = post_at<LANES, T, N>(i, lane, first + row * blockDim.x);
        UNROLLED_FOR (int half = LANES / 2; half > 0; half /= 2)
            UNROLLED_FOR (int row = 0; row < half; row++)
                terms[row] += terms[row + half];
        values[i] = terms[0];
    }
    sum_down(values, LANES * blockDim.x, lane * blockDim.x + threadIdx.x);
}

// Whether any thread says so, of the block or, if no barrier is due, of the warp.
DEVICE bool any_thread(bool says, bool of_block) {
    return of_block ? __syncthreads_or(says) : __any_sync(ALL_LANES, says);
}

} // namespace
