// The types that the kernels are compiled for, and access to elements of any type.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "../job.h"

#define DEVICE __device__ __forceinline__
#define RARE __device__ __noinline__
#define UNROLL _Pragma("unroll")

using stored = STORAGE;
constexpr bool IS_F64 = std::is_same_v<stored, double>;
using real = std::conditional_t<IS_F64, double, float>;

template <typename T>
constexpr normkit_dtype DTYPE = std::is_same_v<T, float>    ? NORMKIT_F32
                                : std::is_same_v<T, double> ? NORMKIT_F64
                                : std::is_same_v<T, __half> ? NORMKIT_F16
                                                            : NORMKIT_BF16;

template <typename T, int LANES>
struct alignas(LANES * sizeof(T) < PACK_BYTES ? LANES * sizeof(T) : PACK_BYTES) pack {
    T at[LANES];
};

// Through words, or the compiler would give each 16-bit element a load and a register.
template <typename Pack> static DEVICE Pack load(const void *from) {
    using bits = std::conditional_t<sizeof(Pack) == PACK_BYTES, uint4, Pack>;
    const bits value = *static_cast<const bits *>(from);
    Pack result;
    memcpy(static_cast<void *>(&result), &value, sizeof result);
    return result;
}

template <typename Pack> static DEVICE void store(void *to, const Pack &pack) {
    std::conditional_t<sizeof(Pack) == PACK_BYTES, uint4, Pack> value;
    memcpy(static_cast<void *>(&value), &pack, sizeof pack);
    *static_cast<decltype(value) *>(to) = value;
}

static DEVICE void prefetch(const void *address) {
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
#endif
}

// ---- Any type, at any address ----

static DEVICE bool is_aligned(const void *address, size_t bytes) {
    return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

template <typename T> static DEVICE T read_as(const char *from) {
    if (is_aligned(from, sizeof(T)))
        return load<T>(from);
    T value;
    memcpy(static_cast<void *>(&value), from, sizeof value);
    return value;
}

template <typename T> static DEVICE void write_as(char *to, T value) {
    if (is_aligned(to, sizeof(T)))
        store(to, value);
    else
        memcpy(to, &value, sizeof value);
}

static RARE double read_any(const char *base, normkit_dtype type, const axes &axes, int64_t index) {
    const char *from = base + axes_offset(&axes, index);
    return type == NORMKIT_F64   ? read_as<double>(from)
           : type == NORMKIT_F32 ? read_as<float>(from)
           : type == NORMKIT_F16 ? __half2float(read_as<__half>(from))
                                 : __bfloat162float(read_as<__nv_bfloat16>(from));
}

static RARE void write_any(char *base, normkit_dtype type, const axes &axes, int64_t index,
                           double value) {
    char *to = base + axes_offset(&axes, index);
    if (type == NORMKIT_F64)
        write_as(to, value);
    else if (type == NORMKIT_F32)
        write_as(to, static_cast<float>(value));
    else if (type == NORMKIT_F16)
        write_as(to, __double2half(value));
    else
        write_as(to, __double2bfloat16(value));
}

// ---- Vectors: quick if they are dense, and of the packs' type or the arithmetic's ----

template <typename T, int LANES = 1> static DEVICE bool is_dense(const vector &v) {
    return v.type == DTYPE<T> && v.axes.rank == 1 && v.axes.at[0].stride == sizeof(T) &&
           is_aligned(v.data, alignof(pack<T, LANES>));
}

template <typename Result> static DEVICE Result read(const vector &v, int64_t index) {
    if (is_dense<real>(v))
        return load<real>(v.data + index * sizeof(real));
    return static_cast<Result>(read_any(v.data, v.type, v.axes, index));
}

static DEVICE void write(const vector &v, int64_t index, double value) {
    if (is_dense<real>(v))
        store(v.data + index * sizeof(real), static_cast<real>(value));
    else
        write_any(v.data, v.type, v.axes, index, value);
}

template <int LANES>
static RARE pack<real, LANES> gather_parameters(const vector &v, int64_t first) {
    pack<real, LANES> values;
    UNROLL for (int i = 0; i < LANES; i++)
        values.at[i] = static_cast<real>(read_any(v.data, v.type, v.axes, first + i));
    return values;
}

// `first` is a multiple of LANES.
template <int LANES>
static DEVICE pack<real, LANES> read_parameters(const vector &v, int64_t first, real if_absent) {
    pack<real, LANES> values;
    if (!v.data) {
        UNROLL for (real &value : values.at)
            value = if_absent;
    } else if (is_dense<stored, LANES>(v)) {
        const auto narrow = load<pack<stored, LANES>>(v.data + first * sizeof(stored));
        UNROLL for (int i = 0; i < LANES; i++)
            values.at[i] = narrow.at[i];
    } else if (is_dense<real, LANES>(v)) {
        values = load<pack<real, LANES>>(v.data + first * sizeof(real));
    } else {
        values = gather_parameters<LANES>(v, first);
    }
    return values;
}
