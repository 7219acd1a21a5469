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
DEVICE bool is_dense(const vector &v) {
    return v.type == DTYPE<T> && v.axes.rank == 1 && v.axes.at[0].stride == sizeof(T) &&
           is_aligned<array<T, N>>(v.data);
}

DEVICE double read(const vector &v, int64_t index) {
    return is_dense<real>(v) ? reinterpret_cast<const real *>(v.data)[index]
                             : read_any(v.data + offset_along(v.axes, index), v.type);
}

DEVICE void write(const vector &v, int64_t index, double value) {
    if (is_dense<real>(v))
        reinterpret_cast<real *>(v.data)[index] = static_cast<real>(value);
    else
        write_any(v.data + offset_along(v.axes, index), v.type, value);
}

// For parameters by line.
DEVICE int64_t channel_of(const plan &plan, int64_t line) { return line % plan.parameters; }

// `first` is a multiple of N.
template <int N>
DEVICE array<real, N> read_parameters(const vector &v, int64_t first, real if_absent) {
    array<real, N> values;
    UNROLLED_FOR (real &value : values.at)
        value = if_absent;
    if (!v.data)
        return values;
    if (IS_HALF && is_dense<stored, N>(v)) {
        const auto narrow = pack<N>::load(v.data + first * sizeof(stored));
        UNROLLED_FOR (int i = 0; i < N; i++)
            values.at[i] = narrow[i];
    } else if (is_dense<real, N>(v)) {
        values = *reinterpret_cast<const array<real, N> *>(v.data + first * sizeof(real));
    } else {
        fill_slowly(values.at, [&](int i) {
            return scattered{v.data, v.type, v.axes, first}.read(i);
        });
    }
    return values;
}

} // namespace
