// From a statistic, measured or given, to the factors that normalize its lines.
#pragma once

#include <cfloat>

#include "totals.cuh"

namespace {

// Lines whose mean square is outside [LEAST_SQUARE, MOST_SQUARE] are multiplied by UP or DOWN, so
// that the squares of their deviations neither underflow nor overflow.
constexpr real LEAST_SQUARE = f64_or_f32(0x1p-880, 0x1p-70F), UP = f64_or_f32(0x1p600, 0x1p88F);
constexpr real MOST_SQUARE = f64_or_f32(0x1p900, 0x1p100F), DOWN = f64_or_f32(0x1p-600, 0x1p-80F);
constexpr real LARGEST = f64_or_f32(DBL_MAX, FLT_MAX);

struct alignas(PACK_BYTES) factors {
    real scale, shift, gain, offset;

    // Subtracting the shift first is exact for a large mean.
    DEVICE real deviation(real x) const { return fma(x, scale, -shift); }
    DEVICE real normal(real x) const { return fma(deviation(x), gain, offset); }
};
static_assert(sizeof(factors) == ENTRY_REALS * sizeof(real));

// Of x * scale. The mean is the sum of its two parts.
struct statistic {
    double scale, mean, mean_low, variance;
};

// A shift of 0 spares a rounding where the mean is within half a deviation of it.
DEVICE factors make_factors(const statistic &s, double rstd) {
    const double mean = s.mean + s.mean_low;
    const auto shift = static_cast<real>(4 * mean * mean < s.variance ? 0 : mean);
    // A gain past the largest multiplies only zeros.
    const auto gain = static_cast<real>(rstd > LARGEST && rstd <= DBL_MAX ? LARGEST : rstd);
    return {static_cast<real>(s.scale), shift, gain,
            static_cast<real>(((shift - s.mean) - s.mean_low) * rstd)};
}

DEVICE double inverse(double scale) {
    return scale == 1 ? 1 : scale < 1 ? 1 / double{DOWN} : 1 / double{UP};
}

DEVICE statistic unscaled(const statistic &s) {
    const double back = inverse(s.scale);
    return {1, s.mean * back, s.mean_low * back, s.variance * back * back};
}

// Given statistics need no squares. Only the gain must fit, and x - mean.
DEVICE factors given_factors(double mean, double rstd, double mean_low = 0) {
    const bool wide = rstd < f64_or_f32(0x1p-480, 0x1p-60F);
    const bool narrow = rstd > LARGEST && mean * mean < LEAST_SQUARE;
    const bool far = fabs(mean) > LARGEST * 0x1p-26;
    const double scale = wide ? DOWN : narrow ? UP : far ? 0.5 : 1;
    return make_factors({scale, mean * scale, mean_low == 0 ? 0 : mean_low * scale, 0},
                        rstd * (scale == 0.5 ? 2 : inverse(scale)));
}

// Returns the factors. If `reports`, also writes what the call returns for statistic `index`.
template <bool BY_POSITION, bool ACTIVATES>
DEVICE factors settle_statistic(bool dense, const gpu_job &job, statistic s, int64_t index,
                                bool reports) {
    const plan &plan = job.plan;
    // Where eps is all that counts, it is eps that must stay in range.
    if (s.scale != 1 &&
        (s.variance == 0 || (s.scale > 1 && plan.eps > (IS_F64 ? 0x1p-900 : 0x1p-200))))
        s = unscaled(s);
    const double rstd = rsqrt(s.variance + plan.eps * s.scale * s.scale);
    const double mean = (s.mean + s.mean_low) * inverse(s.scale);
    if (reports && plan.mean.data)
        write(dense, plan.mean, index, mean);
    if (reports && plan.rstd.data)
        write(dense, plan.rstd, index, rstd * s.scale);
    if (!BY_POSITION && reports && has_totals(&plan)) {
        const gpu_schedule &schedule = job.schedule;
        put_line_totals(dense, job, index, mean * schedule.mean_share,
                        unscaled(s).variance * schedule.variance_share);
    }
    return ACTIVATES && works_from_saved(&plan) ? given_factors(mean, rstd * s.scale)
                                                : make_factors(s, rstd);
}

// From an earlier launch, or from running or saved statistics.
template <bool BY_POSITION>
DEVICE factors load_factors(bool dense, const gpu_job &job, int64_t line) {
    const plan &plan = job.plan;
    if (job.factors)
        return static_cast<const factors *>(job.factors)[line];
    if (!BY_POSITION && plan.inference) {
        const int64_t channel = channel_of(dense, job, line);
        const double mean = read(dense, plan.running_mean, channel),
                     variance = read(dense, plan.running_var, channel);
        return given_factors(mean, rsqrt(variance + plan.eps));
    }
    const int64_t index = BY_POSITION ? line
                          : dense
                              ? divide(static_cast<uint32_t>(line), job.schedule.by_pooled_lines)
                              : line / plan.pooled_lines;
    if (dense && plan.rstd.type == NORMKIT_F32 &&
        (!plan.mean.data || plan.mean.type == NORMKIT_F32)) {
        const float mean = plan.mean.data ? element<float>(plan.mean, index) : 0,
                    rstd = element<float>(plan.rstd, index);
        if (rstd >= 0x1p-60F && rstd <= FLT_MAX && fabs(mean) <= 0x1p100F)
            return {1, mean, rstd, 0}; // what given_factors would find, slowly
    }
    return given_factors(plan.mean.data ? read(dense, plan.mean, index) : 0,
                         read(dense, plan.rstd, index));
}

} // namespace
