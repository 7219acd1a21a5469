#include "cpu.h"

#include "few_rows.h"
#include "lengths.h"
#include "platform/float_mode.h"
#include "threads.h"

// A broadcast input may need more than any allocation can give.
static size_t scratch_bytes(const struct plan *plan) {
    int64_t bytes = 0;
    if (multiply_overflows(plan->schedule.workers, plan->worker_bytes, &bytes) ||
        bytes >= PTRDIFF_MAX - plan->shared_bytes)
        return SIZE_MAX;
    return (size_t)(plan->shared_bytes + bytes) + ARENA_ALIGNMENT;
}

// Enough that a small call never reaches the allocator. The deepest frames take 32 KiB of the 50
// that the header promises.
// A host's shares have separate stacks, so what passes between them needs a workspace.
static bool fits_stack(const struct plan *plan) {
    enum { STACK_SCRATCH = 17 << 10 };
    const struct schedule *s = &plan->schedule;
    const bool is_shared = s->workers > 1 && (s->grouping == BY_STEP ||
                                              merges_totals(&plan->geometry, &plan->order, s));
    return scratch_bytes(plan) <= STACK_SCRATCH && !is_shared;
}

size_t normkit_cpu_plan(struct plan *plan, int64_t threads) {
    const struct geometry *g = &plan->geometry;
    plan->few_rows = normkit_is_few_rows(g);
    if (is_empty(g))
        return 0;
    if (prefers_joined_groups(g))
        normkit_join_groups(&plan->geometry);
    normkit_find_order(g, &plan->order);
    // A few rows get one worker: if they fall back to the driver, the other shares have returned.
    if (goes_by_sample(g))
        normkit_schedule_samples(g, threads, &plan->schedule);
    else
        normkit_find_schedule(g, &plan->order, plan->few_rows ? 1 : threads, &plan->schedule);
    normkit_measure_scratch(plan);
    return fits_stack(plan) ? 0 : scratch_bytes(plan);
}

static NOINLINE void run_driver(const normkit_context *context, const struct plan *plan,
                                const struct addresses *at) {
    void *memory = fits_stack(plan) ? ON_STACK(scratch_bytes(plan)) : context->workspace;
    struct job job;
    job.plan = plan;
    job.at = at;
    job.memory = make_arena(memory).memory;
    normkit_place_shared(plan, job.memory, &job.shared);
    normkit_run_passes(context, &job);
}

void normkit_cpu_run(const normkit_context *context, const struct plan *plan,
                     const struct addresses *at) {
    const struct geometry *g = &plan->geometry;
    const bool leads = !context->barrier || context->share == 0;
    if (plan->few_rows && (!leads || normkit_run_few_rows(g, at)))
        return;
    if (!is_empty(g))
        run_driver(context, plan, at);
    if (leads && (is_empty(g) || has_batch_totals(g))) {
        const uint64_t float_mode = enter_default_float_mode();
        normkit_write_constants(g, at, normkit_loops());
        restore_float_mode(float_mode);
    }
}
