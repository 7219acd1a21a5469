// The step that turns a band's projections into the rest of dx's factors and, for channels, into
// their terms of dweight and dbias.
#include <string.h>

#include "math/factors.h"
#include "steps.h"

static double damping_at(const struct geometry *g, struct factors f, int64_t i) {
    return f.extreme ? get_real(g, factor(f, DAMPING), i) : 1;
}

// Brings the whole batch's sums to this part's count, over which they will be averaged.
static struct records read_batch_sums(struct worker *w, struct range band, struct factors f) {
    const struct geometry *g = w->g;
    const struct table moments = normkit_table_of(g, w->at, OP_MOMENTS);
    const struct table sums = normkit_table_of(g, w->at, OP_GRADIENT_SUMS);
    const struct equal_counts all = find_divisors(w, band);
    for (int64_t i = 0; i < band.count; i++) {
        const int64_t channel = band.first + i;
        const double share =
            (all.counts ? all.counts[i] : all.values) / read_moments(&moments, 0, channel).count;
        for (int total = 0; total < TOTALS; total++)
            field(w->band_sums, PRODUCT + total)[i] = read_table(&sums, 0, total, channel) *
                                                      damping_at(g, f, i) * share *
                                                      get_real(g, factor(f, WEIGHT), i);
    }
    return w->band_sums;
}

// Returns the sums of each line's whole statistic, with the weight in them.
static struct records find_sums(struct worker *w, struct range band, struct part_sums stored,
                                struct factors f, struct records terms) {
    const struct geometry *g = w->g;
    if (reads_gradient_sums(g))
        return read_batch_sums(w, band, f);
    const struct records sums = normkit_project_band(w, band, f, stored);
    if (g->by_position && has_epilogue(g) && g->centred) // whose loops leave the offset out
        for (int64_t i = 0; i < band.count; i++)
            field(sums, PRODUCT)[i] += get_real(g, factor(f, OFFSET), i) * field(sums, GRADIENT)[i];
    if (g->by_position)
        return sums;
    if (has_epilogue(g)) // its sums have the offset in them already
        memset(field(sums, NORMAL), 0, (size_t)band.count * sizeof(double));
    FOR_EACH_RUN (run, find_divisors(w, band)) {
        const int64_t first = run.statistics.first * g->members;
        w->line_loops->weigh(
            &(struct weighing){records_from(sums, first), records_from(terms, first),
                               factors_from(g, f, first), run.statistics.count * g->members,
                               g->members, 1 / run.values, keeps_offset(g) && !has_epilogue(g)});
    }
    return sums;
}

static bool has_finite_terms(struct records terms, int64_t i) {
    return isfinite(field(terms, 0)[i]) && isfinite(field(terms, 1)[i]);
}

static bool overflowed(const struct geometry *g, struct records sums, struct records terms,
                       int64_t i) {
    if (g->source == RUNNING)
        return !has_finite_terms(terms, i);
    const double gradient = g->centred ? field(sums, GRADIENT)[i] : 0;
    return needs_damping(fabs(field(sums, PRODUCT)[i]) + fabs(gradient), is_f64(g));
}

// Sums again, with a damping for the lines that overflowed. Nothing helps one whose gain is NaN.
static COLD struct records find_damped_sums(struct worker *w, struct range band,
                                            struct records sums, struct factors *f,
                                            struct records terms) {
    const struct geometry *g = w->g;
    bool damps = false;
    for (int64_t i = 0; i < band.count; i++) {
        if (!overflowed(g, sums, terms, i) || isnan(get_real(g, factor(*f, GAIN), i)))
            continue;
        normkit_allow_extremes(w, f, band.count);
        set_real(g, factor(*f, DAMPING), i, damping_of(is_f64(g)));
        damps = true;
    }
    if (!damps)
        return sums;
    sums = find_sums(w, band, (struct part_sums){0}, *f, terms);
    for (int64_t i = 0; i < band.count; i++) {
        const double damping = damping_at(g, *f, i);
        for (int total = 0; total < TOTALS && !g->by_position && w->order->sums_totals; total++)
            field(terms, total)[i] /= damping;
        if (g->source == RUNNING) // where dx needs no sums, and stays undamped
            set_real(g, factor(*f, DAMPING), i, 1);
        else
            set_real(g, factor(*f, RSTD), i, get_real(g, factor(*f, RSTD), i) / damping);
    }
    return sums;
}

// dx is only dy * weight * rstd. The normalized values have no bound, so the totals may overflow.
static void settle_inference(struct worker *w, struct range band, struct part_sums stored,
                             struct factors *f, struct records terms) {
    if (w->order->sums_totals) {
        const struct records sums = find_sums(w, band, stored, *f, terms);
        bool finite = true;
        for (int64_t i = 0; i < band.count; i++)
            finite &= has_finite_terms(terms, i);
        if (!finite)
            find_damped_sums(w, band, sums, f, terms);
    }
    memset(factor(*f, LEVEL), 0, (size_t)(band.count * dtype_size(w->g->arithmetic)));
    memset(factor(*f, SLOPE), 0, (size_t)(band.count * dtype_size(w->g->arithmetic)));
}

static bool set_slopes(struct worker *w, struct range band, struct records sums, struct factors f) {
    const struct geometry *g = w->g;
    bool fits = true;
    FOR_EACH_RUN (run, find_divisors(w, band)) {
        const int64_t first = run.statistics.first * g->members;
        fits &= w->line_loops->set_slopes(factors_from(g, f, first), records_from(sums, first),
                                          run.statistics.count * g->members, 1 / run.values,
                                          g->centred, keeps_offset(g));
    }
    return fits;
}

// A line that is shorter than the floor is divided by a constant.
static void drop_floored_slopes(const struct worker *w, struct range band, struct factors f) {
    const struct geometry *g = w->g;
    for (int64_t i = 0; i < band.count; i++) {
        const double boost = f.extreme ? get_real(g, factor(f, BOOST), i) : 1;
        const double rstd = get_real(g, factor(f, RSTD), i) * damping_at(g, f, i);
        if (is_floored(rstd, 1 / g->floor / boost, is_f64(g)))
            set_real(g, factor(f, SLOPE), i, 0);
    }
}

void normkit_settle_gradients(struct worker *w, struct range band, struct part_sums stored,
                              struct factors *factors, struct records terms) {
    if (w->g->source == RUNNING) {
        settle_inference(w, band, stored, factors, terms);
    } else {
        const struct records sums = find_sums(w, band, stored, *factors, terms);
        if (!set_slopes(w, band, sums, *factors))
            set_slopes(w, band, find_damped_sums(w, band, sums, factors, terms), *factors);
    }
    if (w->g->floor > 0)
        drop_floored_slopes(w, band, *factors);
    if (!w->g->by_position && has_sample_parameters(w->g))
        normkit_demodulate(w, band.first / w->g->parameters, channels_of(w->g, band), terms);
    normkit_fold(w, band, factors);
}
