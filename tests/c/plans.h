// What the CPU back end plans for a call. It is apart because the library's names are also ours.
#ifndef PLANS_H
#define PLANS_H

#include <stdbool.h>

#include "normkit.h"

struct plan_facts {
    int64_t workers;
    char path[160]; // the walk, its tricks and the grouping, in words
};

// Forward if `forward` is given. Both are 0 for a call that is refused.
struct plan_facts facts_of_plan(normkit_norm norm, const normkit_forward_args *forward,
                                const normkit_backward_args *backward, int64_t threads);

// Multiplies or divides each tuning number by a factor that follows from `seed`. 0 restores them.
void retune(uint64_t seed);

#endif
