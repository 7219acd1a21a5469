// The type that the kernels are compiled for, and packs of it in registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "../job.h"

#define DEVICE __device__ __forceinline__
#define RARE __device__ __noinline__

namespace {

using stored = STORAGE;
constexpr bool IS_F64 = std::is_same_v<stored, double>, IS_HALF = sizeof(stored) == 2;
using real = std::conditional_t<IS_F64, double, float>;
__host__ __device__ constexpr real f64_or_f32(double for_f64, float for_f32) {
    return static_cast<real>(IS_F64 ? for_f64 : for_f32);
}

template <typename T, int N>
struct alignas(N % 2 == 1 ? sizeof(T) : std::min<size_t>(N * sizeof(T), PACK_BYTES)) array {
    T at[N];
};

template <typename To, typename From>
DEVICE To reinterpret(const From &from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(static_cast<void *>(&to), static_cast<const void *>(&from), sizeof to);
    return to;
}

// Adjacent elements. 16-bit ones stay two to a register, and are widened at each use.
template <int LANES>
struct pack {
    static constexpr int PER_WORD = IS_HALF && LANES > 1 ? 2 : 1, WORDS = LANES / PER_WORD;
    using word = std::conditional_t<IS_HALF, uint32_t, stored>;
    using in_memory =
        std::conditional_t<(LANES > 1), uint4, std::conditional_t<IS_HALF, uint16_t, stored>>;
    word words[WORDS];

    static DEVICE pack load(const void *from) {
        const in_memory bits = *static_cast<const in_memory *>(from);
        if constexpr (LANES > 1)
            return reinterpret<pack>(bits);
        else
            return {{bits}};
    }

    // With 1 or a zero. Unlike a conversion, this takes no instruction.
    static DEVICE pack filled(real value) {
        constexpr uint32_t ONE = std::is_same_v<stored, __half> ? 0x3c00 : 0x3f80;
        const uint32_t half =
            value == 1 ? ONE : reinterpret<uint32_t>(static_cast<float>(value)) >> 16;
        pack values;
        UNROLLED_FOR (word &bits : values.words)
            bits = IS_HALF ? static_cast<word>(half << 16 | half) : static_cast<word>(value);
        return values;
    }

    DEVICE void store(void *to) const {
        if constexpr (LANES > 1)
            *static_cast<in_memory *>(to) = reinterpret<in_memory>(*this);
        else
            *static_cast<in_memory *>(to) = static_cast<in_memory>(words[0]);
    }

    DEVICE real operator[](int lane) const {
        if constexpr (!IS_HALF)
            return words[lane];
        const auto bits = static_cast<uint32_t>(words[lane / PER_WORD]);
        const bool high = lane % PER_WORD == 1;
        if constexpr (std::is_same_v<stored, __half>)
            return reinterpret<__half>(static_cast<uint16_t>(high ? bits >> 16 : bits));
        return reinterpret<float>(high ? bits & 0xffff0000 : bits << 16);
    }

    // Rounds `value(lane)` into the lanes of one word.
    template <typename Value>
    DEVICE void set_word(int index, Value value) {
        const real low = value(index * PER_WORD);
        if constexpr (!IS_HALF) {
            words[index] = low;
        } else {
            const real high = PER_WORD == 2 ? value(index * PER_WORD + 1) : 0;
            words[index] = std::is_same_v<stored, __half>
                               ? reinterpret<word>(__floats2half2_rn(low, high))
                               : reinterpret<word>(__floats2bfloat162_rn(low, high));
        }
    }

    // Keeps the compiler from saving widened elements for the next pass, in twice the registers.
    DEVICE void forget_uses() {
#ifdef __CUDA_ARCH__
        if constexpr (IS_HALF)
            UNROLLED_FOR (word &bits : words)
                asm volatile("" : "+r"(reinterpret_cast<uint32_t &>(bits)));
#endif
    }
};

} // namespace
