#include "lengths.h"

#include <string.h>

void normkit_schedule_samples(const struct geometry *g, int64_t threads, struct schedule *s) {
    const int64_t samples = g->lines / g->parameters;
    const int64_t workers =
        clamp(g->lines * g->positions / normkit_tuning.worker_elements, 1, threads);
    const int64_t slices =
        workers == 1 ? 1 : divide_up(normkit_tuning.chunks_per_worker * workers, samples);
    *s = (struct schedule){.grouping = BY_SAMPLE,
                           .workers = workers,
                           .chunks = samples * slices,
                           .sets = samples,
                           .windows = slices};
}

static struct range slice_of(const struct job *job, int64_t unit, int64_t count) {
    const int64_t slices = job->plan->schedule.windows, slice = unit % slices;
    const int64_t first = count * slice / slices;
    return (struct range){first, count * (slice + 1) / slices - first};
}

static double *totals_of_sample(const struct job *job, int64_t sample) {
    return (double *)job->shared.set_totals + sample * TOTALS * job->plan->geometry.parameters;
}

// Leaves an operand only `kept` of one sample's indices along the lengths' axis. Returns its
// address.
static char *cut_operand(const struct job *job, enum operand operand, int64_t sample,
                         struct range kept, struct layout *layout) {
    const struct geometry *g = &job->plan->geometry;
    const int64_t offset = axes_offset(outer_axes(layout), sample * g->parameters) +
                           axes_offset(inner_axes(layout), kept.first * g->length_step);
    normkit_shorten(layout, g->length_step, g->longest, kept.count);
    return job->at->of[operand] + offset;
}

// ---- The padding ----

static void clear(char *data, struct axes down, struct range rows, struct axes across,
                  int64_t columns, int64_t size) {
    const int64_t run = across.at[0].stride == size ? least(across.at[0].extent, columns) : 1;
    for (int64_t row = rows.first; row < end_of(rows); row++)
        for (int64_t column = 0; column < columns; column += run)
            memset(data + axes_offset(down, row) + axes_offset(across, column), 0,
                   (size_t)(run * size));
}

void normkit_clear_padding(const struct job *job, struct worker *w, struct results *r,
                           int64_t unit) {
    const struct geometry *g = w->g;
    const int64_t sample = unit / w->schedule->windows,
                  length = integer_at(g, w->at, OP_LENGTHS, sample);
    if (job->shared.set_totals && unit % w->schedule->windows == 0)
        memset(totals_of_sample(job, sample), 0, TOTALS * (size_t)g->parameters * sizeof(double));
    const struct range padding = {length, g->longest - length};
    const int64_t positions = g->pixels / g->longest * padding.count;
    FOR_EACH_OPERAND (operand, positions > 0 ? g->written & operands_like_x() : 0) {
        struct layout layout = g->layouts[operand];
        char *data = cut_operand(job, operand, sample, padding, &layout);
        const int64_t size = dtype_size(layout.type);
        if (outer_axes(&layout).at[0].stride == size && g->parameters > 1)
            clear(data, inner_axes(&layout), slice_of(job, unit, positions), outer_axes(&layout),
                  g->parameters, size);
        else
            clear(data, outer_axes(&layout), slice_of(job, unit, g->parameters),
                  inner_axes(&layout), positions, size);
    }
}

// ---- The valid values ----

// Its totals go to its own doubles, which have been cleared.
static void redirect_totals(const struct job *job, int64_t sample, struct geometry *g,
                            struct addresses *at) {
    const enum operand totals[2][TOTALS] = {{OP_RUNNING_MEAN, OP_RUNNING_VAR},
                                            {OP_DWEIGHT, OP_DBIAS}};
    g->momentum = 1 / (double)job->plan->schedule.sets;
    for (int total = 0; total < TOTALS; total++) {
        const enum operand operand = totals[is_backward(g)][total];
        if (!writes(g, operand))
            continue;
        at->of[operand] = (char *)(totals_of_sample(job, sample) + total * g->parameters);
        g->layouts[operand] = (struct layout){.type = NORMKIT_F64,
                                              .inner_rank = 1,
                                              .outer_rank = 1,
                                              .at = {{g->parameters, sizeof(double)}, {1, 0}}};
    }
}

static void cut_sample(const struct job *job, int64_t sample, struct geometry *g,
                       struct addresses *at) {
    const int64_t length = integer_at(g, at, OP_LENGTHS, sample);
    g->operands &= ~BIT(OP_LENGTHS);
    g->position_run = g->positions = g->pixels / g->longest * length;
    g->sample_lines = g->lines = g->parameters;
    g->statistics = g->parameters / g->members;
    g->samples = 1;
    if (g->positions == 1 && g->parameters > 1) // as a lone pixel's strides would say
        g->walk = COLUMNS;
    FOR_EACH_OPERAND (operand, g->operands) {
        struct layout *layout = &g->layouts[operand];
        const enum shape_rule shape = operand_rules[operand].shape;
        if (shape == LIKE_X && length > 0)
            at->of[operand] = cut_operand(job, operand, sample, (struct range){0, length}, layout);
        else if (shape == PER_STATISTIC)
            at->of[operand] += axes_offset(inner_axes(layout), sample * g->statistics);
        else if (shape == PER_SAMPLE_PARAMETER)
            at->of[operand] += axes_offset(outer_axes(layout), sample);
    }
    redirect_totals(job, sample, g, at);
}

void normkit_run_sample(const struct job *job, struct worker *w, struct results *r, int64_t unit) {
    struct plan plan;
    struct addresses at = *w->at;
    plan.geometry = *w->g;
    cut_sample(job, unit / w->schedule->windows, &plan.geometry, &at);
    if (is_empty(&plan.geometry)) {
        if (unit % w->schedule->windows == 0)
            normkit_write_constants(&plan.geometry, &at, w->loops);
        return;
    }
    normkit_cpu_plan(&plan, 1);
    struct job own = {.plan = &plan, .at = &at, .memory = w->sample_memory};
    struct worker worker;
    struct pass passes[MOST_PASSES];
    normkit_place_worker(&plan, &at, own.memory, 0, &worker, r);
    normkit_list_passes(&plan, passes); // one sample on one thread has one, which shares nothing
    const struct range units = slice_of(job, unit, passes[0].units);
    for (int64_t i = units.first; i < end_of(units); i++)
        passes[0].run(&own, &worker, r, i);
    if (plan.schedule.streamed)
        w->loops[plan.schedule.tile_type].copy->fence();
}
