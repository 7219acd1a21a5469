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

// Sets each centre to the mean of a few of the statistic's values, or else to 0 and returns false.
static bool guess_centres(struct worker *w, struct area part, const void *prescales,
                          struct records moments) {
    const struct geometry *g = w->g;
    const struct order *o = w->order;
    const int64_t count = statistics_of(g, part.lines).count;
    if (o->guesses == 0 || part.positions.count < o->guesses * o->guess_positions) {
        memset(w->centres, 0, (size_t)(count * dtype_size(g->arithmetic)));
        return false;
    }
    const int64_t spacing =
        part.positions.count / (o->guesses * o->guess_positions) * o->guess_positions;
    part.positions.count = o->guess_positions;
    sum_moments(w, part, o->guesses, spacing, (struct about){NULL, prescales}, moments);
    w->line_loops->average(w->centres, field(moments, SUM), count,
                           (double)(o->guesses * o->guess_positions * g->members));
    return true;
}

// A statistic whose centre was too far from its mean is summed again, from cache, with a better
// one. The others among them come out the same.
void normkit_measure(struct worker *w, struct range band, int64_t part, const void *prescales,
                     struct records moments) {
    const struct geometry *g = w->g;
    const struct area area = {band, part_range(g, w->order, part)};
    const int64_t count = statistics_of(g, band).count, real = dtype_size(g->arithmetic);
    const bool guessed = guess_centres(w, area, prescales, moments);
    sum_moments(w, area, 1, 0, (struct about){guessed ? w->centres : NULL, prescales}, moments);
    if (!g->centred) {
        memset(field(moments, SUM), 0, (size_t)count * sizeof(double));
        memset(field(moments, SUMMED_ABOUT), 0, (size_t)count * sizeof(double));
        return;
    }
    const double values = (double)(area.positions.count * g->members);
    struct range again = {0, count};
    for (int repeat = 0;; repeat++) {
        const struct range moved =
            w->line_loops->recentre(records_from(moments, again.first),
                                    (char *)w->centres + again.first * real, again.count, values);
        if (moved.count == 0 || repeat == MOST_REPEATS)
            return;
        // For fewer lines, a tile that is a copy would have to be made again, and then once more.
        if (w->order->copies == 1 && !w->staging.input.memory)
            again = (struct range){again.first + moved.first, moved.count};
        const struct range lines = {band.first + again.first * g->members,
                                    again.count * g->members};
        const struct about about = {(char *)w->centres + again.first * real,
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
        if (!stored.data)
            normkit_measure(w, band, part, prescales, w->part_sums);
        w->line_loops->merge(w->band_sums, (double)(positions.first * g->members),
                             stored.data ? sums_of_part(stored, part, band.first) : w->part_sums,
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
