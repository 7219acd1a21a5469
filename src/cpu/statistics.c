// The step that settles a band's statistics: it measures or loads them, brings extreme ones into
// range, returns them to the caller, and makes the factors.
#include <string.h>

#include "math/factors.h"
#include "steps.h"

static void clear(struct records records, int which, int64_t count) {
    memset(field(records, which), 0, (size_t)count * sizeof(double));
}

static void fill(const struct worker *w, void *array, int64_t count, double value) {
    normkit_read_vector(w->loops, (struct vector){NULL, NULL}, (struct range){0, count}, value,
                        w->g->arithmetic, array);
}

// ---- Finding them, in the worker's `statistics` ----

static void measure(struct worker *w, struct range band, const void *prescales,
                    struct part_sums stored, struct records statistics) {
    const struct records moments = normkit_measure_band(w, band, prescales, stored);
    FOR_EACH_RUN (run, find_divisors(w, band)) {
        const int64_t first = run.statistics.first;
        w->line_loops->settle(
            records_from(statistics, first), records_from(moments, first), run.statistics.count,
            run.values, w->g->eps,
            prescales ? (const char *)prescales + first * dtype_size(w->g->arithmetic) : NULL);
    }
    double *rstd = field(statistics, EXACT_RSTD);
    for (int64_t i = 0; w->g->floor > 0 && i < band.count; i++) {
        const double largest = 1 / w->g->floor / (prescales ? get_real(w->g, prescales, i) : 1);
        rstd[i] = rstd[i] > largest ? largest : rstd[i];
    }
}

static void read_field(const struct worker *w, enum operand operand, struct range range,
                       int which) {
    normkit_read_vector(w->loops, vector_of(w->g, w->at, operand, 0), range, 0, NORMKIT_F64,
                        field(w->statistics, which));
}

static void load_shared(const struct worker *w, struct range band) {
    const struct table table = normkit_table_of(w->g, w->at, OP_MOMENTS);
    for (int64_t i = 0; i < band.count; i++) {
        const struct channel_moments given = read_moments(&table, 0, band.first + i);
        field(w->statistics, MEAN)[i] = given.mean;
        field(w->statistics, MEAN_LOW)[i] = given.mean_low;
        field(w->statistics, EXACT_RSTD)[i] = rstd_of(given, w->g->eps);
    }
}

static void load(const struct worker *w, struct range band) {
    const struct geometry *g = w->g;
    const struct range statistics = statistics_of(g, band);
    clear(w->statistics, MEAN_LOW, statistics.count);
    if (g->source == SHARED) {
        load_shared(w, band);
    } else if (g->source == RUNNING) {
        read_field(w, OP_RUNNING_MEAN, channels_of(g, band), MEAN);
        read_field(w, OP_RUNNING_VAR, channels_of(g, band), VARIANCE);
        w->line_loops->settle_running(w->statistics, band.count, g->eps);
    } else {
        if (g->centred && !from_output(g))
            read_field(w, OP_MEAN, statistics, MEAN);
        else
            clear(w->statistics, MEAN, statistics.count);
        read_field(w, OP_RSTD, statistics, EXACT_RSTD);
    }
    clear(w->statistics, VARIANCE, statistics.count); // x's own is not known
}

// ---- Extreme statistics ----

void normkit_allow_extremes(const struct worker *w, struct factors *factors, int64_t count) {
    for (unsigned set = factors->extreme ? 0 : FOR_EXTREMES; set; set &= set - 1)
        fill(w, factor(*factors, lowest_bit(set)), count, 1);
    factors->extreme = true;
}

// Measures again, from the first prescaled statistic to the last. With copies, a row holds all
// lines, so all are measured.
static void measure_prescaled(struct worker *w, struct range band, const char *prescales) {
    const struct geometry *g = w->g;
    struct range some = {0, statistics_of(g, band).count};
    for (; w->order->copies == 1 && some.count > 1 && get_real(g, prescales, some.first) == 1;
         some.count--)
        some.first++;
    while (w->order->copies == 1 && some.count > 1 && get_real(g, prescales, end_of(some) - 1) == 1)
        some.count--;
    measure(w, (struct range){band.first + some.first * g->members, some.count * g->members},
            prescales + some.first * dtype_size(g->arithmetic), (struct part_sums){0},
            records_from(w->statistics, some.first));
}

// A NaN among the sums may come from an overflow, which a prescale cures, or from x itself. Looking
// for that one takes less time than measuring all of its neighbours again.
static bool holds_nan(const struct worker *w, int64_t first_line) {
    enum { AT_ONCE = 128 };
    const struct geometry *g = w->g;
    double values[AT_ONCE];
    for (int64_t first = 0; first < g->positions; first += AT_ONCE)
        for (int64_t line = first_line; line < first_line + g->members; line++) {
            const struct range positions = {first, least(AT_ONCE, g->positions - first)};
            normkit_read_vector(w->loops, vector_of(g, w->at, has(g, OP_SUM) ? OP_SUM : OP_X, line),
                                positions, 0, NORMKIT_F64, values);
            for (int64_t i = 0; i < positions.count; i++)
                if (isnan(values[i]))
                    return true;
        }
    return false;
}

// Leaves the statistics as those of x * prescale.
static void choose_prescales(struct worker *w, struct range band, bool measured, void *prescales) {
    const struct geometry *g = w->g;
    const int64_t count = statistics_of(g, band).count;
    double *mean = field(w->statistics, MEAN), *low = field(w->statistics, MEAN_LOW);
    double *variance = field(w->statistics, VARIANCE), *rstd = field(w->statistics, EXACT_RSTD);
    bool scales = false;
    for (int64_t i = 0; i < count; i++) {
        const bool hopeless = measured && isnan(variance[i]) && !is_padded(g) && !has_dropout(g) &&
                              holds_nan(w, band.first + i * g->members);
        const double prescale =
            hopeless   ? 1
            : measured ? prescale_for_measured(mean[i] + low[i], variance[i], rstd[i], is_f64(g))
                       : prescale_for_given(mean[i], rstd[i], is_f64(g));
        set_real(g, prescales, i, prescale);
        mean[i] *= prescale;
        low[i] *= prescale;
        rstd[i] /= prescale;
        scales |= prescale != 1;
    }
    if (!measured)
        return;
    if (scales)
        measure_prescaled(w, band, prescales);
    for (int64_t i = 0; i < count; i++) {
        // A constant line needs no prescale, and its eps must not underflow. Nor does one help a
        // NaN.
        const double prescale = get_real(g, prescales, i);
        const bool constant = variance[i] == 0 && (prescale < 1 || isinf(rstd[i]));
        if (constant || isnan(variance[i]))
            set_real(g, prescales, i, 1);
        if (constant) {
            mean[i] /= prescale;
            low[i] /= prescale;
            rstd[i] = rstd_of_constant(g);
        }
    }
}

// Sets the factors so that ordinary lines keep their bits. Only the variance stays prescaled.
static COLD void rescale(struct worker *w, struct range band, bool measured, struct factors *f) {
    const struct geometry *g = w->g;
    const int64_t count = statistics_of(g, band).count;
    double *rstd = field(w->statistics, EXACT_RSTD);
    normkit_allow_extremes(w, f, count);
    choose_prescales(w, band, measured, factor(*f, PRESCALE));
    w->line_loops->set_factors(*f, w->statistics, count);
    f->extreme = false;
    for (int64_t i = 0; i < count; i++) {
        const double prescale = get_real(g, factor(*f, PRESCALE), i), gain = rstd[i];
        field(w->statistics, MEAN)[i] /= prescale;
        field(w->statistics, MEAN_LOW)[i] /= prescale;
        rstd[i] *= prescale;
        const bool fits = !(rstd[i] > limits_of(is_f64(g)).largest);
        set_real(g, factor(*f, GAIN), i, capped_gain(gain, is_f64(g)));
        set_real(g, factor(*f, BOOST), i, fits ? 1 : prescale);
        set_real(g, factor(*f, RSTD), i, fits ? rstd[i] : gain);
        f->extreme |= prescale != 1;
    }
}

static void make_factors(struct worker *w, struct range band, bool measured, struct factors *f) {
    f->extreme = false;
    if (!w->line_loops->set_factors(*f, w->statistics, statistics_of(w->g, band).count))
        rescale(w, band, measured, f);
}

// ---- What forward returns ----

static double prescale_at(const struct geometry *g, struct factors f, int64_t i) {
    return f.extreme ? get_real(g, factor(f, PRESCALE), i) : 1;
}

static void write_own_moments(struct worker *w, struct range band, struct factors f) {
    const struct table table = normkit_table_of(w->g, w->at, OP_MOMENTS);
    const struct equal_counts all = find_divisors(w, band);
    for (int64_t i = 0; i < band.count; i++) {
        const double prescale = prescale_at(w->g, f, i);
        write_moments(&table, band.first + i,
                      make_channel_moments(all.counts ? all.counts[i] : all.values,
                                           field(w->statistics, MEAN)[i] * prescale,
                                           field(w->statistics, MEAN_LOW)[i] * prescale,
                                           field(w->statistics, VARIANCE)[i], prescale));
    }
}

static void find_running_terms(struct worker *w, struct range band, struct factors f,
                               struct records terms) {
    const struct geometry *g = w->g;
    const double instances = (double)g->lines / (double)g->parameters, mean_share = 1 / instances;
    const double *mean = field(w->statistics, MEAN), *variance = field(w->statistics, VARIANCE);
    FOR_EACH_RUN (run, find_divisors(w, band)) {
        const double share = variance_share(run.values, instances, g->unbiased);
        VECTORIZED_FOR (int64_t i = run.statistics.first; i < end_of(run.statistics); i++) {
            field(terms, 0)[i] = mean[i] * mean_share;
            field(terms, 1)[i] = variance[i] * share;
        }
    }
    for (int64_t i = 0; f.extreme && i < band.count; i++)
        field(terms, 1)[i] = field(terms, 1)[i] / prescale_at(g, f, i) / prescale_at(g, f, i);
}

// Leaves the mean in one part, as it is saved.
static void report(struct worker *w, struct range band, struct factors f, struct records terms) {
    const struct geometry *g = w->g;
    const struct range statistics = statistics_of(g, band);
    double *mean = field(w->statistics, MEAN);
    if (writes(g, OP_MOMENTS))
        write_own_moments(w, band, f);
    // f32's loop, since statistics have no LOW_PART fields.
    w->loops[NORMKIT_F32].lines->tally(w->statistics, MEAN, field(w->statistics, MEAN_LOW),
                                       statistics.count, false);
    if (is_backward(g))
        return;
    normkit_write_vector(w->loops, vector_of(g, w->at, OP_MEAN, 0), statistics, NORMKIT_F64, mean);
    normkit_write_vector(w->loops, vector_of(g, w->at, OP_RSTD, 0), statistics, NORMKIT_F64,
                         field(w->statistics, EXACT_RSTD));
    if (w->order->sums_totals)
        find_running_terms(w, band, f, terms);
}

// ---- The step ----

void normkit_spread(const struct worker *w, unsigned set, struct factors from, struct repeat repeat,
                    struct factors *to) {
    to->extreme = from.extreme;
    for (set |= from.extreme ? FOR_EXTREMES : 0; set; set &= set - 1)
        w->line_loops->spread(factor(*to, lowest_bit(set)), factor(from, lowest_bit(set)), repeat);
}

// From the output, the tiles hold normalized values already.
static void leave_only_rstd(const struct worker *w, struct range band, struct factors factors) {
    fill(w, factor(factors, PRESCALE), band.count, 1);
    fill(w, factor(factors, GAIN), band.count, 1);
    fill(w, factor(factors, OFFSET), band.count, -0.0);
}

// The sample's scale and shift go into the weight and bias. Two factors that are set later lend
// room.
static NOINLINE void modulate_channels(const struct worker *w, struct range band,
                                       struct factors f) {
    const struct geometry *g = w->g;
    struct modulation job = {.samples = 1,
                             .count = band.count,
                             .weight = factor(f, WEIGHT),
                             .bias = finds_z(g) ? factor(f, BIAS) : NULL,
                             .scales = {has(g, OP_SCALE) ? factor(f, LEVEL) : NULL, 0, 0},
                             .shifts = {has(g, OP_SHIFT) ? factor(f, SLOPE) : NULL, 0, 0},
                             .to = {{factor(f, WEIGHT), 0, 0}, {factor(f, BIAS), 0, 0}}};
    FOR_EACH_OPERAND (operand, g->operands & (BIT(OP_SCALE) | BIT(OP_SHIFT)))
        normkit_read_vector(w->loops, vector_of(g, w->at, operand, band.first / g->parameters),
                            channels_of(g, band), 0, g->arithmetic,
                            (operand == OP_SCALE ? job.scales : job.shifts).data);
    w->line_loops->modulate(&job);
}

static void load_parameters(const struct worker *w, struct range band, struct factors factors) {
    const struct geometry *g = w->g;
    normkit_read_vector(w->loops, vector_of(g, w->at, OP_WEIGHT, 0), channels_of(g, band), 1,
                        g->arithmetic, factor(factors, WEIGHT));
    if (finds_z(g))
        normkit_read_vector(w->loops, vector_of(g, w->at, OP_BIAS, 0), channels_of(g, band), -0.0,
                            g->arithmetic, factor(factors, BIAS));
    if (has_sample_parameters(g))
        modulate_channels(w, band, factors);
}

void normkit_fold(const struct worker *w, struct range band, struct factors *factors) {
    const struct geometry *g = w->g;
    if (!g->by_position && !has_epilogue(g) &&
        !w->line_loops->fold(*factors, band.count, is_backward(g)))
        normkit_allow_extremes(w, factors, band.count);
}

void normkit_settle_statistics(struct worker *w, struct range band, struct part_sums stored,
                               struct factors *factors, struct records terms) {
    const struct geometry *g = w->g;
    const bool measured = g->source == MEASURED;
    struct factors of_groups = w->group_factors, *own = g->members > 1 ? &of_groups : factors;
    if (measured)
        measure(w, band, NULL, stored, w->statistics);
    else
        load(w, band);
    make_factors(w, band, measured, own);
    if (measured)
        report(w, band, *own, terms);
    if (measured && works_from_saved(g)) {
        clear(w->statistics, MEAN_LOW, statistics_of(g, band).count);
        clear(w->statistics, VARIANCE, statistics_of(g, band).count);
        make_factors(w, band, false, own);
    }
    if (g->members > 1)
        normkit_spread(w, NORMALIZER | 1U << (is_backward(g) ? RSTD : GAIN_LOW), of_groups,
                       (struct repeat){band.count / g->members, g->members, 1}, factors);
    if (from_output(g))
        leave_only_rstd(w, band, *factors);
    if (!g->by_position)
        load_parameters(w, band, *factors);
    if (!is_backward(g))
        normkit_fold(w, band, factors);
}
