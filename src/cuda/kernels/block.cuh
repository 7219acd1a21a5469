// Sums over a block's threads, in a fixed order. Every thread takes part and gets the result.
//
// A block's width is a power of two or a multiple of WARP, and its size is a multiple of WARP.
#pragma once

#include "memory.cuh"

constexpr unsigned ALL_LANES = 0xffffffff;

template <typename T> static DEVICE T *shared_memory() {
#ifdef __CUDACC__
    extern __shared__ uint4 dynamic_shared_memory[];
#endif
    return reinterpret_cast<T *>(dynamic_shared_memory);
}

static DEVICE unsigned thread_rank() { return threadIdx.y * blockDim.x + threadIdx.x; }

// Adds the lanes whose numbers differ only in the bits from `first` up to `end`.
template <typename T, int N>
static DEVICE void sum_lanes(T (&values)[N], unsigned first, unsigned end) {
    for (unsigned bit = first; bit < end; bit *= 2)
        UNROLL for (T &value : values)
            value += __shfl_xor_sync(ALL_LANES, value, static_cast<int>(bit));
}

template <typename T, int N> static DEVICE void sum_across(T (&values)[N]) {
    sum_lanes(values, 1, blockDim.x < WARP ? blockDim.x : unsigned{WARP});
    if (blockDim.x <= WARP)
        return;
    const unsigned warps = blockDim.x / WARP, lane = threadIdx.x % WARP;
    T *slots = shared_memory<T>() + threadIdx.y * warps * N;
    if (lane == 0)
        UNROLL for (int i = 0; i < N; i++)
            slots[threadIdx.x / WARP * N + i] = values[i];
    __syncthreads();
    UNROLL for (int i = 0; i < N; i++)
        values[i] = lane < warps ? slots[lane * N + i] : 0;
    __syncthreads();
    sum_lanes(values, 1, WARP);
}

template <typename T, int N> static DEVICE void sum_down(T (&values)[N]) {
    sum_lanes(values, blockDim.x, WARP);
    const unsigned layer_size = blockDim.x > WARP ? blockDim.x : unsigned{WARP};
    const unsigned layers = blockDim.x * blockDim.y / layer_size;
    if (layers == 1)
        return;
    T *slots = shared_memory<T>() + threadIdx.x;
    if (thread_rank() % layer_size == threadIdx.x)
        UNROLL for (int i = 0; i < N; i++)
            slots[(thread_rank() / layer_size * N + i) * blockDim.x] = values[i];
    __syncthreads();
    UNROLL for (int i = 0; i < N; i++)
        values[i] = slots[i * blockDim.x];
    for (unsigned layer = 1; layer < layers; layer++)
        UNROLL for (int i = 0; i < N; i++)
            values[i] += slots[(layer * N + i) * blockDim.x];
    __syncthreads();
}

template <typename T, int N> static DEVICE void sum_block(T (&values)[N]) {
    sum_across(values);
    sum_down(values);
}

// Whether any thread that shares a sum with this one says so. A block of at most a warp's width has
// all its columns in every warp, and needs no barrier for that.
static DEVICE bool any_thread(bool says) {
    return blockDim.x > WARP ? __syncthreads_or(says) : __any_sync(ALL_LANES, says);
}
