// The loops that bring data into the form that the others take: a copy, or a sum with a residual.
#include "lanes.h"

enum { COPY_AHEAD = 2048 };

INLINE void copy_vector(bool widens, char *stored, char *packed, int n) {
    prefetch(L1, stored, COPY_AHEAD);
    if (widens)
        vec_store(REAL_TYPE, packed, load(stored, n), n);
    else
        vec_store(STORAGE, stored, load_reals(packed, 0, n), n);
}

INLINE void copy_rows(bool widens, struct block block, char *packed, int64_t pitch) {
    for (int64_t row = 0; row < block.rows;
         row++, block.data += block.row_stride, packed += pitch) {
        int64_t at = 0;
        for (; at + VEC_LANES <= block.columns; at += VEC_LANES)
            copy_vector(widens, block.data + at * ELEMENT, packed + at * (int64_t)sizeof(real),
                        VEC_LANES);
        if (at < block.columns)
            copy_vector(widens, block.data + at * ELEMENT, packed + at * (int64_t)sizeof(real),
                        (int)block.columns & (VEC_LANES - 1));
    }
}

static NOINLINE void transpose(reg regs[REG_LANES]) {
    UNROLLED_FOR (int half = REG_LANES / 2; half > 0; half /= 2)
        UNROLLED_FOR (int i = 0; i < REG_LANES; i++)
            if (!(i & half)) {
                const reg crossed = reg_cross(regs[i], regs[i + half], half);
                regs[i] = reg_blend(regs[i], crossed, half);
                regs[i + half] = reg_blend(crossed, regs[i + half], half);
            }
}

// For a block whose adjacent elements run down its columns.
INLINE void copy_transposed(bool widens, struct block block, char *packed, int64_t pitch) {
    reg regs[REG_LANES] = {0};
    for (int64_t column = 0; column < block.columns; column += REG_LANES)
        for (int64_t row = 0; row < block.rows; row += REG_LANES) {
            const int rows = (int)least(REG_LANES, block.rows - row);
            const int columns = (int)least(REG_LANES, block.columns - column);
            char *stored = block.data + row * ELEMENT + column * block.column_stride;
            char *reals = packed + row * pitch + column * (int64_t)sizeof(real);
            for (int i = 0; i < (widens ? columns : rows); i++)
                regs[i] = widens
                              ? vec_load_first(STORAGE, stored + i * block.column_stride, rows).lo
                              : vec_load_first(REAL_TYPE, reals + i * pitch, columns).lo;
            transpose(regs);
            for (int i = 0; i < (widens ? rows : columns); i++) {
                const vec value = {regs[i], regs[i]};
                if (widens)
                    vec_store_first(REAL_TYPE, reals + i * pitch, value, columns);
                else
                    vec_store_first(STORAGE, stored + i * block.column_stride, value, rows);
            }
        }
}

// One of the block's two strides must be that of adjacent elements.
static void widen(const struct block *block, char *packed, int64_t pitch) {
    if (block->column_stride == ELEMENT)
        copy_rows(true, *block, packed, pitch);
    else
        copy_transposed(true, *block, packed, pitch);
}

static void narrow(const struct block *block, char *packed, int64_t pitch) {
    if (block->column_stride == ELEMENT)
        copy_rows(false, *block, packed, pitch);
    else
        copy_transposed(false, *block, packed, pitch);
}

// ---- A residual ----

// `type` is that of all but x.
INLINE void add_vector(normkit_dtype type, const struct addition *job, int64_t row, int64_t column,
                       int n) {
    const int64_t offset = column * dtype_size(type);
    const char *x = address(job->x, row, column);
    const char *residual = job->residual.data + row * job->residual.stride + offset;
    char *out = job->sum.data + row * job->sum.stride + offset;
    vec sum = vec_add(load(x, n), vec_load(type, residual, n));
    if (type == REAL_TYPE && UNLIKELY(job->round_to))
        sum = round_lanes(job->round_to, sum);
    vec_store(type, out, sum, n);
    if (n < VEC_LANES)
        return;
    const bool streams = job->streamed.data;
    if (streams)
        vec_store_all(type, job->streamed.data + row * job->streamed.stride + offset, sum, true);
    prefetch(L2, x, job->x.ahead);
    UNROLLED_FOR (int64_t byte = 0; byte < VEC_LANES * dtype_size(type); byte += CACHE_LINE) {
        fetch_to_l2((uintptr_t)residual + (uintptr_t)(job->residual.ahead + byte));
        if (!streams)
            fetch_to_l1((uintptr_t)out + (uintptr_t)(COPY_AHEAD + byte));
    }
}

INLINE void add_rows(normkit_dtype type, struct addition job) {
    const int64_t whole = job.columns & -VEC_LANES;
    for (int64_t row = 0; row < job.rows; row++) {
        for (int64_t column = 0; column < whole; column += VEC_LANES)
            add_vector(type, &job, row, column, VEC_LANES);
        if (whole < job.columns)
            add_vector(type, &job, row, whole, (int)job.columns & (VEC_LANES - 1));
    }
}

static void add(const struct addition *job) {
    if (IS_NARROW && job->wide) // NOLINT(bugprone-branch-clone): the types differ if so
        add_rows(REAL_TYPE, *job);
    else
        add_rows(STORAGE, *job);
}

static void fence(void) { simd_fence(); }

const struct copy_loops LOOPS_NAME(copy, VARIANT) = {add, widen, narrow, fence};
