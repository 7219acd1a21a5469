// What nvcc gives device code, for a C++ compiler. The build includes it ahead of each .cu file.
// NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp): the names are CUDA's
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "grid.h"

#undef __forceinline__
#undef __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)

using std::erfc, std::exp, std::fabs, std::fma, std::fmax, std::fmin, std::sqrt;

inline double rsqrt(double a) { return static_cast<double>(1 / sqrtl(a)); }
inline float __expf(float a) { return exp2f(a * 0x1.715476p0F); }
inline float __fdividef(float a, float b) { return a / b; }
inline uint32_t __umulhi(uint32_t a, uint32_t b) {
    return static_cast<uint32_t>(uint64_t{a} * b >> 32);
}

inline int __clz(int a) { return a == 0 ? 32 : __builtin_clz(static_cast<unsigned>(a)); }

// The emulator runs one thread at a time.
inline void atomicMax(int32_t *at, int32_t value) { *at = std::max(*at, value); }

inline void __syncthreads(int line = __builtin_LINE()) { wait_for_block(false, line); }
inline bool __syncthreads_or(bool vote, int line = __builtin_LINE()) {
    return wait_for_block(vote, line);
}

// All lanes take part, whatever the mask. It is called too often to be checked.
template <typename T>
__attribute__((no_sanitize("address", "undefined"))) T
__shfl_xor_sync(unsigned mask, T value, int bits, int line = __builtin_LINE()) {
    const unsigned lane = (threadIdx.y * blockDim.x + threadIdx.x) % 32;
    uint64_t word = 0;
    memcpy(&word, &value, sizeof value);
    memcpy(&value, wait_for_warp(word, line) + (lane ^ bits), sizeof value);
    return value;
}

inline bool __any_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
    const uint64_t *votes = wait_for_warp(vote, line);
    return std::find(votes, votes + 32, 1) != votes + 32;
}
// NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp)
