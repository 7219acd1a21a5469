// Turns a band's sums over dy into the factors of dx and, for channels, parameter gradients.
#include <math.h>
#include <string.h>

#include "../sync.h"
#include "worker.h"

// Whether the offset is right already, and there is no drift to measure.
static bool keeps_offset(const struct plan *plan) {
    return plan->activation || plan->from_output || plan->moments.data;
}

// Brings the whole batch's sums to this part's count, over which they will be averaged.
static void read_batch_sums(struct worker *worker) {
    const struct plan *plan = worker->job->plan;
    const struct factors *factors = &worker->factors;
    normkit_load_parameters(worker, (struct range){0, 0});
    for (int64_t i = 0; i < worker->band.count; i++) {
        const int64_t channel = worker->band.first + i;
        const double share =
            (double)plan->positions / read_moments(&plan->moments, 0, channel).count;
        const double damping = factors->rescaled ? get_real(plan, factors->damping, i) : 1;
        for (int total = 0; total < TOTALS; total++)
            field(worker->band_records, SUM_PRODUCT + total)[i] =
                read_table(&plan->gradient_sums, 0, total, channel) * damping * share *
                get_real(plan, factors->weight, i);
    }
}

// Leaves each channel's dweight and dbias in the leaf records.
static void project_band(struct worker *worker, bool stored) {
    const struct plan *plan = worker->job->plan;
    if (plan->gradient_sums.data)
        read_batch_sums(worker);
    else
        normkit_reduce_band(worker, PROJECTIONS, stored);
    if (keeps_offset(plan))
        memset(field(worker->band_records, SUM_NORMAL), 0,
               (size_t)worker->band.count * sizeof(double));
    if (plan->parameters_by_position || plan->gradient_sums.data)
        return;
    normkit_load_parameters(worker, (struct range){0, 0});
    worker->job->kernels->weigh_channels(
        &worker->factors,
        &(struct weighing){worker->band_records, worker->leaf_records, worker->band.count,
                           plan->pooled_lines, (double)(plan->positions * plan->pooled_lines),
                           has_foreign_statistics(plan) && !plan->activation});
}

static bool has_finite_totals(const struct worker *worker, int64_t line) {
    return isfinite(field(worker->leaf_records, 0)[line]) &&
           isfinite(field(worker->leaf_records, 1)[line]);
}

// Huge gradients may overflow in their sums, or times the weight, although dx fits.
static __attribute__((cold)) void project_damped(struct worker *worker) {
    const struct plan *plan = worker->job->plan;
    const struct records sums = worker->band_records;
    const struct factors *factors = &worker->factors;
    const int64_t lines = worker->band.count;
    const double damping = plan->arithmetic == NORMKIT_F64 ? 0x1p-512 : 0x1p-64;
    normkit_allow_rescaling(worker);
    for (int64_t i = 0; i < lines; i++) {
        const double size =
            fabs(field(sums, SUM_PRODUCT)[i]) + (plan->centred ? fabs(field(sums, SUM_DY)[i]) : 0);
        if (plan->inference ? has_finite_totals(worker, i)
                            : size <= largest_gradient_sum(plan->arithmetic))
            continue;
        set_real(plan, factors->damping, i, damping);
        if (!plan->inference)
            set_real(plan, factors->rstd, i, get_real(plan, factors->rstd, i) / damping);
    }
    normkit_replicate_factors(worker);
    project_band(worker, false);
    for (int64_t i = 0; has_totals(plan) && !plan->parameters_by_position && i < lines; i++)
        for (int total = 0; total < TOTALS; total++)
            field(worker->leaf_records, total)[i] /= get_real(plan, worker->factors.damping, i);
}

// In inference the normalized values have no bound either, so their products with dy may overflow.
// dx needs no sums, and stays undamped.
static void rescue_inference_totals(struct worker *worker) {
    bool finite = true;
    for (int64_t i = 0; i < worker->band.count; i++)
        finite &= has_finite_totals(worker, i);
    if (finite)
        return;
    project_damped(worker);
    for (int64_t i = 0; i < worker->band.count; i++)
        set_real(worker->job->plan, worker->factors.damping, i, 1);
}

static bool set_gradient_factors(struct worker *worker) {
    const struct plan *plan = worker->job->plan;
    struct factors factors = worker->factors;
    if (keeps_offset(plan))
        factors.offset = field(worker->leaf_records, TOTALS); // which nothing reads
    return worker->job->kernels->set_gradient_factors(
        &factors, worker->band_records, worker->band.count,
        (double)(plan->positions * plan->pooled_lines), plan->centred);
}

void normkit_find_gradients(struct worker *worker) {
    const struct job *job = worker->job;
    const struct plan *plan = job->plan;
    const struct factors *factors = &worker->factors;
    if (needs_projections(job) || plan->gradient_sums.data)
        project_band(worker, job->schedule.split);
    if (plan->inference) { // dx = dy * weight * rstd
        if (needs_projections(job))
            rescue_inference_totals(worker);
        void *unused[] = {factors->level, factors->slope, factors->shift, factors->offset};
        for (int i = 0; i < (ignores_x(plan) ? 4 : 2); i++)
            memset(unused[i], 0, (size_t)(worker->band.count * dtype_size(plan->arithmetic)));
    } else if (!set_gradient_factors(worker)) {
        project_damped(worker);
        set_gradient_factors(worker);
    }
    normkit_replicate_factors(worker);

    for (int total = 0; job->schedule.has_totals && !plan->parameters_by_position && total < TOTALS;
         total++)
        normkit_add_to_total(worker, total, band_channels(worker),
                             field(worker->leaf_records, total));
}
