// The entry points. A call is checked and becomes a geometry, is planned, and runs on addresses.
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "call/addresses.h"
#include "call/error.h"
#include "call/left_out.h"
#include "call/request.h"
#include "cpu/cpu.h"
#include "cpu/few_rows.h"
#include "cuda/gpu.h"

// ---- The caller's structs ----

// Past this, `size` is far more likely to be uninitialized than to come from a newer header.
enum { LARGEST_STRUCT = 1 << 16 };

// Copies a struct from an older or newer header into this version's.
static COLD normkit_status convert_struct(const char *name, const void *given, size_t given_size,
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

// Points `given` at a struct of this version. The oldest version ended before `first_optional`.
#define ADMIT(type, given, first_optional)                                                         \
    type converted_##given;                                                                        \
    if (!(given))                                                                                  \
        return REFUSE(#given " is NULL");                                                          \
    if ((given)->size != sizeof(type)) {                                                           \
        TRY(convert_struct(#given, given, (given)->size, offsetof(type, first_optional),           \
                           &converted_##given, sizeof(type)));                                     \
        (given) = &converted_##given;                                                              \
    }

static normkit_status read_context(const normkit_context *context, normkit_context *own) {
    if (!context) {
        *own = normkit_make_context(NULL, NULL, 1);
        return NORMKIT_OK;
    }
    ADMIT(normkit_context, context, workspace)
    *own = *context;
    if (own->backend != NORMKIT_CPU && own->backend != NORMKIT_CUDA)
        return FAIL(NORMKIT_UNSUPPORTED,
                    "context->backend is %" PRId64 ", which this version does not know",
                    own->backend);
    if (own->barrier && (own->backend != NORMKIT_CPU || own->parallel_for))
        return REFUSE("context->barrier is set, but shares run on a CPU and without parallel_for");
    if (own->barrier && (own->share < 0 || own->share >= own->threads))
        return REFUSE("context->share is %" PRId64 ", but there are %" PRId64 " shares", own->share,
                      own->threads);
    if (!own->barrier && own->share != 0)
        return REFUSE("context->share is %" PRId64 ", but context->barrier is NULL", own->share);
    if (!own->parallel_for && !own->barrier)
        own->threads = 1;
    else if (own->threads < 1 && own->backend == NORMKIT_CPU)
        return REFUSE("context->threads is %" PRId64 ", but parallel_for needs at least 1",
                      own->threads);
    return NORMKIT_OK;
}

// ---- Planning and running ----

struct prepared {
    uint64_t mark; // tells a prepared call from other memory
    int64_t backend;
    size_t workspace_size;
    union {
        struct geometry geometry; // which both plans begin with
        struct plan cpu;
        struct gpu_plan gpu;
    };
};

_Static_assert(sizeof(struct prepared) <= sizeof(normkit_prepared), "the caller's memory holds it");
#define PREPARED_MARK UINT64_C(0x74696b6d726f6e)

static normkit_status plan(const normkit_context *context, struct prepared *call) {
    call->backend = context->backend;
    if (context->backend == NORMKIT_CUDA)
        TRY(normkit_gpu_plan(&call->gpu, &call->workspace_size));
    else
        call->workspace_size = normkit_cpu_plan(&call->cpu, context->threads);
    if (context->workspace_query)
        *context->workspace_query = call->workspace_size;
    return NORMKIT_OK;
}

static normkit_status check_places(const normkit_context *context, const struct geometry *g,
                                   const struct addresses *at) {
    TRY(normkit_check_addresses(g, at));
    if (context->workspace && !context->workspace_query)
        return normkit_check_workspace(g, at, context->workspace, context->workspace_size);
    return NORMKIT_OK;
}

static normkit_status run(const normkit_context *context, const struct prepared *call,
                          const struct addresses *at) {
    if (call->workspace_size > 0 && !context->workspace)
        return REFUSE("context->workspace is NULL, but this call needs %zu bytes%s",
                      call->workspace_size, call->backend == NORMKIT_CUDA ? " on the GPU" : "");
    if (call->workspace_size > context->workspace_size)
        return REFUSE("context->workspace_size is %zu, but this call needs %zu",
                      context->workspace_size, call->workspace_size);
    if (call->backend == NORMKIT_CUDA)
        return normkit_gpu_run(context, &call->gpu, at);
    if (has(&call->geometry, OP_LENGTHS))
        TRY(normkit_check_lengths(&call->geometry, at));
    normkit_cpu_run(context, &call->cpu, at);
    return NORMKIT_OK;
}

// For an unprepared call, whose geometry has been found. It may allocate its workspace.
static normkit_status plan_and_run(const normkit_context *given, struct prepared *call,
                                   const struct addresses *at) {
    normkit_context context;
    TRY(read_context(given, &context));
    TRY(check_places(&context, &call->geometry, at));
    const bool on_cpu = context.backend == NORMKIT_CPU;
    const bool tries_few_rows = on_cpu && !context.workspace_query && !context.barrier &&
                                normkit_is_few_rows(&call->geometry);
    if (tries_few_rows && normkit_run_few_rows(&call->geometry, at))
        return NORMKIT_OK;
    TRY(plan(&context, call));
    if (tries_few_rows) // and they need the driver
        call->cpu.few_rows = false;
    if (context.workspace_query)
        return NORMKIT_OK;
    if (context.workspace || call->workspace_size == 0 || !on_cpu || context.barrier)
        return run(&context, call, at);

    context.workspace = malloc(context.workspace_size = call->workspace_size);
    if (!context.workspace)
        return FAIL(NORMKIT_OUT_OF_MEMORY, "could not allocate %zu bytes of scratch memory",
                    call->workspace_size);
    const normkit_status status = run(&context, call, at);
    free(context.workspace);
    return status;
}

// ---- The norms ----

// The room for an older or newer struct is off the stack again before the call runs.
static NOINLINE normkit_status read_forward(normkit_norm norm, bool only_moments,
                                            const normkit_forward_args *args, struct geometry *g,
                                            struct addresses *at) {
    ADMIT(normkit_forward_args, args, weight)
    const struct request request =
        only_moments ? normkit_moments_request(args, at) : normkit_forward_request(norm, args, at);
    return normkit_find_geometry(&request, g);
}

static NOINLINE normkit_status read_backward(normkit_norm norm, bool only_sums,
                                             const normkit_backward_args *args, struct geometry *g,
                                             struct addresses *at) {
    if (!WITH_BACKWARD)
        return normkit_refuse_backward();
    ADMIT(normkit_backward_args, args, weight)
    const struct request request = only_sums ? normkit_gradient_sums_request(args, at)
                                             : normkit_backward_request(norm, args, at);
    return normkit_find_geometry(&request, g);
}

static normkit_status forward(normkit_norm norm, const normkit_context *context,
                              const normkit_forward_args *args) {
    struct prepared call;
    struct addresses at;
    TRY(read_forward(norm, false, args, &call.geometry, &at));
    return plan_and_run(context, &call, &at);
}

static normkit_status backward(normkit_norm norm, const normkit_context *context,
                               const normkit_backward_args *args) {
    struct prepared call;
    struct addresses at;
    TRY(read_backward(norm, false, args, &call.geometry, &at));
    return plan_and_run(context, &call, &at);
}

normkit_status normkit_layer_norm(const normkit_context *context,
                                  const normkit_forward_args *args) {
    return forward(NORMKIT_LAYER_NORM, context, args);
}

normkit_status normkit_layer_norm_backward(const normkit_context *context,
                                           const normkit_backward_args *args) {
    return backward(NORMKIT_LAYER_NORM, context, args);
}

normkit_status normkit_rms_norm(const normkit_context *context, const normkit_forward_args *args) {
    return forward(NORMKIT_RMS_NORM, context, args);
}

normkit_status normkit_rms_norm_backward(const normkit_context *context,
                                         const normkit_backward_args *args) {
    return backward(NORMKIT_RMS_NORM, context, args);
}

normkit_status normkit_group_norm(const normkit_context *context,
                                  const normkit_forward_args *args) {
    return forward(NORMKIT_GROUP_NORM, context, args);
}

normkit_status normkit_group_norm_backward(const normkit_context *context,
                                           const normkit_backward_args *args) {
    return backward(NORMKIT_GROUP_NORM, context, args);
}

normkit_status normkit_instance_norm(const normkit_context *context,
                                     const normkit_forward_args *args) {
    return forward(NORMKIT_INSTANCE_NORM, context, args);
}

normkit_status normkit_instance_norm_backward(const normkit_context *context,
                                              const normkit_backward_args *args) {
    return backward(NORMKIT_INSTANCE_NORM, context, args);
}

normkit_status normkit_batch_norm(const normkit_context *context,
                                  const normkit_forward_args *args) {
    return forward(NORMKIT_BATCH_NORM, context, args);
}

normkit_status normkit_batch_norm_backward(const normkit_context *context,
                                           const normkit_backward_args *args) {
    return backward(NORMKIT_BATCH_NORM, context, args);
}

// ---- Prepared calls ----

static normkit_status prepare(normkit_prepared *prepared, const normkit_context *given,
                              const struct request *request) {
    if (!prepared)
        return REFUSE("prepared is NULL");
    if (request->norm < NORMKIT_LAYER_NORM || request->norm > NORMKIT_BATCH_NORM)
        return REFUSE("norm is %d, which is not a normkit_norm", (int)request->norm);
    normkit_context context;
    struct prepared call = {.mark = PREPARED_MARK};
    TRY(read_context(given, &context));
    TRY(normkit_find_geometry(request, &call.geometry));
    // Plan for the given threads even without parallel_for, which normkit_run may bring.
    context.threads = given ? most(given->threads, 1) : 1;
    TRY(plan(&context, &call));
    memcpy(prepared, &call, sizeof call);
    return NORMKIT_OK;
}

normkit_status normkit_prepare(normkit_prepared *prepared, normkit_norm norm,
                               const normkit_context *context, const normkit_forward_args *args) {
    ADMIT(normkit_forward_args, args, weight)
    struct addresses unused;
    const struct request request = normkit_forward_request(norm, args, &unused);
    return prepare(prepared, context, &request);
}

normkit_status normkit_prepare_backward(normkit_prepared *prepared, normkit_norm norm,
                                        const normkit_context *context,
                                        const normkit_backward_args *args) {
    if (!WITH_BACKWARD)
        return normkit_refuse_backward();
    ADMIT(normkit_backward_args, args, weight)
    struct addresses unused;
    const struct request request = normkit_backward_request(norm, args, &unused);
    return prepare(prepared, context, &request);
}

normkit_status normkit_run(const normkit_prepared *prepared, const normkit_context *given,
                           const normkit_addresses *addresses) {
    // The caller may have copied it as words, and the compiler must not move that past our reads.
    atomic_signal_fence(memory_order_seq_cst);
    const struct prepared *call = (const void *)prepared;
    if (!call || call->mark != PREPARED_MARK)
        return REFUSE("prepared is %s", call ? "not a prepared call" : "NULL");
    ADMIT(normkit_addresses, addresses, weight)
    normkit_context context;
    struct addresses at;
    TRY(read_context(given, &context));
    if (context.backend != call->backend)
        return REFUSE("context->backend is not the one that the call was prepared for");
    TRY(normkit_read_addresses(&call->geometry, addresses, &at));
    TRY(check_places(&context, &call->geometry, &at));
    if (!context.workspace_query)
        return run(&context, call, &at);
    *context.workspace_query = call->workspace_size;
    return NORMKIT_OK;
}

// ---- BatchNorm across processes ----

normkit_status normkit_batch_norm_moments(const normkit_context *context,
                                          const normkit_forward_args *args) {
    struct prepared call;
    struct addresses at;
    TRY(read_forward(NORMKIT_BATCH_NORM, true, args, &call.geometry, &at));
    return plan_and_run(context, &call, &at);
}

normkit_status normkit_batch_norm_merge_moments(const normkit_context *context,
                                                const normkit_tensor *parts,
                                                const normkit_tensor *moments) {
    if (!parts || !moments)
        return REFUSE("%s is NULL", parts ? "moments" : "parts");
    const struct addresses at = {
        {[OP_PARTS] = (char *)parts->data, [OP_MOMENTS] = (char *)moments->data}};
    struct prepared call;
    TRY(normkit_find_merge_geometry(parts, moments, &call.geometry));
    return plan_and_run(context, &call, &at);
}

normkit_status normkit_batch_norm_gradient_sums(const normkit_context *context,
                                                const normkit_backward_args *args) {
    struct prepared call;
    struct addresses at;
    TRY(read_backward(NORMKIT_BATCH_NORM, true, args, &call.geometry, &at));
    return plan_and_run(context, &call, &at);
}

const char *normkit_version(void) { return NORMKIT_VERSION; }
