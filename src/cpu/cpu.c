// Sets a call up: picks kernels and a schedule, and finds the scratch memory.
#include "cpu.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "../sync.h"
#include "error.h"
#include "float_mode.h"
#include "machine.h"
#include "passes.h"

// Enough that a small call, such as one token's, never reaches the allocator. Column kernels and a
// modulated merge keep 24 KiB on the stack themselves, and the whole call must fit a small thread.
static size_t stack_scratch(const struct plan *plan) {
    return plan->walk == COLUMNS || (plan->backward && plan->modulated) ? 0 : 24 << 10;
}

static void fill(const struct kernels *f64_kernels, const struct vector *vector, int64_t count,
                 double value) {
    for (int64_t i = 0; vector->data && i < count; i++)
        normkit_write_vector(f64_kernels, vector, (struct range){i, 1}, &value);
}

static __attribute__((noinline)) void finish_empty(const struct kernels *f64_kernels,
                                                   const struct plan *plan) {
    if (!plan->backward) {
        fill(f64_kernels, &plan->mean, plan->statistics, 0);
        fill(f64_kernels, &plan->rstd, plan->statistics, 1 / sqrt(plan->eps));
    }
    for (int total = 0; plan->backward && !plan->accumulates && total < TOTALS; total++) {
        fill(f64_kernels, &plan->totals[total], plan->parameters, 0);
        const bool by_sample = plan->sample_totals[total].first.data && plan->parameters > 0;
        for (int64_t sample = 0; by_sample && sample < plan->modulations; sample++) {
            const struct vector sums = of_sample(&plan->sample_totals[total], sample);
            fill(f64_kernels, &sums, plan->parameters, 0);
        }
    }
    if (plan->moments_out.data)
        normkit_merge_parts(plan);
}

static void run_in(const normkit_context *context, struct job *job, char *memory) {
    normkit_place_scratch(job, make_arena(memory));
    normkit_run_passes(context, job);
}

static __attribute__((noinline)) void run_on_stack(const normkit_context *context, struct job *job,
                                                   size_t bytes) {
    run_in(context, job, __builtin_alloca(bytes));
}

static normkit_status run_walk(const normkit_context *context, const struct plan *plan) {
    const struct machine *machine = normkit_machine();
    struct job job;
    job.plan = plan;
    job.f64_kernels = machine->isa->f64;
    job.kernels = plan->arithmetic == NORMKIT_F64 ? machine->isa->f64 : machine->isa->f32;
    const bool empty = plan->lines == 0 || plan->positions == 0;
    size_t bytes = 0;
    if (!empty) {
        normkit_schedule(plan, context->threads, machine->cache_bytes, &job.schedule);
        bytes = (size_t)normkit_place_scratch(&job, (struct arena){0}) + ARENA_ALIGNMENT;
    }

    if (context->workspace_query) {
        *context->workspace_query = bytes <= stack_scratch(plan) ? 0 : bytes;
    } else if (empty) {
        const uint64_t float_mode = enter_default_float_mode();
        finish_empty(job.f64_kernels, plan);
        restore_float_mode(float_mode);
    } else if (bytes <= stack_scratch(plan)) {
        run_on_stack(context, &job, bytes);
    } else if (context->workspace) {
        if (context->workspace_size < bytes)
            return REFUSE("context->workspace_size is %zu, but this call needs %zu",
                          context->workspace_size, bytes);
        run_in(context, &job, context->workspace);
    } else {
        char *memory = malloc(bytes);
        if (!memory)
            return FAIL(NORMKIT_OUT_OF_MEMORY, "could not allocate %zu bytes of scratch memory",
                        bytes);
        run_in(context, &job, memory);
        free(memory);
    }
    return NORMKIT_OK;
}

static __attribute__((noinline)) normkit_status run_by_columns(const normkit_context *context,
                                                               const struct plan *plan) {
    struct plan turned = *plan;
    turned.walk = COLUMNS;
    return run_walk(context, &turned);
}

static normkit_status run_plan(const normkit_context *context, const struct plan *plan) {
    return prefers_columns(plan) ? run_by_columns(context, plan) : run_walk(context, plan);
}

static __attribute__((noinline)) normkit_status
run_with_batch_totals(const normkit_context *context, const struct plan *plan) {
    struct plan passes = *plan;
    passes.totals[0].data = passes.totals[1].data = NULL;
    TRY(run_plan(context, &passes));
    const uint64_t float_mode = enter_default_float_mode();
    if (!context->workspace_query)
        normkit_write_batch_totals(normkit_machine()->isa->f64, plan);
    restore_float_mode(float_mode);
    return NORMKIT_OK;
}

// The kernels write one of the two gradients, and the other is a copy. It should be the narrower.
static __attribute__((noinline)) normkit_status run_with_dresidual(const normkit_context *context,
                                                                   const struct plan *plan) {
    struct plan swapped = *plan;
    swapped.out = plan->sum;
    swapped.sum = plan->out;
    return run_plan(context, plan->sum.type == plan->arithmetic ? &swapped : plan);
}

normkit_status normkit_cpu_run(const normkit_context *context, const struct plan *plan) {
    if (plan->backward && plan->sum.data)
        return run_with_dresidual(context, plan);
    return has_batch_totals(plan) ? run_with_batch_totals(context, plan) : run_plan(context, plan);
}
