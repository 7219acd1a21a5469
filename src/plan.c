// Checks a call's arguments against each other and describes the norm as a plan.
#include "planner.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

static bool has_axis(uint32_t axes, int axis) { return axes >> axis & 1; }
static uint32_t all_axes(const normkit_tensor *tensor) { return NORMKIT_AXIS(tensor->rank) - 1; }

static int64_t count_along(const normkit_tensor *tensor, uint32_t axes) {
    int64_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++)
        count *= has_axis(axes, axis) ? tensor->shape[axis] : 1;
    return count;
}

static void select_shape(const normkit_tensor *tensor, uint32_t axes, struct shape *shape) {
    shape->rank = 0;
    for (int axis = 0; axis < tensor->rank; axis++)
        if (has_axis(axes, axis))
            shape->extents[shape->rank++] = tensor->shape[axis];
}

static void merge_axes(const normkit_tensor *tensor, uint32_t selected, struct axes *axes) {
    const int64_t size = dtype_size(tensor->dtype);
    int rank = 0;
    axes->at[0].extent = 1;
    axes->at[0].stride = size;
    for (int axis = tensor->rank; axis-- > 0;) {
        const int64_t extent = tensor->shape[axis];
        if (!has_axis(selected, axis) || extent <= 1)
            continue;
        const int64_t stride = tensor->strides[axis] * size;
        if (rank > 0 && stride == axes->at[rank - 1].stride * axes->at[rank - 1].extent) {
            axes->at[rank - 1].extent *= extent;
        } else {
            axes->at[rank].extent = extent;
            axes->at[rank++].stride = stride;
        }
    }
    axes->rank = rank > 0 ? rank : 1;
}

// The distance between neighbours along the last of `axes` that has any.
static int64_t last_stride(const normkit_tensor *x, uint32_t axes) {
    for (int axis = x->rank; axis-- > 0;)
        if (has_axis(axes, axis) && x->shape[axis] > 1)
            return llabs(x->strides[axis]);
    return INT64_MAX;
}

// ---- The five norms ----

static normkit_status describe_layer_norm(struct planner *planner, uint32_t axes) {
    const normkit_tensor *x = planner->x;
    struct plan *plan = planner->plan;
    if (x->rank == 0)
        return REFUSE("x has no axis to normalize: its rank is 0");
    const uint32_t normalized = axes ? axes : NORMKIT_AXIS(x->rank - 1);
    planner->line_axes = all_axes(x) & ~normalized;
    select_shape(x, normalized, &planner->parameters);
    select_shape(x, planner->line_axes, &planner->statistics);

    // Leading axes never decide the walk, so that a sample has the same bits in any batch.
    const uint32_t inner_lines = planner->line_axes & ~(normalized ^ (normalized - 1));
    plan->walk = last_stride(x, inner_lines) < last_stride(x, normalized) ? COLUMNS : ROWS;
    plan->parameters_by_position = true;
    plan->pooled_lines = 1;
    plan->parameters = plan->position_span = count_along(x, normalized);
    plan->statistics = count_along(x, planner->line_axes);
    plan->line_span = plan->walk == COLUMNS ? count_along(x, inner_lines) : plan->statistics;
    return NORMKIT_OK;
}

static normkit_status describe_channel_norm(struct planner *planner, enum norm norm, uint32_t axes,
                                            int64_t groups) {
    const normkit_tensor *x = planner->x;
    struct plan *plan = planner->plan;
    if (x->rank < 2)
        return REFUSE("x needs a sample axis and a channel axis, but its shape is %s",
                      normkit_shape_text(x->rank, x->shape).text);
    const uint32_t sample = NORMKIT_AXIS(0), channel = axes ? axes : NORMKIT_AXIS(1);
    if (channel & (channel - 1))
        return REFUSE("axes must name one channel axis, but names %d", __builtin_popcount(channel));
    if (channel == sample && norm != BATCH_NORM)
        return REFUSE("the channel axis cannot be axis 0, which holds the samples");
    const int64_t channels = count_along(x, channel);
    if (norm != GROUP_NORM)
        groups = channels;
    else if (groups < 1 || channels % groups != 0 ||
             (channels == 0 && groups > INT64_MAX / most(x->shape[0], 1)))
        return REFUSE("groups is %" PRId64 ", but must be a positive divisor of x's %" PRId64
                      " channels",
                      groups, channels);

    planner->line_axes = norm == BATCH_NORM ? channel : sample | channel;
    planner->parameters = (struct shape){1, {channels}};
    planner->statistics =
        norm == BATCH_NORM ? planner->parameters : (struct shape){2, {x->shape[0], groups}};

    const uint32_t positions = all_axes(x) & ~planner->line_axes;
    const int64_t pixels = count_along(x, positions & ~sample);
    plan->walk = last_stride(x, channel) < last_stride(x, positions) ? COLUMNS : ROWS;
    plan->parameters_by_position = false;
    plan->pooled_lines = channels > 0 ? channels / groups : 1;
    plan->parameters = plan->line_span = channels;
    plan->statistics = norm == BATCH_NORM ? channels : x->shape[0] * groups;
    plan->position_span =
        plan->walk == ROWS && channels > 1 && pixels > 1 ? pixels : count_along(x, positions);
    return NORMKIT_OK;
}

// ---- Operands ----

normkit_status normkit_plan_operand(struct planner *planner, const char *name,
                                    const normkit_tensor *tensor, enum access access,
                                    struct operand *operand) {
    const normkit_tensor *x = planner->x;
    if (tensor != x) {
        TRY(normkit_admit_view(planner->views, name, tensor, access));
        bool same = tensor->rank == x->rank;
        for (int axis = 0; same && axis < x->rank; axis++)
            same = tensor->shape[axis] == x->shape[axis];
        if (!same)
            return REFUSE("%s has shape %s, but %s has shape %s", name,
                          normkit_shape_text(tensor->rank, tensor->shape).text, planner->x_name,
                          normkit_shape_text(x->rank, x->shape).text);
    }
    operand->data = (char *)tensor->data;
    operand->type = tensor->dtype;
    merge_axes(tensor, planner->line_axes, &operand->lines);
    merge_axes(tensor, ~planner->line_axes, &operand->positions);
    if (tensor->dtype == NORMKIT_F64)
        planner->plan->arithmetic = NORMKIT_F64;
    return NORMKIT_OK;
}

// Axes of extent 1 are ignored, and a flat tensor fits if its length does.
static bool fits_shape(const normkit_tensor *tensor, const struct shape *shape) {
    int64_t count = 1;
    int axis = 0;
    bool same = true;
    for (int i = 0; i < shape->rank; i++) {
        if (shape->extents[i] == 1)
            continue;
        count *= shape->extents[i];
        while (axis < tensor->rank && tensor->shape[axis] == 1)
            axis++;
        same = same && axis < tensor->rank && tensor->shape[axis++] == shape->extents[i];
    }
    return (same || tensor->rank == 1) && count_along(tensor, all_axes(tensor)) == count;
}

normkit_status normkit_plan_vector(struct planner *planner, const char *name,
                                   const normkit_tensor *tensor, enum access access,
                                   const struct shape *shape, struct vector *vector) {
    TRY(normkit_admit_view(planner->views, name, tensor, access));
    if (!fits_shape(tensor, shape))
        return REFUSE("%s has shape %s, but %s of shape %s needs %s", name,
                      normkit_shape_text(tensor->rank, tensor->shape).text, planner->x_name,
                      normkit_shape_text(planner->x->rank, planner->x->shape).text,
                      normkit_shape_text(shape->rank, shape->extents).text);
    vector->data = (char *)tensor->data;
    vector->type = tensor->dtype;
    merge_axes(tensor, all_axes(tensor), &vector->axes);
    return NORMKIT_OK;
}

normkit_status normkit_plan_sample_vectors(struct planner *planner, const char *name,
                                           const normkit_tensor *tensor, enum access access,
                                           struct sample_vectors *vectors) {
    TRY(normkit_admit_view(planner->views, name, tensor, access));
    const int64_t samples = planner->x->shape[0];
    const bool has_samples = tensor->rank > 0 && tensor->shape[0] == samples;
    normkit_tensor first = *tensor;
    first.shape[0] = has_samples ? 1 : first.shape[0];
    if (!(has_samples || samples == 1) || !fits_shape(&first, &planner->parameters))
        return REFUSE(
            "%s has shape %s, but %s of shape %s needs %" PRId64 " samples of %s", name,
            normkit_shape_text(tensor->rank, tensor->shape).text, planner->x_name,
            normkit_shape_text(planner->x->rank, planner->x->shape).text, samples,
            normkit_shape_text(planner->parameters.rank, planner->parameters.extents).text);
    vectors->first.data = (char *)tensor->data;
    vectors->first.type = tensor->dtype;
    merge_axes(&first, all_axes(&first), &vectors->first.axes);
    vectors->stride = samples > 1 ? tensor->strides[0] * dtype_size(tensor->dtype) : 0;
    return NORMKIT_OK;
}

// ---- Calls ----

static normkit_status check_options(enum norm norm, bool backward, const struct common_args *args) {
    const uint32_t running_flags = NORMKIT_INFERENCE | NORMKIT_BIASED_RUNNING_VAR;
    const bool tracks = norm == BATCH_NORM || norm == INSTANCE_NORM;
    const bool running = args->running_mean->data || args->running_var->data;
    const char *running_name = args->running_mean->data ? "running_mean" : "running_var";
    if (!(args->eps >= 0) || isinf(args->eps))
        return REFUSE("eps is %g, but must be finite and not negative", args->eps);
    if (args->flags & ~(running_flags | NORMKIT_ACCUMULATE | NORMKIT_ZERO_CENTERED |
                        NORMKIT_NO_BIAS | NORMKIT_NO_SHIFT))
        return FAIL(NORMKIT_UNSUPPORTED, "flags is 0x%x, with bits that this version does not know",
                    args->flags);
    if (args->flags & NORMKIT_ACCUMULATE && !backward)
        return REFUSE("flags has NORMKIT_ACCUMULATE, which is for backward only");
    if (args->flags & NORMKIT_NO_BIAS && args->bias->data)
        return REFUSE("bias is given, but flags has NORMKIT_NO_BIAS");
    if (args->flags & NORMKIT_NO_SHIFT && args->shift->data)
        return REFUSE("shift is given, but flags has NORMKIT_NO_SHIFT");
    if (args->groups != 0 && norm != GROUP_NORM)
        return REFUSE("groups is set, but only group norm has groups");
    if (args->mean->data && norm == RMS_NORM)
        return REFUSE("mean is given, but RMS norm has no mean");
    if (args->flags & running_flags && !tracks)
        return REFUSE(
            "flags refers to running statistics, which only batch and instance norm have");
    if (running && !tracks)
        return REFUSE("%s is given, but only batch and instance norm have it", running_name);
    if (!(args->flags & NORMKIT_INFERENCE))
        return running && backward
                   ? REFUSE("%s is given, but backward uses it only in inference", running_name)
                   : NORMKIT_OK;
    if (args->mean->data || args->rstd->data)
        return REFUSE("%s is given, but inference has only running statistics",
                      args->mean->data ? "mean" : "rstd");
    return NORMKIT_OK;
}

normkit_status normkit_plan_common(struct planner *planner, struct plan *plan, enum norm norm,
                                   bool backward, const struct common_args *args) {
    TRY(check_options(norm, backward, args));
    const normkit_tensor *x = args->x;
    planner->plan = plan;
    planner->norm = norm;
    planner->x = x;
    planner->x_name = args->x_name;
    planner->views->count = 0;
    TRY(normkit_admit_view(planner->views, args->x_name, x, READ_ELEMENTWISE));
    if (args->axes & ~all_axes(x))
        return REFUSE("axes names axis %d, but x has rank %d", 31 - __builtin_clz(args->axes),
                      x->rank);
    TRY(norm == LAYER_NORM || norm == RMS_NORM
            ? describe_layer_norm(planner, args->axes)
            : describe_channel_norm(planner, norm, args->axes, args->groups));

    // Field by field, because clearing the whole plan would be much of a small call's time.
    plan->backward = backward;
    plan->centred = norm != RMS_NORM;
    plan->inference = args->flags & NORMKIT_INFERENCE;
    plan->unbiased_variance = !(args->flags & NORMKIT_BIASED_RUNNING_VAR);
    plan->arithmetic = NORMKIT_F32;
    plan->eps = args->eps;
    plan->lines = count_along(x, planner->line_axes);
    plan->positions = count_along(x, ~planner->line_axes);
    plan->dy.data = plan->addend.data = plan->out.data = plan->sum.data = NULL;
    plan->weight.data = plan->bias.data = plan->mean.data = plan->rstd.data = NULL;
    plan->running_mean.data = plan->running_var.data = NULL;
    plan->totals[0].data = plan->totals[1].data = NULL;
    plan->accumulates = plan->zero_centred = plan->modulated = plan->from_output = false;
    plan->sum_type = plan->round_to = 0;
    plan->activation = NORMKIT_NO_ACTIVATION;
    plan->negative_slope = 0;
    plan->modulations = 1;
    plan->sample_lines = plan->lines;
    plan->scale.first.data = plan->shift.first.data = NULL;
    plan->scale.stride = plan->sample_totals[0].stride = plan->sample_totals[1].stride = 0;
    plan->sample_totals[0].first.data = plan->sample_totals[1].first.data = NULL;
    plan->moments.data = plan->gradient_sums.data = plan->moments_out.data = NULL;

    const struct shape *parameters = &planner->parameters;
    TRY(normkit_plan_operand(planner, args->x_name, x, READ_ELEMENTWISE, &plan->x));
    TRY(plan_vector(planner, "weight", args->weight, READ, parameters, &plan->weight));
    TRY(plan_vector(planner, "bias", args->bias, READ, parameters, &plan->bias));
    if (args->moments->data)
        TRY(normkit_plan_given_moments(planner, args));
    if (!plan->inference)
        return NORMKIT_OK;
    if (plan->parameters > 0 && !(args->running_mean->data && args->running_var->data))
        return REFUSE("%s is required in inference",
                      args->running_mean->data ? "running_var" : "running_mean");
    TRY(plan_vector(planner, "running_mean", args->running_mean, READ, parameters,
                    &plan->running_mean));
    return plan_vector(planner, "running_var", args->running_var, READ, parameters,
                       &plan->running_var);
}

static normkit_status plan_running_update(struct planner *planner,
                                          const normkit_forward_args *args) {
    struct plan *plan = planner->plan;
    if (!isfinite(args->momentum))
        return REFUSE("momentum is %g, but must be finite", args->momentum);
    if (args->running_var.data && plan->unbiased_variance && plan->positions == 1 &&
        plan->lines > 0 && !plan->moments.data)
        return REFUSE("running_var needs more than one value for each statistic, to be unbiased, "
                      "but x has shape %s",
                      normkit_shape_text(args->x.rank, args->x.shape).text);
    plan->momentum = args->momentum;
    TRY(plan_vector(planner, "running_mean", &args->running_mean, WRITE, &planner->parameters,
                    &plan->totals[0]));
    return plan_vector(planner, "running_var", &args->running_var, WRITE, &planner->parameters,
                       &plan->totals[1]);
}

normkit_status normkit_plan_forward(enum norm norm, const normkit_forward_args *args,
                                    struct plan *plan, struct views *views) {
    struct planner planner;
    planner.views = views;
    const struct common_args common = COMMON_ARGS(args);
    const bool fused = has_fusions(&common) || args->residual.data || args->sum.data;
    TRY(normkit_plan_common(&planner, plan, norm, false, &common));
    if (fused)
        TRY(normkit_plan_forward_fusions(&planner, &common, args));

    TRY(normkit_plan_operand(&planner, "y", &args->y, WRITE_ELEMENTWISE, &plan->out));
    TRY(plan_vector(&planner, "mean", &args->mean, WRITE, &planner.statistics, &plan->mean));
    TRY(plan_vector(&planner, "rstd", &args->rstd, WRITE, &planner.statistics, &plan->rstd));
    if (!plan->inference && (args->running_mean.data || args->running_var.data))
        return plan_running_update(&planner, args);
    return NORMKIT_OK;
}

normkit_status normkit_plan_backward_inputs(struct planner *planner, struct plan *plan,
                                            enum norm norm, const normkit_backward_args *args) {
    if (args->y.data && args->x.data)
        return REFUSE("y is given, but so is x, whose place it takes");
    struct common_args common = COMMON_ARGS(args);
    if (args->y.data || (args->y.dtype && !args->x.dtype)) { // an empty one may have no data
        common.x = &args->y;
        common.x_name = "y";
    }
    TRY(normkit_plan_common(planner, plan, norm, true, &common));
    TRY(normkit_plan_operand(planner, "dy", &args->dy, READ_ELEMENTWISE, &plan->dy));
    TRY(plan_vector(planner, "mean", &args->mean, READ, &planner->statistics, &plan->mean));
    TRY(plan_vector(planner, "rstd", &args->rstd, READ, &planner->statistics, &plan->rstd));
    return has_fusions(&common) || args->y.data
               ? normkit_plan_backward_fusions(planner, &common, args)
               : NORMKIT_OK;
}

normkit_status normkit_plan_backward(enum norm norm, const normkit_backward_args *args,
                                     struct plan *plan, struct views *views) {
    struct planner planner;
    planner.views = views;
    TRY(normkit_plan_backward_inputs(&planner, plan, norm, args));
    if (args->moments.data || args->gradient_sums.data)
        TRY(normkit_plan_given_sums(&planner, &args->gradient_sums));
    if ((args->dx_addend.data || args->dresidual.data) && !args->dx.data &&
        plan->lines * plan->positions > 0)
        return REFUSE("%s is given, but dx is not",
                      args->dx_addend.data ? "dx_addend" : "dresidual");
    if (args->dx_addend.data)
        TRY(normkit_plan_operand(&planner, "dx_addend", &args->dx_addend, READ_ELEMENTWISE,
                                 &plan->addend));

    if (args->dx.data)
        TRY(normkit_plan_operand(&planner, "dx", &args->dx, WRITE_ELEMENTWISE, &plan->out));
    if (args->dresidual.data || args->dscale.data || args->dshift.data)
        TRY(normkit_plan_fused_gradients(&planner, args));
    if (plan->activation && !works_from_saved(plan))
        plan->mean.data = plan->rstd.data = NULL;
    plan->accumulates = args->flags & NORMKIT_ACCUMULATE;
    TRY(plan_vector(&planner, "dweight", &args->dweight, WRITE, &planner.parameters,
                    &plan->totals[0]));
    return plan_vector(&planner, "dbias", &args->dbias, WRITE, &planner.parameters,
                       &plan->totals[1]);
}
