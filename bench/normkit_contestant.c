// normkit as a C engine with OpenMP would call it. The arguments are built anew for each call.
#include <omp.h>
#include <stdbool.h>

#include "native.h"

static void openmp_for(void *host, int64_t count, normkit_task task, void *arg) {
#pragma omp parallel for schedule(static)
    for (int64_t i = 0; i < count; i++)
        task(i, i + 1, arg);
}

static inline normkit_tensor like_x(const struct workload *w, int64_t dtype, void *data) {
    return normkit_make_tensor((normkit_dtype)dtype, data, (int)w->rank, w->shape, w->strides);
}

static normkit_tensor by_sample(const struct workload *w, void *data) {
    return normkit_make_tensor((normkit_dtype)w->dtype, data, 2,
                               (int64_t[]){w->shape[0], w->shape[w->axis]},
                               (int64_t[]){w->modulation_stride, 1});
}

static bool has_epilogue(const struct workload *w) {
    return w->activation || w->gate || w->shortcut;
}

#define PARAMETER(data) NORMKIT_TENSOR((normkit_dtype)w->parameter_dtype, data, w->shape[w->axis])
#define STATISTIC(data)                                                                            \
    NORMKIT_TENSOR(has_epilogue(w) ? NORMKIT_F64 : NORMKIT_F32, data, w->statistics)

static normkit_status forward(const normkit_context *context, const struct workload *w) {
    static normkit_status (*const norms[])(const normkit_context *,
                                           const normkit_forward_args *) = {
        normkit_layer_norm, normkit_rms_norm, normkit_group_norm, normkit_instance_norm,
        normkit_batch_norm};
    normkit_forward_args args = {.size = sizeof args,
                                 .eps = w->eps,
                                 .axes = NORMKIT_AXIS(w->axis),
                                 .flags =
                                     (uint32_t)w->flags | (w->inference ? NORMKIT_INFERENCE : 0),
                                 .groups = w->groups,
                                 .x = like_x(w, w->x_dtype, w->x),
                                 .y = like_x(w, w->dtype, w->out),
                                 .weight = PARAMETER(w->weight),
                                 .bias = PARAMETER(w->bias),
                                 .mean = STATISTIC(w->mean),
                                 .rstd = STATISTIC(w->rstd),
                                 .momentum = 0.1,
                                 .round_to = (int32_t)w->round_to,
                                 .activation = (int32_t)w->activation,
                                 .negative_slope = w->negative_slope};
    if (w->running_mean) {
        args.running_mean = NORMKIT_TENSOR(NORMKIT_F32, w->running_mean, w->statistics);
        args.running_var = NORMKIT_TENSOR(NORMKIT_F32, w->running_var, w->statistics);
    }
    if (w->residual) {
        args.residual = like_x(w, w->sum_dtype, w->residual);
        args.sum = like_x(w, w->sum_dtype, w->sum);
    }
    if (w->scale) {
        args.scale = by_sample(w, w->scale);
        args.shift = by_sample(w, w->shift);
    }
#ifndef BASELINE
    args.group_size = w->group_size;
    if (w->gate)
        args.gate = like_x(w, w->dtype, w->gate);
    if (w->shortcut)
        args.shortcut = like_x(w, w->dtype, w->shortcut);
#endif
    return norms[w->norm](context, &args);
}

static normkit_status backward(const normkit_context *context, const struct workload *w) {
    static normkit_status (*const norms[])(const normkit_context *,
                                           const normkit_backward_args *) = {
        normkit_layer_norm_backward, normkit_rms_norm_backward, normkit_group_norm_backward,
        normkit_instance_norm_backward, normkit_batch_norm_backward};
    normkit_backward_args args = {.size = sizeof args,
                                  .eps = w->eps,
                                  .axes = NORMKIT_AXIS(w->axis),
                                  .flags = (uint32_t)w->flags | (w->bias ? 0 : NORMKIT_NO_BIAS),
                                  .groups = w->groups,
                                  .x = like_x(w, w->sum_dtype, w->sum ? w->sum : w->x),
                                  .dy = like_x(w, w->dtype, w->dy),
                                  .dx = like_x(w, w->dx_dtype, w->out),
                                  .weight = PARAMETER(w->weight),
                                  .mean = STATISTIC(w->mean),
                                  .rstd = STATISTIC(w->rstd),
                                  .dweight = PARAMETER(w->dweight),
                                  .dbias = PARAMETER(w->dbias),
                                  .round_to = (int32_t)w->round_to,
                                  .activation = (int32_t)w->activation,
                                  .negative_slope = w->negative_slope};
    if (has_epilogue(w) || w->scale)
        args.bias = PARAMETER(w->bias);
    if (w->residual) {
        args.dx_addend = like_x(w, w->sum_dtype, w->dsum);
        args.dresidual = like_x(w, w->sum_dtype, w->dresidual);
    }
    if (w->scale) {
        args.scale = by_sample(w, w->scale);
        args.dscale = by_sample(w, w->dscale);
        args.shift = by_sample(w, has_epilogue(w) ? w->shift : NULL);
        args.dshift = by_sample(w, w->dshift);
    }
#ifndef BASELINE
    args.group_size = w->group_size;
    if (w->gate) {
        args.gate = like_x(w, w->dtype, w->gate);
        args.dgate = like_x(w, w->dtype, w->dgate);
    }
    if (w->shortcut) {
        args.shortcut = like_x(w, w->dtype, w->shortcut);
        args.dshortcut = like_x(w, w->dtype, w->dshortcut);
    }
#endif
    return norms[w->norm](context, &args);
}

normkit_status run_workload(const normkit_context *context, const struct workload *w) {
    return (w->backward ? backward : forward)(context, w);
}

// Returns the error's text, or NULL.
EXPORT const char *bench_normkit(const struct workload *w, int64_t calls) {
    const normkit_context context = normkit_make_context(openmp_for, NULL, omp_get_max_threads());
    for (int64_t i = 0; i < calls; i++)
        if (run_workload(&context, w) != NORMKIT_OK)
            return normkit_last_error();
    return NULL;
}

// Without a workspace, only asks for its size.
EXPORT const char *bench_normkit_cuda(const struct workload *w, void *stream, void *workspace,
                                      size_t *size) {
    normkit_context context = normkit_make_cuda_context(stream, workspace, *size);
    context.workspace_query = workspace ? NULL : size;
    return run_workload(&context, w) ? normkit_last_error() : NULL;
}
