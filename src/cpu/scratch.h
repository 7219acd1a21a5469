// A call's scratch memory: what its threads share, and then each one's own.
#ifndef NORMKIT_SCRATCH_H
#define NORMKIT_SCRATCH_H

#include <stdatomic.h>

#include "call/arena.h"
#include "steps.h"

// Each is NULL if the plan has no need of it.
struct shared {
    // How many units of each thread's share have been taken up, in the current pass.
    struct progress {
        _Alignas(CACHE_LINE) _Atomic int64_t taken;
    } * progress;
    void *set_totals; // what each set of chunks leaves to be merged, as [set][total][parameter]
    // What passes from step to step, if they are grouped BY_STEP:
    struct part_sums moments_or_projections;
    struct factors factors;
    bool *extreme; // at each band's first line
};

// What the driver passes between a thread's steps.
struct results {
    struct factors factors;
    struct records terms;
    struct totals totals;
};

// Sets the plan's two sizes.
void normkit_measure_scratch(struct plan *plan);
// `memory` is the whole call's, and aligned.
void normkit_place_shared(const struct plan *plan, char *memory, struct shared *shared);
void normkit_place_worker(const struct plan *plan, const struct addresses *at, char *memory,
                          int64_t thread, struct worker *worker, struct results *results);

#endif
