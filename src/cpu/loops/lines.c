// The rules of math/, for many lines at once, in loops that the compiler vectorizes.
#include "bytes.h"
#include "math/dropout.h"
#include "math/factors.h"
#include "math/moments.h"

#define FOR_EACH_LINE(i, count) VECTORIZED_FOR (int64_t i = 0; i < (count); i++)

INLINE real *reals(struct factors factors, enum factor which) { return factor(factors, which); }

// ---- Sums ----

INLINE void add_to(struct records sums, int which, int64_t i, double value) {
    double *high = field(sums, which) + i;
    if (SIMD_F64) {
        double *low = field(sums, LOW_PART(which)) + i;
        *high = add_exactly(*high, value + *low, low);
    } else {
        *high += value;
    }
}

static NOINLINE void tally(struct records sums, int which, const double *values, int64_t count,
                           bool first) {
    if (!first) {
        FOR_EACH_LINE (i, count)
            add_to(sums, which, i, values[i]);
        return;
    }
    memcpy(field(sums, which), values, (size_t)count * sizeof(double));
    if (SIMD_F64)
        memset(field(sums, LOW_PART(which)), 0, (size_t)count * sizeof(double));
}

static void carry_reals(struct records sums, int which, const void *values, int64_t count,
                        bool first) {
    carry(sums, which, values, count, first);
}

static void join(struct records into, struct records from, int fields, struct repeat r) {
    const int64_t entries = r.count * r.adjacent;
    for (int which = 0; which < fields; which++) {
        const double *sums = field(from, which);
        for (int64_t half = r.copies / 2; half > 0; half /= 2)
            tally(from, which, sums + half * entries, half * entries, false);
        if (r.adjacent == 1) {
            tally(into, which, sums, r.count, true);
            continue;
        }
        for (int64_t i = 0; i < r.count; i++, sums += r.adjacent) {
            // Two, so that each addition need not wait for the one before it.
            struct tally even = {0, 0}, odd = {0, 0};
            int64_t j = 0;
            for (; j + 1 < r.adjacent; j += 2) {
                tally_add(&even, sums[j], SIMD_F64);
                tally_add(&odd, sums[j + 1], SIMD_F64);
            }
            tally_add(&even, j < r.adjacent ? sums[j] : 0, SIMD_F64);
            field(into, which)[i] = even.sum + (odd.sum + (even.lost + odd.lost));
            if (SIMD_F64)
                field(into, LOW_PART(which))[i] = 0;
        }
    }
}

static void spread(void *to, const void *from, struct repeat r) {
    real *entries = to;
    const real *values = from;
    const int64_t total = r.count * r.adjacent;
    int64_t i = 0;
    if (r.adjacent == 1) {
        memcpy(entries, values, (size_t)total * sizeof(real));
        i = r.count;
    }
    // Whole registers run into the next owner's entries, so the last few go one by one.
    for (; (i + 1) * r.adjacent + REG_LANES <= total; i++) {
        const reg value = reg_splat(values[i]);
        for (int64_t at = 0; at < r.adjacent; at += REG_LANES)
            memcpy(entries + i * r.adjacent + at, &value, sizeof value);
    }
    for (; i < r.count; i++)
        FOR_EACH_LINE (j, r.adjacent)
            entries[i * r.adjacent + j] = values[i];
    for (int64_t done = total; done < total * r.copies; done *= 2)
        memcpy(entries + done, entries, (size_t)done * sizeof(real));
}

// ---- Statistics ----

INLINE struct moments moments_at(struct records records, int64_t i) {
    return (struct moments){field(records, SUMMED_ABOUT)[i], field(records, SUM)[i],
                            field(records, SQUARES)[i],
                            SIMD_F64 ? field(records, LOW_PART(SQUARES))[i] : 0};
}

static void average(void *centres, const double *sums, int64_t count, double values) {
    const double per_value = 1 / values;
    FOR_EACH_LINE (i, count)
        ((real *)centres)[i] = (real)(sums[i] * per_value);
}

static NOINLINE struct range recentre(struct records moments, void *centres, int64_t count,
                                      double values) {
    real *centre = centres;
    double *used = field(moments, SUMMED_ABOUT);
    const double per_value = 1 / values;
    int64_t moved = 0;
    FOR_EACH_LINE (i, count) {
        used[i] = centre[i];
        moved |= is_off_centre(moments_at(moments, i), values, per_value);
    }
    if (!moved)
        return (struct range){0, 0};
    FOR_EACH_LINE (i, count)
        centre[i] = (real)better_centre(moments_at(moments, i), values, per_value, SIMD_F64);
    struct range range = {0, count};
    for (; range.count > 0 && centre[range.first] == used[range.first]; range.count--)
        range.first++;
    while (range.count > 0 && centre[end_of(range) - 1] == used[end_of(range) - 1])
        range.count--;
    return range;
}

static void merge(struct records into, double into_values, struct records from, double values,
                  int64_t count) {
    FOR_EACH_LINE (i, count) {
        const struct moments m =
            merge_moments(moments_at(into, i), into_values, moments_at(from, i), values, SIMD_F64);
        field(into, SUMMED_ABOUT)[i] = m.centre;
        field(into, SUM)[i] = m.sum;
        field(into, SQUARES)[i] = m.squares;
        if (SIMD_F64)
            field(into, LOW_PART(SQUARES))[i] = m.squares_low;
    }
}

INLINE void settle_line(struct records statistics, struct records moments, int64_t i, double values,
                        double per_value, double eps) {
    const struct spread s = find_spread(moments_at(moments, i), per_value, SIMD_F64);
    field(statistics, MEAN)[i] = s.mean;
    field(statistics, MEAN_LOW)[i] = s.mean_low;
    field(statistics, VARIANCE)[i] = s.m2 * per_value;
    field(statistics, EXACT_RSTD)[i] = find_rstd(s, values, eps, SIMD_F64);
}

static void settle(struct records statistics, struct records moments, int64_t count, double values,
                   double eps, const void *prescales) {
    const double per_value = 1 / values;
    const real *prescale = prescales;
    if (!prescale)
        FOR_EACH_LINE (i, count)
            settle_line(statistics, moments, i, values, per_value, eps);
    for (int64_t i = 0; prescale && i < count; i++)
        settle_line(statistics, moments, i, values, per_value, eps * prescale[i] * prescale[i]);
}

static void settle_running(struct records statistics, int64_t count, double eps) {
    FOR_EACH_LINE (i, count) {
        const double variance = field(statistics, VARIANCE)[i], rough = 1 / sqrt(variance + eps);
        // The finer way takes a reciprocal first, which overflows for a subnormal variance.
        const double fine =
            SIMD_F64 ? find_rstd((struct spread){0, 0, variance, 0}, 1, eps, true) : rough;
        field(statistics, EXACT_RSTD)[i] = fine <= DBL_MAX ? fine : rough;
    }
}

INLINE void put_normalizer(struct factors f, int64_t i, struct normalizer n) {
    reals(f, CENTRE)[i] = (real)n.centre;
    reals(f, GAIN)[i] = (real)n.gain;
    reals(f, OFFSET)[i] = (real)n.offset;
}

static bool set_factors(struct factors f, struct records statistics, int64_t count) {
    int64_t extreme = 0;
    FOR_EACH_LINE (i, count) {
        const double mean = field(statistics, MEAN)[i], low = field(statistics, MEAN_LOW)[i];
        const double rstd = field(statistics, EXACT_RSTD)[i];
        put_normalizer(f, i,
                       make_normalizer(mean, low, field(statistics, VARIANCE)[i], rstd, SIMD_F64));
        reals(f, GAIN_LOW)[i] = (real)(rstd - (real)rstd);
        reals(f, RSTD)[i] = (real)rstd;
        extreme |= !is_ordinary(mean + low, rstd, SIMD_F64);
    }
    return !extreme;
}

// ---- Gradients ----

// Gives each of a statistic's members the sums of all.
INLINE void pool_members(struct records sums, int64_t first, int64_t members) {
    struct tally pooled[SUM_FIELDS] = {{0, 0}, {0, 0}, {0, 0}};
    ROLLED_FOR (int64_t i = first; i < first + members; i++)
        UNROLLED_FOR (int which = 0; which < SUM_FIELDS; which++)
            tally_add(&pooled[which], field(sums, which)[i], SIMD_F64);
    ROLLED_FOR (int64_t i = first; i < first + members; i++)
        UNROLLED_FOR (int which = 0; which < SUM_FIELDS; which++)
            field(sums, which)[i] = pooled[which].sum;
}

static void weigh(const struct weighing *weighing) {
    const struct weighing job = *weighing;
    double *dweight = field(job.totals, 0), *dbias = field(job.totals, 1);
    FOR_EACH_LINE (i, job.lines) {
        const double weight = reals(job.factors, WEIGHT)[i];
        dweight[i] = field(job.sums, PRODUCT)[i];
        dbias[i] = field(job.sums, GRADIENT)[i];
        field(job.sums, PRODUCT)[i] = dweight[i] * weight;
        field(job.sums, GRADIENT)[i] = dbias[i] * weight;
    }
    for (int64_t first = 0; job.members > 1 && first < job.lines; first += job.members)
        pool_members(job.sums, first, job.members);
    if (job.adds_offset) {
        FOR_EACH_LINE (i, job.lines)
            dweight[i] = channel_dweight(dweight[i], dbias[i], reals(job.factors, OFFSET)[i]);
        return;
    }
    FOR_EACH_LINE (i, job.lines)
        dweight[i] =
            channel_dweight(dweight[i], dbias[i],
                            make_slopes(0, 0, field(job.sums, NORMAL)[i], job.per_value).offset);
}

INLINE bool set_some_slopes(struct factors f, struct records sums, int64_t count, double per_value,
                            bool centred, bool keeps_offset) {
    int64_t too_large = 0;
    FOR_EACH_LINE (i, count) {
        const double product = field(sums, PRODUCT)[i], g = centred ? field(sums, GRADIENT)[i] : 0;
        const double normal = centred && !keeps_offset ? field(sums, NORMAL)[i] : 0;
        const struct slopes s = make_slopes(product, g, normal, per_value);
        if (centred && !keeps_offset)
            reals(f, OFFSET)[i] = (real)s.offset;
        reals(f, LEVEL)[i] = (real)s.level;
        reals(f, SLOPE)[i] = (real)s.slope;
        too_large |= needs_damping(fabs(product) + fabs(g), SIMD_F64);
    }
    return !too_large;
}

static NOINLINE bool set_slopes(struct factors f, struct records sums, int64_t count,
                                double per_value, bool centred, bool keeps_offset) {
    return !centred       ? set_some_slopes(f, sums, count, per_value, false, true)
           : keeps_offset ? set_some_slopes(f, sums, count, per_value, true, true)
                          : set_some_slopes(f, sums, count, per_value, true, false);
}

#include "fold.h"
#include "inputs.h"
#include "whole_rows.h"

const struct line_loops LOOPS_NAME(lines, VARIANT) = {
    .join = join,
    .spread = spread,
    .tally = tally,
    .carry = carry_reals,
    .average = average,
    .recentre = recentre,
    .merge = merge,
    .settle = settle,
    .settle_running = settle_running,
    .set_factors = set_factors,
    .weigh = WITH_BACKWARD ? weigh : NULL,
    .set_slopes = WITH_BACKWARD ? set_slopes : NULL,
    .fold = fold,
    .normalize_rows = normalize_rows,
    .differentiate_rows = WITH_BACKWARD ? differentiate_rows : NULL,
    .recover = WITH_BACKWARD ? recover : NULL,
    .add_one = add_one,
    .modulate = WITH_FUSIONS ? modulate : NULL,
    .demodulate = WITH_BACKWARD && WITH_FUSIONS ? demodulate : NULL,
    .draw = WITH_FUSIONS ? draw : NULL,
};
