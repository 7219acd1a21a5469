// Sums over a block's threads, in a fixed order. Every thread takes part and gets the result.
//
// A block's width is a power of two or a multiple of WARP, and its size is a multiple of WARP.
#pragma once

#include "elements.cuh"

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

// Adds the lanes whose numbers differ only in the bits from `first` up to `end`.
template <typename T, int N>
DEVICE void sum_lanes(T (&values)[N], unsigned first, unsigned end) {
    for (unsigned bit = first; bit < end; bit *= 2)
        UNROLLED_FOR (T &value : values)
            value += __shfl_xor_sync(ALL_LANES, value, static_cast<int>(bit));
}

template <typename T, int N>
DEVICE void sum_across(T (&values)[N]) {
    sum_lanes(values, 1, blockDim.x < WARP ? blockDim.x : unsigned{WARP});
    if (blockDim.x <= WARP)
        return;
    const unsigned warps = blockDim.x / WARP, lane = threadIdx.x % WARP;
    T *slots = shared_memory<T>() + threadIdx.y * warps * N;
    if (lane == 0)
        UNROLLED_FOR (int i = 0; i < N; i++)
            slots[threadIdx.x / WARP * N + i] = values[i];
    __syncthreads();
    UNROLLED_FOR (int i = 0; i < N; i++)
        values[i] = lane < warps ? slots[lane * N + i] : 0;
    __syncthreads();
    sum_lanes(values, 1, WARP);
}

// A sum down the block goes in two halves. Each layer of whole warps
// posts `sets` sets of N sums, and a thread collects the set that it needs.
DEVICE unsigned layer_size() { return blockDim.x > WARP ? blockDim.x : unsigned{WARP}; }
DEVICE unsigned layers() { return blockDim.x * blockDim.y / layer_size(); }

template <typename T, int N>
DEVICE void post_down(T (&values)[N], unsigned set, unsigned sets) {
    sum_lanes(values, blockDim.x, WARP);
    const unsigned layer = blockDim.x > WARP ? threadIdx.y : thread_rank() / WARP;
    T *slots = shared_memory<T>() + (layer * sets + set) * N * blockDim.x + threadIdx.x;
    if (blockDim.x > WARP || thread_rank() % WARP == threadIdx.x)
        UNROLLED_FOR (int i = 0; i < N; i++)
            slots[i * blockDim.x] = values[i];
}

template <typename T, int N>
DEVICE void collect_down(T (&values)[N], unsigned set, unsigned sets) {
    __syncthreads();
    const T *slots = shared_memory<T>() + set * N * blockDim.x + threadIdx.x;
    UNROLLED_FOR (int i = 0; i < N; i++)
        values[i] = slots[i * blockDim.x];
    ROLLED_FOR (unsigned layer = 1; layer < layers(); layer++)
        UNROLLED_FOR (int i = 0; i < N; i++)
            values[i] += slots[(layer * sets * N + i) * blockDim.x];
    __syncthreads();
}

template <typename T, int N>
DEVICE void sum_down(T (&values)[N]) {
    if (layers() == 1)
        return sum_lanes(values, blockDim.x, WARP);
    post_down(values, 0, 1);
    collect_down(values, 0, 1);
}

template <typename T, int N>
DEVICE void sum_block(T (&values)[N]) {
    sum_across(values);
    sum_down(values);
}

// Whether any thread says so, of the block or, if no barrier is due, of the warp.
DEVICE bool any_thread(bool says, bool of_block) {
    return of_block ? __syncthreads_or(says) : __any_sync(ALL_LANES, says);
}

} // namespace
