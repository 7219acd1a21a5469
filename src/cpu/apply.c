// Writes a band's output.
#include "worker.h"

// Rows by position always add to totals, wanted or not: that is cheaper than a second kernel.
static struct column_totals column_totals(const struct worker *worker, const struct slice *slice) {
    const struct plan *plan = worker->job->plan;
    const int64_t offset =
        (slice->positions.first - worker->totals.window.first) * dtype_size(plan->arithmetic);
    const struct schedule *s = &worker->job->schedule;
    const int64_t line = slice->lines.first % plan->sample_lines;
    struct column_totals totals = {.lines_before = line % s->chunk_samples};
    for (int i = 0; i < total_count(plan); i++) {
        totals.high[i] = worker->totals.high[i] + offset;
        totals.low[i] = worker->totals.low[i] + offset;
    }
    return totals;
}

static void differentiate_slice(struct worker *worker, const struct slice *slice) {
    const struct job *job = worker->job;
    const struct plan *plan = job->plan;
    if (plan->parameters_by_position && plan->walk == ROWS) {
        const struct column_totals totals = column_totals(worker, slice);
        job->kernels->differentiate(&slice->tile, slice->factors, &totals);
        return;
    }
    if (plan->parameters_by_position &&
        job->schedule.has_totals) { // first, since dx may replace dy
        job->kernels->project_positions(&slice->tile, slice->factors, worker->position_sums);
        normkit_add_to_total(worker, 0, slice->positions,
                             field(worker->position_sums, SUM_PRODUCT));
        normkit_add_to_total(worker, 1, slice->positions, field(worker->position_sums, SUM_DY));
    }
    if (plan->out.data)
        job->kernels->differentiate(&slice->tile, slice->factors, NULL);
}

static int64_t differentiate_rows(struct worker *worker, const struct slice *slice) {
    normkit_find_statistics(worker);
    if (worker->factors.rescaled)
        return 0;
    const struct column_totals totals = column_totals(worker, slice);
    return worker->job->kernels->differentiate_rows(
        &slice->tile, &worker->factors, worker->band_records, worker->job->plan->centred, &totals);
}

int64_t normkit_pipeline_band(struct worker *worker) {
    const struct plan *plan = worker->job->plan;
    const struct range positions = {0, plan->positions};
    struct slice slice;
    normkit_load_parameters(worker, positions);
    normkit_open_slice(worker, 0, positions, OPERANDS, &slice);
    worker->summed = true;
    slice.lines.count = plan->backward ? differentiate_rows(worker, &slice)
                                       : normkit_normalize_rows(worker, &slice.tile);
    normkit_store_slice(worker, &slice);
    return slice.lines.count;
}

void normkit_prepare_output(struct worker *worker) {
    const struct job *job = worker->job;
    if (job->plan->parameters_by_position) {
        if (worker->factors.round_to && job->plan->walk == COLUMNS) // too rare for its own kernels
            normkit_allow_rescaling(worker);
        return;
    }
    normkit_load_parameters(worker, (struct range){0, 0});
    if (job->plan->activation ||
        job->kernels->fold(&worker->factors, worker->band.count * job->schedule.replicas,
                           job->plan->backward, worker->leaf_records.data,
                           field(worker->leaf_records, 1)))
        return;
    normkit_allow_rescaling(worker);
    normkit_replicate_factors(worker);
}

void normkit_apply_leaf(struct worker *worker, struct range leaf) {
    if (worker->job->plan->parameters_by_position)
        normkit_load_parameters(worker, leaf);
    struct slice slice;
    for (int64_t line = 0; line < worker->band.count; line += slice.lines.count) {
        normkit_open_slice(worker, line, leaf, OPERANDS, &slice);
        if (worker->job->plan->backward)
            differentiate_slice(worker, &slice);
        else
            worker->job->kernels->normalize(&slice.tile, slice.factors);
        normkit_store_slice(worker, &slice);
    }
}
