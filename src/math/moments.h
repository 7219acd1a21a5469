// From sums over x to a statistic's mean, variance and rstd.
//
// The sums are of x - centre and of its square, for some centre near the mean. The variance is a
// difference of the two, which would cancel if the centre were far off.
#ifndef NORMKIT_MOMENTS_H
#define NORMKIT_MOMENTS_H

#include <math.h>

#include "exact.h"
#include "platform/fma.h"

// `squares_low` is what `squares` lost in rounding. It stays 0 unless the arithmetic is f64.
struct moments {
    double centre, sum, squares, squares_low;
};

// The same `count` values, about another centre.
EVERYWHERE struct moments move_moments(struct moments m, double count, double centre, bool f64) {
    const double gap = m.centre - centre, sum = exact_fma(gap, count, m.sum);
    struct tally squares = {m.squares, m.squares_low};
    tally_add(&squares, gap * (sum + m.sum), f64);
    const struct moments moved = {centre, sum, squares.sum, squares.lost};
    return moved;
}

// Chan's merge: both move to one centre, and are added. For f32 data a's own centre will do. That
// cancels no more bits than it takes to count the merges, which a double can spare.
EVERYWHERE struct moments merge_moments(struct moments a, double a_count, struct moments b,
                                        double b_count, bool f64) {
    if (f64) {
        const double sum = a.sum + exact_fma(b.centre - a.centre, b_count, b.sum);
        a = move_moments(a, a_count, a.centre + sum / (a_count + b_count), true);
    }
    b = move_moments(b, b_count, a.centre, f64);
    struct tally squares = {a.squares, f64 ? a.squares_low + b.squares_low : 0};
    tally_add(&squares, b.squares, f64);
    const struct moments merged = {a.centre, a.sum + b.sum, squares.sum, squares.lost};
    return merged;
}

// Whether the values must be summed again about a better centre. It may be half a deviation off. A
// few values often lie off centre by chance, and their short sums can spare a digit, so for them it
// may be a whole deviation. `per_value` is 1 / count.
EVERYWHERE bool is_off_centre(struct moments m, double count, double per_value) {
    const double few_values = 32, excess = m.sum * per_value * m.sum;
    return (count < few_values ? 1 : 4) * excess >= m.squares - excess && m.sum != 0;
}

EVERYWHERE double better_centre(struct moments m, double count, double per_value, bool f64) {
    return in_arithmetic(
        is_off_centre(m, count, per_value) ? m.centre + m.sum * per_value : m.centre, f64);
}

// The mean is the sum of two parts. So is m2, the sum of the squared deviations from it.
struct spread {
    double mean, mean_low, m2, m2_low;
};

EVERYWHERE struct spread find_spread(struct moments m, double per_value, bool f64) {
    const double distance = m.sum * per_value;
    struct tally m2 = {m.squares, m.squares_low};
    tally_add(&m2, -(distance * m.sum), f64);
    const struct spread spread = {m.centre, distance, m2.sum < 0 ? 0 : m2.sum,
                                  m2.sum < 0 ? 0 : m2.lost};
    return spread;
}

// 1 / sqrt(m2 / count + eps)
EVERYWHERE double find_rstd(struct spread s, double count, double eps, bool f64) {
    if (!f64)
        return sqrt(count / (s.m2 + eps * count));
    double lost = 0;
    const double total = add_exactly(s.m2, eps * count + s.m2_low, &lost);
    const double rstd = sqrt(count / total);
    // One step of Newton's method, on the exact residual.
    const double high = rstd * total, low = exact_fma(rstd, total, -high) + rstd * lost;
    const double residual = exact_fma(-rstd, high, count) - rstd * low;
    const double step = rstd * (residual * (0.5 / count));
    return fabs(step) < rstd ? rstd + step : rstd;
}

#endif
