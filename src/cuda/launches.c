#include "launches.h"

#include "call/error.h"

_Static_assert(sizeof(struct job_with_axes) <= 4096, "the most that a kernel's arguments may take");

static const struct gpu_kernels *kernels_of(const struct gpu_job *job) {
    static const struct gpu_kernels *const tables[] = {[NORMKIT_F32] = &normkit_gpu_f32,
                                                       [NORMKIT_F16] = &normkit_gpu_f16,
                                                       [NORMKIT_BF16] = &normkit_gpu_bf16,
                                                       [NORMKIT_F64] = &normkit_gpu_f64};
    const struct gpu_schedule *s = &job->schedule;
    // Single elements are gathered in the arithmetic type, so 16-bit types have no such kernels.
    return tables[s->form == GATHERING && s->lanes == 1 ? job->call.arithmetic : s->type];
}

static gpu_kernel helper_of(const struct gpu_job *job, enum helper helper) {
    return kernels_of(job)->helpers[job->schedule.form == GATHERING][helper];
}

struct launch {
    gpu_kernel kernel;
    int64_t blocks, width, height;
    int64_t shared_bytes;
};

static normkit_status launch(struct job_with_axes *given, struct queue queue, struct launch l) {
    cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                   .val.programmaticStreamSerializationAllowed = 1};
    const cudaLaunchConfig_t config = {.gridDim = {(unsigned)l.blocks, 1, 1},
                                       .blockDim = {(unsigned)l.width, (unsigned)l.height, 1},
                                       .dynamicSmemBytes = (size_t)l.shared_bytes,
                                       .stream = queue.stream,
                                       .attrs = &overlap,
                                       .numAttrs = queue.overlaps};
    return normkit_cuda_status(
        cudaLaunchKernelExC(&config, address_of(l.kernel), (void *[]){given}), "launch a kernel");
}

static normkit_status launch_tiles(struct job_with_axes *given, struct queue queue,
                                   enum stage stage) {
    struct gpu_job *job = &given->job;
    const struct gpu_call *call = &job->call;
    const struct gpu_schedule *s = &job->schedule;
    const gpu_kernel kernel =
        kernels_of(job)
            ->tile[call->backward][call->in_rows][call->by_position][s->form][s->lanes > 1];
    job->stage = stage;
    return launch(given, queue,
                  (struct launch){kernel, s->blocks, s->width, s->height, s->shared_bytes});
}

// A block for each statistic: its lines run down, and their chunks across.
static struct launch merge_of(const struct gpu_job *job) {
    const struct gpu_call *call = &job->call;
    const int64_t height = least(power_of_two_above(call->members), MOST_THREADS);
    const int64_t wanted = least(power_of_two_above(job->schedule.chunks), MOST_THREADS / height);
    return (struct launch){helper_of(job, call->backward ? MERGE_PROJECTIONS : MERGE_MOMENTS),
                           call->statistics, most(wanted, WARP / height), height,
                           sizeof(double[MOST_THREADS][MOST_SUMS + 1])};
}

// Parameters run across a block, and their partial sums, or modulated samples, down.
static struct launch finish_of(const struct gpu_job *job) {
    enum { NARROWEST = 8 };
    const bool modulated = job->call.modulated;
    const int64_t rows = modulated ? job->call.samples : job->schedule.partial_rows;
    const int64_t height = least(power_of_two_above(rows), MOST_THREADS / NARROWEST);
    const int64_t width = MOST_THREADS / height;
    return (struct launch){helper_of(job, modulated ? FINISH_MODULATED : FINISH_TOTALS),
                           divide_up(job->call.parameters, width), width, height,
                           sizeof(double[MOST_THREADS][TOTALS])};
}

normkit_status normkit_launch_job(struct job_with_axes *given, struct queue queue) {
    const struct gpu_job *job = &given->job;
    const struct gpu_call *call = &job->call;
    if (job->largest)
        TRY(launch(given, queue,
                   (struct launch){kernels_of(job)->clear_magnitudes, 128, MOST_THREADS, 1, 0}));
    if (job->records) {
        TRY(launch_tiles(given, queue, REDUCE));
        TRY(launch(given, queue, merge_of(job)));
        if (job->largest)
            TRY(launch_tiles(given, queue, FIND_LARGEST));
        if (call->out.data || call->dside.data || sums_positions(call))
            TRY(launch_tiles(given, queue, APPLY));
    } else {
        TRY(launch_tiles(given, queue, reduces(call) ? WHOLE : APPLY));
        if (job->largest)
            TRY(launch_tiles(given, queue, APPLY));
    }
    return job->partials ? launch(given, queue, finish_of(job)) : NORMKIT_OK;
}

// For the kernels that run too seldom to have more than one form.
static const struct gpu_kernels *gathering_kernels(struct gpu_job *job) {
    job->schedule = (struct gpu_schedule){.form = GATHERING, .lanes = 1};
    return job->factors ? kernels_of(job) : &normkit_gpu_f64;
}

normkit_status normkit_launch_batch(struct job_with_axes *given, struct queue queue) {
    const int64_t blocks = divide_up(given->job.call.parameters, WARP);
    return launch(
        given, queue,
        (struct launch){gathering_kernels(&given->job)->settle_batch, blocks, WARP, 1, 0});
}

normkit_status normkit_launch_empty(struct job_with_axes *given, struct queue queue) {
    const struct gpu_call *call = &given->job.call;
    if (call->parameters > 0 && (call->moments_out.data || call->has_batch_totals))
        return normkit_launch_batch(given, queue);
    // With nothing to write, no operand need have told which GPU the stream belongs to.
    if (!(call->statistics > 0 && (call->mean.data || call->rstd.data)) &&
        !(call->parameters > 0 &&
          (has_totals(call) || (has_sample_totals(call) && call->samples > 0))))
        return NORMKIT_OK;
    return launch(
        given, queue,
        (struct launch){gathering_kernels(&given->job)->finish_empty, 64, MOST_THREADS, 1, 0});
}
