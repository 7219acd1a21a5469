// The loops that write y, by the formula of math/factors.h.
#define BACKWARD false
#include "apply.h"

INLINE vec find_output(struct apply_job job, const struct lanes *l, int64_t row, int64_t column,
                       int n, vec totals[TOTALS]) {
    const vec normal = rounded(job, find_normal(job, l, row, column, n));
    vec y = job.form & PLAIN ? vec_mul(normal, l->weight) : vec_fma(normal, l->weight, l->bias);
    if (activates(job.form))
        y = activate(job.form, job.tile->formula,
                     add_shortcut(job.tile, job.type, y, row, column, n));
    return unless_padding(job, y, row, column);
}

void LOOPS_NAME(normalize, VARIANT)(const struct tile *tile) {
    apply(tile, (struct range){0, tile->rows}, NULL);
}
