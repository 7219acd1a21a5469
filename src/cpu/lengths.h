// GroupNorm and InstanceNorm with lengths. Each sample is cut to its length, and planned and run as
// if it came alone. So it has those very bits, and its padding is never read.
#ifndef NORMKIT_LENGTHS_H
#define NORMKIT_LENGTHS_H

#include "driver.h"

// Otherwise lengths become masks: BatchNorm's statistics span the samples, and dx_addend must pass
// through the padding.
static inline bool goes_by_sample(const struct geometry *g) {
    return has(g, OP_LENGTHS) && g->positions == g->pixels && !has(g, OP_MOMENTS) &&
           !has(g, OP_DX_ADDEND);
}

// Each sample is a set of its own. Threads share it in `windows` slices, which are the `chunks`.
void normkit_schedule_samples(const struct geometry *g, int64_t threads, struct schedule *schedule);

// The two passes. The first also clears the sample's totals.
void normkit_clear_padding(const struct job *job, struct worker *w, struct results *r,
                           int64_t unit);
void normkit_run_sample(const struct job *job, struct worker *w, struct results *r, int64_t unit);

#endif
