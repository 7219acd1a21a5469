// The terms of the sums, for one vector of elements.
//
// No lane takes more than 32 addends before its sum joins a longer one, so the error does not grow
// with the length. The order of additions depends only on that length: never on the width of a
// register, or on the tile's other lines.
#ifndef NORMKIT_TERMS_H
#define NORMKIT_TERMS_H

#include "lanes.h"

// Every sum is of left * right, of left, or of right.
struct sides {
    vec left, right;
};

// All but the pointers are constants in a specialized loop.
struct sum_job {
    struct tile *tile; // the loop's own copy
    unsigned form;
    enum terms terms;
    bool specialized, prefetches;
    const char *weight;      // the tile's, before a row's offset
    struct writing *writing; // what usual_rows.c does beside the sums
};

// The file that includes this defines these. The sides are of n elements of one row, and 0 in the
// other lanes.
INLINE void start_row(struct sum_job job, int64_t row);
INLINE struct sides sides_at(struct sum_job job, int64_t row, int64_t column, int n);

INLINE vec load_scaled(const struct tile *tile, unsigned form, int64_t row, int64_t column, int n) {
    const vec x = load(address(tile->x, row, column), n);
    return form & EXTREME ? vec_mul(x, fetch(tile, form, PRESCALE, row, column, n)) : x;
}

// Whether the loop is small enough to be worth several copies.
INLINE bool is_small(struct sum_job job) {
    return job.specialized && !activates(job.form) && !(job.form & MASKED);
}

INLINE void prefetch_inputs(struct sum_job job, int64_t row, int64_t column, int64_t x_ahead,
                            int64_t dy_ahead) {
    prefetch(L1, address(job.tile->x, row, column), x_ahead);
    if (job.terms >= PROJECTIONS)
        prefetch(L1, address(job.tile->dy, row, column), dy_ahead);
}

#define FOR_EACH_SUM(sum) UNROLLED_FOR (int sum = 0; sum < SUM_FIELDS; sum++)

INLINE reg add_term(reg total, int sum, reg left, reg right) {
    return sum == 0 ? reg_fma(left, right, total) : reg_add(total, sum == 1 ? left : right);
}

#endif
