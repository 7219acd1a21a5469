// Copies between strided blocks of any type and packed `real` rows.
#ifndef NORMKIT_CONVERT_H
#define NORMKIT_CONVERT_H

#include "lanes.h"

struct conversion {
    normkit_dtype type;
    bool widens;
    struct block block;
    real *packed;
    int64_t pitch;
};

INLINE char *block_at(struct conversion job, int64_t row, int64_t column) {
    return job.block.data + row * job.block.row_stride + column * job.block.column_stride;
}

INLINE void convert_vector(struct conversion job, char *stored, real *packed, int n) {
    prefetch(L1, (struct variant){.type = job.type}, stored, NEAR_AHEAD);
    if (job.widens)
        vec_store(REAL_TYPE, packed, vec_load(job.type, stored, n), n);
    else
        vec_store(job.type, stored, vec_load(REAL_TYPE, packed, n), n);
}

INLINE void convert_rows(struct conversion job) {
    const int64_t columns = job.block.columns;
    job.block.column_stride = dtype_size(job.type);
    for (int64_t row = 0; row < job.block.rows; row++) {
        real *packed = job.packed + row * job.pitch;
        int64_t at = 0;
        for (; at + VEC_LANES <= columns; at += VEC_LANES)
            convert_vector(job, block_at(job, row, at), packed + at, VEC_LANES);
        if (at < columns)
            convert_vector(job, block_at(job, row, at), packed + at, (int)(columns % VEC_LANES));
    }
}

INLINE void transpose(reg regs[REG_LANES]) {
#pragma GCC unroll 4
    for (int round = 1; round < REG_LANES; round *= 2) {
        reg dealt[REG_LANES];
#pragma GCC unroll 8
        for (int i = 0; i < REG_LANES / 2; i++) {
            dealt[i] = reg_evens(regs[2 * i], regs[2 * i + 1]);
            dealt[i + REG_LANES / 2] = reg_odds(regs[2 * i], regs[2 * i + 1]);
        }
        memcpy(regs, dealt, sizeof dealt);
    }
}

// For a block whose adjacent elements run down its columns.
INLINE void convert_transposed(struct conversion job) {
    for (int64_t column = 0; column < job.block.columns; column += REG_LANES)
        for (int64_t row = 0; row < job.block.rows; row += REG_LANES) {
            const int rows = (int)least(REG_LANES, job.block.rows - row);
            const int columns = (int)least(REG_LANES, job.block.columns - column);
            real *packed = job.packed + row * job.pitch + column;
            reg regs[REG_LANES];
#pragma GCC unroll 16
            for (int i = 0; i < REG_LANES; i++)
                if (i >= (job.widens ? columns : rows))
                    regs[i] = reg_splat(0);
                else if (job.widens)
                    regs[i] = vec_load_first(job.type, block_at(job, row, column + i), rows).lo;
                else
                    regs[i] = vec_load_first(REAL_TYPE, packed + i * job.pitch, columns).lo;
            transpose(regs);
            for (int i = 0; i < (job.widens ? rows : columns); i++)
                if (job.widens)
                    vec_store_first(REAL_TYPE, packed + i * job.pitch, (vec){regs[i], regs[i]},
                                    columns);
                else
                    vec_store_first(job.type, block_at(job, row, column + i),
                                    (vec){regs[i], regs[i]}, rows);
        }
}

INLINE void convert_elements(struct conversion job, int64_t column_stride) {
    job.block.column_stride = column_stride;
    for (int64_t row = 0; row < job.block.rows; row++) {
        real *restrict packed = job.packed + row * job.pitch;
        for (int64_t at = 0; at < job.block.columns; at++)
            if (job.widens)
                packed[at] = element_load(job.type, block_at(job, row, at));
            else
                element_store(job.type, block_at(job, row, at), packed[at]);
    }
}

INLINE void convert_typed(normkit_dtype type, struct conversion job) {
    const bool lanes_load_it = (type == NORMKIT_F64) == SIMD_F64;
    const int64_t size = dtype_size(type);
    job.type = type;
    if (job.block.column_stride == size && lanes_load_it)
        convert_rows(job);
    else if (job.block.column_stride == size)
        convert_elements(job, size);
    else if (job.block.column_stride == 0 && job.widens)
        convert_elements(job, 0);
    else if (job.block.row_stride == size && job.block.rows > 1 && lanes_load_it)
        convert_transposed(job);
    else
        convert_elements(job, job.block.column_stride);
}

INLINE void convert(struct conversion job) {
    if (job.type == NORMKIT_F32)
        convert_typed(NORMKIT_F32, job);
    else if (job.type == NORMKIT_BF16)
        convert_typed(NORMKIT_BF16, job);
    else if (job.type == NORMKIT_F16)
        convert_typed(NORMKIT_F16, job);
    else
        convert_typed(NORMKIT_F64, job);
}

static void widen(void *to, int64_t pitch, const struct block *from) {
    convert((struct conversion){from->type, true, *from, to, pitch});
}

static void narrow(const struct block *to, const void *from, int64_t pitch) {
    convert((struct conversion){to->type, false, *to, (real *)from, pitch});
}

static void spread(void *to, const void *from, int64_t count, int64_t copies) {
    for (int64_t i = 0; i < count; i++) {
        const reg value = reg_splat(((const real *)from)[i]);
        for (int64_t at = 0; at < copies; at += REG_LANES)
            memcpy((real *)to + i * copies + at, &value, sizeof value);
    }
}

#endif
