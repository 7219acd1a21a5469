#ifndef NORMKIT_CARRY_H
#define NORMKIT_CARRY_H

#include "cpu/simd/vec.h"
#include "loops.h"
#include "math/exact.h"

// Moves sums in the arithmetic type to a field of doubles, before their error can grow. Adding 0
// to the first hides the sign of a zero, which depends on how many idle lanes a register has.
INLINE void carry(struct records sums, int which, const real *values, int64_t count, bool first) {
    double *high = field(sums, which), *low = SIMD_F64 ? field(sums, LOW_PART(which)) : NULL;
    if (first) {
        VECTORIZED_FOR (int64_t i = 0; i < count; i++) {
            high[i] = values[i] + 0;
            if (SIMD_F64)
                low[i] = 0;
        }
        return;
    }
    VECTORIZED_FOR (int64_t i = 0; i < count; i++)
        high[i] =
            SIMD_F64 ? add_exactly(high[i], values[i] + low[i], &low[i]) : high[i] + values[i];
}

// Totals are carried at fixed lines of their chunk, so that its cuts into tiles do not matter. This
// returns the tile's row before which the next carry is due, which may lie past its end.
INLINE int64_t next_carry(const struct row_totals *totals, int64_t row) {
    const int64_t each = totals->lines_per_carry, line = totals->lines_before + row;
    return least(divide_up(line + 1, each) * each, totals->lines) - totals->lines_before;
}

INLINE void carry_totals(const struct row_totals *totals, int count, int64_t row) {
    for (int i = 0; i < count && totals->sums.data; i++)
        for (int64_t at = 0; at < totals->runs * totals->pitch; at += totals->pitch) {
            real *pending = (real *)totals->pending[i] + at;
            carry(records_from(totals->sums, at), i, pending, totals->count,
                  totals->lines_before + row <= totals->lines_per_carry);
            memset(pending, 0, (size_t)totals->count * sizeof(real));
        }
}

#endif
