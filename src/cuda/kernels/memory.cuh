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

DEVICE void prefetch_near(const void *address) {
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.global.L1 [%0];" : : "l"(address));
#endif
}

// Keeps the compiler from working an address out anew for each use that lies behind a branch.
DEVICE char *pinned(char *address) {
#ifdef __CUDA_ARCH__
    asm volatile("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
#endif
    return address;
}

DEVICE uint32_t divide(uint32_t n, const divisor &by) {
    return (__umulhi(n, by.magic) + n) >> by.shift;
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
RARE int64_t offset_along(const gpu_axes &axes, uint64_t index) {
    int64_t offset = 0;
    auto *axis = list_of(&axes);
    ROLLED_FOR (auto *last = axis + axes.rank - 1; axis < last; axis++) {
        // A 64-bit division takes more of them than estimates that never overshoot.
        uint64_t rest = 0;
        ROLLED_FOR (const auto extent = static_cast<uint64_t>(axis->extent); index >= extent;) {
            const float estimate =
                __fdividef(static_cast<float>(index), static_cast<float>(extent)) * 0x1.fffep-1F;
            const auto times = static_cast<uint64_t>(fmaxf(estimate, 1));
            rest += times;
            index -= times * extent;
        }
        offset += static_cast<int64_t>(index) * axis->stride;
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

// `use` is compiled for each, so that it need not choose for every element.
template <typename Use>
DEVICE void with_half_type(normkit_dtype type, Use use) {
    if (type == NORMKIT_F16)
        use(NORMKIT_F16);
    else
        use(NORMKIT_BF16);
}

DEVICE float widen(normkit_dtype type, uint16_t half) {
    return type == NORMKIT_F16 ? __half2float(reinterpret<__half>(half))
                               : reinterpret<float>(uint32_t{half} << 16);
}

// Leaves them in the pack's first bytes, so that no load has to wait for the one before it.
template <typename Pack>
DEVICE void fetch_halves(const char *from, Pack &to) {
    const auto halves = *reinterpret_cast<const array<uint16_t, sizeof to / 4> *>(from);
    memcpy(static_cast<void *>(&to), &halves, sizeof halves);
}

template <typename Pack>
DEVICE void widen_halves(normkit_dtype type, Pack &values) {
    const auto halves = reinterpret<array<uint16_t, sizeof values / 2>>(values);
    array<float, sizeof values / 4> wide;
    UNROLLED_FOR (unsigned lane = 0; lane < sizeof values / 4; lane++)
        wide.at[lane] = widen(type, halves.at[lane]);
    values = reinterpret<Pack>(wide);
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
    const gpu_axes &across;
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

} // namespace
