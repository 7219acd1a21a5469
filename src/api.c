// The entry points: read the caller's structs, plan, and run.
#include <inttypes.h>
#include <string.h>

#include "cpu/cpu.h"
#include "cuda/gpu.h"
#include "error.h"
#include "float_mode.h"
#include "plan.h"
#include "views.h"

// Past this, `size` is far more likely to be uninitialized than to come from a newer header.
enum { LARGEST_STRUCT = 1 << 16 };

// Copies a struct from an older or newer header into this version's.
static normkit_status convert_struct(const char *name, const void *given, size_t given_size,
                                     size_t least_size, void *ours, size_t our_size) {
    if (given_size < least_size || given_size > LARGEST_STRUCT || given_size % sizeof(size_t) != 0)
        return REFUSE("%s->size is %zu, but should be the struct's size, %zu", name, given_size,
                      our_size);
    for (size_t byte = our_size; byte < given_size; byte++)
        if (((const char *)given)[byte] != 0)
            return FAIL(NORMKIT_UNSUPPORTED,
                        "%s sets a field at byte %zu, which this version does not know", name,
                        byte);
    memset(ours, 0, our_size);
    memcpy(ours, given, given_size < our_size ? given_size : our_size);
    return NORMKIT_OK;
}

// Scheduling for a GPU divides on the host, whose rounding mode must not reach the results.
static normkit_status run_on_gpu(const normkit_context *context, const struct plan *plan) {
    const uint64_t float_mode = enter_default_float_mode();
    const normkit_status status = normkit_gpu_run(context, plan);
    restore_float_mode(float_mode);
    return status;
}

static normkit_status run(const normkit_context *given, const struct plan *plan,
                          const struct views *views) {
    normkit_context context = normkit_make_context(NULL, NULL, 1);
    if (given && given->size == sizeof context)
        context = *given;
    else if (given)
        TRY(convert_struct("context", given, given->size, offsetof(normkit_context, workspace),
                           &context, sizeof context));
    if (context.workspace && !context.workspace_query)
        TRY(normkit_check_workspace(views, context.workspace, context.workspace_size));
    if (context.backend == NORMKIT_CUDA)
        return run_on_gpu(&context, plan);
    if (context.backend != NORMKIT_CPU)
        return FAIL(NORMKIT_UNSUPPORTED,
                    "context->backend is %" PRId64 ", which this version does not know",
                    context.backend);
    if (!context.parallel_for)
        context.threads = 1;
    else if (context.threads < 1)
        return REFUSE("context->threads is %" PRId64 ", but parallel_for needs at least 1",
                      context.threads);
    return normkit_cpu_run(&context, plan);
}

// Points `args` at a struct of this version, which is `converted` if it must be.
#define ADMIT_ARGS(type, args, converted)                                                          \
    do {                                                                                           \
        if (!(args))                                                                               \
            return REFUSE("args is NULL");                                                         \
        if ((args)->size != sizeof(type)) {                                                        \
            TRY(convert_struct("args", args, (args)->size, offsetof(type, weight), &(converted),   \
                               sizeof(type)));                                                     \
            (args) = &(converted);                                                                 \
        }                                                                                          \
    } while (0)

static normkit_status forward(enum norm norm, const normkit_context *context,
                              const normkit_forward_args *args) {
    normkit_forward_args converted;
    struct plan plan;
    struct views views;
    ADMIT_ARGS(normkit_forward_args, args, converted);
    TRY(normkit_plan_forward(norm, args, &plan, &views));
    return run(context, &plan, &views);
}

static normkit_status backward(enum norm norm, const normkit_context *context,
                               const normkit_backward_args *args) {
    normkit_backward_args converted;
    struct plan plan;
    struct views views;
    ADMIT_ARGS(normkit_backward_args, args, converted);
    TRY(normkit_plan_backward(norm, args, &plan, &views));
    return run(context, &plan, &views);
}

normkit_status normkit_layer_norm(const normkit_context *context,
                                  const normkit_forward_args *args) {
    return forward(LAYER_NORM, context, args);
}

normkit_status normkit_layer_norm_backward(const normkit_context *context,
                                           const normkit_backward_args *args) {
    return backward(LAYER_NORM, context, args);
}

normkit_status normkit_rms_norm(const normkit_context *context, const normkit_forward_args *args) {
    return forward(RMS_NORM, context, args);
}

normkit_status normkit_rms_norm_backward(const normkit_context *context,
                                         const normkit_backward_args *args) {
    return backward(RMS_NORM, context, args);
}

normkit_status normkit_group_norm(const normkit_context *context,
                                  const normkit_forward_args *args) {
    return forward(GROUP_NORM, context, args);
}

normkit_status normkit_group_norm_backward(const normkit_context *context,
                                           const normkit_backward_args *args) {
    return backward(GROUP_NORM, context, args);
}

normkit_status normkit_instance_norm(const normkit_context *context,
                                     const normkit_forward_args *args) {
    return forward(INSTANCE_NORM, context, args);
}

normkit_status normkit_instance_norm_backward(const normkit_context *context,
                                              const normkit_backward_args *args) {
    return backward(INSTANCE_NORM, context, args);
}

normkit_status normkit_batch_norm(const normkit_context *context,
                                  const normkit_forward_args *args) {
    return forward(BATCH_NORM, context, args);
}

normkit_status normkit_batch_norm_backward(const normkit_context *context,
                                           const normkit_backward_args *args) {
    return backward(BATCH_NORM, context, args);
}

normkit_status normkit_batch_norm_moments(const normkit_context *context,
                                          const normkit_forward_args *args) {
    normkit_forward_args converted;
    struct plan plan;
    struct views views;
    ADMIT_ARGS(normkit_forward_args, args, converted);
    TRY(normkit_plan_moments(args, &plan, &views));
    return run(context, &plan, &views);
}

normkit_status normkit_batch_norm_merge_moments(const normkit_context *context,
                                                const normkit_tensor *parts,
                                                const normkit_tensor *moments) {
    struct plan plan;
    struct views views;
    if (!parts || !moments)
        return REFUSE("%s is NULL", parts ? "moments" : "parts");
    TRY(normkit_plan_merge(parts, moments, &plan, &views));
    return run(context, &plan, &views);
}

normkit_status normkit_batch_norm_gradient_sums(const normkit_context *context,
                                                const normkit_backward_args *args) {
    normkit_backward_args converted;
    struct plan plan;
    struct views views;
    ADMIT_ARGS(normkit_backward_args, args, converted);
    TRY(normkit_plan_gradient_sums(args, &plan, &views));
    return run(context, &plan, &views);
}

const char *normkit_version(void) { return NORMKIT_VERSION; }
