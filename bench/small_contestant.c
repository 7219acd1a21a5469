// Forward f32 LayerNorm and RMSNorm of packed rows, as a decoding loop would call them.
// Each function makes `calls` calls, and returns the error's text, or NULL.
#include <stdlib.h>

#include "native.h"

// A macro, since a function that returned the arguments might add a copy of them to each call.
#define DECLARE_ARGS(args, w)                                                                      \
    normkit_forward_args args = normkit_make_forward_args((w)->eps);                               \
    (args).x = NORMKIT_TENSOR(NORMKIT_F32, (w)->x, (w)->shape[0], (w)->shape[1]);                  \
    (args).y = NORMKIT_TENSOR(NORMKIT_F32, (w)->out, (w)->shape[0], (w)->shape[1]);                \
    (args).weight = NORMKIT_TENSOR(NORMKIT_F32, (w)->weight, (w)->shape[1]);                       \
    if ((w)->bias) {                                                                               \
        (args).bias = NORMKIT_TENSOR(NORMKIT_F32, (w)->bias, (w)->shape[1]);                       \
    }

EXPORT const char *bench_unprepared(const struct workload *w, int64_t calls) {
    for (int64_t i = 0; i < calls; i++) {
        DECLARE_ARGS(args, w)
        if ((w->norm == RMS ? normkit_rms_norm : normkit_layer_norm)(NULL, &args) != NORMKIT_OK)
            return normkit_last_error();
    }
    return NULL;
}

#ifndef BASELINE // which may be older than prepared calls

EXPORT const char *bench_prepared(const struct workload *w, int64_t calls) {
    DECLARE_ARGS(args, w)
    normkit_prepared prepared;
    normkit_context context = normkit_make_context(NULL, NULL, 1);
    size_t workspace_size = 0;
    context.workspace_query = &workspace_size;
    normkit_status status = normkit_prepare(
        &prepared, w->norm == RMS ? NORMKIT_RMS_NORM : NORMKIT_LAYER_NORM, &context, &args);
    context.workspace_query = NULL;
    context.workspace = workspace_size ? malloc(workspace_size) : NULL;
    context.workspace_size = workspace_size;

    normkit_addresses addresses = {.size = sizeof addresses, .x = w->x, .y = w->out};
    for (int64_t i = 0; i < calls && status == NORMKIT_OK; i++) {
        addresses.weight = w->weight; // as if each call were another layer's
        addresses.bias = w->bias;
        status = normkit_run(&prepared, workspace_size ? &context : NULL, &addresses);
    }
    free(context.workspace);
    return status == NORMKIT_OK ? NULL : normkit_last_error();
}

EXPORT const char *bench_plain(const struct workload *w, int64_t calls) {
    for (int64_t i = 0; i < calls; i++)
        if (w->norm == RMS)
            plain_rms_norm(w->out, w->x, w->weight, w->shape[0], w->shape[1], (float)w->eps);
        else
            plain_layer_norm(w->out, w->x, w->weight, w->bias, w->shape[0], w->shape[1],
                             (float)w->eps);
    return NULL;
}

#endif
