#include "prepared.h"

// clang-format off
#define COMMON(DO) \
    DO(x) DO(y) DO(weight) DO(bias) DO(mean) DO(rstd) DO(running_mean) DO(running_var) DO(scale) \
    DO(shift) DO(moments) DO(gate) DO(shortcut) DO(mask) DO(lengths) DO(seed)
#define FORWARD(DO) COMMON(DO) DO(residual) DO(sum) DO(y_scales)
#define BACKWARD(DO) COMMON(DO) \
    DO(dy) DO(dx) DO(dx_addend) DO(dweight) DO(dbias) DO(dresidual) DO(dscale) DO(dshift) \
    DO(gradient_sums) DO(dgate) DO(dshortcut)
// clang-format on

#define OF_FORWARD(name) .name = forward->name.data,
#define OF_BACKWARD(name) .name = backward->name.data,

normkit_addresses addresses_of(const normkit_forward_args *forward,
                               const normkit_backward_args *backward) {
    if (forward)
        return (normkit_addresses){.size = sizeof(normkit_addresses), FORWARD(OF_FORWARD)};
    return (normkit_addresses){.size = sizeof(normkit_addresses), BACKWARD(OF_BACKWARD)};
}

// The same odd address for all, so that neither overlap nor alignment can be learnt from it.
static _Alignas(2) const char placeholder[2];
#define HIDE(name) args.name.data = args.name.data ? placeholder + 1 : NULL;

normkit_status prepare_copy(normkit_prepared *copy, const normkit_context *context,
                            const struct problem *p, const normkit_forward_args *forward,
                            const normkit_backward_args *backward) {
    const normkit_norm norm = NORMKIT_LAYER_NORM + p->norm;
    static normkit_prepared original; // static, so that the last memset is not optimized away
    normkit_status status = NORMKIT_OK;
    if (forward) {
        normkit_forward_args args = *forward;
        FORWARD(HIDE)
        status = normkit_prepare(&original, norm, context, &args);
    } else {
        normkit_backward_args args = *backward;
        BACKWARD(HIDE)
        status = normkit_prepare_backward(&original, norm, context, &args);
    }
    memcpy(copy, &original, sizeof original);
    memset(&original, 0xff, sizeof original);
    return status;
}

normkit_status try_prepared(const normkit_context *context, const struct problem *p,
                            const normkit_forward_args *forward,
                            const normkit_backward_args *backward) {
    if (p->step != WHOLE_NORM)
        return try_call(context, p, forward, backward);
    normkit_prepared prepared;
    const normkit_addresses addresses = addresses_of(forward, backward);
    const normkit_status status = prepare_copy(&prepared, context, p, forward, backward);
    return status != NORMKIT_OK ? status : normkit_run(&prepared, context, &addresses);
}
