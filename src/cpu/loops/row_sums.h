// Sums along a tile's rows.
#ifndef NORMKIT_ROW_SUMS_H
#define NORMKIT_ROW_SUMS_H

#include "terms.h"

// A long row goes in spans of 128 bytes of lanes, however many registers those take, and in chains
// of 16 spans. In all sums but the first, a span's two halves share their lanes, so that three sums
// fit AVX2's 16 registers. They do so in all sums for a short row, and for the end of a long one.
enum {
    SPAN_REGS = 128 / SIMD_REGISTER_BYTES,
    HALF = SPAN_REGS / 2,
    SPAN = SPAN_REGS * REG_LANES,
    CHAIN = 16 * SPAN,
    END_SPAN = SPAN / 2 < VEC_LANES ? VEC_LANES : SPAN / 2,
    LEAST_CHAINED = 8 * SPAN,
    NEAR_AHEAD = 2048,
};

struct row_sums {
    reg at[SUM_FIELDS][SPAN_REGS];
};

// gcc keeps the sums in registers only if each loop over them has a constant count.
#define FOR_EACH_REG(sum, i)                                                                       \
    FOR_EACH_SUM (sum)                                                                             \
        UNROLLED_FOR (int i = 0; i < SPAN_REGS; i++)                                               \
            if (sum == 0 || i < HALF)

// -0, because adding to it changes nothing, and so compiles to nothing.
INLINE void clear(struct row_sums *sums) {
    FOR_EACH_REG (sum, i)
        sums->at[sum][i] = reg_splat(-(real)0);
}

// A row's sums take only half a span's registers. The first, whose error matters most, keeps in the
// other half what it lost in rounding, as in Kahan's summation.
INLINE void add_chain(struct row_sums *row, const struct row_sums *chain) {
    UNROLLED_FOR (int i = 0; i < HALF; i++) {
        const reg before = row->at[0][i];
        const reg term =
            reg_add(reg_add(chain->at[0][i], chain->at[0][i + HALF]), row->at[0][i + HALF]);
        row->at[0][i] = reg_add(before, term);
        row->at[0][i + HALF] = reg_sub(term, reg_sub(row->at[0][i], before));
        row->at[1][i] = reg_add(row->at[1][i], chain->at[1][i]);
        row->at[2][i] = reg_add(row->at[2][i], chain->at[2][i]);
    }
}

// Adds n elements to the lanes of register i and the next. For a long row's moments, which have
// registers to spare, the plain sum goes to `halves` first, so that a span need not wait for the
// last.
INLINE void add_vector(struct sum_job job, bool at_end, struct row_sums *sums,
                       struct row_sums *halves, int i, int64_t row, int64_t column, int n) {
    const struct sides p = sides_at(job, row, column, n);
    FOR_EACH_SUM (sum) {
        const int used = sum || at_end ? HALF : SPAN_REGS, lo = i & (used - 1),
                  hi = (i + 1) & (used - 1);
        if (sum == 1 && job.terms <= DEVIATIONS && !at_end) {
            halves->at[1][lo] = reg_add(halves->at[1][lo], p.left.lo);
            halves->at[1][hi] = reg_add(halves->at[1][hi], p.left.hi);
        } else {
            sums->at[sum][lo] = add_term(sums->at[sum][lo], sum, p.left.lo, p.right.lo);
            sums->at[sum][hi] = add_term(sums->at[sum][hi], sum, p.left.hi, p.right.hi);
        }
    }
}

// Adds the n elements from `column` on, which are a span or less.
INLINE void add_span(struct sum_job job, bool at_end, struct row_sums *sums, int64_t row,
                     int64_t column, int n) {
    struct row_sums halves;
    clear(&halves);
    UNROLLED_FOR (int i = 0; i < SPAN_REGS; i += 2) {
        const int done = i * REG_LANES;
        if (done == 0 || (done < (at_end ? END_SPAN : SPAN) && done < n))
            add_vector(job, at_end, sums, &halves, i, row, column + done,
                       (int)least(n - done, VEC_LANES));
    }
    UNROLLED_FOR (int i = 0; i < HALF; i++)
        sums->at[1][i] = reg_add(sums->at[1][i], halves.at[1][i]);
}

INLINE void add_spans(struct sum_job job, bool at_end, struct row_sums *sums, int64_t row,
                      int64_t start, int64_t end) {
    const int span = at_end ? END_SPAN : SPAN;
    ROLLED_FOR (int64_t column = start; column < end; column += span) {
        // The hardware stops prefetching at each page, but only wide vectors leave time to help it.
        if (SIMD_REGISTER_BYTES == 64 && job.prefetches)
            prefetch_inputs(job, row, column, NEAR_AHEAD, NEAR_AHEAD);
        add_span(job, at_end, sums, row, column, span);
    }
}

// Leaves a register for each sum, whose lanes remain to be added.
INLINE void fold_regs(struct row_sums *sums, reg totals[SUM_FIELDS]) {
    FOR_EACH_SUM (sum) {
        if (HALF == 4) {
            sums->at[sum][0] = reg_add(sums->at[sum][0], sums->at[sum][HALF / 2]);
            sums->at[sum][1] = reg_add(sums->at[sum][1], sums->at[sum][HALF - 1]);
        }
        totals[sum] = HALF > 1 ? reg_add(sums->at[sum][0], sums->at[sum][1]) : sums->at[sum][0];
    }
}

// How many of a row's columns go in chains. The others are its end.
INLINE int64_t chained_columns(int64_t columns) {
    return columns < LEAST_CHAINED ? 0 : columns & -SPAN;
}

// The lanes of a row's sums, between its chains and its end.
struct half_sums {
    reg at[SUM_FIELDS][HALF];
};

#define FOR_EACH_HALF_REG(job, sum, i)                                                             \
    FOR_EACH_SUM (sum)                                                                             \
        UNROLLED_FOR (int i = 0; i < HALF; i++)                                                    \
            if (sum < count_sums((job).form, (job).terms))

INLINE void sum_chains(struct sum_job job, int64_t row, int64_t chained, struct half_sums *result) {
    struct row_sums sums, chain;
    clear(&sums);
    ROLLED_FOR (int64_t column = 0; column < chained; column += CHAIN) {
        clear(&chain);
        add_spans(job, false, &chain, row, column, least(column + CHAIN, chained));
        add_chain(&sums, &chain);
    }
    FOR_EACH_HALF_REG (job, sum, i)
        result->at[sum][i] = sums.at[sum][i];
}

INLINE void sum_end(struct sum_job job, int64_t row, int64_t chained, bool has_rest,
                    const struct half_sums *chains, reg totals[SUM_FIELDS]) {
    const int64_t columns = job.tile->columns, whole = columns & -END_SPAN;
    struct row_sums sums;
    clear(&sums);
    if (chained > 0) {
        FOR_EACH_HALF_REG (job, sum, i)
            sums.at[sum][i] = chains->at[sum][i];
    }
    add_spans(job, true, &sums, row, chained, whole);
    if (has_rest)
        add_span(job, true, &sums, row, whole, (int)columns & (END_SPAN - 1));
    fold_regs(&sums, totals);
}

// Lane i of the result is the total of regs[i], for `count` <= `width` of them. Each round adds
// the two halves of what is left, and lets two registers share the lanes that this frees.
INLINE reg add_lanes_of(const reg *regs, int count, int width) {
    reg left[REG_LANES];
    UNROLLED_FOR (int i = 0; i < width; i++)
        left[i] = regs[i < count ? i : 0];
    UNROLLED_FOR (int half = REG_LANES / 2; half > 0; half /= 2)
        UNROLLED_FOR (int i = 0; i < half; i++)
            if (i < width) {
                const reg a = left[i], b = i + half < width ? left[i + half] : a;
                left[i] = reg_add(reg_blend(a, b, half), reg_cross(a, b, half));
            }
    return left[0];
}

INLINE void carry_lanes(const reg *regs, int count, int width, int fields, struct records sums,
                        bool first) {
    for (int sum = 0; sum < fields; sum++, regs += REG_LANES) {
        const reg totals = add_lanes_of(regs, count, width);
        real lanes[REG_LANES];
        memcpy(lanes, &totals, sizeof lanes);
        carry(sums, sum, lanes, count, first);
    }
}

static NOINLINE void carry_rows(const reg *regs, int count, int fields, struct records sums,
                                bool first) {
    enum { FEW = REG_LANES < 4 ? REG_LANES : 4 };
    if (count == REG_LANES)
        carry_lanes(regs, REG_LANES, REG_LANES, fields, sums, first);
    else if (count == 1)
        carry_lanes(regs, 1, 1, fields, sums, first);
    else if (count == FEW)
        carry_lanes(regs, FEW, FEW, fields, sums, first);
    else if (count < FEW)
        carry_lanes(regs, count, FEW, fields, sums, first);
    else
        carry_lanes(regs, count, REG_LANES, fields, sums, first);
}

INLINE void sum_ends(struct sum_job job, int64_t row, int count, int64_t chained, bool has_rest,
                     const struct half_sums *chains, reg regs[SUM_FIELDS][REG_LANES]) {
    ROLLED_FOR (int i = 0; i < count; i++) {
        reg totals[SUM_FIELDS];
        start_row(job, row + i);
        sum_end(job, row + i, chained, has_rest, &chains[i], totals);
        FOR_EACH_SUM (sum)
            if (sum < count_sums(job.form, job.terms))
                regs[sum][i] = totals[sum];
    }
}

// The chains and the ends have separate loops, which keeps that over short rows tight.
INLINE void sum_few_rows(struct sum_job job, int64_t row, int count,
                         reg regs[SUM_FIELDS][REG_LANES]) {
    const int64_t chained = chained_columns(job.tile->columns);
    const bool has_rest = job.tile->columns % END_SPAN != 0;
    struct half_sums chains[REG_LANES];
    // The shortest usual rows of features should not test for offsets one by one.
    if (job.specialized && job.form & BY_POSITION && chained == 0 && !has_rest &&
        !job.tile->parameter_offsets) {
        sum_ends(job, row, count, 0, false, chains, regs);
        return;
    }
    const int with_chains = chained > 0 ? count : 0;
    ROLLED_FOR (int i = 0; i < with_chains; i++) {
        start_row(job, row + i);
        sum_chains(job, row + i, chained, &chains[i]);
    }
    sum_ends(job, row, count, chained, has_rest, chains, regs);
}

// Rows go a register's worth at a time and share the shuffles of their last additions, whose
// latency would otherwise bound short rows.
INLINE void sum_rows(struct sum_job job, struct records sums, bool first) {
    for (int64_t row = 0; row < job.tile->rows; row += REG_LANES) {
        const int count = (int)least(REG_LANES, job.tile->rows - row);
        reg regs[SUM_FIELDS][REG_LANES];
        sum_few_rows(job, row, count, regs);
        carry_rows(regs[0], count, count_sums(job.form, job.terms), records_from(sums, row), first);
    }
}

#endif
