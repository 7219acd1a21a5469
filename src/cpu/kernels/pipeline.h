// The whole of LayerNorm or RMSNorm for a tile of complete rows, a batch of rows at a time, so that
// a batch is still in L1 when its output is written.
//
// The results have the bits of the general path, which takes over at the first extreme line.
#ifndef NORMKIT_PIPELINE_H
#define NORMKIT_PIPELINE_H

#include "apply.h"
#include "moments.h"
#include "projections.h"

// Statistics are found for this many lines at once. The sums fill the lines past a batch's end by
// repeating its rows, and those lines are found again with the next batch.
#define STEP_LINES (REG_LANES < 8 ? REG_LANES : 8)

// The most rows that fit in `bytes`, as a power of two.
INLINE int64_t batch_rows(const struct tile *tile, int64_t fewest, int64_t bytes) {
    int64_t rows = 64;
    while (rows > fewest && rows * tile->columns * dtype_size(tile->type) > bytes)
        rows /= 2;
    return rows;
}

INLINE struct factors factors_from(const struct factors *factors, int64_t line) {
    return (struct factors){.shift = (real *)factors->shift + line,
                            .gain = (real *)factors->gain + line,
                            .offset = (real *)factors->offset + line,
                            .level = (real *)factors->level + line,
                            .slope = (real *)factors->slope + line};
}

// What `settle`, `finish_moments` and `set_factors` come to for STEP_LINES lines that are all
// centred and in range. Returns whether they are.
INLINE bool settle_at_zero(const struct factors *factors, const struct row_statistics *wanted,
                           int64_t first, double count, double share, bool centred, bool few) {
    const struct records moments = records_from(wanted->moments, first);
    const struct factors step = factors_from(factors, first);
    const double least_m2 = wanted->eps * count;
    const double least_rstd = wanted->least_rstd, most_rstd = wanted->most_rstd;
    int64_t unusual = 0;
    INDEPENDENT_ITERATIONS
    for (int i = 0; i < STEP_LINES; i++) {
        const double sum = centred ? field(moments, RAW_SUM)[i] : 0;
        const double mean = centred ? sum * share + 0 : 0, excess = mean * sum;
        double m2_low;
        const double m2 = find_m2(field(moments, RAW_SQUARES)[i], excess, &m2_low);
        const double rstd = find_rstd(count, m2, SIMD_F64 ? least_m2 + m2_low : least_m2);
        field(moments, MEAN)[i] = mean;
        field(moments, RSTD)[i] = rstd;
        const real shift = (real)(!few || is_near_zero(mean, count, m2) ? 0 : mean);
        ((real *)step.shift)[i] = shift;
        ((real *)step.gain)[i] = (real)rstd;
        ((real *)step.offset)[i] = (real)(-(mean - shift) * rstd);
        const bool hits =
            !centred ||
            (few ? excess < m2 : (STRICTNESS * excess < m2) & is_near_zero(mean, count, m2));
        unusual |= !(hits & (rstd >= least_rstd) & (rstd <= most_rstd));
    }
    return !unusual;
}

static __attribute__((noinline)) bool settle_off_centre(const struct tile *tile,
                                                        const struct factors *factors,
                                                        const struct row_statistics *wanted,
                                                        int64_t first, int64_t end) {
    const struct records moments = records_from(wanted->moments, first);
    const struct factors batch = factors_from(factors, first);
    const double count = (double)tile->columns;
    memset(batch.shift, 0, (size_t)(end - first) * sizeof(real)); // as the sums had it
    if (settle(end - first, count, batch.shift, moments))
        measure_missed(sum_row_deviations, tile, factors, first, end, wanted->moments);
    finish_moments(moments, end - first, count, wanted->eps, NULL);
    return set_factors(&batch, moments, end - first, count, wanted->least_rstd, wanted->most_rstd);
}

INLINE int64_t normalize_batches(const struct tile *tile, const struct factors *factors,
                                 const struct row_statistics *wanted, bool centred) {
    const int64_t batch = batch_rows(tile, 1, 16384);
    const double count = (double)tile->columns, share = 1 / count;
    apply_function *apply = CHOOSE_APPLY(normalize, tile, factors);
    for (int64_t first = 0; first < tile->rows; first += batch) {
        const int64_t end = least(first + batch, tile->rows);
        (centred ? sum_row_powers : sum_row_squares)(tile, factors, first, end,
                                                     RAW_SUMS(wanted->moments));
        // Backwards, because a line that is summed again overwrites the raw sums after it. Unusual
        // steps wait for their neighbours, as short rows have many.
        int64_t unsettled = end;
        for (int64_t line = first + ((end - first - 1) & -STEP_LINES); line >= first;
             line -= STEP_LINES) {
            const bool usual =
                centred && count < FEW_VALUES
                    ? settle_at_zero(factors, wanted, line, count, share, true, true)
                    : settle_at_zero(factors, wanted, line, count, share, centred, false);
            const int64_t from = usual ? line + STEP_LINES : line;
            if ((usual || line == first) && from < unsettled &&
                !(centred && settle_off_centre(tile, factors, wanted, from, unsettled)))
                return first;
            unsettled = usual ? line : unsettled;
        }
        apply(tile, factors, first, end, NULL);
    }
    return tile->rows;
}

static int64_t normalize_rows(const struct tile *tile, const struct factors *factors,
                              const struct row_statistics *wanted) {
    return wanted->centred ? normalize_batches(tile, factors, wanted, true)
                           : normalize_batches(tile, factors, wanted, false);
}

INLINE bool settle_gradients(const struct factors *factors, struct records sums, int64_t first,
                             int64_t end, double count, bool centred) {
    bool finite = true;
    for (; first < end; first += STEP_LINES) {
        const struct factors step = factors_from(factors, first);
        finite &= set_slopes(&step, records_from(sums, first), STEP_LINES, count, centred);
    }
    return finite;
}

static int64_t differentiate_whole_rows(const struct tile *tile, const struct factors *factors,
                                        struct records sums, bool centred,
                                        const struct column_totals *totals) {
    const int64_t batch = batch_rows(tile, 2, 12288);
    const double count = (double)tile->columns;
    for (int64_t first = 0; first < tile->rows; first += batch) {
        const int64_t end = least(first + batch, tile->rows);
        (factors->plain ? sum_row_products : sum_row_weighted)(tile, factors, first, end,
                                                               PROJECTION_SUMS(sums));
        if (!(centred ? settle_gradients(factors, sums, first, end, count, true)
                      : settle_gradients(factors, sums, first, end, count, false)))
            return first;
        differentiate_rows(tile, factors, first, end, totals);
    }
    return tile->rows;
}

#endif
