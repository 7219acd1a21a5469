// The loops that write y, by the formula of math/factors.h.
#define BACKWARD false
#include "apply.h"

INLINE vec find_output(struct apply_job job, const struct lanes *l, int64_t row, int64_t column,
                       int n, vec totals[TOTALS]) {
    const vec normal = rounded(job, find_normal(job, l, row, column, n));
    const vec z =
        job.form & PLAIN ? vec_mul(normal, l->weight) : vec_fma(normal, l->weight, l->bias);
    return activates(job.form) ? activate(job.form, job.tile->formula, z) : z;
}

void LOOPS_NAME(normalize, VARIANT)(const struct tile *tile) {
    apply(tile, (struct range){0, tile->rows}, NULL);
}
