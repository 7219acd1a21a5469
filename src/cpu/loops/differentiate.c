// The loops that write dx, by the formula of math/factors.h. Those for rows of features also add up
// dweight and dbias.
#define BACKWARD true
#include "apply.h"

INLINE vec find_output(struct apply_job job, const struct lanes *l, int64_t row, int64_t column,
                       int n, vec totals[TOTALS]) {
    const struct tile *tile = job.tile;
    const bool has_slope = !UNLIKELY(job.infers);
    vec normal = vec_splat(0), dx = vec_held(load_at(job, tile->dy, row, column, n));
    if (has_slope || activates(job.form))
        normal = find_normal(job, l, row, column, n);
    if (activates(job.form)) {
        const vec z = vec_fma(normal, l->weight, l->bias);
        dx = pass_gradient(job.form, tile->formula, add_shortcut(tile, job.type, z, row, column, n),
                           dx);
    }
    if (activates(job.form) && tile->dshortcut.data) {
        prefetch(L1, address(tile->dshortcut, row, column), tile->dshortcut.ahead);
        vec_store(job.type, address(tile->dshortcut, row, column),
                  unless_padding(job, dx, row, column), n);
    }
    if (sums_totals(job.form)) {
        dx = unless_padding(job, dx, row, column);
        totals[0] = vec_fma(dx, unless_padding(job, rounded(job, normal), row, column), totals[0]);
        totals[1] = vec_add(totals[1], dx);
    }
    if (job.form & EXTREME)
        dx = vec_mul(dx, l->damping);
    dx = job.form & PLAIN ? vec_mul(dx, l->weight) : vec_fma(dx, l->weight, l->level);
    if (has_slope)
        dx = vec_fma(normal, l->slope, dx);
    if (job.form & EXTREME)
        dx = vec_mul(dx, l->boost);
    if (!UNLIKELY(job.adds))
        return unless_padding(job, is_folded(job.form) ? dx : vec_mul(dx, l->rstd), row, column);
    const vec addend = load_at(job, tile->addend, row, column, n);
    dx = is_folded(job.form) ? vec_add(dx, addend) : vec_fma(dx, l->rstd, addend);
    return is_masked(tile, job.form) ? where_valid(tile->mask, job.type, row, column, dx, addend)
                                     : dx;
}

void LOOPS_NAME(differentiate, VARIANT)(const struct tile *tile, const struct row_totals *totals) {
    if (!totals || !totals->sums.data) {
        apply(tile, (struct range){0, tile->rows}, totals ? totals->pending : NULL);
        return;
    }
    for (int64_t row = 0, end = 0; row < tile->rows; row = end) {
        const int64_t due = next_carry(totals, row);
        end = least(due, tile->rows);
        apply(tile, (struct range){row, end - row}, totals->pending);
        if (end == due)
            carry_totals(totals, count_totals(tile->formula->form), due);
    }
}
