// The step that writes y or dx.
#include "steps.h"

static void open_all(struct worker *w, struct area area, struct tile *tile) {
    normkit_open_tile(w, area, tile);
    normkit_open_parameters(w, area, tile);
    if (is_backward(w->g))
        normkit_open_gradient(w, area, tile);
    else
        normkit_open_shortcut(w, area, tile);
    normkit_open_output(w, area, tile);
}

static struct row_totals chunk_totals_at(const struct worker *w, const struct totals *totals,
                                         struct area area) {
    const bool joins = area.positions.count == w->g->positions; // the groups' runs of totals
    const int64_t all = parameter_positions(w->g),
                  skipped = area.positions.first - totals->window.first;
    const int64_t bytes = skipped * dtype_size(w->g->arithmetic);
    return (struct row_totals){
        totals->sums.data ? records_from(totals->sums, skipped) : totals->sums,
        {(char *)totals->pending[0] + bytes, (char *)totals->pending[1] + bytes},
        joins ? all : area.positions.count,
        joins ? 1 : w->g->groups,
        joins ? all : w->g->positions,
        area.lines.first - totals->chunk.first,
        totals->chunk.count,
        w->order->lines_per_carry};
}

static struct row_totals row_totals_at(const struct worker *w, const struct totals *totals,
                                       struct area area) {
    return w->order->short_sample ? normkit_open_samples(w, area)
                                  : chunk_totals_at(w, totals, area);
}

static void differentiate(const struct worker *w, struct area area, const struct tile *tile,
                          const struct totals *totals) {
    const struct loops *loops = &w->loops[w->schedule->tile_type];
    const bool sums = sums_by_position(w->g, w->order);
    if (sums && w->order->walk == ROWS) {
        const struct row_totals own = row_totals_at(w, totals, area);
        loops->differentiate(tile, &own);
        if (w->order->short_sample)
            normkit_close_samples(w, area, chunk_totals_at(w, totals, area));
        return;
    }
    if (sums) // first, since dx may replace dy
        loops->project(tile, POSITION_TOTALS,
                       records_from(totals->sums, area.positions.first - totals->window.first),
                       area.lines.first == totals->chunk.first);
    if (has(w->g, OP_DX) || has(w->g, OP_DSHORTCUT) || has_prologue(w->g))
        loops->differentiate(tile, NULL);
}

void normkit_apply(struct worker *w, struct range band, struct range positions,
                   struct factors factors, const struct totals *totals) {
    factors = normkit_spread_factors(w, factors, band.count);
    FOR_EACH_TILE (w, ((struct area){band, positions}), area) {
        struct tile tile;
        tile.factors =
            factors_from(w->g, factors, (area.lines.first - band.first) * w->order->pixels);
        open_all(w, area, &tile);
        if (is_backward(w->g))
            differentiate(w, area, &tile, totals);
        else if (quantizes_tiles(w->g))
            w->loops[w->schedule->tile_type].quantize(&tile);
        else
            w->loops[w->schedule->tile_type].normalize(&tile);
        normkit_close_output(w, area, &tile);
    }
}

// ---- Whole rows ----

static int64_t normalize_tile(const struct worker *w, struct range lines, const struct tile *tile,
                              struct whole_rows job) {
    const struct geometry *g = w->g;
    job.pipelines = w->schedule->pipelines;
    job.room = w->staging.paired;
    job.mean = field(w->statistics, MEAN);
    job.rstd = field(w->statistics, EXACT_RSTD);
    lines.count = w->line_loops->normalize_rows(tile, &job);
    normkit_write_vector(w->loops, vector_of(g, w->at, OP_MEAN, 0), lines, NORMKIT_F64, job.mean);
    normkit_write_vector(w->loops, vector_of(g, w->at, OP_RSTD, 0), lines, NORMKIT_F64, job.rstd);
    return lines.count;
}

int64_t normkit_run_whole_rows(struct worker *w, struct range band, struct factors *factors,
                               const struct totals *totals) {
    const struct geometry *g = w->g;
    const struct whole_rows job = {.loops = &w->loops[w->schedule->tile_type],
                                   .quantizes = quantizes_tiles(g),
                                   .batch = w->schedule->batch_rows,
                                   .centred = g->centred,
                                   .eps = g->eps,
                                   .keeps_offset = keeps_offset(g)};
    if (is_backward(g)) {
        normkit_settle_statistics(w, band, (struct part_sums){0}, factors, (struct records){0});
        if (factors->extreme)
            return 0;
    }
    FOR_EACH_TILE (w, ((struct area){band, {0, g->positions}}), area) {
        struct tile tile;
        struct area done = area;
        open_all(w, area, &tile);
        if (is_backward(g)) {
            const struct row_totals own = row_totals_at(w, totals, area);
            tile.factors = factors_from(g, *factors, area.lines.first - band.first);
            done.lines.count = w->line_loops->differentiate_rows(&tile, &job, &own);
            if (w->order->short_sample && done.lines.count > 0)
                normkit_close_samples(w, done, chunk_totals_at(w, totals, done));
        } else {
            done.lines.count = normalize_tile(w, area.lines, &tile, job);
        }
        normkit_close_output(w, done, &tile);
        if (done.lines.count < area.lines.count)
            return end_of(done.lines) - band.first;
    }
    return band.count;
}
