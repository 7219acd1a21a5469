// The loops that write y, by the formula of math/factors.h.
#define BACKWARD false
#include "apply.h"

INLINE vec find_output(struct apply_job job, const struct lanes *l, int64_t row, int64_t column,
                       int n, vec totals[TOTALS]) {
    const vec normal = rounded(job, find_normal(job, l, row, column, n));
    const vec z =
        job.form & PLAIN ? vec_mul(normal, l->weight) : vec_fma(normal, l->weight, l->bias);
    if (!activates(job.form))
        return z;
    return activate(job.form, job.tile->formula,
                    add_shortcut(job.tile, job.type, z, row, column, n));
}

void LOOPS_NAME(normalize, VARIANT)(const struct tile *tile) {
    apply(tile, (struct range){0, tile->rows}, NULL);
}
