// Finds a band's statistics: measures or loads them, brings extreme ones into range, and returns
// them to the caller.
#include <float.h>
#include <math.h>

#include "../sync.h"
#include "worker.h"

// With rstd in [least_rstd, most_rstd], squares neither overflow nor lose digits that matter.
// Outside it, x is multiplied by `down` or `up`. A line whose mean is past `small_mean` has no
// deviations small enough to underflow, and might overflow if scaled up.
struct limits {
    double least_rstd, most_rstd, down, up, small_mean, largest;
};

static const struct limits *limits_of(const struct plan *plan) {
    static const struct limits f32 = {0x1p-60, 0x1p55, 0x1p-80, 0x1p90, 0x1p-35, FLT_MAX};
    static const struct limits f64 = {0x1p-480, 0x1p480, 0x1p-600, 0x1p600, 0x1p-440, DBL_MAX};
    return plan->arithmetic == NORMKIT_F64 ? &f64 : &f32;
}

static double values_per_statistic(const struct plan *plan) {
    return (double)(plan->positions * plan->pooled_lines);
}

// Gives every line of a group the moments of the whole group.
static void measure_groups(struct worker *worker, bool stored) {
    const struct job *job = worker->job;
    const struct plan *plan = job->plan;
    const int64_t members = plan->pooled_lines, groups = worker->band.count / members;
    void *scales = worker->factors.rescaled ? worker->factors.level : NULL; // which is not yet set
    for (int64_t i = 0; scales && i < groups; i++)
        set_real(plan, scales, i, get_real(plan, worker->factors.scale, i * members));
    normkit_measure_groups(worker, scales, stored);
    job->kernels->finish_moments(worker->part_records, groups, values_per_statistic(plan),
                                 plan->eps, scales);
    for (int index = 0; index <= RSTD; index++)
        job->f64_kernels->spread(field(worker->band_records, index),
                                 field(worker->part_records, index), groups, members);
}

static void measure_band(struct worker *worker, bool stored) {
    const struct plan *plan = worker->job->plan;
    if (plan->pooled_lines > 1) {
        measure_groups(worker, stored);
        return;
    }
    normkit_reduce_band(worker, MOMENTS, stored);
    worker->summed = true;
    worker->job->kernels->finish_moments(worker->band_records, worker->band.count,
                                         values_per_statistic(plan), plan->eps,
                                         worker->factors.rescaled ? worker->factors.scale : NULL);
}

// ---- Given and returned statistics ----

static struct range band_statistics(const struct worker *worker) {
    const int64_t members = worker->job->plan->pooled_lines;
    return members == 1
               ? worker->band
               : (struct range){worker->band.first / members, worker->band.count / members};
}

static void read_saved(const struct worker *worker, const struct vector *saved, double *values) {
    const struct range statistics = band_statistics(worker);
    const int64_t members = worker->job->plan->pooled_lines;
    double *firsts = members > 1 ? worker->leaf_records.data : values;
    normkit_read_vector(worker->job->f64_kernels, saved, statistics, firsts);
    if (members > 1)
        worker->job->f64_kernels->spread(values, firsts, statistics.count, members);
}

static void write_saved(const struct worker *worker, const struct vector *saved,
                        const double *values) {
    const struct range statistics = band_statistics(worker);
    const int64_t members = worker->job->plan->pooled_lines;
    double *firsts = worker->leaf_records.data;
    for (int64_t i = 0; members > 1 && i < statistics.count; i++)
        firsts[i] = values[i * members];
    normkit_write_vector(worker->job->f64_kernels, saved, statistics,
                         members > 1 ? firsts : values);
}

static void save_statistics(const struct worker *worker) {
    const struct plan *plan = worker->job->plan;
    if (plan->mean.data)
        write_saved(worker, &plan->mean, field(worker->band_records, MEAN));
    if (plan->rstd.data)
        write_saved(worker, &plan->rstd, field(worker->band_records, RSTD));
}

static void save_moments(const struct worker *worker) {
    const struct plan *plan = worker->job->plan;
    const struct records records = worker->band_records;
    const double count = (double)plan->positions;
    for (int64_t i = 0; i < worker->band.count; i++) {
        const double scale =
            worker->factors.rescaled ? get_real(plan, worker->factors.scale, i) : 1;
        const double variance = (field(records, M2)[i] + field(records, M2_LOW)[i]) / count;
        write_moments(&plan->moments_out, worker->band.first + i,
                      (struct channel_moments){count, field(records, MEAN)[i],
                                               field(records, MEAN_LOW)[i],
                                               sqrt(variance) / scale});
    }
}

static void load_moments(const struct worker *worker) {
    const struct plan *plan = worker->job->plan;
    const struct records records = worker->band_records;
    for (int64_t i = 0; i < worker->band.count; i++) {
        const struct channel_moments given =
            read_moments(&plan->moments, 0, worker->band.first + i);
        field(records, MEAN)[i] = given.mean;
        field(records, MEAN_LOW)[i] = given.mean_low;
        field(records, RSTD)[i] = rstd_of(given, plan->eps);
    }
}

static void load_band(const struct worker *worker) {
    const struct plan *plan = worker->job->plan;
    const struct records moments = worker->band_records;
    const int64_t lines = worker->band.count;
    double *rstd = field(moments, RSTD);
    worker->job->kernels->clear_moments(moments, lines);
    if (plan->moments.data) {
        load_moments(worker);
        return;
    }
    if (plan->inference) {
        const struct range channels = band_channels(worker);
        normkit_read_vector(worker->job->f64_kernels, &plan->running_mean, channels,
                            field(moments, MEAN));
        normkit_read_vector(worker->job->f64_kernels, &plan->running_var, channels,
                            field(moments, M2));
        worker->job->kernels->finish_moments(moments, lines, 1, plan->eps, NULL);
        return;
    }
    if (plan->mean.data)
        read_saved(worker, &plan->mean, field(moments, MEAN));
    read_saved(worker, &plan->rstd, rstd);
}

static void add_to_running(struct worker *worker) {
    const struct plan *plan = worker->job->plan;
    const double instances = (double)plan->lines / (double)plan->parameters;
    const double divisor = (double)(plan->positions - plan->unbiased_variance) * instances;
    double *mean = field(worker->leaf_records, 0), *variance = field(worker->leaf_records, 1);
    const double *means = field(worker->band_records, MEAN), *m2 = field(worker->band_records, M2);
    const double mean_share = 1 / instances, variance_share = 1 / divisor;
    for (int64_t i = 0; i < worker->band.count; i++) {
        mean[i] = means[i] * mean_share;
        variance[i] = m2[i] * variance_share;
    }
    for (int64_t i = 0; worker->factors.rescaled && i < worker->band.count; i++) {
        const double scale = get_real(plan, worker->factors.scale, i);
        variance[i] = variance[i] / scale / scale;
    }
    normkit_add_to_total(worker, 0, band_channels(worker), mean);
    normkit_add_to_total(worker, 1, band_channels(worker), variance);
}

// ---- Extreme lines ----

void normkit_allow_rescaling(struct worker *worker) {
    const struct plan *plan = worker->job->plan;
    struct factors *factors = &worker->factors;
    for (int64_t i = 0; !factors->rescaled && i < worker->band.count; i++) {
        set_real(plan, factors->scale, i, 1);
        set_real(plan, factors->damping, i, 1);
        set_real(plan, factors->boost, i, 1);
        set_real(plan, factors->rstd, i, get_real(plan, factors->gain, i));
    }
    factors->rescaled = true;
}

static double scale_for_measured(const struct limits *limits, double mean, double m2, double rstd) {
    // Only a line that is itself out of range, or its bits would depend on its neighbours.
    if (!(rstd >= limits->least_rstd) && !(sqrt(m2) * limits->least_rstd <= 1))
        return limits->down;
    return rstd > limits->most_rstd && fabs(mean) < limits->small_mean ? limits->up : 1;
}

// Given statistics need no squares. Only the gain must fit, and x - mean.
static double scale_for_given(const struct limits *limits, double mean, double rstd) {
    if (rstd < limits->least_rstd)
        return limits->down;
    if (rstd > limits->largest && fabs(mean) < limits->small_mean)
        return limits->up;
    return fabs(mean) > limits->largest * 0x1p-26 ? 0.5 : 1;
}

// Sets the factors so that other lines keep their bits. Leaves the mean and RSTD unscaled.
static __attribute__((cold)) void rescale_band(struct worker *worker, bool measured) {
    const struct plan *plan = worker->job->plan;
    const struct limits *limits = limits_of(plan);
    const struct factors *factors = &worker->factors;
    const struct records moments = worker->band_records;
    double *mean = field(moments, MEAN), *m2 = field(moments, M2), *rstd = field(moments, RSTD);
    double *mean_low = field(moments, MEAN_LOW);
    const int64_t lines = worker->band.count;

    normkit_allow_rescaling(worker);
    for (int64_t i = 0; i < lines; i++) {
        if (plan->inference && isinf(rstd[i])) // the reciprocal of a subnormal variance overflows
            rstd[i] = 1 / sqrt(m2[i] + plan->eps);
        const double scale = measured ? scale_for_measured(limits, mean[i], m2[i], rstd[i])
                                      : scale_for_given(limits, mean[i], rstd[i]);
        set_real(plan, factors->scale, i, scale);
        mean[i] *= scale;
        mean_low[i] *= scale;
        rstd[i] /= scale;
    }
    if (measured) {
        normkit_replicate_factors(worker);
        measure_band(worker, false);
    }
    for (int64_t i = 0; i < lines; i++) {
        // A constant line needs no scale, and its eps must not underflow.
        const double scale = get_real(plan, factors->scale, i);
        if (measured && m2[i] == 0 && (scale < 1 || isinf(rstd[i]))) {
            set_real(plan, factors->scale, i, 1);
            mean[i] /= scale;
            rstd[i] = 1 / sqrt(plan->eps);
        }
    }

    worker->job->kernels->set_factors(factors, moments, lines,
                                      measured ? values_per_statistic(plan) : 0, 0, 0);
    for (int64_t i = 0; i < lines; i++) {
        const double scale = get_real(plan, factors->scale, i), gain = rstd[i];
        if (gain > limits->largest && isfinite(gain))
            set_real(plan, factors->gain, i, limits->largest); // it multiplies only zeros
        mean[i] /= scale;
        mean_low[i] /= scale;
        rstd[i] *= scale;
        if (plan->from_output) // x will be recovered in the new scale
            set_real(plan, factors->scale, i, 1);
        const bool fits = rstd[i] <= limits->largest;
        set_real(plan, factors->boost, i, fits ? 1 : scale);
        set_real(plan, factors->rstd, i, fits ? rstd[i] : gain);
    }
}

static inline void set_factors(struct worker *worker, bool measured) {
    const struct limits *limits = limits_of(worker->job->plan);
    const double count = measured ? values_per_statistic(worker->job->plan) : 0;
    if (!worker->job->kernels->set_factors(&worker->factors, worker->band_records,
                                           worker->band.count, count, limits->least_rstd,
                                           limits->most_rstd))
        rescale_band(worker, measured);
}

// Sets the factors again, from no more than the saved statistics hold.
static void set_factors_as_saved(struct worker *worker) {
    memset(field(worker->band_records, MEAN_LOW), 0, (size_t)worker->band.count * sizeof(double));
    worker->factors.rescaled = false;
    set_factors(worker, false);
}

void normkit_find_statistics(struct worker *worker) {
    const struct job *job = worker->job;
    const struct plan *plan = job->plan;
    const bool measured = needs_moments(plan);
    worker->factors.rescaled = false;
    if (measured)
        measure_band(worker, job->schedule.split);
    else
        load_band(worker);
    set_factors(worker, measured);

    if (!plan->backward) {
        save_statistics(worker);
        if (plan->moments_out.data)
            save_moments(worker);
        if (job->schedule.has_totals)
            add_to_running(worker);
    }
    if (measured && works_from_saved(plan))
        set_factors_as_saved(worker);
    normkit_replicate_factors(worker);
}

int64_t normkit_normalize_rows(struct worker *worker, const struct tile *tile) {
    const struct plan *plan = worker->job->plan;
    const struct limits *limits = limits_of(plan);
    worker->factors.rescaled = false;
    worker->band.count = worker->job->kernels->normalize_rows(
        tile, &worker->factors,
        &(struct row_statistics){worker->band_records, plan->eps, limits->least_rstd,
                                 limits->most_rstd, plan->centred});
    save_statistics(worker);
    return worker->band.count;
}
