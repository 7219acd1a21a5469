// The CPU back end: it plans a geometry once, and runs the plan on any addresses.
#ifndef NORMKIT_CPU_H
#define NORMKIT_CPU_H

#include "schedule.h"

struct plan {
    struct geometry geometry;
    bool few_rows; // it may skip the driver
    // These are unset if the geometry is empty.
    struct order order;
    struct schedule schedule;
    int64_t shared_bytes, worker_bytes; // of scratch memory
};

// Completes a plan that has its geometry. Returns the size of the workspace that it needs, which is
// 0 if the stack is enough.
size_t normkit_cpu_plan(struct plan *plan, int64_t threads);

// The context is checked, and has that workspace.
void normkit_cpu_run(const normkit_context *context, const struct plan *plan,
                     const struct addresses *at);

#endif
