// Parameters, statistics and totals. Where the host has found all of a job's vectors `dense`, that
// is aligned and without gaps, a kernel goes straight to an element.
#pragma once

#include "memory.cuh"

namespace {

template <typename T, int N = 1>
DEVICE bool is_dense(const gpu_vector &v, int64_t offset = 0) {
    return v.type == DTYPE<T> && v.axes.rank == 1 && list_of(&v.axes)->stride == sizeof(T) &&
           is_aligned<array<T, N>>(v.data + offset);
}

// `offset` is the distance in bytes to a sample's own vector.
template <typename T>
DEVICE T &element(const gpu_vector &v, int64_t index, int64_t offset = 0) {
    return reinterpret_cast<T *>(v.data + offset)[index];
}

template <typename To = double>
DEVICE To read(bool dense, const gpu_vector &v, int64_t index, int64_t offset = 0) {
    if (dense ? v.type == DTYPE<real> : is_dense<real>(v, offset))
        return static_cast<To>(element<real>(v, index, offset));
    if (!dense)
        return static_cast<To>(read_any(v.data + offset + offset_along(v.axes, index), v.type));
    if (v.type == NORMKIT_F64)
        return static_cast<To>(element<double>(v, index, offset));
    return widen(v.type, element<uint16_t>(v, index, offset));
}

DEVICE void write(bool dense, const gpu_vector &v, int64_t index, double value,
                  int64_t offset = 0) {
    if (dense ? v.type == DTYPE<real> : is_dense<real>(v, offset))
        element<real>(v, index, offset) = static_cast<real>(value);
    else if (!dense)
        write_any(v.data + offset + offset_along(v.axes, index), v.type, value);
    else if (v.type == NORMKIT_BF16)
        element<__nv_bfloat16>(v, index, offset) = __double2bfloat16(value);
    else if (v.type == NORMKIT_F16)
        element<__half>(v, index, offset) = __double2half(value);
    else
        element<double>(v, index, offset) = value;
}

DEVICE void prefetch_element(const gpu_vector &v, int64_t index) {
    if (v.data)
        prefetch_near(v.data + index * (v.type == NORMKIT_F64 ? 8 : v.type == NORMKIT_F32 ? 4 : 2));
}

// ---- Parameters by line ----

DEVICE int64_t sample_of(bool dense, const gpu_job &job, int64_t line) {
    return dense ? divide(static_cast<uint32_t>(line), job.schedule.by_parameters)
                 : line / job.call.parameters;
}

DEVICE int64_t channel_of(bool dense, const gpu_job &job, int64_t line) {
    const int64_t channel = line - sample_of(dense, job, line) * job.call.parameters;
    return dense ? static_cast<uint32_t>(channel) : channel;
}

// ---- Parameters by position: `first` is a multiple of N ----

template <int N>
DEVICE array<real, N> read_dense(const char *data, int64_t offset, normkit_dtype type,
                                 int64_t first, real if_absent) {
    array<real, N> values;
    if (IS_HALF && type != DTYPE<real>) {
        auto narrow = pack<N>::filled(if_absent);
        if (data)
            narrow = pack<N>::load(data + offset + first * sizeof(stored));
        UNROLLED_FOR (int i = 0; i < N; i++)
            values.at[i] = narrow[i];
        return values;
    }
    UNROLLED_FOR (real &value : values.at)
        value = if_absent;
    if (data && type == DTYPE<real>) {
        values = *reinterpret_cast<const array<real, N> *>(data + offset + first * sizeof(real));
    } else if constexpr (std::is_same_v<stored, float>) {
        if (data) {
            fetch_halves(data + offset + first * 2, values);
            widen_halves(type, values);
        }
    }
    return values;
}

template <int N>
DEVICE array<real, N> read_strided(const gpu_vector &v, int64_t offset, int64_t first,
                                   real if_absent) {
    if (!v.data || (IS_HALF && is_dense<stored, N>(v, offset)) || is_dense<real, N>(v, offset))
        return read_dense<N>(v.data, offset, IS_HALF && v.data ? v.type : DTYPE<real>, first,
                             if_absent);
    array<real, N> values = {};
    fill_slowly(values.at, [&](int i) {
        return scattered{v.data + offset, v.type, v.axes, first}.read(i);
    });
    return values;
}

} // namespace
