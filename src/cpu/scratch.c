#include "scratch.h"

#include <string.h>

INLINE void *take_if(bool needed, struct arena *arena, int64_t bytes) {
    return needed ? take(arena, bytes) : NULL;
}

// Each array starts a cache line, and no two lie a large power of two apart.
INLINE int64_t pitch_for(int64_t count) { return ((count + 15) & -16) | 16; }

INLINE struct records take_records(struct arena *arena, int fields, int low_fields, int64_t count) {
    const int64_t pitch = pitch_for(count);
    double *data =
        take_if(count > 0, arena, (fields + low_fields) * pitch * (int64_t)sizeof(double));
    return (struct records){data ? data + low_fields * pitch : NULL, pitch};
}

INLINE struct records take_sums(const struct geometry *g, struct arena *arena, int fields,
                                int64_t count) {
    return take_records(arena, fields, is_f64(g) ? fields : 0, count);
}

INLINE struct factors take_factors(const struct geometry *g, struct arena *arena, int arrays,
                                   int64_t count) {
    const int64_t pitch = pitch_for(count) * dtype_size(g->arithmetic);
    return (struct factors){take_if(count > 0, arena, arrays * pitch), pitch, false};
}

INLINE void place_shared(const struct plan *plan, struct arena *arena, struct shared *shared) {
    const struct geometry *g = &plan->geometry;
    const struct schedule *s = &plan->schedule;
    const bool by_step = s->grouping == BY_STEP;
    const int64_t fields = is_f64(g) ? 2 * SUM_FIELDS : SUM_FIELDS;
    // Without totals, sets may be so many that this product would overflow.
    const bool merges = merges_totals(g, &plan->order, s);
    const int64_t totals = merges ? s->sets * totals_of(g) * g->parameters : 0;
    const int64_t sums = plan->order.parts * fields * g->lines;
    shared->progress =
        take_if(s->workers > 1, arena, s->workers * (int64_t)sizeof(struct progress));
    shared->set_totals = take_if(merges, arena, totals * dtype_size(set_totals_type(g)));
    shared->moments_or_projections = (struct part_sums){
        take_if(by_step, arena, sums * (int64_t)sizeof(double)), g->lines, fields};
    shared->factors = take_factors(g, arena, FACTORS, by_step ? g->lines : 0);
    shared->extreme = take_if(by_step, arena, g->lines);
}

INLINE void place_stage(bool needed, struct arena *arena, int64_t bytes, struct stage *stage) {
    stage->memory = take_if(needed, arena, bytes);
    stage->held.lines = (struct range){0, 0};
}

INLINE void place_staging(const struct plan *plan, struct arena *arena, struct staging *staging) {
    const struct geometry *g = &plan->geometry;
    const struct schedule *s = &plan->schedule;
    const int64_t tile =
        s->tile_lines * (s->tile_positions * dtype_size(s->tile_type) + s->stage_padding);
    const bool adds = has(g, OP_RESIDUAL);
    place_stage(adds || s->staged & BIT(g->input), arena, tile, &staging->input);
    place_stage(s->staged & (BIT(OP_DY) | BIT(OP_RESIDUAL)), arena, tile, &staging->other);
    place_stage(s->staged & BIT(OP_DX_ADDEND), arena, tile, &staging->addend);
    const int64_t band = s->band_lines * g->positions;
    place_stage(discards_dx(g) || s->staged & BIT(g->output) || (is_backward(g) && has_prologue(g)),
                arena, quantizes_bands(g) ? band * dtype_size(g->arithmetic) : tile,
                &staging->output);
    if (quantizes(g)) {
        staging->block_scales = take(arena, band / g->block_size * (int64_t)sizeof(float));
        staging->codes = take(arena, band);
        staging->floats = take_if(is_f64(g), arena, band * (int64_t)sizeof(float));
    }
    // Masks are written and read in whole vectors, which may pass their ends.
    const int64_t mask = s->tile_lines * s->tile_positions + 2 * WIDEST_VECTOR;
    place_stage(is_padded(g), arena, mask, &staging->mask);
    staging->mask_line = take_if(is_padded(g), arena, s->tile_positions + WIDEST_VECTOR);
    staging->kept = take_if(has_dropout(g), arena, mask);
    place_stage(s->staged & (BIT(OP_GATE) | BIT(OP_SHORTCUT)), arena, tile, &staging->side);
    place_stage(has_prologue(g), arena, tile, &staging->gated);
    place_stage(stages_epilogue(g), arena, tile, &staging->z);
    staging->dside = take_if(has(g, OP_DGATE) || s->staged & BIT(OP_DSHORTCUT), arena, tile);
    staging->x_to_add = take_if(adds && s->staged & BIT(OP_X), arena, tile);

    const int64_t window = s->parameter_window * dtype_size(g->arithmetic);
    staging->weight = take_if(s->converted & BIT(OP_WEIGHT), arena, window);
    staging->bias = take_if(s->converted & BIT(OP_BIAS), arena, window);
    staging->window = (struct range){0, 0};
    const bool pairs = s->pipelines && s->tile_type == NORMKIT_BF16;
    staging->paired =
        take_if(pairs, arena, 2 * round_up(g->positions, WIDEST_VECTOR) * (int64_t)sizeof(float));
    staging->unrepeated = take_if(g->repeats > 1, arena, window / g->repeats);
    staging->parameter_offsets = take_if(has_parameter_offsets(g, &plan->order), arena,
                                         (s->tile_lines + g->groups) * (int64_t)sizeof(int64_t));
    if (!is_modulated(g))
        return;
    const int64_t lines = plan->order.short_sample;
    const int64_t table = (lines ? s->tile_lines / lines : 1) *
                          (g->groups > 1 ? g->parameters : s->tile_positions) *
                          dtype_size(g->arithmetic);
    staging->modulated = (struct area){{0, 0}, {0, 0}};
    staging->scales = take(arena, table);
    staging->sample_weight = take(arena, table);
    staging->sample_bias = take(arena, table);
    for (int i = 0; i < TOTALS; i++)
        staging->sample_totals[i] = take_if(lines && is_backward(g), arena, table);
}

INLINE void place_totals(const struct plan *plan, struct arena *arena, struct totals *totals) {
    const struct geometry *g = &plan->geometry;
    const struct order *o = &plan->order;
    const int64_t window = o->sums_totals ? plan->schedule.totals_window : 0;
    totals->sums = take_sums(g, arena, totals_of(g), keeps_totals_pending(g, o) ? 0 : window);
    if (!o->sums_totals || !g->by_position || o->walk != ROWS)
        return;
    const int64_t bytes = pitch_for(window) * dtype_size(g->arithmetic);
    char *pending = take(arena, totals_of(g) * bytes);
    if (!pending)
        return;
    totals->pending[0] = memset(pending, 0, (size_t)(totals_of(g) * bytes));
    totals->pending[1] = pending + (totals_of(g) - 1) * bytes;
}

INLINE void place_counts(struct arena *arena, int64_t lines, int64_t statistics, int64_t parts,
                         struct counts *counts) {
    const int64_t size = sizeof(double);
    *counts = (struct counts){.asked = take(arena, lines * size)};
    counts->guessed = take(arena, statistics * size);
    counts->merged = take(arena, statistics * size);
    counts->of_parts = take(arena, (parts + 1) * size);
}

// A sample's own plan is not known beforehand, so it gets the most that normkit.h allows.
static int64_t bytes_for_sample(const struct geometry *g) {
    return (4 << 20) - (64 << 10) + 320 * g->members;
}

INLINE void place_worker(const struct plan *plan, struct arena *arena, struct worker *w,
                         struct results *results) {
    const struct geometry *g = &plan->geometry;
    const struct order *o = &plan->order;
    if (plan->schedule.grouping == BY_SAMPLE) {
        w->sample_memory = take(arena, bytes_for_sample(g));
        return;
    }
    const int64_t lines = plan->schedule.band_lines, entries = lines * o->copies * o->pixels;
    const int64_t statistics = statistics_of(g, (struct range){0, lines}).count;
    w->entry_sums = take_sums(g, arena, SUM_FIELDS, entries > statistics ? entries : 0);
    w->part_sums = take_sums(g, arena, SUM_FIELDS, o->parts > 1 ? lines : 0);
    w->band_sums = take_sums(g, arena, SUM_FIELDS, lines);
    w->statistics = take_records(arena, STATISTIC_FIELDS, 0, statistics);
    w->entry_factors = take_factors(g, arena, entries > lines ? FACTORS : PRESCALE + 1, entries);
    w->group_factors = take_factors(g, arena, FACTORS, g->members > 1 ? statistics : 0);
    w->centres = take(arena, statistics * dtype_size(g->arithmetic));
    if (is_padded(g))
        place_counts(arena, lines, statistics, o->parts, &w->counts);
    place_staging(plan, arena, &w->staging);
    results->factors = take_factors(g, arena, FACTORS, lines);
    results->terms = take_records(arena, TOTALS, 0, g->by_position ? 0 : lines);
    place_totals(plan, arena, &results->totals);
}

// The same code measures, with no memory, and places.
void normkit_measure_scratch(struct plan *plan) {
    struct arena for_all = {NULL, 0}, for_one = {NULL, 0};
    struct shared shared;
    struct worker worker;
    struct results results;
    place_shared(plan, &for_all, &shared);
    place_worker(plan, &for_one, &worker, &results);
    plan->shared_bytes = for_all.used;
    plan->worker_bytes = for_one.used;
}

void normkit_place_shared(const struct plan *plan, char *memory, struct shared *shared) {
    place_shared(plan, &(struct arena){memory, 0}, shared);
}

void normkit_place_worker(const struct plan *plan, const struct addresses *at, char *memory,
                          int64_t thread, struct worker *worker, struct results *results) {
    worker->g = &plan->geometry;
    worker->order = &plan->order;
    worker->schedule = &plan->schedule;
    worker->at = at;
    worker->loops = normkit_loops();
    worker->line_loops = worker->loops[plan->geometry.arithmetic].lines;
    char *own = memory + plan->shared_bytes + thread * plan->worker_bytes;
    place_worker(plan, &(struct arena){own, 0}, worker, results);
}
