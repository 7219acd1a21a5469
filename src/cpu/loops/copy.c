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

INLINE void copy_row(bool widens, char *stored, char *packed, int64_t count) {
    int64_t at = 0;
    for (; at + VEC_LANES <= count; at += VEC_LANES)
        copy_vector(widens, stored + at * ELEMENT, packed + at * (int64_t)sizeof(real), VEC_LANES);
    if (at < count)
        copy_vector(widens, stored + at * ELEMENT, packed + at * (int64_t)sizeof(real),
                    (int)count & (VEC_LANES - 1));
}

// ---- Short rows, for which partial vectors would be slow ----

INLINE void move_pieces(struct matrix from, struct matrix to, int64_t rows, size_t piece,
                        size_t last) {
    ROLLED_FOR (; rows > 0; rows--, from.data += from.stride, to.data += to.stride) {
        memcpy(to.data, from.data, piece);
        if (last > 0)
            memcpy(to.data + last, from.data + last, piece);
    }
}

// Each goes as one piece, or as two that overlap.
INLINE void move_rows_of(struct matrix from, struct matrix to, int64_t rows, size_t bytes,
                         size_t piece) {
    if (bytes == piece)
        move_pieces(from, to, rows, piece, 0);
    else
        move_pieces(from, to, rows, piece, bytes - piece);
}

enum { SHORT_ROW = 64 / sizeof(real) };

static NOINLINE void move_short_rows(struct matrix from, struct matrix to, int64_t rows,
                                     size_t bytes) {
    if (bytes >= 32)
        move_rows_of(from, to, rows, bytes, 32);
    else if (bytes >= 16)
        move_rows_of(from, to, rows, bytes, 16);
    else if (bytes >= 8)
        move_rows_of(from, to, rows, bytes, 8);
    else
        move_rows_of(from, to, rows, bytes, 4);
}

// Narrow elements are brought together, and converted as whole vectors.
INLINE void copy_short_rows(bool widens, struct block block, struct matrix wide) {
    enum { ROWS = 32 };
    const int64_t bytes = block.columns * ELEMENT, reals = block.columns * (int64_t)sizeof(real);
    struct matrix stored = {block.data, block.row_stride, 0};
    if (!IS_NARROW) {
        move_short_rows(widens ? stored : wide, widens ? wide : stored, block.rows, (size_t)bytes);
        return;
    }
    char narrow_room[ROWS * SHORT_ROW * ELEMENT], wide_room[ROWS * SHORT_ROW * sizeof(real)];
    const struct matrix narrows = {narrow_room, bytes, 0}, wides = {wide_room, reals, 0};
    for (int64_t left = block.rows; left > 0; left -= ROWS) {
        const int64_t rows = least(left, ROWS);
        move_short_rows(widens ? stored : wide, widens ? narrows : wides, rows,
                        (size_t)(widens ? bytes : reals));
        copy_row(widens, narrow_room, wide_room, rows * block.columns);
        move_short_rows(widens ? wides : narrows, widens ? wide : stored, rows,
                        (size_t)(widens ? reals : bytes));
        stored.data += rows * stored.stride;
        wide.data += rows * wide.stride;
    }
}

// ---- Rows ----

INLINE void copy_rows(bool widens, struct block block, char *packed, int64_t pitch) {
    if (block.rows > 4 && block.columns > 1 && block.columns < SHORT_ROW) {
        copy_short_rows(widens, block, (struct matrix){packed, pitch, 0});
        return;
    }
    for (int64_t row = 0; row < block.rows; row++, block.data += block.row_stride, packed += pitch)
        copy_row(widens, block.data, packed, block.columns);
}

// ---- Transposed ----

// A square of reals, with a register for each row.
static NOINLINE void transpose(const char *from, int64_t from_stride, char *to, int64_t to_stride) {
    reg regs[REG_LANES];
    UNROLLED_FOR (int i = 0; i < REG_LANES; i++)
        memcpy(&regs[i], from + i * from_stride, sizeof(reg));
    UNROLLED_FOR (int half = REG_LANES / 2; half > 0; half /= 2)
        UNROLLED_FOR (int i = 0; i < REG_LANES; i++)
            if (!(i & half)) {
                const reg crossed = reg_cross(regs[i], regs[i + half], half);
                regs[i] = reg_blend(regs[i], crossed, half);
                regs[i + half] = reg_blend(crossed, regs[i + half], half);
            }
    UNROLLED_FOR (int i = 0; i < REG_LANES; i++)
        memcpy(to + i * to_stride, &regs[i], sizeof(reg));
}

// Up to two squares, one above the other, of a block whose adjacent elements run down its columns.
struct squares {
    char *stored, *packed;
    int64_t stride, pitch; // between the columns of the one, and the rows of the other
    int rows, columns;
    bool overruns; // a stored column may be read and written as a whole vector
};

// The side that is not a whole square of reals goes by way of these.
struct room {
    vec columns[REG_LANES];
    reg rows[REG_LANES];
};

INLINE void move_columns(bool widens, const struct squares *s, struct room *room) {
    const int lanes = s->overruns ? VEC_LANES : s->rows;
    ROLLED_FOR (int i = 0; i < s->columns; i++)
        if (widens)
            room->columns[i] = load(s->stored + i * s->stride, lanes);
        else
            vec_store(STORAGE, s->stored + i * s->stride, room->columns[i], lanes);
}

INLINE void move_rows(bool widens, const struct squares *s, int first, struct room *room) {
    const int rows = (int)least(s->rows - first, REG_LANES);
    ROLLED_FOR (int i = 0; i < rows; i++) {
        char *packed = s->packed + (first + i) * s->pitch, *own = (char *)&room->rows[i];
        if (s->columns == REG_LANES)
            memcpy(widens ? packed : own, widens ? own : packed, sizeof(reg));
        else if (widens)
            vec_store_first(REAL_TYPE, packed, (vec){room->rows[i], room->rows[i]}, s->columns);
        else
            room->rows[i] = vec_load_first(REAL_TYPE, packed, s->columns).lo;
    }
}

// The lower square goes first, so that what it writes too much is overwritten.
INLINE void copy_squares(bool widens, const struct squares *s, struct room *room) {
    const bool whole_columns =
        !IS_NARROW && s->columns == REG_LANES && (s->overruns || s->rows == VEC_LANES);
    const int64_t stride = whole_columns ? s->stride : (int64_t)sizeof(vec);
    if (widens && !whole_columns)
        move_columns(true, s, room);
    for (int first = s->rows > REG_LANES ? REG_LANES : 0; first >= 0; first -= REG_LANES) {
        const bool whole_rows = s->columns == REG_LANES && s->rows - first >= REG_LANES;
        char *columns =
            (whole_columns ? s->stored : (char *)room->columns) + first * (int)sizeof(real);
        char *rows = whole_rows ? s->packed + first * s->pitch : (char *)room->rows;
        const int64_t pitch = whole_rows ? s->pitch : (int64_t)sizeof(reg);
        if (widens)
            transpose(columns, stride, rows, pitch);
        if (!whole_rows)
            move_rows(widens, s, first, room);
        if (!widens)
            transpose(rows, pitch, columns, stride);
    }
    if (!widens && !whole_columns)
        move_columns(false, s, room);
}

// Short columns that lie back to back still move as whole vectors, but for the last few. What one
// writes too much, the next overwrites.
INLINE void copy_transposed(bool widens, struct block block, char *packed, int64_t pitch) {
    const bool may_overrun = block.rows < VEC_LANES && block.column_stride == block.rows * ELEMENT;
    struct room room;
    memset(&room, 0, sizeof room);
    for (int64_t column = 0; column < block.columns; column += REG_LANES)
        for (int64_t row = 0; row < block.rows; row += VEC_LANES) {
            const int rows = (int)least(VEC_LANES, block.rows - row);
            char *reals = packed + row * pitch + column * (int64_t)sizeof(real);
            const struct squares squares = {
                block.data + row * ELEMENT + column * block.column_stride,
                reals,
                block.column_stride,
                pitch,
                rows,
                (int)least(REG_LANES, block.columns - column),
                may_overrun && (block.columns - column - REG_LANES) * rows >= VEC_LANES};
            copy_squares(widens, &squares, &room);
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
    const bool drops = UNLIKELY(job->kept.data);
    const vec given = vec_load(type == REAL_TYPE ? STORAGE : type, x, n);
    const vec addend = drops && job->lacks_residual ? vec_splat(0) : vec_load(type, residual, n);
    vec sum = drops ? where_valid(job->kept, type, row, column,
                                  vec_fma(given, vec_splat((real)job->gain), addend), addend)
                    : vec_add(given, addend);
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
        add_rows(quickest_type(), *job);
}

static void fence(void) { simd_fence(); }

const struct copy_loops LOOPS_NAME(copy, VARIANT) = {WITH_FUSIONS ? add : NULL, widen, narrow,
                                                     fence};
