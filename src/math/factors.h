// From a line's statistic and sums to its factors: the numbers that each element meets.
//
//     normal = (x * prescale - centre) * gain + offset
//     y      = normal * weight + bias
//     dx     = (dy * damping * weight + level + normal * slope) * boost * rstd
//
// prescale, damping and boost are powers of two that keep an extreme line in range, and usually 1.
#ifndef NORMKIT_FACTORS_H
#define NORMKIT_FACTORS_H

#include <float.h>
#include <math.h>

#include "exact.h"
#include "platform/fma.h"

// ---- Forward ----

struct normalizer {
    double centre, gain, offset;
};

// Subtracting the centre first is exact for a large mean, where other libraries lose their digits.
// The offset holds the rest of the mean. Within half a deviation of 0, a centre of 0 spares the
// line a rounding. `variance` leaves eps out, since dweight needs normalized values that are
// accurate even if they are all tiny; it is 0 if it is not known.
EVERYWHERE struct normalizer make_normalizer(double mean, double mean_low, double variance,
                                             double rstd, bool f64) {
    const double whole = mean + mean_low;
    const double centre = in_arithmetic(4 * whole * whole < variance ? 0 : whole, f64);
    const struct normalizer n = {centre, rstd, -((mean - centre) + mean_low) * rstd};
    return n;
}

// ---- Extreme lines ----

// With rstd from least_rstd to most_rstd, squares neither overflow nor lose digits that matter.
// Other lines get the prescale `down` or `up`. Past small_mean, a line has no deviations small
// enough to underflow, and might overflow if scaled up. Past large_mean, x - mean may overflow.
struct limits {
    double least_rstd, most_rstd, down, up, small_mean, large_mean, largest;
};

EVERYWHERE struct limits limits_of(bool f64) {
    const struct limits narrow = {0x1p-60, 0x1p55, 0x1p-80, 0x1p90, 0x1p-35, 0x1p101, FLT_MAX};
    const struct limits wide = {0x1p-480, 0x1p480, 0x1p-600, 0x1p600, 0x1p-440, 0x1p997, DBL_MAX};
    return f64 ? wide : narrow;
}

// Whether a line surely needs no prescale.
EVERYWHERE bool is_ordinary(double mean, double rstd, bool f64) {
    const struct limits limits = limits_of(f64);
    return (rstd >= limits.least_rstd) & (rstd <= limits.most_rstd) &
           (fabs(mean) <= limits.large_mean);
}

// For a line that was measured without one, and is to be measured again.
EVERYWHERE double prescale_for_measured(double mean, double variance, double rstd, bool f64) {
    const struct limits limits = limits_of(f64);
    // A huge eps alone is no reason.
    if (!(rstd >= limits.least_rstd) && !(sqrt(variance) * limits.least_rstd <= 0.5))
        return limits.down;
    return rstd > limits.most_rstd && fabs(mean) < limits.small_mean ? limits.up : 1;
}

// Given statistics need no squares. Only the gain must fit, and x - mean.
EVERYWHERE double prescale_for_given(double mean, double rstd, bool f64) {
    const struct limits limits = limits_of(f64);
    if (rstd < limits.least_rstd)
        return limits.down;
    if (rstd > limits.largest && fabs(mean) < limits.small_mean)
        return limits.up;
    return fabs(mean) > limits.large_mean ? 0.5 : 1;
}

// A finite gain that is too large even after the prescale multiplies only zeros.
EVERYWHERE double capped_gain(double gain, bool f64) {
    const double largest = limits_of(f64).largest;
    return gain > largest && gain <= DBL_MAX ? largest : gain;
}

// ---- Backward ----
//
// With g = dy * weight, over the n values of a statistic:
//
//     dx = rstd * (g - sum(g) / n - normal * sum(g * normal) / n)
//
// A saved mean is rounded, so it serves only as the centre, and the sums take `normal` without an
// offset. Its own sum tells how far that is off, and so gives the offset.

struct slopes {
    double offset, level, slope;
};

// From the sums of g * normal, g and normal. `per_value` is 1 / n. RMSNorm passes 0 for the last
// two.
EVERYWHERE struct slopes make_slopes(double product, double g, double normal, double per_value) {
    const double drift = normal * per_value;
    const struct slopes slopes = {-drift, -g * per_value, (drift * g - product) * per_value};
    return slopes;
}

// Whether an L2 norm divided a line by its floor, and not by its length. A saved rstd has been
// rounded, and so is what it is compared with.
EVERYWHERE bool is_floored(double gain, double largest_gain, bool f64) {
    return gain >= in_arithmetic(largest_gain, f64);
}

// A channel's dweight, from its own sums of dy * normal and of dy.
EVERYWHERE double channel_dweight(double product, double dy, double offset) {
    return product + offset * dy;
}

// In backward from the output, `quotient` is (y - bias) / weight. Where a weight is 0 the value is
// lost. Where it is tiny, y's rounding must not pass for a value that no line can hold: `largest`
// is the root of its length. It is a macro so as to stay in the arithmetic type, for every element.
#define RECOVERED_NORMAL(quotient, weight, largest)                                                \
    ((weight) == 0             ? 0                                                                 \
     : (quotient) > (largest)  ? (largest)                                                         \
     : (quotient) < -(largest) ? -(largest)                                                        \
                               : (quotient))

// Huge gradients may overflow in their sums, or times the weight, although dx fits. If `size`, that
// of the weighted sums, says so, the line is summed again with this damping.
EVERYWHERE bool needs_damping(double size, bool f64) {
    return !(size <= (f64 ? 0x1p996 : 0x1p100));
}
EVERYWHERE double damping_of(bool f64) { return f64 ? 0x1p-512 : 0x1p-64; }

#endif
