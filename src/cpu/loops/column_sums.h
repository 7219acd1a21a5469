// Sums down a tile's columns.
#include "terms.h"

// More rows at once would outrun the hardware's prefetchers, and evict each other where they lie a
// power of two apart.
enum { STRIP_ROWS = 4 };

struct pending {
    _Alignas(64) real at[SUM_FIELDS][WIDEST_SUM];
};

INLINE void add_row(struct sum_job job, vec strip[SUM_FIELDS], int64_t row, int64_t column, int n) {
    prefetch_inputs(job, row, column, job.tile->x.ahead,
                    job.terms >= PROJECTIONS ? job.tile->dy.ahead : 0);
    const struct sides p = sides_at(job, row, column, n);
    FOR_EACH_SUM (sum) {
        strip[sum].lo = add_term(strip[sum].lo, sum, p.left.lo, p.right.lo);
        strip[sum].hi = add_term(strip[sum].hi, sum, p.left.hi, p.right.hi);
    }
}

// Adds rows [row, end) of n columns. They are STRIP_ROWS if it `unrolls`.
INLINE void add_strip(struct sum_job job, struct pending *pending, int64_t row, int64_t end,
                      int64_t column, int n, bool unrolls) {
    vec strip[SUM_FIELDS] = {vec_splat(-(real)0), vec_splat(-(real)0), vec_splat(-(real)0)};
    if (unrolls) {
        UNROLLED_FOR (int i = 0; i < STRIP_ROWS; i++)
            add_row(job, strip, row + i, column, n);
    } else {
        ROLLED_FOR (; row < end; row++)
            add_row(job, strip, row, column, n);
    }
    FOR_EACH_SUM (sum)
        if (sum < count_sums(job.form, job.terms)) {
            real *at = pending->at[sum] + column;
            vec_store_all(REAL_TYPE, at, vec_add(vec_load_all(REAL_TYPE, at), strip[sum]), false);
        }
}

static NOINLINE void clear_columns(struct pending *pending, int fields, int64_t columns) {
    for (int sum = 0; sum < fields; sum++)
        memset(pending->at[sum], 0, (size_t)round_up(columns, VEC_LANES) * sizeof(real));
}

static NOINLINE void carry_columns(const struct pending *pending, int fields, int64_t columns,
                                   struct records sums, bool first) {
    for (int sum = 0; sum < fields; sum++)
        carry(sums, sum, pending->at[sum], columns, first);
}

INLINE void sum_columns(struct sum_job job, struct records sums, bool first) {
    const int64_t rows = job.tile->rows, columns = job.tile->columns;
    const int fields = count_sums(job.form, job.terms);
    struct pending pending;
    for (int64_t row = 0; row < rows; first = false) {
        clear_columns(&pending, fields, columns);
        for (const int64_t last = least(row + ROWS_PER_CARRY, rows); row < last;
             row += STRIP_ROWS) {
            const int64_t end = least(row + STRIP_ROWS, last);
            int64_t column = 0;
            for (; is_small(job) && end - row == STRIP_ROWS && column + VEC_LANES <= columns;
                 column += VEC_LANES)
                add_strip(job, &pending, row, end, column, VEC_LANES, true);
            for (; column + VEC_LANES <= columns; column += VEC_LANES)
                add_strip(job, &pending, row, end, column, VEC_LANES, false);
            if (column < columns)
                add_strip(job, &pending, row, end, column, (int)columns & (VEC_LANES - 1), false);
        }
        carry_columns(&pending, fields, columns, sums, first);
    }
}
