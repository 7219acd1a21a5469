// Divides the workspace and launches a call's kernels. Nothing here allocates or waits.
#include "gpu.h"

#include "call/arena.h"
#include "call/error.h"
#include "devices.h"
#include "platform/float_mode.h"
#include "schedule.h"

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

static bool reduces(const struct gpu_call *call) {
    return !(call->inference || call->moments.data) || (call->backward && has_totals(call));
}

// A backward call without saved statistics first runs a forward job that leaves only its factors.
struct jobs {
    struct gpu_job at[2];
    int count;
};

static void keep_only_factors(struct gpu_call *call) {
    call->backward = call->modulated = false;
    call->samples = 1;
    call->sample_lines = call->lines;
    call->addend.data = call->out.data = call->sum.data = NULL;
    call->totals[0].data = call->totals[1].data = NULL;
    call->sample_totals[0].first.data = call->sample_totals[1].first.data = NULL;
    if (!call->activation) // which needs forward's bits, and so its packs: dy has the type of y
        call->dy.data = NULL;
}

// An empty call has none.
static normkit_status make_jobs(const struct gpu_call *call, struct jobs *jobs) {
    const bool empty = call->lines == 0 || call->positions == 0;
    jobs->count = empty ? 0 : call->backward && call->measures ? 2 : 1;
    for (int i = 0; i < jobs->count; i++) {
        struct gpu_call *own = &jobs->at[i].call;
        *own = *call;
        if (i + 1 < jobs->count)
            keep_only_factors(own);
        // To the tiles, a batch's moments are as running statistics, but for the slopes they give.
        own->inference |= call->moments.data && !call->gradient_sums.data;
        if (call->has_batch_totals)
            own->totals[0].data = own->totals[1].data = NULL;
        normkit_gpu_schedule(&jobs->at[i]);
        const struct gpu_schedule *s = &jobs->at[i].schedule;
        if (most(s->blocks, s->whole ? 0 : call->statistics) > INT32_MAX)
            return FAIL(NORMKIT_UNSUPPORTED, "x needs more blocks than a GPU can launch");
    }
    return NORMKIT_OK;
}

// Returns the size. An arena without memory only measures.
static int64_t place_workspace(struct jobs *jobs, struct arena arena) {
    if (jobs->count == 0)
        return 0;
    const struct gpu_call *call = &jobs->at[jobs->count - 1].call;
    const int64_t real = dtype_size(call->arithmetic), entries = call->lines * ENTRY_REALS * real;
    const bool keeps_factors =
        call->moments.data || (call->measures && (call->backward || !jobs->at->schedule.whole));
    void *factors = keeps_factors ? take(&arena, entries) : NULL;
    for (struct gpu_job *job = jobs->at; job < jobs->at + jobs->count; job++) {
        const struct gpu_schedule *s = &job->schedule;
        const bool merges = reduces(&job->call) && !s->whole;
        const int64_t row = TOTALS * call->parameters * (call->by_position ? real : 8);
        job->factors = factors;
        job->records = merges ? take(&arena, entries * s->chunks) : NULL;
        job->slopes = (merges && job->call.backward) || call->gradient_sums.data
                          ? take(&arena, entries)
                          : NULL;
        job->partials = s->partial_rows > (job->call.modulated ? 0 : 1)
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
    const struct gpu_call *call = &job->call;
    const struct gpu_schedule *s = &job->schedule;
    const gpu_kernel kernel =
        kernels_of(job)
            ->tile[call->backward][call->in_rows][call->by_position][s->form][s->lanes > 1];
    job->stage = stage;
    return launch(job, stream,
                  (struct launch){kernel, s->blocks, s->width, s->height, s->shared_bytes});
}

// A block for each statistic: its lines run down, and their chunks across.
static normkit_status launch_merge(struct gpu_job *job, cudaStream_t stream) {
    const struct gpu_call *call = &job->call;
    const int64_t height = least(power_of_two_above(call->members), MOST_THREADS);
    const int64_t wanted = least(power_of_two_above(job->schedule.chunks), MOST_THREADS / height);
    return launch(job, stream,
                  (struct launch){kernels_of(job)->merge[call->backward], call->statistics,
                                  most(wanted, WARP / height), height,
                                  sizeof(double[MOST_THREADS][MOST_SUMS + 1])});
}

// Parameters run across a block, and their partial sums, or modulated samples, down.
static normkit_status launch_totals(struct gpu_job *job, cudaStream_t stream) {
    enum { NARROWEST = 8 };
    const bool modulated = job->call.modulated;
    const int64_t rows = modulated ? job->call.samples : job->schedule.partial_rows;
    const int64_t height = least(power_of_two_above(rows), MOST_THREADS / NARROWEST);
    const int64_t width = MOST_THREADS / height;
    return launch(job, stream,
                  (struct launch){modulated ? kernels_of(job)->finish_modulated
                                            : kernels_of(job)->finish_totals,
                                  divide_up(job->call.parameters, width), width, height,
                                  sizeof(double[MOST_THREADS][TOTALS])});
}

static normkit_status launch_job(struct gpu_job *job, cudaStream_t stream) {
    const struct gpu_call *call = &job->call;
    if (job->records) {
        TRY(launch_tiles(job, stream, REDUCE));
        TRY(launch_merge(job, stream));
        if (call->out.data || sums_positions(call))
            TRY(launch_tiles(job, stream, APPLY));
    } else {
        TRY(launch_tiles(job, stream, reduces(call) ? WHOLE : APPLY));
    }
    return job->partials ? launch_totals(job, stream) : NORMKIT_OK;
}

// Leaves what it finds in the factors and slopes of `tiles`, if there are any.
static normkit_status launch_batch(const struct gpu_call *call, const struct gpu_job *tiles,
                                   cudaStream_t stream) {
    struct gpu_job job = {.call = *call,
                          .factors = tiles ? tiles->factors : NULL,
                          .slopes = tiles ? tiles->slopes : NULL};
    return launch(&job, stream,
                  (struct launch){(tiles ? kernels_of(tiles) : &normkit_gpu_f64)->settle_batch,
                                  divide_up(call->parameters, WARP), WARP, 1, 0});
}

static normkit_status launch_empty(const struct gpu_call *call, cudaStream_t stream) {
    if (call->parameters > 0 && (call->moments_out.data || call->has_batch_totals))
        return launch_batch(call, NULL, stream);
    // With nothing to write, no operand need have told which GPU the stream belongs to.
    if (!(call->statistics > 0 && (call->mean.data || call->rstd.data)) &&
        !(call->parameters > 0 &&
          (has_totals(call) || (has_sample_totals(call) && call->samples > 0))))
        return NORMKIT_OK;
    struct gpu_job job = {.call = *call};
    return launch(&job, stream,
                  (struct launch){normkit_gpu_f64.finish_empty, 64, MOST_THREADS, 1, 0});
}

// ---- A call ----

static normkit_status launch_call(const struct gpu_call *call, struct jobs *jobs,
                                  cudaStream_t stream) {
    if (jobs->count == 0)
        return launch_empty(call, stream);
    if (call->moments.data)
        TRY(launch_batch(call, jobs->at, stream));
    for (int i = 0; i < jobs->count; i++)
        TRY(launch_job(&jobs->at[i], stream));
    return NORMKIT_OK;
}

static normkit_status run(const normkit_context *context, const struct geometry *g,
                          const struct addresses *at) {
    struct gpu_call call;
    struct jobs jobs;
    normkit_make_gpu_call(g, at, &call);
    TRY(make_jobs(&call, &jobs));
    const struct arena arena =
        context->workspace ? make_arena(context->workspace) : (struct arena){0};
    const bool uses_workspace = place_workspace(&jobs, arena) > 0;

    int before = 0;
    TRY(normkit_cuda_status(cudaGetDevice(&before), "find a GPU"));
    int device = before;
    TRY(normkit_find_device(g, at, uses_workspace ? context->workspace : NULL, context->stream,
                            &device));
    if (device != before)
        TRY(normkit_cuda_status(cudaSetDevice(device), "select the operands' GPU"));
    const normkit_status status = launch_call(&call, &jobs, context->stream);
    if (device != before)
        (void)cudaSetDevice(before);
    return status;
}

// Addresses choose a kernel's form, but never its tiles, so any will do for the size. These lie
// where no stride leads out of the address space.
static normkit_status measure_workspace(const struct geometry *g, size_t *bytes) {
    struct addresses stand_ins;
    for (int operand = 0; operand < OPERANDS; operand++)
        stand_ins.of[operand] = (char *)(UINTPTR_MAX / 4 + 1); // NOLINT(performance-no-int-to-ptr)
    struct gpu_call call;
    struct jobs jobs;
    normkit_make_gpu_call(g, &stand_ins, &call);
    TRY(make_jobs(&call, &jobs));
    const int64_t used = place_workspace(&jobs, (struct arena){0});
    *bytes = used > 0 ? (size_t)used + ARENA_ALIGNMENT : 0;
    return NORMKIT_OK;
}

// Scheduling divides on the host, whose floating-point mode must not reach the results.
normkit_status normkit_gpu_run(const normkit_context *context, const struct geometry *g,
                               const struct addresses *at) {
    const uint64_t float_mode = enter_default_float_mode();
    const normkit_status status = run(context, g, at);
    restore_float_mode(float_mode);
    return status;
}

normkit_status normkit_gpu_workspace(const struct geometry *g, size_t *bytes) {
    const uint64_t float_mode = enter_default_float_mode();
    const normkit_status status = measure_workspace(g, bytes);
    restore_float_mode(float_mode);
    return status;
}
