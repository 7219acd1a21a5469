// normkit as a C engine with OpenMP would call it. The arguments are built anew for each call.
#include <omp.h>

#include "native.h"

static void openmp_for(void *host, int64_t count, normkit_task task, void *arg) {
#pragma omp parallel for schedule(static)
    for (int64_t i = 0; i < count; i++)
        task(i, i + 1, arg);
}

static inline normkit_tensor data_view(const struct workload *w, void *data) {
    return normkit_make_tensor((normkit_dtype)w->dtype, data, (int)w->rank, w->shape, w->strides);
}

#define PARAMETER(data) NORMKIT_TENSOR((normkit_dtype)w->parameter_dtype, data, w->shape[w->axis])
#define STATISTIC(data) NORMKIT_TENSOR(NORMKIT_F32, data, w->statistics)

static normkit_status forward(const normkit_context *context, const struct workload *w) {
    static normkit_status (*const norms[])(const normkit_context *,
                                           const normkit_forward_args *) = {
        normkit_layer_norm, normkit_rms_norm, normkit_group_norm, normkit_instance_norm,
        normkit_batch_norm};
    normkit_forward_args args = {.size = sizeof args,
                                 .eps = w->eps,
                                 .axes = NORMKIT_AXIS(w->axis),
                                 .flags = w->inference ? NORMKIT_INFERENCE : 0,
                                 .groups = w->groups,
                                 .x = data_view(w, w->x),
                                 .y = data_view(w, w->out),
                                 .weight = PARAMETER(w->weight),
                                 .bias = PARAMETER(w->bias),
                                 .mean = STATISTIC(w->mean),
                                 .rstd = STATISTIC(w->rstd),
                                 .momentum = 0.1};
    if (w->running_mean) {
        args.running_mean = STATISTIC(w->running_mean);
        args.running_var = STATISTIC(w->running_var);
    }
    return norms[w->norm](context, &args);
}

static normkit_status backward(const normkit_context *context, const struct workload *w) {
    static normkit_status (*const norms[])(const normkit_context *,
                                           const normkit_backward_args *) = {
        normkit_layer_norm_backward, normkit_rms_norm_backward, normkit_group_norm_backward,
        normkit_instance_norm_backward, normkit_batch_norm_backward};
    return norms[w->norm](context, &(normkit_backward_args){.size = sizeof(normkit_backward_args),
                                                            .eps = w->eps,
                                                            .axes = NORMKIT_AXIS(w->axis),
                                                            .groups = w->groups,
                                                            .x = data_view(w, w->x),
                                                            .dy = data_view(w, w->dy),
                                                            .dx = data_view(w, w->out),
                                                            .weight = PARAMETER(w->weight),
                                                            .mean = STATISTIC(w->mean),
                                                            .rstd = STATISTIC(w->rstd),
                                                            .dweight = PARAMETER(w->dweight),
                                                            .dbias = PARAMETER(w->dbias)});
}

// Returns the error's text, or NULL.
EXPORT const char *bench_normkit(const struct workload *w, int64_t calls) {
    const normkit_context context = normkit_make_context(openmp_for, NULL, omp_get_max_threads());
    for (int64_t i = 0; i < calls; i++)
        if ((w->backward ? backward : forward)(&context, w) != NORMKIT_OK)
            return normkit_last_error();
    return NULL;
}

// Without a workspace, only asks for its size.
EXPORT const char *bench_normkit_cuda(const struct workload *w, void *stream, void *workspace,
                                      size_t *size) {
    normkit_context context = normkit_make_cuda_context(stream, workspace, *size);
    context.workspace_query = workspace ? NULL : size;
    return (w->backward ? backward : forward)(&context, w) ? normkit_last_error() : NULL;
}
