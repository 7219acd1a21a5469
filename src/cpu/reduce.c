// Reduces each line of a band over its positions: tiles into leaves, leaves into parts, and parts
// into the whole, always in the same order.
#include <string.h>

#include "exact.h"
#include "worker.h"

static int field_count(const struct worker *worker, enum reduction reduction) {
    if (reduction == MOMENTS)
        return STORED_FIELDS;
    return worker->factors.plain ? 1 : worker->factors.activation ? SUM_NORMAL : SUMS;
}

static void join_replicas(const struct worker *worker, enum reduction reduction,
                          const struct slice *slice, struct records records) {
    const int64_t lines = slice->lines.count;
    int64_t count = slice->tile.rows;
    for (int64_t half = slice->tile.columns / 2; half >= lines; half /= 2, count *= 2) {
        const struct records upper = records_from(records, half);
        if (reduction == MOMENTS)
            worker->job->kernels->merge_moments(records, (double)count, upper, (double)count, half);
        for (int term = 0; reduction == PROJECTIONS && term < field_count(worker, reduction);
             term++)
            for (int64_t i = 0; i < half; i++)
                field(records, term)[i] += field(upper, term)[i];
    }
}

static void join_columns(const struct worker *worker, enum reduction reduction,
                         const struct slice *slice, struct records into) {
    const struct plan *plan = worker->job->plan;
    const int64_t lines = slice->lines.count, pixels = worker->job->schedule.line_columns;
    if (reduction == MOMENTS)
        worker->job->kernels->pool_moments(into, worker->column_records, lines, pixels,
                                           (double)slice->tile.rows);
    for (int term = 0; reduction == PROJECTIONS && term < field_count(worker, reduction); term++)
        for (int64_t line = 0; line < lines; line++) {
            const double *sums = field(worker->column_records, term) + line * pixels;
            struct tally tally = {0};
            for (int64_t i = 0; i < pixels; i++)
                tally_add(&tally, sums[i], plan->arithmetic == NORMKIT_F64);
            field(into, term)[line] = tally.sum;
        }
}

// `so_far`, if given, holds the means of the leaves before this one.
static void reduce_leaf(struct worker *worker, enum reduction reduction, struct range leaf,
                        const double *so_far, struct records records) {
    const struct job *job = worker->job;
    if (reduction == PROJECTIONS && (job->plan->parameters_by_position || job->plan->activation))
        normkit_load_parameters(worker, leaf);
    struct slice slice;
    for (int64_t line = 0; line < worker->band.count; line += slice.lines.count) {
        const bool joins = job->schedule.line_columns > 1;
        const struct records into = joins ? worker->column_records : records_from(records, line);
        normkit_open_slice(worker, line, leaf, reduction == MOMENTS ? DY : ADDEND, &slice);
        if (reduction == MOMENTS)
            job->kernels->measure(&slice.tile, slice.factors, job->plan->centred,
                                  so_far && slice.replicas == 1 && !joins ? so_far + line : NULL,
                                  into);
        else
            job->kernels->project(&slice.tile, slice.factors, into);
        if (slice.replicas > 1)
            join_replicas(worker, reduction, &slice, into);
        if (joins)
            join_columns(worker, reduction, &slice, records);
    }
}

// Joins `count` more positions to the `done` that `into` has.
static void merge(const struct worker *worker, enum reduction reduction, struct records into,
                  int64_t done, struct records from, int64_t count, bool first_merge) {
    const struct kernels *kernels = worker->job->f64_kernels;
    const int64_t lines = worker->band.count;
    if (reduction == MOMENTS) {
        kernels->merge_moments(into, (double)done, from, (double)count, lines);
        return;
    }
    for (int term = 0; term < field_count(worker, reduction); term++) {
        if (first_merge)
            memset(field(into, SUMS + term), 0, (size_t)lines * sizeof(double));
        kernels->carry(field(into, term), field(into, SUMS + term), field(from, term), lines);
    }
}

static void reduce_part(struct worker *worker, enum reduction reduction, int64_t part,
                        struct records records) {
    const struct plan *plan = worker->job->plan;
    const struct schedule *s = &worker->job->schedule;
    const struct range leaves = part_leaves(s, part), first = leaf_range(plan, s, leaves.first);
    reduce_leaf(worker, reduction, first, NULL, records);
    for (int64_t i = 1; i < leaves.count; i++) {
        const struct range leaf = leaf_range(plan, s, leaves.first + i);
        reduce_leaf(worker, reduction, leaf,
                    plan->parameters_by_position ? NULL : field(records, MEAN),
                    worker->leaf_records);
        merge(worker, reduction, records, leaf.first - first.first, worker->leaf_records,
              leaf.count, i == 1);
    }
}

static struct records stored_part(const struct worker *worker, int64_t part) {
    const int64_t lines = worker->job->plan->lines;
    return (struct records){
        worker->job->part_records + part * STORED_FIELDS * lines + worker->band.first, lines};
}

static void copy_records(const struct worker *worker, enum reduction reduction, struct records to,
                         struct records from) {
    for (int i = 0; i < field_count(worker, reduction); i++)
        memcpy(field(to, i), field(from, i), (size_t)worker->band.count * sizeof(double));
}

void normkit_store_part(struct worker *worker, enum reduction reduction, int64_t part) {
    reduce_part(worker, reduction, part, worker->part_records);
    copy_records(worker, reduction, stored_part(worker, part), worker->part_records);
}

void normkit_reduce_band(struct worker *worker, enum reduction reduction, bool stored) {
    const struct plan *plan = worker->job->plan;
    const struct schedule *s = &worker->job->schedule;
    if (stored)
        copy_records(worker, reduction, worker->band_records, stored_part(worker, 0));
    else
        reduce_part(worker, reduction, 0, worker->band_records);

    for (int64_t part = 1; part < s->parts; part++) {
        const struct range leaves = part_leaves(s, part);
        const struct range last = leaf_range(plan, s, leaves.first + leaves.count - 1);
        const int64_t done = leaf_range(plan, s, leaves.first).first;
        if (!stored)
            reduce_part(worker, reduction, part, worker->part_records);
        merge(worker, reduction, worker->band_records, done,
              stored ? stored_part(worker, part) : worker->part_records,
              last.first + last.count - done, part == 1);
    }
}

void normkit_measure_groups(struct worker *worker, void *scales, bool stored) {
    const struct job *job = worker->job;
    const int64_t members = job->plan->pooled_lines, positions = job->plan->positions;
    const int64_t groups = worker->band.count / members;
    if (!job->schedule.joins_groups) {
        normkit_reduce_band(worker, MOMENTS, stored);
        job->kernels->pool_moments(worker->part_records, worker->band_records, groups, members,
                                   (double)positions);
        return;
    }
    struct slice slice;
    normkit_open_slice(worker, 0, (struct range){0, positions}, DY, &slice);
    struct factors factors = worker->factors;
    factors.scale = scales;
    slice.tile.walk = ROWS;
    slice.tile.rows = groups;
    slice.tile.columns = members * positions;
    slice.tile.x.stride = slice.tile.columns * dtype_size(slice.tile.type);
    job->kernels->measure(&slice.tile, &factors, true, NULL, worker->part_records);
}
