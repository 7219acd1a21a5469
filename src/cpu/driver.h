// The driver runs the steps over all bands, in the grouping that the schedule chose.
#ifndef NORMKIT_DRIVER_H
#define NORMKIT_DRIVER_H

#include "scratch.h"

// One run of a plan.
struct job {
    const struct plan *plan;
    const struct addresses *at;
    struct shared shared;
    char *memory;
};

// Work whose units are independent. All must be done before the next pass starts.
struct pass {
    void (*run)(const struct job *, struct worker *, struct results *, int64_t unit);
    int64_t units, workers;
    bool backwards; // the last unit of the pass before is likeliest to be in cache
};

enum { MOST_PASSES = 6 };

// Returns their number.
int normkit_list_passes(const struct plan *plan, struct pass passes[MOST_PASSES]);

#endif
