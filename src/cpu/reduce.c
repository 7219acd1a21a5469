// The steps that sum over positions: tile by tile within a part, and then part by part.
#include <string.h>

#include "steps.h"

void normkit_store_sum(struct worker *w, struct range band, struct range positions) {
    FOR_EACH_TILE (w, ((struct area){band, positions}), area)
        normkit_add_residual(w, area);
}

// A tile's entries are its rows in a row walk, and its columns otherwise. `factors` and `sums` have
// an element for each of the whole area's.
static void sum_area(struct worker *w, struct area whole, enum terms terms, struct factors factors,
                     struct records sums, bool first) {
    const struct geometry *g = w->g;
    const bool joins = terms != PROJECTIONS && w->order->joins_members;
    const struct loops *loops = &w->loops[w->schedule->tile_type];
    sum_loop *sum = terms == PROJECTIONS ? loops->project : loops->measure;
    FOR_EACH_TILE (w, whole, area) {
        const int64_t line = area.lines.first - whole.lines.first;
        const int64_t entry = joins ? line / g->members : line * w->order->pixels;
        struct tile tile;
        normkit_open_tile(w, area, &tile);
        tile.factors = factors_from(g, factors, entry);
        if (terms == PROJECTIONS) {
            normkit_open_parameters(w, area, &tile);
            normkit_open_gradient(w, area, &tile);
        }
        if (joins) { // the members lie back to back, and make one row
            static const struct formula of_rows = {0};
            tile.formula = &of_rows;
            tile.rows = area.lines.count / g->members;
            tile.columns = g->members * g->positions;
            tile.x.stride = tile.columns * dtype_size(w->schedule->tile_type);
        }
        sum(&tile, terms, records_from(sums, entry),
            first && area.positions.first == whole.positions.first);
    }
}

// ---- Moments ----

// How statistics spread over entries.
static struct repeat entries_of(const struct worker *w, int64_t statistics) {
    const struct order *o = w->order;
    return (struct repeat){statistics, o->joins_members ? 1 : w->g->members * o->pixels, o->copies};
}

static bool repeats(struct repeat repeat) { return repeat.adjacent * repeat.copies > 1; }

// What sum_moments takes: `centres` may be NULL for 0, and `prescales` for 1.
struct about {
    const void *centres, *prescales;
};

// Sums `windows` ranges of positions, `spacing` apart, for each statistic of the area.
static void sum_moments(struct worker *w, struct area area, int64_t windows, int64_t spacing,
                        struct about about, struct records moments) {
    const struct repeat repeat = entries_of(w, statistics_of(w->g, area.lines).count);
    struct factors factors = w->entry_factors;
    factors.extreme = about.prescales;
    if (about.centres)
        w->line_loops->spread(factor(factors, CENTRE), about.centres, repeat);
    if (about.prescales)
        w->line_loops->spread(factor(factors, PRESCALE), about.prescales, repeat);
    const struct records sums = repeats(repeat) ? w->entry_sums : moments;
    for (int64_t i = 0; i < windows; i++, area.positions.first += spacing)
        sum_area(w, area, about.centres ? DEVIATIONS : POWERS, factors, sums, i == 0);
    if (repeats(repeat))
        w->line_loops->join(moments, sums, SUM + 1, repeat);
}

// While the worker's centres are 0. The loops for padding always take some.
static struct about about_zero(const struct worker *w, const void *prescales) {
    return (struct about){is_padded(w->g) ? w->centres : NULL, prescales};
}

static char *centre_at(const struct worker *w, int64_t statistic) {
    return (char *)w->centres + statistic * dtype_size(w->g->arithmetic);
}

static const double *add_counts(const struct worker *w, double *sums, int64_t statistics,
                                const double *counts, bool first) {
    w->loops[NORMKIT_F32].lines->tally((struct records){sums, 0}, 0, counts, statistics, first);
    return sums;
}

// Sets each centre to the mean of a few of the statistic's values, or else to 0 and returns false.
static bool guess_centres(struct worker *w, struct area part, const void *prescales,
                          struct records moments) {
    const struct geometry *g = w->g;
    const struct order *o = w->order;
    const int64_t count = statistics_of(g, part.lines).count;
    memset(w->centres, 0, (size_t)(count * dtype_size(g->arithmetic)));
    if (o->guesses == 0 || part.positions.count < o->guesses * o->guess_positions)
        return false;
    const int64_t spacing =
        part.positions.count / (o->guesses * o->guess_positions) * o->guess_positions;
    part.positions.count = o->guess_positions;
    sum_moments(w, part, o->guesses, spacing, about_zero(w, prescales), moments);
    struct equal_counts all = {.values = (double)(o->guesses * o->guess_positions * g->members),
                               .all = count};
    for (int64_t i = 0; is_padded(g) && i < o->guesses; i++, part.positions.first += spacing)
        all.counts = add_counts(w, w->counts.guessed, count,
                                normkit_count_valid(w, part.lines, part.positions), i == 0);
    FOR_EACH_RUN (run, all)
        w->line_loops->average(centre_at(w, run.statistics.first),
                               field(moments, SUM) + run.statistics.first, run.statistics.count,
                               run.values);
    return true;
}

// Returns a range that holds all centres that moved.
static struct range recentre(const struct worker *w, struct equal_counts all, struct range some,
                             struct records moments) {
    struct range moved = {0, 0};
    all.statistics.first = some.first;
    all.all = end_of(some);
    FOR_EACH_RUN (run, all) {
        const int64_t first = run.statistics.first;
        const struct range own = w->line_loops->recentre(
            records_from(moments, first), centre_at(w, first), run.statistics.count, run.values);
        if (own.count > 0) {
            moved.first = moved.count > 0 ? moved.first : first + own.first;
            moved.count = first + end_of(own) - moved.first;
        }
    }
    return moved;
}

// A statistic whose centre was too far from its mean is summed again, from cache, with a better
// one. The others among them come out the same.
void normkit_measure(struct worker *w, struct range band, int64_t part, const void *prescales,
                     struct records moments) {
    const struct geometry *g = w->g;
    const struct area area = {band, part_range(g, w->order, part)};
    const int64_t count = statistics_of(g, band).count, real = dtype_size(g->arithmetic);
    const bool guessed = guess_centres(w, area, prescales, moments);
    sum_moments(w, area, 1, 0,
                guessed ? (struct about){w->centres, prescales} : about_zero(w, prescales),
                moments);
    if (!g->centred) {
        memset(field(moments, SUM), 0, (size_t)count * sizeof(double));
        memset(field(moments, SUMMED_ABOUT), 0, (size_t)count * sizeof(double));
        return;
    }
    const struct equal_counts all = count_values(w, band, area.positions);
    struct range again = {0, count};
    for (int repeat = 0;; repeat++) {
        const struct range moved = recentre(w, all, again, moments);
        if (moved.count == 0 || repeat == MOST_REPEATS)
            return;
        // For fewer lines, a tile that is a copy would have to be made again, and then once more.
        if (w->order->copies == 1 && !w->staging.input.memory)
            again = moved;
        const struct range lines = {band.first + again.first * g->members,
                                    again.count * g->members};
        const struct about about = {centre_at(w, again.first),
                                    prescales ? (const char *)prescales + again.first * real
                                              : NULL};
        sum_moments(w, (struct area){lines, area.positions}, 1, 0, about,
                    records_from(moments, again.first));
    }
}

static void copy_sums(const struct worker *w, struct records to, struct records from, int fields,
                      int64_t count) {
    for (int which = is_f64(w->g) ? -fields : 0; which < fields; which++)
        memcpy(field(to, which), field(from, which), (size_t)count * sizeof(double));
}

// Each statistic has its own two counts. One that has had no value yet has no centre to keep.
static NOINLINE void merge_padded(struct worker *w, struct range band, struct range positions,
                                  struct records moments) {
    const int64_t count = statistics_of(w->g, band).count;
    const double *before = w->counts.merged, *own = normkit_count_valid(w, band, positions);
    for (int64_t first = 0, end = 0; first < count; first = end) {
        while (end < count && before[end] == before[first] && own[end] == own[first])
            end++;
        const struct records into = records_from(w->band_sums, first),
                             from = records_from(moments, first);
        if (before[first] == 0)
            copy_sums(w, into, from, SUM_FIELDS, end - first);
        else if (own[first] > 0)
            w->line_loops->merge(into, before[first], from, own[first], end - first);
    }
}

struct records normkit_measure_band(struct worker *w, struct range band, const void *prescales,
                                    struct part_sums stored) {
    const struct geometry *g = w->g;
    const int64_t count = statistics_of(g, band).count;
    if (stored.data)
        copy_sums(w, w->band_sums, sums_of_part(stored, 0, band.first), SUM_FIELDS, count);
    else
        normkit_measure(w, band, 0, prescales, w->band_sums);
    for (int64_t part = 1; part < w->order->parts; part++) {
        const struct range positions = part_range(g, w->order, part);
        const struct records moments =
            stored.data ? sums_of_part(stored, part, band.first) : w->part_sums;
        if (is_padded(g))
            add_counts(w, w->counts.merged, count,
                       normkit_count_valid(w, band, part_range(g, w->order, part - 1)), part == 1);
        if (!stored.data)
            normkit_measure(w, band, part, prescales, moments);
        if (is_padded(g))
            merge_padded(w, band, positions, moments);
        else
            w->line_loops->merge(w->band_sums, (double)(positions.first * g->members), moments,
                                 (double)(positions.count * g->members), count);
    }
    return w->band_sums;
}

// ---- Projections ----

static int count_projections(const struct worker *w) {
    return count_sums(w->schedule->formula.form, PROJECTIONS);
}

void normkit_project(struct worker *w, struct range band, int64_t part, struct factors factors,
                     struct records projections) {
    const struct repeat repeat = {band.count, w->order->pixels, w->order->copies};
    sum_area(w, (struct area){band, part_range(w->g, w->order, part)}, PROJECTIONS,
             normkit_spread_factors(w, factors, band.count),
             repeats(repeat) ? w->entry_sums : projections, true);
    if (repeats(repeat))
        w->line_loops->join(projections, w->entry_sums, count_projections(w), repeat);
}

struct records normkit_project_band(struct worker *w, struct range band, struct factors factors,
                                    struct part_sums stored) {
    if (stored.data)
        copy_sums(w, w->band_sums, sums_of_part(stored, 0, band.first), count_projections(w),
                  band.count);
    else
        normkit_project(w, band, 0, factors, w->band_sums);
    for (int64_t part = 1; part < w->order->parts; part++) {
        if (!stored.data)
            normkit_project(w, band, part, factors, w->part_sums);
        const struct records sums =
            stored.data ? sums_of_part(stored, part, band.first) : w->part_sums;
        for (int which = 0; which < count_projections(w); which++)
            w->line_loops->tally(w->band_sums, which, field(sums, which), band.count, false);
    }
    return w->band_sums;
}
