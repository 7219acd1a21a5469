// Divides the workspace and launches a call's kernels. Nothing here allocates or waits.
#include "gpu.h"

#include "arena.h"
#include "devices.h"
#include "error.h"
#include "schedule.h"
#include "sync.h"

extern const struct gpu_kernels normkit_gpu_f32, normkit_gpu_f16, normkit_gpu_bf16, normkit_gpu_f64;

static const struct gpu_kernels *kernels_of(const struct gpu_job *job) {
    static const struct gpu_kernels *const tables[] = {[NORMKIT_F32] = &normkit_gpu_f32,
                                                       [NORMKIT_F16] = &normkit_gpu_f16,
                                                       [NORMKIT_BF16] = &normkit_gpu_bf16,
                                                       [NORMKIT_F64] = &normkit_gpu_f64};
    return tables[job->schedule.type];
}

_Static_assert(sizeof(struct gpu_job) <= 4096, "the most that a kernel's arguments may take");

// ---- Jobs and their workspace ----

static bool reduces(const struct plan *plan) {
    return !has_foreign_statistics(plan) || (plan->backward && has_totals(plan));
}

// A backward call without saved statistics first runs a forward job that leaves only its factors.
struct call {
    struct gpu_job jobs[2];
    int count;
};

static void keep_only_factors(struct plan *plan) {
    plan->backward = plan->modulated = false;
    plan->modulations = 1;
    plan->sample_lines = plan->lines;
    plan->addend.data = plan->out.data = plan->sum.data = NULL;
    plan->mean.data = plan->rstd.data = plan->totals[0].data = plan->totals[1].data = NULL;
    plan->sample_totals[0].first.data = plan->sample_totals[1].first.data = NULL;
    if (!plan->activation) // which needs forward's bits, and so its packs: dy has the type of y
        plan->dy.data = NULL;
}

static void make_jobs(const struct plan *plan, struct call *call) {
    call->count = plan->backward && needs_moments(plan) ? 2 : 1;
    for (int i = 0; i < call->count; i++) {
        struct plan *own = &call->jobs[i].plan;
        *own = *plan;
        if (i + 1 < call->count)
            keep_only_factors(own);
        // To the tiles, a batch's moments are as running statistics, but for the slopes they give.
        own->inference |= plan->moments.data && !plan->gradient_sums.data;
        if (has_batch_totals(plan))
            own->totals[0].data = own->totals[1].data = NULL;
        normkit_gpu_schedule(&call->jobs[i]);
    }
}

// Returns the size. An arena without memory only measures.
static int64_t place_workspace(struct call *call, struct arena arena) {
    const struct plan *plan = &call->jobs[call->count - 1].plan;
    const int64_t real = dtype_size(plan->arithmetic), entries = plan->lines * ENTRY_REALS * real;
    const bool keeps_factors =
        plan->moments.data ||
        (needs_moments(plan) && (plan->backward || !call->jobs->schedule.whole));
    void *factors = keeps_factors ? take(&arena, entries) : NULL;
    for (struct gpu_job *job = call->jobs; job < call->jobs + call->count; job++) {
        const struct gpu_schedule *s = &job->schedule;
        const bool merges = reduces(&job->plan) && !s->whole;
        const int64_t row = TOTALS * plan->parameters * (plan->parameters_by_position ? real : 8);
        job->factors = factors;
        job->records = merges ? take(&arena, entries * s->chunks) : NULL;
        job->slopes = (merges && job->plan.backward) || plan->gradient_sums.data
                          ? take(&arena, entries)
                          : NULL;
        job->partials = s->partial_rows > (job->plan.modulated ? 0 : 1)
                            ? take(&arena, s->partial_rows * row)
                            : NULL;
    }
    return arena.used;
}

// ---- Launches ----

struct launch {
    gpu_kernel kernel;
    int64_t blocks, width, height;
    int64_t shared_bytes;
};

static normkit_status launch(struct gpu_job *job, cudaStream_t stream, struct launch l) {
    const dim3 grid = {(unsigned)l.blocks, 1, 1},
               block = {(unsigned)l.width, (unsigned)l.height, 1};
    const union { // C has no cast from a function to data
        gpu_kernel kernel;
        const void *address;
    } both = {l.kernel};
    return normkit_cuda_status(cudaLaunchKernel(both.address, grid, block, (void *[]){job},
                                                (size_t)l.shared_bytes, stream),
                               "launch a kernel");
}

static normkit_status launch_tiles(struct gpu_job *job, cudaStream_t stream, enum stage stage) {
    const struct plan *plan = &job->plan;
    const struct gpu_schedule *s = &job->schedule;
    const gpu_kernel kernel =
        kernels_of(job)
            ->tile[plan->backward][plan->walk][plan->parameters_by_position][s->form][s->lanes > 1];
    job->stage = stage;
    return launch(job, stream,
                  (struct launch){kernel, s->blocks, s->width, s->height, s->shared_bytes});
}

// A block for each statistic: its lines run down, and their chunks across.
static normkit_status launch_merge(struct gpu_job *job, cudaStream_t stream) {
    const struct plan *plan = &job->plan;
    const int64_t height = least(power_of_two_above(plan->pooled_lines), MOST_THREADS);
    const int64_t wanted = least(power_of_two_above(job->schedule.chunks), MOST_THREADS / height);
    return launch(job, stream,
                  (struct launch){kernels_of(job)->merge[plan->backward], plan->statistics,
                                  most(wanted, WARP / height), height,
                                  sizeof(double[MOST_THREADS][MOST_SUMS + 1])});
}

// Parameters run across a block, and their partial sums, or modulated samples, down.
static normkit_status launch_totals(struct gpu_job *job, cudaStream_t stream) {
    enum { NARROWEST = 8 };
    const bool modulated = job->plan.modulated;
    const int64_t rows = modulated ? job->plan.modulations : job->schedule.partial_rows;
    const int64_t height = least(power_of_two_above(rows), MOST_THREADS / NARROWEST);
    const int64_t width = MOST_THREADS / height;
    return launch(job, stream,
                  (struct launch){modulated ? kernels_of(job)->finish_modulated
                                            : kernels_of(job)->finish_totals,
                                  divide_up(job->plan.parameters, width), width, height,
                                  sizeof(double[MOST_THREADS][TOTALS])});
}

static normkit_status launch_job(struct gpu_job *job, cudaStream_t stream) {
    const struct plan *plan = &job->plan;
    if (job->records) {
        TRY(launch_tiles(job, stream, REDUCE));
        TRY(launch_merge(job, stream));
        if (plan->out.data || sums_positions(plan))
            TRY(launch_tiles(job, stream, APPLY));
    } else {
        TRY(launch_tiles(job, stream, reduces(plan) ? WHOLE : APPLY));
    }
    return job->partials ? launch_totals(job, stream) : NORMKIT_OK;
}

// Leaves what it finds in the factors and slopes of `tiles`, if there are any.
static normkit_status launch_batch(const struct plan *plan, const struct gpu_job *tiles,
                                   cudaStream_t stream) {
    struct gpu_job job = {.plan = *plan,
                          .factors = tiles ? tiles->factors : NULL,
                          .slopes = tiles ? tiles->slopes : NULL};
    return launch(&job, stream,
                  (struct launch){(tiles ? kernels_of(tiles) : &normkit_gpu_f64)->settle_batch,
                                  divide_up(plan->parameters, WARP), WARP, 1, 0});
}

static normkit_status launch_empty(const struct plan *plan, cudaStream_t stream) {
    if (plan->parameters > 0 && (plan->moments_out.data || has_batch_totals(plan)))
        return launch_batch(plan, NULL, stream);
    // With nothing to write, no operand need have told which GPU the stream belongs to.
    if (!(plan->statistics > 0 && (plan->mean.data || plan->rstd.data)) &&
        !(plan->parameters > 0 &&
          (has_totals(plan) || (has_sample_totals(plan) && plan->modulations > 0))))
        return NORMKIT_OK;
    struct gpu_job job = {.plan = *plan};
    return launch(&job, stream,
                  (struct launch){normkit_gpu_f64.finish_empty, 64, MOST_THREADS, 1, 0});
}

// ---- A call ----

static normkit_status launch_call(const struct plan *plan, struct call *call,
                                  const normkit_context *context, const void *workspace) {
    int before = 0;
    TRY(normkit_cuda_status(cudaGetDevice(&before), "find a GPU"));
    int device = before;
    TRY(normkit_find_device(plan, workspace, context->stream, &device));
    if (device != before)
        TRY(normkit_cuda_status(cudaSetDevice(device), "select the operands' GPU"));
    normkit_status status = call->count == 0     ? launch_empty(plan, context->stream)
                            : plan->moments.data ? launch_batch(plan, call->jobs, context->stream)
                                                 : NORMKIT_OK;
    for (int i = 0; status == NORMKIT_OK && i < call->count; i++)
        status = launch_job(&call->jobs[i], context->stream);
    if (device != before)
        (void)cudaSetDevice(before);
    return status;
}

normkit_status normkit_gpu_run(const normkit_context *context, const struct plan *plan) {
    struct call call;
    call.count = 0;
    if (plan->lines > 0 && plan->positions > 0)
        make_jobs(plan, &call);
    for (int i = 0; i < call.count; i++) {
        const struct gpu_schedule *s = &call.jobs[i].schedule;
        if (most(s->blocks, s->whole ? 0 : plan->statistics) > INT32_MAX)
            return FAIL(NORMKIT_UNSUPPORTED, "x needs more blocks than a GPU can launch");
    }
    const int64_t used = call.count > 0 ? place_workspace(&call, (struct arena){0}) : 0;
    const size_t bytes = used > 0 ? (size_t)used + ARENA_ALIGNMENT : 0;
    if (context->workspace_query) {
        *context->workspace_query = bytes;
        return NORMKIT_OK;
    }
    if (bytes == 0)
        return launch_call(plan, &call, context, NULL);
    if (!context->workspace)
        return REFUSE("context->workspace is NULL, but this call needs %zu bytes on the GPU",
                      bytes);
    if (context->workspace_size < bytes)
        return REFUSE("context->workspace_size is %zu, but this call needs %zu",
                      context->workspace_size, bytes);
    place_workspace(&call, make_arena(context->workspace));
    return launch_call(plan, &call, context, context->workspace);
}
