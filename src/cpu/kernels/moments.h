// From x to each line's mean and rstd.
//
// One pass sums x - shift and its square. The variance is their difference, which cancels unless
// the shift is within half a deviation of the mean; a line that misses is summed again, from
// cache, with a better shift. What follows the sums is in doubles, in loops that the compiler
// vectorizes.
#ifndef NORMKIT_MOMENTS_H
#define NORMKIT_MOMENTS_H

#include <math.h>

#include "exact.h"
#include "sums.h"

// A constant line takes the most: one pass to come near, one to hit the value, one to confirm.
enum { MOST_REPEATS = 3 };

#define RAW_SUMS(moments) ((double *[SUMS]){field(moments, RAW_SQUARES), field(moments, RAW_SUM)})

// f64 data has no wider type for its statistics, so these two keep what doubles lose in rounding.

INLINE double find_m2(double squares, double excess, double *low) {
    *low = 0;
    return SIMD_F64 ? add_exactly(squares, -excess, low) : squares - excess;
}

INLINE double find_rstd(double count, double m2, double more) {
    double lost;
    const double total = add_exactly(m2, more, &lost), rstd = sqrt(count / total);
    if (!SIMD_F64)
        return rstd;
    // One step of Newton's method, on the exact residual.
    const double high = rstd * total, low = fma(rstd, total, -high) + rstd * lost;
    const double residual = fma(-rstd, high, count) - rstd * low;
    const double step = rstd * (residual * (0.5 / count));
    return fabs(step) < rstd ? rstd + step : rstd;
}

// A shift misses if STRICTNESS times its squared distance from the mean reaches the variance. A few
// values often lie off centre by chance, and their short sums can spare a digit: there it is 1.
enum { STRICTNESS = 4, FEW_VALUES = 32 };

// Turns sums about `shift` into moments, and moves each shift that missed to its mean.
// Returns whether any did.
static bool settle(int64_t lines, double count, real *shift, struct records moments) {
    double *mean = field(moments, MEAN), *mean_low = field(moments, MEAN_LOW);
    double *m2 = field(moments, M2), *m2_low = field(moments, M2_LOW);
    const double share = 1 / count, strict = count < FEW_VALUES ? 1 : STRICTNESS;
    int64_t missed = 0;
    INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < lines; i++) {
        const double distance = field(moments, RAW_SUM)[i] * share;
        const double excess = distance * field(moments, RAW_SUM)[i];
        double spread_low;
        const double spread = find_m2(field(moments, RAW_SQUARES)[i], excess, &spread_low);
        const double used = shift[i];
        const real next = (real)(strict * excess >= spread ? used + distance : used);
        mean[i] = used;
        mean_low[i] = distance;
        m2[i] = spread < 0 ? 0 : spread;
        m2_low[i] = spread < 0 ? 0 : spread_low;
        shift[i] = next;
        missed |= next != used;
    }
    return missed;
}

INLINE void settle_uncentred(int64_t lines, struct records moments) {
    INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < lines; i++) {
        field(moments, MEAN)[i] = field(moments, MEAN_LOW)[i] = field(moments, M2_LOW)[i] = 0;
        field(moments, M2)[i] = field(moments, RAW_SQUARES)[i];
    }
}

static bool measure_lines(sum_function *sum, const struct tile *tile, const struct factors *factors,
                          int64_t first, int64_t end, struct records moments) {
    sum(tile, factors, first, end, RAW_SUMS(moments));
    return settle(end - first, (double)position_count(tile), (real *)factors->shift + first,
                  records_from(moments, first));
}

INLINE bool any_moved(const real *shift, const double *used, int64_t first, int64_t end) {
    int64_t moved = 0;
    for (int64_t i = first; i < end; i++)
        moved |= shift[i] != used[i];
    return moved;
}

// Measures again the lines whose shift has moved. Their neighbours come out the same if included.
static void measure_missed(sum_function *sum, const struct tile *tile,
                           const struct factors *factors, int64_t first_line, int64_t end_line,
                           struct records moments) {
    const int64_t grain = tile->walk == ROWS ? clamp(256 / tile->columns, 1, 16) : VEC_LANES;
    bool missed = true;
    for (int repeat = 0; missed && repeat < MOST_REPEATS; repeat++) {
        missed = false;
        for (int64_t first = first_line; first < end_line;) {
            int64_t end = first;
            while (
                any_moved(factors->shift, field(moments, MEAN), end, least(end + grain, end_line)))
                end = least(end + grain, end_line);
            if (end > first)
                missed |= measure_lines(sum, tile, factors, first, end, moments);
            first = end + grain;
        }
    }
}

// Sets each shift to the mean of a few of the line's values. Returns false if the lines are too
// short for that to pay.
static bool sample_shifts(const struct tile *tile, const struct factors *factors,
                          struct records moments) {
    enum { SAMPLED_ROWS = 48, SAMPLED_COLUMNS = 64 };
    struct tile sample = *tile;
    sample.x.ahead = 0;
    if (tile->walk == COLUMNS && tile->rows >= 2 * SAMPLED_ROWS) {
        sample.rows = SAMPLED_ROWS;
        sample.x.stride *= tile->rows / SAMPLED_ROWS;
    } else if (tile->walk == ROWS && tile->columns >= 3 * SAMPLED_COLUMNS) {
        sample.columns = SAMPLED_COLUMNS;
    } else {
        return false;
    }
    const double *sums = field(moments, RAW_SUM);
    real *shift = factors->shift;
    const int64_t lines = line_count(tile);
    const double share = 1 / (double)position_count(&sample);
    (tile->walk == ROWS ? sum_row_powers : sum_column_powers)(&sample, factors, 0, lines,
                                                              RAW_SUMS(moments));
    for (int64_t i = 0; i < lines; i++)
        shift[i] = (real)(sums[i] * share);
    return true;
}

static void measure(const struct tile *tile, const struct factors *factors, bool centred,
                    const double *guess, struct records moments) {
    const bool rows = tile->walk == ROWS;
    const int64_t lines = line_count(tile);
    sum_function *sum_powers = rows ? sum_row_powers : sum_column_powers;
    sum_function *sum_deviations = rows ? sum_row_deviations : sum_column_deviations;
    if (!centred) {
        (rows ? sum_row_squares : sum_powers)(tile, factors, 0, lines, RAW_SUMS(moments));
        settle_uncentred(lines, moments);
        return;
    }

    // A sample's features are usually centred; a channel's values usually are not.
    real *shift = factors->shift;
    const bool sampled = !guess && !factors->by_position && sample_shifts(tile, factors, moments);
    for (int64_t i = 0; !sampled && i < lines; i++)
        shift[i] = guess ? (real)guess[i] : 0;
    if (measure_lines(guess || sampled ? sum_deviations : sum_powers, tile, factors, 0, lines,
                      moments))
        measure_missed(sum_deviations, tile, factors, 0, lines, moments);
}

static void clear_moments(struct records moments, int64_t lines) {
    INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < lines; i++)
        for (int index = 0; index < RSTD; index++)
            field(moments, index)[i] = 0;
}

// Chan's formula, with the mean and M2 each in two parts.
static void merge_moments(struct records into, double into_count, struct records from, double count,
                          int64_t lines) {
    const double share = count / (into_count + count);
    INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < lines; i++) {
        double *mean = field(into, MEAN) + i, *mean_low = field(into, MEAN_LOW) + i;
        double *m2 = field(into, M2) + i, *m2_low = field(into, M2_LOW) + i;
        const double gap = (field(from, MEAN)[i] - *mean) + (field(from, MEAN_LOW)[i] - *mean_low);
        const double step = gap * share;
        const double more = field(from, M2)[i] + gap * step * into_count;
        *mean = add_exactly(*mean, *mean_low + step, mean_low);
        *m2 = add_exactly(*m2, (*m2_low + field(from, M2_LOW)[i]) + more, m2_low);
    }
}

static void pool_moments(struct records into, struct records from, int64_t runs, int64_t members,
                         double count) {
    const double *mean = field(from, MEAN), *mean_low = field(from, MEAN_LOW);
    const double *m2 = field(from, M2), *m2_low = field(from, M2_LOW);
    const double share = 1 / (double)members;
    for (int64_t run = 0, first = 0; run < runs; run++, first += members) {
        double distance = 0;
        for (int64_t i = first; i < first + members; i++)
            distance += (mean[i] - mean[first]) + mean_low[i];
        const double centre = mean[first] + distance * share;

        struct tally gaps = {0}, squares = {0};
        for (int64_t i = first; i < first + members; i++) {
            const double gap = (mean[i] - centre) + mean_low[i];
            tally_add(&gaps, gap, SIMD_F64);
            tally_add(&squares, m2[i] + (m2_low[i] + gap * gap * count), SIMD_F64);
        }
        field(into, MEAN)[run] = centre;
        field(into, MEAN_LOW)[run] = gaps.sum * share;
        field(into, M2)[run] = squares.sum - gaps.sum * (gaps.sum * share) * count;
        field(into, M2_LOW)[run] = 0;
    }
}

static void finish_moments(struct records moments, int64_t lines, double count, double eps,
                           const void *scale) {
    INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < lines; i++) {
        double *mean = field(moments, MEAN) + i, *mean_low = field(moments, MEAN_LOW) + i;
        const double power = scale ? ((const real *)scale)[i] : 1;
        const double least_m2 = eps * power * power * count + field(moments, M2_LOW)[i];
        *mean = add_exactly(*mean, *mean_low, mean_low);
        field(moments, RSTD)[i] = find_rstd(count, field(moments, M2)[i], least_m2);
    }
}

// Within half a deviation, where a shift of 0 spares the line a rounding. eps must not count:
// dweight needs normalized values that are accurate even if they are all tiny.
INLINE bool is_near_zero(double mean, double count, double m2) {
    return STRICTNESS * count * mean * mean < m2;
}

static bool set_factors(const struct factors *factors, struct records moments, int64_t lines,
                        double count, double least_rstd, double most_rstd) {
    real *shift = factors->shift, *gain = factors->gain, *offset = factors->offset;
    real *gain_low = factors->slope;
    const double largest_mean = SIMD_F64 ? 0x1p997 : 0x1p101; // beyond it, x - mean may overflow
    int64_t outside = 0;
    INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < lines; i++) {
        const double mean = field(moments, MEAN)[i], rstd = field(moments, RSTD)[i];
        const double mean_low = field(moments, MEAN_LOW)[i];
        const bool centred = is_near_zero(mean, count, field(moments, M2)[i]) & (count > 0);
        const real rounded = (real)(centred ? 0 : mean);
        shift[i] = rounded;
        gain[i] = (real)rstd;
        gain_low[i] = (real)(rstd - (real)rstd);
        offset[i] = (real)(-((mean - rounded) + mean_low) * rstd);
        outside |= !((rstd >= least_rstd) & (rstd <= most_rstd) & (fabs(mean) <= largest_mean));
    }
    return !outside;
}

#endif
