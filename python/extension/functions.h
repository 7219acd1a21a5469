// The library's calls, by the number that the Python package gives each.
#ifndef NORMKIT_EXTENSION_FUNCTIONS_H
#define NORMKIT_EXTENSION_FUNCTIONS_H

#include <stdbool.h>

#include "normkit.h"

// The last two are steps of a batch across processes. A merge's parts are x.
enum function { LAYER, RMS, GROUP, INSTANCE, BATCH, OWN_PART, MERGE_PARTS };
enum { NORMS = BATCH + 1, FUNCTIONS = MERGE_PARTS + 1 };

// In both of these, one of `forward` and `backward` is NULL. Only the NORMS can be prepared.
static inline normkit_status prepare_function(normkit_prepared *prepared, enum function function,
                                              const normkit_context *context,
                                              const normkit_forward_args *forward,
                                              const normkit_backward_args *backward) {
    static const normkit_norm norms[NORMS] = {NORMKIT_LAYER_NORM, NORMKIT_RMS_NORM,
                                              NORMKIT_GROUP_NORM, NORMKIT_INSTANCE_NORM,
                                              NORMKIT_BATCH_NORM};
    return forward ? normkit_prepare(prepared, norms[function], context, forward)
                   : normkit_prepare_backward(prepared, norms[function], context, backward);
}

static inline normkit_status call_function(enum function function, const normkit_context *context,
                                           const normkit_forward_args *forward,
                                           const normkit_backward_args *backward) {
    static const struct {
        normkit_status (*forward)(const normkit_context *, const normkit_forward_args *);
        normkit_status (*backward)(const normkit_context *, const normkit_backward_args *);
    } functions[] = {{normkit_layer_norm, normkit_layer_norm_backward},
                     {normkit_rms_norm, normkit_rms_norm_backward},
                     {normkit_group_norm, normkit_group_norm_backward},
                     {normkit_instance_norm, normkit_instance_norm_backward},
                     {normkit_batch_norm, normkit_batch_norm_backward},
                     {normkit_batch_norm_moments, normkit_batch_norm_gradient_sums}};
    if (function == MERGE_PARTS)
        return forward ? normkit_batch_norm_merge_moments(context, &forward->x, &forward->moments)
                       : NORMKIT_UNSUPPORTED;
    return forward ? functions[function].forward(context, forward)
                   : functions[function].backward(context, backward);
}

#endif
