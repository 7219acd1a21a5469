// Checks a call's fusions and adds them to its plan.
#include <math.h>

#include "planner.h"

static normkit_status check_layer_fusion(const struct planner *planner, const char *name) {
    return planner->plan->parameters_by_position
               ? NORMKIT_OK
               : REFUSE("%s is given, but only layer and RMS norm have it", name);
}

static normkit_status plan_modulation(struct planner *planner, const char *name,
                                      const normkit_tensor *tensor, enum access access,
                                      struct sample_vectors *vectors) {
    struct plan *plan = planner->plan;
    if (!tensor->data)
        return NORMKIT_OK;
    TRY(check_layer_fusion(planner, name));
    if (!(planner->line_axes & NORMKIT_AXIS(0)))
        return REFUSE("%s is given, but axis 0, which must hold the samples, is normalized", name);
    plan->modulated = true;
    plan->modulations = planner->x->shape[0];
    plan->sample_lines = plan->lines / most(plan->modulations, 1);
    return normkit_plan_sample_vectors(planner, name, tensor, access, vectors);
}

static normkit_status plan_activation(struct plan *plan, const struct common_args *args) {
    if (args->activation < 0 || args->activation > NORMKIT_SILU)
        return FAIL(NORMKIT_UNSUPPORTED, "activation is %d, which this version does not know",
                    args->activation);
    if (args->negative_slope != 0 && args->activation != NORMKIT_LEAKY_RELU)
        return REFUSE("negative_slope is set, but only a leaky ReLU has one");
    if (!isfinite(args->negative_slope))
        return REFUSE("negative_slope is %g, but must be finite", args->negative_slope);
    if (!args->activation)
        return NORMKIT_OK;
    if (plan->parameters_by_position)
        return REFUSE("activation is set, but only group, instance and batch norm have one");
    const bool coarse_mean = args->mean->data && args->mean->dtype != NORMKIT_F64;
    if (coarse_mean || (args->rstd->data && args->rstd->dtype != NORMKIT_F64))
        return REFUSE("%s must be f64, for backward to find the activation's exact input",
                      coarse_mean ? "mean" : "rstd");
    plan->activation = args->activation;
    plan->negative_slope = args->negative_slope;
    return NORMKIT_OK;
}

static normkit_status plan_fusions(struct planner *planner, const struct common_args *args) {
    struct plan *plan = planner->plan;
    if (args->round_to < 0 || args->round_to > NORMKIT_F64)
        return REFUSE("round_to is %d, which is not a normkit_dtype", args->round_to);
    if (args->round_to)
        TRY(check_layer_fusion(planner, "round_to"));
    if (args->flags & NORMKIT_ZERO_CENTERED)
        TRY(check_layer_fusion(planner, "NORMKIT_ZERO_CENTERED"));
    plan->round_to = args->round_to;
    plan->zero_centred = args->flags & NORMKIT_ZERO_CENTERED && plan->weight.data;
    TRY(plan_activation(plan, args));
    TRY(plan_modulation(planner, "scale", args->scale, READ, &plan->scale));
    return plan_modulation(planner, "shift", args->shift, READ, &plan->shift);
}

static normkit_dtype common_type(normkit_dtype a, normkit_dtype b) {
    return a == b ? a : a == NORMKIT_F64 || b == NORMKIT_F64 ? NORMKIT_F64 : NORMKIT_F32;
}

normkit_status normkit_plan_forward_fusions(struct planner *planner,
                                            const struct common_args *common,
                                            const normkit_forward_args *args) {
    struct plan *plan = planner->plan;
    TRY(plan_fusions(planner, common));
    if (!args->residual.data && !args->sum.data)
        return NORMKIT_OK;
    if (!args->residual.data && plan->lines * plan->positions > 0) // an empty one may have no data
        return REFUSE("sum is given, but residual is not");
    TRY(check_layer_fusion(planner, args->residual.data ? "residual" : "sum"));
    if (args->residual.data)
        TRY(normkit_plan_operand(planner, "residual", &args->residual, READ_ELEMENTWISE,
                                 &plan->addend));
    if (args->sum.data)
        TRY(normkit_plan_operand(planner, "sum", &args->sum, WRITE_ELEMENTWISE, &plan->sum));
    plan->sum_type = args->sum.data ? plan->sum.type : common_type(plan->x.type, plan->addend.type);
    return NORMKIT_OK;
}

// An absent operand could be one that was forgotten, so its absence has to be stated.
static normkit_status require_stated(const struct plan *plan, const char *name, bool stated,
                                     const char *flag, const char *needed_by) {
    if (stated || plan->lines * plan->positions == 0) // an empty operand may have no data
        return NORMKIT_OK;
    return REFUSE("%s is required with %s: give forward's, or set %s if it had none", name,
                  needed_by, flag);
}

static normkit_status require_bias(const struct plan *plan, const normkit_backward_args *args,
                                   const char *needed_by) {
    return require_stated(plan, "bias", args->bias.data || args->flags & NORMKIT_NO_BIAS,
                          "NORMKIT_NO_BIAS", needed_by);
}

normkit_status normkit_plan_backward_fusions(struct planner *planner,
                                             const struct common_args *common,
                                             const normkit_backward_args *args) {
    struct plan *plan = planner->plan;
    TRY(plan_fusions(planner, common));
    if (plan->activation)
        TRY(require_bias(plan, args, "an activation"));
    if (!args->y.data)
        return NORMKIT_OK;
    TRY(check_layer_fusion(planner, "y"));
    if (!args->rstd.data && plan->statistics > 0)
        return REFUSE("rstd is required when y takes the place of x");
    TRY(require_bias(plan, args, "y"));
    TRY(require_stated(plan, "shift", args->shift.data || args->flags & NORMKIT_NO_SHIFT,
                       "NORMKIT_NO_SHIFT", "y"));
    plan->from_output = true;
    plan->mean.data = NULL;
    plan->round_to = 0; // y has been through it
    return NORMKIT_OK;
}

normkit_status normkit_plan_fused_gradients(struct planner *planner,
                                            const normkit_backward_args *args) {
    struct plan *plan = planner->plan;
    if (args->dresidual.data) {
        TRY(check_layer_fusion(planner, "dresidual"));
        TRY(normkit_plan_operand(planner, "dresidual", &args->dresidual, WRITE_ELEMENTWISE,
                                 &plan->sum));
    }
    TRY(plan_modulation(planner, "dscale", &args->dscale, WRITE, &plan->sample_totals[0]));
    if (args->dscale.data)
        TRY(require_bias(plan, args, "dscale"));
    return plan_modulation(planner, "dshift", &args->dshift, WRITE, &plan->sample_totals[1]);
}
