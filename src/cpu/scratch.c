// Divides a call's scratch memory among its workers and their arrays.
#include "worker.h"

static inline struct records take_records(struct arena *arena, int fields, int64_t pitch) {
    return (struct records){take(arena, fields * pitch * (int64_t)sizeof(double)), pitch};
}

_Static_assert((int)MOMENT_FIELDS >= (int)SUM_FIELDS, "records serve both reductions");

static inline void place_worker(struct worker *worker, const struct job *job, struct arena *arena) {
    const struct plan *plan = job->plan;
    const struct schedule *s = &job->schedule;
    const int64_t real = dtype_size(plan->arithmetic);
    const int64_t pitch = worker->pitch = round_up(s->band_lines * s->replicas, 16) + SPARE_LINES;
    worker->band_records = take_records(arena, MOMENT_FIELDS, pitch);
    worker->part_records = take_records(arena, MOMENT_FIELDS, pitch);
    worker->leaf_records = take_records(arena, MOMENT_FIELDS, pitch);
    char *factors = take(arena, ALL_FACTORS * pitch * real);
    if (factors)
        point_factors(&worker->factors, factors, pitch * real);
    if (s->line_columns > 1) {
        const int64_t columns = round_up(slice_columns(s), 16) + SPARE_LINES;
        worker->column_records = take_records(arena, MOMENT_FIELDS, columns);
        worker->column_factors = take(arena, (ALL_FACTORS + 2) * columns * real);
    }

    // Backward has two more uses for a tile: zeros in place of x, and a dx that nobody wants.
    const int64_t tile_bytes = s->slice_lines * s->leaf_positions * dtype_size(s->tile_type);
    for (int i = 0; i < SUM; i++) {
        const bool used =
            s->staged[i] || (i == X && (ignores_x(plan) || adds_residual(plan))) ||
            (i == OUT && !plan->out.data && plan->parameters_by_position && plan->walk == ROWS);
        worker->staging[i] = take(arena, used ? tile_bytes : 0);
    }
    worker->staging[SUM] = worker->staging[X];

    const int64_t parameter_bytes = s->parameter_window * s->replicas * real;
    worker->parameters.weight = take(arena, converts(job, &plan->weight) ? parameter_bytes : 0);
    worker->parameters.bias =
        take(arena, reads_bias(plan) && converts(job, &plan->bias) ? parameter_bytes : 0);
    worker->parameters.scale = take(arena, plan->modulated ? parameter_bytes : 0);
    worker->parameters.shift = take(arena, plan->modulated ? parameter_bytes : 0);

    if (!s->has_totals)
        return;
    for (int i = 0; i < TOTALS; i++) {
        worker->totals.low[i] = take(arena, s->totals_window * dtype_size(s->totals_type));
        worker->totals.own_high[i] = take(arena, s->totals_window * dtype_size(s->totals_type));
    }
    if (plan->parameters_by_position && plan->walk == COLUMNS)
        worker->position_sums = take_records(arena, SUMS, s->leaf_positions + SPARE_LINES);
}

int64_t normkit_place_scratch(struct job *job, struct arena arena) {
    const struct plan *plan = job->plan;
    const struct schedule *s = &job->schedule;
    if (!arena.memory) {
        struct worker worker;
        struct arena own = {NULL, 0};
        place_worker(&worker, job, &own);
        job->scratch_bytes = own.used;
    }
    job->scratch = take(&arena, s->workers * job->scratch_bytes);
    job->progress = take(&arena, s->workers * (int64_t)sizeof(struct progress));
    if (s->merges_totals)
        job->partial_totals = take(&arena, s->chunks * total_count(plan) * plan->parameters *
                                               dtype_size(s->totals_type));
    if (s->split)
        job->part_records = take_records(&arena, STORED_FIELDS, s->parts * plan->lines).data;
    if (s->split || s->windows > 1) {
        job->factors = take(&arena, ALL_FACTORS * plan->lines * dtype_size(plan->arithmetic));
        job->rescaled = take(&arena, plan->lines);
    }
    return arena.used;
}

void normkit_start_worker(struct worker *worker, const struct job *job, int64_t index) {
    const struct plan *plan = job->plan;
    struct arena arena = {job->scratch + index * job->scratch_bytes, 0};
    place_worker(worker, job, &arena);
    worker->job = job;
    worker->parameters.window = (struct range){0, 0};
    worker->factors.weight = worker->factors.bias = NULL;
    worker->factors.by_position = plan->parameters_by_position;
    worker->factors.plain = is_plain(plan);
    worker->factors.rescaled = false;
    worker->factors.round_to = if_narrower(plan, plan->round_to);
    worker->factors.activation = plan->activation;
    worker->factors.negative_slope = plan->negative_slope;
    worker->factors.inference = plan->inference;
    worker->parameters.sample = 0;
    worker->held[X].lines = worker->held[DY].lines = (struct range){0, 0};
    worker->summed = true;
}
