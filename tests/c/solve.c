#include "solve.h"

#include <stdlib.h>

#include "parts.h"

static const struct {
    normkit_status (*forward)(const normkit_context *, const normkit_forward_args *);
    normkit_status (*backward)(const normkit_context *, const normkit_backward_args *);
} norms[] = {{normkit_layer_norm, normkit_layer_norm_backward},
             {normkit_rms_norm, normkit_rms_norm_backward},
             {normkit_group_norm, normkit_group_norm_backward},
             {normkit_instance_norm, normkit_instance_norm_backward},
             {normkit_batch_norm, normkit_batch_norm_backward}};

normkit_status try_call(const normkit_context *context, const struct problem *p,
                        const normkit_forward_args *forward,
                        const normkit_backward_args *backward) {
    if (p->step == WHOLE_NORM)
        return forward ? norms[p->norm].forward(context, forward)
                       : norms[p->norm].backward(context, backward);
    if (!forward)
        return normkit_batch_norm_gradient_sums(context, backward);
    return p->step == OWN_PART
               ? normkit_batch_norm_moments(context, forward)
               : normkit_batch_norm_merge_moments(context, &forward->x, &forward->moments);
}

void call_in(const normkit_context *context, const struct problem *p,
             const normkit_forward_args *forward, const normkit_backward_args *backward) {
    CHECK_THAT(try_call(context, p, forward, backward) == NORMKIT_OK, "%s: %s", describe(p),
               normkit_last_error());
}

struct solver {
    const struct problem *problem;
    int offset, count;
    struct buffer buffers[36];
};

static const struct buffer absent;

static const struct buffer *add_buffer(struct solver *solver, normkit_dtype type, int rank,
                                       const int64_t *shape, enum layout layout,
                                       const double *values) {
    solver->buffers[solver->count] = make_buffer(type, rank, shape, layout, solver->offset, values);
    return &solver->buffers[solver->count++];
}

static const struct buffer *add_tensor(struct solver *solver, bool wanted, normkit_dtype type,
                                       enum layout layout, const double *values) {
    const struct problem *p = solver->problem;
    return wanted ? add_buffer(solver, type, p->rank, p->shape, layout, values) : &absent;
}

static const struct buffer *add_parameter(struct solver *solver, bool wanted, normkit_dtype type,
                                          const double *values) {
    const struct problem *p = solver->problem;
    int64_t shape[NORMKIT_MAX_RANK];
    for (int axis = 0; axis < p->rank; axis++)
        shape[axis] = p->axes & NORMKIT_AXIS(axis) ? p->shape[axis] : 1;
    return wanted ? add_buffer(solver, type, p->rank, shape, p->vector_layout, values) : &absent;
}

static const struct buffer *add_modulation(struct solver *solver, bool wanted,
                                           const double *values) {
    const struct problem *p = solver->problem;
    int64_t shape[NORMKIT_MAX_RANK];
    for (int axis = 0; axis < p->rank; axis++)
        shape[axis] = axis == 0 || p->axes & NORMKIT_AXIS(axis) ? p->shape[axis] : 1;
    return wanted ? add_buffer(solver, p->parameter_type, p->rank, shape, p->vector_layout, values)
                  : &absent;
}

// What the padding holds must not matter.
static const struct buffer *add_padded(struct solver *solver, const struct inputs *in, bool wanted,
                                       normkit_dtype type, enum layout layout,
                                       const double *values) {
    if (!values || !is_padded_problem(solver->problem))
        return add_tensor(solver, wanted, type, layout, values);
    double *spoilt = allocate(in->elements, sizeof(double));
    for (int64_t i = 0; i < in->elements; i++)
        spoilt[i] = in->valid[i] ? values[i] : in->parameter_of[i] % 3 ? NAN : INFINITY;
    const struct buffer *buffer = add_tensor(solver, wanted, type, layout, spoilt);
    free(spoilt);
    return buffer;
}

static const struct buffer *add_mask(struct solver *solver, const struct inputs *in) {
    const struct problem *p = solver->problem;
    if (!(p->fusions & MASK))
        return &absent;
    int64_t shape[NORMKIT_MAX_RANK], count = 1;
    for (int axis = 0; axis < p->rank; axis++)
        count *= shape[axis] = p->mask_axes & NORMKIT_AXIS(axis) ? p->shape[axis] : 1;
    double *bytes = allocate(count, sizeof(double));
    for (int64_t i = 0; i < in->elements; i++) // any byte but 0 is true
        bytes[index_along(p, p->mask_axes, i)] = in->valid[i] * (double)(1 << i % 8);
    const struct buffer *mask =
        add_buffer(solver, NORMKIT_BOOL, p->rank, shape, p->dy_layout, bytes);
    free(bytes);
    return mask;
}

static const struct buffer *add_vector(struct solver *solver, bool wanted, normkit_dtype type,
                                       int64_t count, const double *values) {
    return wanted ? add_buffer(solver, type, 1, &count, solver->problem->vector_layout, values)
                  : &absent;
}

struct solution solve(const struct problem *p, const struct inputs *in, struct setting setting) {
    struct solver solver = {.problem = p, .offset = setting.offset}, *s = &solver;
    const unsigned options = p->options;
    const bool in_place = options & IN_PLACE, accumulates = options & ACCUMULATE;
    const bool saves = !(options & NO_SAVED_STATISTICS), running = options & (RUNNING | INFERENCE);
    const bool has_dx = !(options & NO_DX), has_addend = has_dx && options & WITH_ADDEND;
    const bool adds = p->fusions & RESIDUAL, has_sum = adds && !(p->fusions & NO_SUM);
    const bool from_output = p->fusions & FROM_OUTPUT, inference = options & INFERENCE;
    const uint32_t flags = (inference ? NORMKIT_INFERENCE : 0) |
                           (p->fusions & ZERO_CENTRED ? NORMKIT_ZERO_CENTERED : 0) |
                           (gates_first(p) ? NORMKIT_GATE_FIRST : 0) |
                           (!(p->fusions & L2)            ? 0
                            : p->fusions & EPS_UNDER_ROOT ? NORMKIT_L2_EPS_UNDER_ROOT
                                                          : NORMKIT_L2);
    const bool gates = p->fusions & GATE, has_side = p->fusions & (GATE | SHORTCUT);
    const bool drops = p->fusions & DROPOUT, gives_scales = p->fusions & GIVEN_SCALES;
    const double *first = adds ? in->branch : in->x;

    const struct buffer *x = add_padded(s, in, true, p->sum_type, p->layout, in->x);
    const struct buffer *branch = adds ? add_padded(s, in, true, p->type, p->layout, first) : x;
    const struct buffer *residual =
        add_tensor(s, adds, p->residual_type, p->dy_layout, in->residual);
    const struct buffer *scale = add_modulation(s, p->fusions & SCALE, in->scale);
    const struct buffer *shift = add_modulation(s, p->fusions & SHIFT, in->shift);
    const struct buffer *dy = add_padded(s, in, true, p->out_type, p->dy_layout, in->dy);
    const struct buffer *addend = add_tensor(s, has_addend, p->type, p->out_layout, in->addend);
    const struct buffer *side = add_padded(s, in, has_side, p->out_type, p->dy_layout, in->side);
    const struct buffer *weight =
        add_parameter(s, !(options & NO_WEIGHT), p->parameter_type, in->weight);
    const struct buffer *bias = add_parameter(s, !(options & NO_BIAS), p->parameter_type, in->bias);
    const struct buffer *mask = add_mask(s, in);
    const struct buffer *lengths = add_vector(
        s, p->fusions & LENGTHS, p->rank % 2 ? NORMKIT_I64 : NORMKIT_I32, p->shape[0], in->lengths);
    const struct buffer *seed = add_vector(s, drops, NORMKIT_I64, 1, &(double){SEED});
    const struct buffer *out[RESULTS];
    out[CODES] = add_tensor(s, p->quantized, p->quantized, p->out_layout, NULL);
    out[Y_SCALES] = add_vector(s, p->quantized, NORMKIT_F32, in->blocks,
                               gives_scales && p->quantized ? in->y_scales : NULL);
    out[Y] = add_padded(s, in, true, p->out_type, p->out_layout, in_place ? first : NULL);
    out[SUM_OUT] = has_sum && in_place && p->sum_type == p->residual_type
                       ? residual
                       : add_tensor(s, has_sum, p->sum_type, p->out_layout, NULL);
    out[DRESIDUAL] = add_tensor(s, has_dx && (p->residual_type != p->type || drops),
                                p->residual_type, p->dy_layout, NULL);
    out[DSIDE] = in_place ? side : add_tensor(s, has_side, p->out_type, p->out_layout, NULL);
    out[DSCALE] = add_modulation(s, p->fusions & SCALE, accumulates ? in->dscale : NULL);
    out[DSHIFT] = add_modulation(s, p->fusions & SHIFT, accumulates ? in->dshift : NULL);
    out[DX] = has_addend && accumulates ? addend
              : has_dx && in_place      ? dy
                                        : add_tensor(s, has_dx, p->type, p->out_layout, NULL);
    out[MEAN_OUT] = add_vector(s, saves && p->norm != RMS, p->statistic_type, in->statistics, NULL);
    out[RSTD_OUT] = add_vector(s, saves, p->statistic_type, in->statistics, NULL);
    out[DWEIGHT] = add_parameter(s, !(options & NO_DWEIGHT), p->parameter_type,
                                 accumulates ? in->dweight : NULL);
    out[DBIAS] =
        add_parameter(s, !(options & NO_BIAS), p->parameter_type, accumulates ? in->dbias : NULL);
    out[RUNNING_MEAN] = add_parameter(s, running, p->statistic_type, in->running_mean);
    out[RUNNING_VAR] = add_parameter(s, running, p->statistic_type, in->running_var);
    const struct buffer *inputs[] = {x,     dy,    addend, weight, bias,    branch, residual,
                                     scale, shift, side,   mask,   lengths, seed};
    for (int i = 0; i < COUNT(inputs); i++)
        if (inputs[i] != out[DX] && inputs[i] != out[SUM_OUT] && inputs[i] != out[DSIDE])
            make_read_only(inputs[i]);

    const normkit_forward_args forward = {
        .size = sizeof forward,
        .eps = p->eps,
        .axes = p->axes,
        .flags = flags | (options & BIASED_RUNNING ? NORMKIT_BIASED_RUNNING_VAR : 0),
        .groups = p->groups,
        .x = (in_place ? out[Y] : branch)->tensor,
        .y = out[Y]->tensor,
        .weight = weight->tensor,
        .bias = bias->tensor,
        .mean = out[MEAN_OUT]->tensor,
        .rstd = out[RSTD_OUT]->tensor,
        .running_mean = out[RUNNING_MEAN]->tensor,
        .running_var = out[RUNNING_VAR]->tensor,
        .momentum = MOMENTUM,
        .residual = residual->tensor,
        .sum = out[SUM_OUT]->tensor,
        .scale = scale->tensor,
        .shift = shift->tensor,
        .round_to = p->round_to,
        .activation = p->activation,
        .negative_slope = p->activation == NORMKIT_LEAKY_RELU ? NEGATIVE_SLOPE : 0,
        .gate = (gates ? side : &absent)->tensor,
        .shortcut = (gates ? &absent : side)->tensor,
        .group_size = p->group_size,
        .gate_activation = p->fusions & SIGMOID_GATE ? NORMKIT_SIGMOID : 0,
        .mask = mask->tensor,
        .lengths = lengths->tensor,
        .length_axis = p->length_axis,
        .dropout = drops ? DROP_RATE : 0,
        .seed = seed->tensor};

    const normkit_backward_args backward = {
        .size = sizeof backward,
        .eps = p->eps,
        .axes = p->axes,
        .flags = flags | (accumulates ? NORMKIT_ACCUMULATE : 0) |
                 (options & NO_BIAS ? NORMKIT_NO_BIAS : 0) |
                 (p->fusions & SHIFT ? 0 : NORMKIT_NO_SHIFT),
        .groups = p->groups,
        .x = (from_output ? &absent : x)->tensor,
        .dy = dy->tensor,
        .weight = weight->tensor,
        .mean = forward.mean,
        .rstd = forward.rstd,
        .dx = out[DX]->tensor,
        .dx_addend = addend->tensor,
        .dweight = out[DWEIGHT]->tensor,
        .dbias = out[DBIAS]->tensor,
        .running_mean = inference ? forward.running_mean : absent.tensor,
        .running_var = inference ? forward.running_var : absent.tensor,
        .bias = p->activation || p->fusions ? forward.bias : absent.tensor,
        .scale = forward.scale,
        .shift = forward.shift,
        .round_to = forward.round_to,
        .activation = forward.activation,
        .negative_slope = forward.negative_slope,
        .dresidual = out[DRESIDUAL]->tensor,
        .dscale = out[DSCALE]->tensor,
        .dshift = out[DSHIFT]->tensor,
        .y = from_output ? forward.y : absent.tensor,
        .gate = forward.gate,
        .shortcut = forward.shortcut,
        .dgate = (gates ? out[DSIDE] : &absent)->tensor,
        .dshortcut = (gates ? &absent : out[DSIDE])->tensor,
        .group_size = p->group_size,
        .gate_activation = forward.gate_activation,
        .mask = forward.mask,
        .lengths = forward.lengths,
        .length_axis = forward.length_axis,
        .dropout = forward.dropout,
        .seed = forward.seed};
    if (p->quantized) {
        normkit_forward_args quantizing = forward;
        quantizing.flags |= gives_scales ? NORMKIT_GIVEN_SCALES : 0;
        quantizing.y = out[CODES]->tensor;
        quantizing.y_scales = out[Y_SCALES]->tensor;
        quantizing.block_size = p->block_size;
        call(p, setting, &quantizing, NULL);
    }
    if (p->fusions & IN_PARTS) {
        call_in_parts(p, setting, &forward, &backward);
    } else {
        call(p, setting, &forward, NULL);
        call(p, setting, NULL, &backward);
    }

    struct solution solution;
    for (int i = 0; i < RESULTS; i++)
        solution.results[i] = read_buffer(out[i]);
    for (int i = 0; i < solver.count; i++)
        free_buffer(&solver.buffers[i]);
    return solution;
}

void free_solution(struct solution *solution) {
    for (int i = 0; i < RESULTS; i++)
        free(solution->results[i]);
}
