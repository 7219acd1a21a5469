// Access to elements of any type, at any address.
#pragma once

#include "elements.cuh"

namespace {

template <typename T>
constexpr normkit_dtype DTYPE = std::is_same_v<T, float>    ? NORMKIT_F32
                                : std::is_same_v<T, double> ? NORMKIT_F64
                                : std::is_same_v<T, __half> ? NORMKIT_F16
                                                            : NORMKIT_BF16;

DEVICE void prefetch(const void *address) {
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
#endif
}

template <typename T>
DEVICE bool is_aligned(const void *address) {
    return reinterpret_cast<uintptr_t>(address) % alignof(T) == 0;
}

template <typename T>
DEVICE T read_as(const char *from) {
    if (is_aligned<T>(from))
        return *reinterpret_cast<const T *>(from);
    T value;
    memcpy(static_cast<void *>(&value), from, sizeof value);
    return value;
}

template <typename T>
DEVICE void write_as(char *to, T value) {
    if (is_aligned<T>(to))
        *reinterpret_cast<T *>(to) = value;
    else
        memcpy(to, &value, sizeof value);
}

// As axes_offset, in the fewest registers: every kernel that might call it must set them aside.
RARE int64_t offset_along(const axes &axes, uint64_t index) {
    int64_t offset = 0;
    auto *axis = axes.at;
    ROLLED_FOR (; axis < axes.at + axes.rank - 1; axis++) {
        const uint64_t rest = index / axis->extent;
        offset += static_cast<int64_t>(index - rest * axis->extent) * axis->stride;
        index = rest;
    }
    return offset + static_cast<int64_t>(index) * axis->stride;
}

RARE double read_any(const char *from, normkit_dtype type) {
    return type == NORMKIT_F64   ? read_as<double>(from)
           : type == NORMKIT_F32 ? read_as<float>(from)
           : type == NORMKIT_F16 ? __half2float(read_as<__half>(from))
                                 : __bfloat162float(read_as<__nv_bfloat16>(from));
}

RARE void write_any(char *to, normkit_dtype type, double value) {
    if (type == NORMKIT_F64)
        write_as(to, value);
    else if (type == NORMKIT_F32)
        write_as(to, static_cast<float>(value));
    else if (type == NORMKIT_F16)
        write_as(to, __double2half(value));
    else
        write_as(to, __double2bfloat16(value));
}

// Lets a loop go through an array without being unrolled, and yet leaves the array in registers.
template <typename T, int N>
DEVICE T take_first(T (&values)[N]) {
    const T first = values[0];
    UNROLLED_FOR (int i = 1; i < N; i++)
        values[i - 1] = values[i];
    return first;
}

template <typename T, int N, typename Value>
DEVICE void fill_slowly(T (&values)[N], Value value) {
    ROLLED_FOR (int i = 0; i < N; i++) {
        take_first(values);
        values[N - 1] = value(i);
    }
}

// ---- A pack of f32 that lies in memory as 16-bit elements ----

template <int LANES>
DEVICE pack<LANES> load_halves(normkit_dtype type, const char *from) {
    const auto halves = *reinterpret_cast<const array<uint16_t, LANES> *>(from);
    pack<LANES> values;
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++)
        values.words[lane] = type == NORMKIT_F16
                                 ? __half2float(reinterpret<__half>(halves.at[lane]))
                                 : reinterpret<float>(uint32_t{halves.at[lane]} << 16);
    return values;
}

template <int LANES>
DEVICE void store_halves(normkit_dtype type, char *to, const pack<LANES> &values) {
    array<uint16_t, LANES> halves;
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++)
        halves.at[lane] = type == NORMKIT_F16
                              ? reinterpret<uint16_t>(__float2half(values[lane]))
                              : reinterpret<uint16_t>(__float2bfloat16(values[lane]));
    *reinterpret_cast<array<uint16_t, LANES> *>(to) = halves;
}

// Where a pack's elements lie, if not side by side.
struct scattered {
    char *base;
    normkit_dtype type;
    const axes &across;
    int64_t first;

    DEVICE char *address(int lane) const { return base + offset_along(across, first + lane); }
    DEVICE real read(int lane) const { return static_cast<real>(read_any(address(lane), type)); }

    template <int LANES>
    DEVICE pack<LANES> gather() const {
        pack<LANES> values = {}, one;
        fill_slowly(values.words, [&](int word) {
            one.set_word(0, [&](int lane) { return read(word * one.PER_WORD + lane); });
            return one.words[0];
        });
        return values;
    }

    template <int LANES>
    DEVICE void scatter(pack<LANES> values) const {
        ROLLED_FOR (int first_lane = 0; first_lane < LANES; first_lane += values.PER_WORD) {
            UNROLLED_FOR (int lane = 0; lane < values.PER_WORD; lane++)
                write_any(address(first_lane + lane), type, values[lane]);
            take_first(values.words);
        }
    }
};

// ---- Vectors: quick if they are dense, and of the packs' type or the arithmetic's ----

template <typename T, int N = 1>
DEVICE bool is_dense(const vector &v, int64_t offset = 0) {
    return v.type == DTYPE<T> && v.axes.rank == 1 && v.axes.at[0].stride == sizeof(T) &&
           is_aligned<array<T, N>>(v.data + offset);
}

// `offset` is the distance in bytes to a sample's own vector.
DEVICE double read(const vector &v, int64_t index, int64_t offset = 0) {
    return is_dense<real>(v, offset)
               ? reinterpret_cast<const real *>(v.data + offset)[index]
               : read_any(v.data + offset + offset_along(v.axes, index), v.type);
}

DEVICE void write(const vector &v, int64_t index, double value, int64_t offset = 0) {
    if (is_dense<real>(v, offset))
        reinterpret_cast<real *>(v.data + offset)[index] = static_cast<real>(value);
    else
        write_any(v.data + offset + offset_along(v.axes, index), v.type, value);
}

// For parameters by line.
DEVICE int64_t channel_of(const plan &plan, int64_t line) { return line % plan.parameters; }

// `first` is a multiple of N.
template <int N>
DEVICE array<real, N> read_parameters(const vector &v, int64_t first, real if_absent,
                                      int64_t offset = 0) {
    array<real, N> values;
    UNROLLED_FOR (real &value : values.at)
        value = if_absent;
    if (!v.data)
        return values;
    if (IS_HALF && is_dense<stored, N>(v, offset)) {
        const auto narrow = pack<N>::load(v.data + offset + first * sizeof(stored));
        UNROLLED_FOR (int i = 0; i < N; i++)
            values.at[i] = narrow[i];
    } else if (is_dense<real, N>(v, offset)) {
        values = *reinterpret_cast<const array<real, N> *>(v.data + offset + first * sizeof(real));
    } else {
        fill_slowly(values.at, [&](int i) {
            return scattered{v.data + offset, v.type, v.axes, first}.read(i);
        });
    }
    return values;
}

} // namespace
