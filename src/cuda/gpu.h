// The CUDA back end: it plans a geometry once, and launches the plan on any addresses.
#ifndef NORMKIT_GPU_H
#define NORMKIT_GPU_H

#include "call/geometry.h"

// A backward call without saved statistics first runs a forward job that leaves only its factors.
// Other calls have one job, and an empty one has none.
enum { MOST_JOBS = 2 };

struct gpu_plan {
    struct geometry geometry;
    int job_count;
    bool uses_workspace, keeps_factors, keeps_slopes;
    // A `struct gpu_schedule` for aligned operands. Its header and the CPU's share some names.
    char schedules[MOST_JOBS][704];
};

// Completes a plan that has its geometry. The workspace's size holds for any addresses.
normkit_status normkit_gpu_plan(struct gpu_plan *plan, size_t *workspace_size);

// The context is checked, and has that workspace.
normkit_status normkit_gpu_run(const normkit_context *context, const struct gpu_plan *plan,
                               const struct addresses *at);

#endif
