// From a statistic, measured or given, to the factors that normalize its lines.
#pragma once

#include "math/factors.h"
#include "totals.cuh"

namespace {

DEVICE real prescale_down() { return static_cast<real>(limits_of(IS_F64).down); }
DEVICE real prescale_up() { return static_cast<real>(limits_of(IS_F64).up); }

// A normalizer and its prescale, in the arithmetic type.
struct alignas(PACK_BYTES) factors {
    real prescale, centre, gain, offset;

    // Subtracting the centre first is exact for a large mean.
    DEVICE real deviation(real x) const { return fma(x, prescale, -centre); }
    DEVICE real normal(real x) const { return fma(deviation(x), gain, offset); }
};
static_assert(sizeof(factors) == ENTRY_REALS * sizeof(real));

// Of x * prescale. The mean is the sum of its two parts.
struct statistic {
    double prescale, mean, mean_low, variance;
};

DEVICE factors make_factors(const statistic &s, double rstd) {
    const normalizer n = make_normalizer(s.mean, s.mean_low, s.variance, rstd, IS_F64);
    return {static_cast<real>(s.prescale), static_cast<real>(n.centre),
            static_cast<real>(capped_gain(n.gain, IS_F64)), static_cast<real>(n.offset)};
}

// Of a measured line's prescale. A GPU divides doubles slowly, and in many registers.
DEVICE double inverse(double prescale) {
    return prescale == 1  ? 1
           : prescale < 1 ? 1 / double{prescale_down()}
                          : 1 / double{prescale_up()};
}

DEVICE statistic unscaled(const statistic &s) {
    const double back = inverse(s.prescale);
    return {1, s.mean * back, s.mean_low * back, s.variance * back * back};
}

DEVICE factors given_factors(double mean, double rstd, double mean_low = 0) {
    const double prescale = prescale_for_given(mean, rstd, IS_F64);
    return make_factors({prescale, mean * prescale, mean_low == 0 ? 0 : mean_low * prescale, 0},
                        rstd * (prescale == 0.5 ? 2 : inverse(prescale)));
}

// Returns the factors. If `reports`, also writes what the call returns for statistic `index`.
template <bool BY_POSITION, bool MAY_HAVE_EPILOGUE, bool MAY_BE_PADDED>
DEVICE factors settle_statistic(bool dense, const gpu_job &job, statistic s, double count,
                                int64_t index, bool reports) {
    const gpu_call &call = job.call;
    // Where eps is all that counts, it is eps that must stay in range.
    if (s.prescale != 1 &&
        (s.variance == 0 ||
         (s.prescale > 1 && call.eps + call.floor * call.floor > (IS_F64 ? 0x1p-900 : 0x1p-200))))
        s = unscaled(s);
    // A GPU's rsqrt is within one ulp, and far cheaper than find_rstd's division and root.
    double rstd = rsqrt(s.variance + call.eps * s.prescale * s.prescale);
    if (rstd * s.prescale > job.schedule.largest_rstd) // both may be infinite
        rstd = job.schedule.largest_rstd * inverse(s.prescale);
    const double mean = (s.mean + s.mean_low) * inverse(s.prescale);
    if (reports && call.mean.data)
        write(dense, call.mean, index, mean);
    if (reports && call.rstd.data)
        write(dense, call.rstd, index, rstd * s.prescale);
    if (!BY_POSITION && reports && has_totals(&call)) {
        const gpu_schedule &schedule = job.schedule;
        const bool is_padded = MAY_BE_PADDED && job.counts;
        const double share =
            is_padded
                ? variance_share(count, static_cast<double>(schedule.partial_rows), call.unbiased)
                : schedule.variance_share;
        // An instance with too few values adds 0 to a partial sum, but must not finish a total.
        const int totals = is_padded && !job.partials ? has_enough(count, 0, call.unbiased) +
                                                            has_enough(count, 1, call.unbiased)
                                                      : TOTALS;
        put_line_totals(dense, job, index, mean * schedule.mean_share, unscaled(s).variance * share,
                        totals);
    }
    return MAY_HAVE_EPILOGUE && call.works_from_saved ? given_factors(mean, rstd * s.prescale)
                                                      : make_factors(s, rstd);
}

// From an earlier launch, or from running or saved statistics.
template <bool BY_POSITION>
DEVICE factors load_factors(bool dense, const gpu_job &job, int64_t line) {
    const gpu_call &call = job.call;
    if (job.factors)
        return static_cast<const factors *>(job.factors)[line];
    if (!BY_POSITION && call.inference) {
        const int64_t channel = channel_of(dense, job, line);
        const double mean = read(dense, call.running_mean, channel),
                     variance = read(dense, call.running_var, channel);
        return given_factors(mean, rsqrt(variance + call.eps));
    }
    const int64_t index = BY_POSITION ? line
                          : dense     ? divide(static_cast<uint32_t>(line), job.schedule.by_members)
                                      : line / call.members;
    if (dense && call.rstd.type == NORMKIT_F32 &&
        (!call.mean.data || call.mean.type == NORMKIT_F32)) {
        const float mean = call.mean.data ? element<float>(call.mean, index) : 0,
                    rstd = element<float>(call.rstd, index);
        if (is_ordinary(mean, rstd, false))
            return {1, mean, rstd, -0.0F}; // what given_factors would find, slowly
    }
    return given_factors(call.mean.data ? read(dense, call.mean, index) : 0,
                         read(dense, call.rstd, index));
}

} // namespace
