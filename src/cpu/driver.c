#include "driver.h"

#include "lengths.h"

// ---- Bands and chunks ----

static struct range band_at(const struct schedule *s, int64_t index) {
    const int64_t run = index < s->bands_per_run ? 0 : index / s->bands_per_run;
    const int64_t skipped = (index - run * s->bands_per_run) * s->band_lines;
    return (struct range){run * s->run_lines + skipped,
                          least(s->band_lines, s->run_lines - skipped)};
}

// By position, a chunk's bands are neighbours. By line, they are the same channels of neighbouring
// samples.
struct chunk {
    int64_t first, count, stride; // of its bands
    int64_t set;
};

static struct chunk chunk_at(const struct plan *plan, int64_t index) {
    const struct schedule *s = &plan->schedule;
    if (s->chunks == 1)
        return (struct chunk){0, s->bands, 1, 0};
    if (plan->geometry.by_position) {
        const int64_t samples = plan->order.samples;
        const int64_t chunks = s->chunks / samples, bands = s->bands / samples;
        const int64_t skipped = index % chunks * s->chunk_bands;
        return (struct chunk){index / chunks * bands + skipped,
                              least(s->chunk_bands, bands - skipped), 1, index};
    }
    const int64_t set = index / s->bands_per_run, run = set * s->chunk_bands;
    return (struct chunk){run * s->bands_per_run + index % s->bands_per_run,
                          least(s->chunk_bands, s->bands / s->bands_per_run - run),
                          s->bands_per_run, set};
}

static struct range band_of(const struct schedule *s, struct chunk chunk, int64_t i) {
    return band_at(s, chunk.first + i * chunk.stride);
}

// ---- Totals ----

static bool sums_by_line(const struct plan *plan) {
    return plan->order.sums_totals && !plan->geometry.by_position;
}

static void open_totals(const struct plan *plan, struct chunk chunk, struct range positions,
                        struct totals *totals) {
    const struct range first = band_of(&plan->schedule, chunk, 0);
    const struct range last = band_of(&plan->schedule, chunk, chunk.count - 1);
    totals->window = plan->geometry.by_position ? positions : channels_of(&plan->geometry, first);
    totals->chunk = (struct range){first.first, end_of(last) - first.first};
}

static void add_terms(const struct worker *w, struct results *r, bool first) {
    for (int total = 0; total < TOTALS; total++)
        w->line_loops->tally(r->totals.sums, total, field(r->terms, total), r->totals.window.count,
                             first);
}

static int64_t count_merges(const struct plan *plan) {
    return divide_up(plan->geometry.parameters, WIDEST_MERGE);
}

static void merge(const struct job *job, struct worker *w, struct results *r, int64_t unit) {
    const int64_t first = unit * WIDEST_MERGE;
    normkit_merge(w, (struct range){first, least(WIDEST_MERGE, w->g->parameters - first)},
                  job->shared.set_totals);
}

// ---- BY_BAND and WHOLE_ROWS: one pass takes each chunk through all steps ----

static bool applies(const struct plan *plan) {
    return plan->geometry.written & operands_like_x() & ~BIT(OP_SUM) ||
           sums_by_position(&plan->geometry, &plan->order);
}

static void run_band(const struct plan *plan, struct worker *w, struct results *r,
                     struct range band) {
    const struct range positions = {0, w->g->positions};
    const struct part_sums none = {0};
    if (has(w->g, OP_SUM))
        normkit_store_sum(w, band, positions);
    if (plan->schedule.grouping == WHOLE_ROWS) {
        const int64_t done = normkit_run_whole_rows(w, band, &r->factors, &r->totals);
        band = (struct range){band.first + done, band.count - done};
        if (band.count == 0)
            return;
    }
    normkit_settle_statistics(w, band, none, &r->factors, r->terms);
    if (is_backward(w->g))
        normkit_settle_gradients(w, band, none, &r->factors, r->terms);
    if (applies(plan))
        normkit_apply(w, band, positions, r->factors, &r->totals);
}

static void run_chunk(const struct job *job, struct worker *w, struct results *r, int64_t unit) {
    const struct plan *plan = job->plan;
    const struct chunk chunk = chunk_at(plan, unit);
    if (plan->order.sums_totals)
        open_totals(plan, chunk, (struct range){0, w->g->positions}, &r->totals);
    for (int64_t i = 0; i < chunk.count; i++) {
        run_band(plan, w, r, band_of(w->schedule, chunk, i));
        if (quantizes_bands(w->g))
            normkit_quantize_band(w, band_of(w->schedule, chunk, i));
        if (sums_by_line(plan))
            add_terms(w, r, i == 0);
    }
    if (plan->order.sums_totals)
        normkit_finish_chunk(w, &r->totals, chunk.set, job->shared.set_totals);
}

// ---- BY_STEP: a pass for each step, with the sums and factors shared in between ----

static struct factors shared_factors(const struct job *job, struct range band) {
    struct factors factors = factors_from(&job->plan->geometry, job->shared.factors, band.first);
    factors.extreme = job->shared.extreme[band.first];
    return factors;
}

// Units follow memory: each of `owners`, a band or a chunk, has `cuts` of its positions, and the
// owners in a column walk's row lie side by side. Returns the owner.
static int64_t split_unit(const struct plan *plan, int64_t unit, int64_t cuts, int64_t *cut) {
    const int64_t side_by_side = plan->geometry.by_position ? 1 : plan->schedule.bands_per_run;
    *cut = unit / side_by_side % cuts;
    return unit / (side_by_side * cuts) * side_by_side + unit % side_by_side;
}

static void measure(const struct job *job, struct worker *w, struct results *r, int64_t unit) {
    int64_t part = 0;
    const struct range band =
        band_at(w->schedule, split_unit(job->plan, unit, w->order->parts, &part));
    if (has(w->g, OP_SUM))
        normkit_store_sum(w, band, part_range(w->g, w->order, part));
    normkit_measure(w, band, part, NULL,
                    sums_of_part(job->shared.moments_or_projections, part, band.first));
}

static void project(const struct job *job, struct worker *w, struct results *r, int64_t unit) {
    int64_t part = 0;
    const struct range band =
        band_at(w->schedule, split_unit(job->plan, unit, w->order->parts, &part));
    normkit_project(w, band, part, shared_factors(job, band),
                    sums_of_part(job->shared.moments_or_projections, part, band.first));
}

static void settle(const struct job *job, struct worker *w, struct results *r, int64_t unit,
                   bool gradients) {
    const struct plan *plan = job->plan;
    const struct chunk chunk = chunk_at(plan, unit);
    const bool sums = sums_by_line(plan) && gradients == is_backward(w->g);
    if (sums)
        open_totals(plan, chunk, (struct range){0, 0}, &r->totals);
    for (int64_t i = 0; i < chunk.count; i++) {
        const struct range band = band_of(w->schedule, chunk, i);
        struct factors factors = gradients ? shared_factors(job, band)
                                           : factors_from(w->g, job->shared.factors, band.first);
        (WITH_BACKWARD && gradients ? normkit_settle_gradients : normkit_settle_statistics)(
            w, band, job->shared.moments_or_projections, &factors, r->terms);
        job->shared.extreme[band.first] = factors.extreme;
        if (sums)
            add_terms(w, r, i == 0);
    }
    if (sums)
        normkit_finish_chunk(w, &r->totals, chunk.set, job->shared.set_totals);
}

static void settle_statistics(const struct job *job, struct worker *w, struct results *r,
                              int64_t unit) {
    settle(job, w, r, unit, false);
}

static void settle_gradients(const struct job *job, struct worker *w, struct results *r,
                             int64_t unit) {
    settle(job, w, r, unit, true);
}

static void apply(const struct job *job, struct worker *w, struct results *r, int64_t unit) {
    const struct plan *plan = job->plan;
    const struct schedule *s = &plan->schedule;
    int64_t window = 0;
    const struct chunk chunk = chunk_at(plan, split_unit(plan, unit, s->windows, &window));
    const int64_t first = window * s->window_positions;
    const struct range positions = {first, least(s->window_positions, w->g->positions - first)};
    if (sums_by_position(&plan->geometry, &plan->order))
        open_totals(plan, chunk, positions, &r->totals);
    for (int64_t i = 0; i < chunk.count; i++) {
        const struct range band = band_of(s, chunk, i);
        normkit_apply(w, band, positions, shared_factors(job, band), &r->totals);
    }
    if (sums_by_position(&plan->geometry, &plan->order))
        normkit_finish_chunk(w, &r->totals, chunk.set, job->shared.set_totals);
}

// ---- The list ----

static int64_t workers_to_merge(int64_t numbers) { return numbers / normkit_tuning.merge_elements; }

int normkit_list_passes(const struct plan *plan, struct pass passes[MOST_PASSES]) {
    const struct geometry *g = &plan->geometry;
    const struct schedule *s = &plan->schedule;
    int count = 0;
    if (WITH_FUSIONS && s->grouping == BY_SAMPLE) {
        passes[count++] = (struct pass){normkit_clear_padding, s->chunks, s->workers, false};
        passes[count++] = (struct pass){normkit_run_sample, s->chunks, s->workers, false};
    } else if (s->grouping != BY_STEP) {
        passes[count++] = (struct pass){run_chunk, s->chunks, s->workers, false};
    } else {
        const int64_t parts = s->bands * plan->order.parts;
        const int64_t settlers = workers_to_merge(g->lines * plan->order.parts * SUM_FIELDS);
        if (g->source == MEASURED)
            passes[count++] = (struct pass){measure, parts, s->workers, false};
        passes[count++] = (struct pass){settle_statistics, s->chunks, settlers, false};
        if (needs_projections(g, &plan->order))
            passes[count++] = (struct pass){project, parts, s->workers, false};
        if (is_backward(g))
            passes[count++] = (struct pass){settle_gradients, s->chunks, settlers, false};
        if (applies(plan))
            passes[count++] = (struct pass){apply, s->chunks * s->windows, s->workers, true};
    }
    if (merges_totals(g, &plan->order, s))
        passes[count++] = (struct pass){merge, count_merges(plan),
                                        workers_to_merge(g->parameters * s->sets * TOTALS), false};
    for (int i = 0; i < count; i++)
        passes[i].workers = clamp(passes[i].workers, 1, least(passes[i].units, s->workers));
    return count;
}
