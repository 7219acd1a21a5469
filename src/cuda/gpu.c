// Turns a call into jobs, divides the workspace among them, and launches them on the right GPU.
#include "gpu.h"

#include "call/arena.h"
#include "call/error.h"
#include "launches.h"
#include "platform/float_mode.h"
#include "schedule.h"

// ---- Jobs ----

static void keep_only_factors(struct gpu_call *call) {
    call->backward = call->modulated = false;
    call->dropout = 0; // x is the sum already
    call->samples = 1;
    call->sample_lines = call->lines;
    call->addend.data = call->out.data = call->sum.data = call->dside.data = NULL;
    call->totals[0].data = call->totals[1].data = NULL;
    call->sample_totals[0].first.data = call->sample_totals[1].first.data = NULL;
    if (!call->has_epilogue) // which needs forward's bits, and so its packs: dy has the type of y
        call->dy.data = NULL;
}

static void take_part(const struct gpu_plan *plan, int job, const struct gpu_call *whole,
                      struct gpu_call *own) {
    *own = *whole;
    if (job + 1 < plan->job_count)
        keep_only_factors(own);
    // To the tiles, a batch's moments are as running statistics, but for the slopes they give.
    own->inference |= whole->moments.data && !whole->gradient_sums.data;
    if (whole->has_batch_totals)
        own->totals[0].data = own->totals[1].data = NULL;
}

// ---- The workspace. An arena without memory only measures it. ----

static int64_t entry_bytes(const struct gpu_call *call) {
    return call->lines * ENTRY_REALS * dtype_size(call->arithmetic);
}

// What one kernel leaves for another, even in a later job.
static void place_entries(const struct gpu_plan *plan, struct gpu_job *job, struct arena *arena) {
    job->factors = plan->keeps_factors ? take(arena, entry_bytes(&job->call)) : NULL;
    job->slopes = plan->keeps_slopes ? take(arena, entry_bytes(&job->call)) : NULL;
}

static void place_sums(struct gpu_job *job, struct arena *arena) {
    const struct gpu_call *call = &job->call;
    const struct gpu_schedule *s = &job->schedule;
    const int64_t row =
        TOTALS * call->parameters * dtype_size(call->by_position ? call->arithmetic : NORMKIT_F64);
    job->records = reduces(call) && !s->whole ? take(arena, entry_bytes(call) * s->chunks) : NULL;
    job->counts = has_padding(call) && reduces(call)
                      ? take(arena, call->lines * s->chunks * (int64_t)sizeof(int32_t))
                      : NULL;
    job->largest = tables_magnitudes(job)
                       ? take(arena, call->lines * call->positions / call->block_size *
                                         (int64_t)sizeof(int32_t))
                       : NULL;
    job->partials =
        s->partial_rows > (call->modulated ? 0 : 1) ? take(arena, s->partial_rows * row) : NULL;
}

// ---- Planning ----

// Addresses choose a kernel's form, but never its tiles. These stand-ins are aligned, and lie where
// no stride leads out of the address space.
static normkit_status plan_jobs(struct gpu_plan *plan, size_t *workspace_size) {
    const struct geometry *g = &plan->geometry;
    struct addresses stand_ins;
    for (int operand = 0; operand < OPERANDS; operand++)
        stand_ins.of[operand] = (char *)(UINTPTR_MAX / 4 + 1); // NOLINT(performance-no-int-to-ptr)
    struct job_with_axes given;
    struct gpu_job *job = &given.job;
    normkit_make_gpu_call(g, &stand_ins, &job->call, given.lists);
    const struct gpu_call whole = job->call;
    plan->job_count = is_empty(g) ? 0 : whole.backward && whole.measures ? 2 : 1;

    struct arena arena = {0};
    plan->keeps_factors = plan->keeps_slopes = false;
    for (int i = 0; i < plan->job_count; i++) {
        take_part(plan, i, &whole, &job->call);
        normkit_gpu_schedule(job);
        const struct gpu_schedule *s = &job->schedule;
        if (most(s->blocks, s->whole ? 0 : whole.statistics) > INT32_MAX)
            return FAIL(NORMKIT_UNSUPPORTED, "x needs more blocks than a GPU can launch");
        _Static_assert(sizeof *s <= sizeof *plan->schedules, "the plan holds it");
        memcpy(plan->schedules[i], s, sizeof *s);
        place_sums(job, &arena);
        const bool merges = reduces(&job->call) && !s->whole;
        plan->keeps_factors =
            whole.moments.data ||
            (whole.measures && (whole.backward || merges || tables_magnitudes(job)));
        plan->keeps_slopes = whole.gradient_sums.data || (whole.backward && merges);
    }
    place_entries(plan, job, &arena);
    *workspace_size = arena.used > 0 ? (size_t)arena.used + ARENA_ALIGNMENT : 0;
    return NORMKIT_OK;
}

// Scheduling divides on the host, whose floating-point mode must not reach the results.
normkit_status normkit_gpu_plan(struct gpu_plan *plan, size_t *workspace_size) {
    const uint64_t float_mode = enter_default_float_mode();
    const normkit_status status = plan_jobs(plan, workspace_size);
    restore_float_mode(float_mode);
    plan->uses_workspace = status == NORMKIT_OK && *workspace_size > 0;
    return status;
}

// ---- Running ----

static bool is_aligned(const struct geometry *g, const struct addresses *at) {
    uintptr_t bits = 0;
    FOR_EACH_OPERAND (operand, g->operands)
        bits |= (uintptr_t)at->of[operand];
    return bits % PACK_BYTES == 0;
}

static normkit_status launch_jobs(const struct gpu_plan *plan, const struct addresses *at,
                                  void *workspace, struct queue queue) {
    struct job_with_axes given;
    struct gpu_job *job = &given.job;
    job->records = job->factors = job->slopes = job->partials = NULL;
    job->counts = job->largest = NULL;
    normkit_make_gpu_call(&plan->geometry, at, &job->call, given.lists);
    if (plan->job_count == 0)
        return normkit_launch_empty(&given, queue);

    struct arena arena = workspace ? make_arena(workspace) : (struct arena){0};
    const struct gpu_call whole = job->call;
    place_entries(plan, job, &arena);
    if (whole.moments.data)
        TRY(normkit_launch_batch(&given, queue));
    for (int i = 0; i < plan->job_count; i++) {
        take_part(plan, i, &whole, &job->call);
        memcpy(&job->schedule, plan->schedules[i], sizeof job->schedule);
        if (!is_aligned(&plan->geometry, at))
            normkit_choose_form(job);
        place_sums(job, &arena);
        TRY(normkit_launch_job(&given, queue));
    }
    return NORMKIT_OK;
}

normkit_status normkit_gpu_run(const normkit_context *context, const struct gpu_plan *plan,
                               const struct addresses *at) {
    void *workspace = plan->uses_workspace ? context->workspace : NULL;
    int before = 0;
    TRY(normkit_cuda_status(cudaGetDevice(&before), "find a GPU"));
    int device = context->device ? *context->device : before;
    if (!context->device)
        TRY(normkit_find_device(&plan->geometry, at, workspace, context->stream, &device));
    if (device != before)
        TRY(normkit_cuda_status(cudaSetDevice(device), "select the operands' GPU"));
    struct queue queue;
    normkit_status status = normkit_open_queue(device, context->stream, &queue);
    if (status == NORMKIT_OK)
        status = launch_jobs(plan, at, workspace, queue);
    if (device != before)
        (void)cudaSetDevice(before);
    return status;
}
