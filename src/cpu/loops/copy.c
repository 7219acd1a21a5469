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

// A square of a block whose adjacent elements run down its columns, or two squares, one above the
// other.
struct squares {
    char *stored, *packed;
    int64_t stride, pitch; // between the columns of the one, and the rows of the other
    int rows, columns;
    int lanes; // of each stored column that may be touched: its rows, or more that belong to later
               // columns
};

// Moves the rows of one square, from `first` on, between the registers and the packed copy.
INLINE void move_packed(bool widens, const struct squares *s, int first, reg regs[REG_LANES]) {
    char *at = s->packed + first * s->pitch;
    const int rows = (int)least(s->rows - first, REG_LANES);
    if (s->columns < REG_LANES) {
        ROLLED_FOR (int i = 0; i < rows; i++, at += s->pitch)
            if (widens)
                vec_store_first(REAL_TYPE, at, (vec){regs[i], regs[i]}, s->columns);
            else
                regs[i] = vec_load_first(REAL_TYPE, at, s->columns).lo;
        return;
    }
    UNROLLED_FOR (int i = 0; i < REG_LANES; i++, at += s->pitch)
        if (i < rows)
            memcpy(widens ? at : (char *)&regs[i], widens ? (char *)&regs[i] : at, sizeof(reg));
}

INLINE void move_stored(bool widens, const struct squares *s, int lanes, reg upper[REG_LANES],
                        reg lower[REG_LANES]) {
    char *at = s->stored;
    ROLLED_FOR (int i = 0; i < s->columns; i++, at += s->stride)
        if (widens) {
            const vec value = load(at, lanes);
            upper[i] = value.lo;
            lower[i] = value.hi;
        } else {
            vec_store(STORAGE, at, (vec){upper[i], lower[i]}, lanes);
        }
}

INLINE void copy_squares(bool widens, const struct squares *s, reg regs[2][REG_LANES]) {
    for (int half = 0; !widens && half * REG_LANES < s->rows; half++) {
        move_packed(false, s, half * REG_LANES, regs[half]);
        transpose(regs[half]);
    }
    if (s->lanes == VEC_LANES)
        move_stored(widens, s, VEC_LANES, regs[0], regs[1]);
    else
        move_stored(widens, s, s->lanes & (VEC_LANES - 1), regs[0], regs[1]);
    for (int half = 0; widens && half * REG_LANES < s->rows; half++) {
        transpose(regs[half]);
        move_packed(true, s, half * REG_LANES, regs[half]);
    }
}

// Short columns that lie back to back still move as whole vectors, but for the last few. What one
// writes too much, the next overwrites.
INLINE void copy_transposed(bool widens, struct block block, char *packed, int64_t pitch) {
    const bool may_overrun = block.rows < VEC_LANES && block.column_stride == block.rows * ELEMENT;
    reg regs[2][REG_LANES] = {0};
    for (int64_t column = 0; column < block.columns; column += REG_LANES)
        for (int64_t row = 0; row < block.rows; row += VEC_LANES) {
            const int rows = (int)least(VEC_LANES, block.rows - row);
            const bool overruns =
                may_overrun && (block.columns - column - REG_LANES) * rows >= VEC_LANES;
            const struct squares squares = {block.data + row * ELEMENT +
                                                column * block.column_stride,
                                            packed + row * pitch + column * (int64_t)sizeof(real),
                                            block.column_stride,
                                            pitch,
                                            rows,
                                            (int)least(REG_LANES, block.columns - column),
                                            overruns ? VEC_LANES : rows};
            copy_squares(widens, &squares, regs);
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
