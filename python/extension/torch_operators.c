// Kernels for aten's norm operators. Shapes, types and layouts of the results are PyTorch's,
// so a graph may be recorded with one set of kernels and differentiated with the other.
#include "torch_operators.h"

#include <float.h>

#include "torch_call.h"

static void run(struct call *call, enum function norm, const normkit_forward_args *forward,
                const normkit_backward_args *backward, value *stack) {
    run_call(call, norm, forward, backward);
    finish_call(call, stack);
}

static int64_t product(const int64_t *sizes, int64_t begin, int64_t end) {
    int64_t result = 1;
    for (int64_t axis = begin; axis < end; axis++)
        result *= sizes[axis];
    return result;
}

static normkit_dtype accumulation_type(int32_t dtype) {
    return dtype == NORMKIT_F64 ? NORMKIT_F64 : NORMKIT_F32;
}

// The parameters must agree on it.
static normkit_dtype parameter_type(struct call *call, const normkit_forward_args *args) {
    const normkit_tensor *parameters[] = {&args->weight, &args->bias, &args->running_mean,
                                          &args->running_var};
    static const char *const names[] = {"weight", "bias", "running_mean", "running_var"};
    int32_t dtype = 0;
    for (int i = 0; i < 4; i++) {
        const int32_t given = parameters[i]->dtype;
        dtype = dtype ? dtype : given;
        if (given && (given != dtype || (given != args->x.dtype &&
                                         given != (int32_t)accumulation_type(args->x.dtype))))
            fail_call(call,
                      "mixed dtype: %s must have the dtype of the other parameters, which is "
                      "input's, or float32 for a 16-bit input",
                      names[i]);
    }
    return dtype ? dtype : args->x.dtype;
}

// Of LayerNorm's and BatchNorm's statistics. GroupNorm's have the parameters' type on CUDA too.
static normkit_dtype saved_type(struct call *call, const normkit_forward_args *args) {
    return call->cuda ? accumulation_type(args->x.dtype) : parameter_type(call, args);
}

static void view_gradient(struct call *call, tensor dy, struct dims x, bool channels_last,
                          normkit_tensor *view) {
    const struct dims dims = dims_of(dy);
    if (call->flat_rank > 0 && product(dims.sizes, 0, dims.rank) != product(x.sizes, 0, x.rank))
        fail_call(call, "grad_out must have the shape of input");
    view_operand(call, "grad_out", dy, channels_last, view);
}

// ---- Over trailing axes ----

struct trailing {
    struct dims x, parameters, statistics;
    uint32_t axes;
    int64_t statistic_sizes[MOST_TORCH_RANK];
};

static void take_normalized_shape(struct call *call, value argument, tensor x,
                                  struct trailing *shapes) {
    value sizes[MOST_TORCH_RANK];
    const int64_t count = take_list(argument, sizes, MOST_TORCH_RANK);
    const struct dims dims = dims_of(x);
    const int64_t first = dims.rank - count;
    bool fits = count > 0 && first >= 0 && dims.rank <= MOST_TORCH_RANK;
    for (int64_t i = 0; fits && i < count; i++)
        fits = sizes[i].integer == dims.sizes[first + i];
    shapes->x = shapes->parameters = shapes->statistics = dims;
    shapes->axes = 0;
    if (!fits) {
        fail_call(call,
                  "normalized_shape must be the sizes of one or more last dimensions of input");
        return;
    }

    for (int64_t axis = 0; axis < dims.rank; axis++)
        shapes->statistic_sizes[axis] = axis < first ? dims.sizes[axis] : 1;
    shapes->statistics.sizes = shapes->statistic_sizes;
    shapes->parameters = (struct dims){count, dims.sizes + first};
    if (dims.rank <= NORMKIT_MAX_RANK) {
        for (int64_t axis = first; axis < dims.rank; axis++)
            shapes->axes |= NORMKIT_AXIS(axis);
    } else {
        call->flat_rank = 2;
        call->flat_shape[0] = product(dims.sizes, 0, first);
        call->flat_shape[1] = product(dims.sizes, first, dims.rank);
    }
}

// (input, normalized_shape, weight?, bias?, eps) -> (y, mean, rstd)
void torch_layer_norm(value *stack, bool cuda) {
    struct call call, *c = &call;
    struct trailing shapes;
    normkit_forward_args args = {.size = sizeof args, .eps = stack[4].real};
    start_call(c, "layer_norm", cuda);
    tensor x = take_input(c, stack[0]);
    take_normalized_shape(c, stack[1], x, &shapes);
    args.axes = shapes.axes;
    view_operand(c, "input", x, false, &args.x);
    view_tensor(c, "weight", take_optional_tensor(c, stack[2]), VECTOR, &args.weight);
    view_tensor(c, "bias", take_optional_tensor(c, stack[3]), VECTOR, &args.bias);
    const normkit_dtype saved = saved_type(c, &args);
    add_result(c, true, OPERAND, shapes.x, args.x.dtype, false, &args.y);
    add_result(c, true, VECTOR, shapes.statistics, saved, false, &args.mean);
    add_result(c, true, VECTOR, shapes.statistics, saved, false, &args.rstd);
    run(c, LAYER, &args, NULL, stack);
}

// (input, normalized_shape, weight?, eps?) -> (y, rstd)
void torch_rms_norm(value *stack, bool cuda) {
    struct call call, *c = &call;
    struct trailing shapes;
    normkit_forward_args args = {.size = sizeof args};
    start_call(c, "rms_norm", cuda);
    tensor x = take_input(c, stack[0]);
    take_normalized_shape(c, stack[1], x, &shapes);
    args.axes = shapes.axes;
    view_operand(c, "input", x, false, &args.x);
    view_tensor(c, "weight", take_optional_tensor(c, stack[2]), VECTOR, &args.weight);
    args.eps =
        take_optional_real(stack[3], args.x.dtype == NORMKIT_F64 ? DBL_EPSILON : FLT_EPSILON);
    add_result(c, true, OPERAND, shapes.x, args.x.dtype, false, &args.y);
    add_result(c, true, VECTOR, shapes.statistics, accumulation_type(args.x.dtype), false,
               &args.rstd);
    run(c, RMS, &args, NULL, stack);
}

// The type of a parameter's gradient. Without the parameter, the saved statistics tell.
static normkit_dtype gradient_type(const normkit_backward_args *args) {
    const normkit_tensor *sources[] = {&args->weight, &args->rstd, &args->running_var};
    for (int i = 0; i < 3; i++)
        if (sources[i]->dtype)
            return sources[i]->dtype;
    return args->x.dtype;
}

// Adds dx, dweight and dbias, or the first `count` of them, as `output_mask` asks.
static void add_gradients(struct call *c, value output_mask, int count, struct dims x,
                          struct dims parameters, bool channels_last, normkit_backward_args *args) {
    value wanted[3] = {{.integer = 0}, {.integer = 0}, {.integer = 0}};
    take_list(output_mask, wanted, count);
    add_result(c, wanted[0].flag, OPERAND, x, args->x.dtype, channels_last, &args->dx);
    for (int i = 1; i < count; i++)
        add_result(c, wanted[i].flag, VECTOR, parameters, gradient_type(args), false,
                   i == 1 ? &args->dweight : &args->dbias);
}

// Layer: (grad_out, input, normalized_shape, mean, rstd, weight?, bias?, output_mask)
// RMS:   (grad_out, input, normalized_shape, rstd, weight?, output_mask)
static void trailing_backward(enum function norm, value *stack, bool cuda) {
    struct call call, *c = &call;
    struct trailing shapes;
    normkit_backward_args args = {.size = sizeof args};
    start_call(c, norm == LAYER ? "layer_norm_backward" : "rms_norm_backward", cuda);
    tensor x = take_input(c, stack[1]);
    take_normalized_shape(c, stack[2], x, &shapes);
    args.axes = shapes.axes;
    view_operand(c, "input", x, false, &args.x);
    view_gradient(c, take_tensor(c, stack[0]), shapes.x, false, &args.dy);
    const value *next = stack + 3;
    if (norm == LAYER)
        view_tensor(c, "mean", take_tensor(c, *next++), VECTOR, &args.mean);
    view_tensor(c, "rstd", take_tensor(c, *next++), VECTOR, &args.rstd);
    view_tensor(c, "weight", take_optional_tensor(c, *next++), VECTOR, &args.weight);
    if (norm == LAYER)
        take_optional_tensor(c, *next++);
    add_gradients(c, *next, norm == LAYER ? 3 : 2, shapes.x, shapes.parameters, false, &args);
    run(c, norm, NULL, &args, stack);
}

void torch_layer_norm_backward(value *stack, bool cuda) { trailing_backward(LAYER, stack, cuda); }
void torch_rms_norm_backward(value *stack, bool cuda) { trailing_backward(RMS, stack, cuda); }

// ---- Over channels ----

struct image {
    struct dims dims, channels;
    bool channels_last;
};

static struct image take_image(struct call *call, enum function norm, value argument,
                               normkit_tensor *view) {
    tensor x = take_input(call, argument);
    const struct dims dims = dims_of(x);
    if (dims.rank < 2) {
        fail_call(call, "input must have at least 2 dimensions");
        return (struct image){dims, dims, false};
    }
    if (dims.rank > NORMKIT_MAX_RANK) {
        call->flat_rank = 3;
        call->flat_shape[0] = dims.sizes[0];
        call->flat_shape[1] = dims.sizes[1];
        call->flat_shape[2] = product(dims.sizes, 2, dims.rank);
    }
    const bool channels_last =
        norm == BATCH ? !is_packed(x, false) && (is_packed(x, true) || looks_channels_last(x))
                      : looks_channels_last(x);
    view_operand(call, "input", x, channels_last, view);
    return (struct image){dims, {1, dims.sizes + 1}, channels_last};
}

// `sizes` holds N, C, HxW and group.
static int64_t take_groups(struct call *call, struct dims x, const value *sizes) {
    if (!has_failed(call) && (sizes[0].integer != x.sizes[0] || sizes[1].integer != x.sizes[1] ||
                              sizes[2].integer != product(x.sizes, 2, x.rank)))
        fail_call(call, "N, C and HxW must be the sizes of input");
    if (sizes[3].integer < 1)
        fail_call(call, "the number of groups must be positive");
    return sizes[3].integer;
}

// (input, weight?, bias?, N, C, HxW, group, eps) -> (y, mean, rstd)
void torch_group_norm(value *stack, bool cuda) {
    struct call call, *c = &call;
    normkit_forward_args args = {.size = sizeof args, .eps = stack[7].real};
    start_call(c, "group_norm", cuda);
    const struct image x = take_image(c, GROUP, stack[0], &args.x);
    view_tensor(c, "weight", take_optional_tensor(c, stack[1]), VECTOR, &args.weight);
    view_tensor(c, "bias", take_optional_tensor(c, stack[2]), VECTOR, &args.bias);
    args.groups = take_groups(c, x.dims, stack + 3);
    const normkit_dtype saved = parameter_type(c, &args);
    const struct dims statistics = {2, (int64_t[]){stack[3].integer, args.groups}};
    add_result(c, true, OPERAND, x.dims, args.x.dtype, x.channels_last, &args.y);
    add_result(c, true, VECTOR, statistics, saved, false, &args.mean);
    add_result(c, true, VECTOR, statistics, saved, false, &args.rstd);
    run(c, GROUP, &args, NULL, stack);
}

// (grad_out, input, mean, rstd, weight?, N, C, HxW, group, output_mask)
void torch_group_norm_backward(value *stack, bool cuda) {
    struct call call, *c = &call;
    normkit_backward_args args = {.size = sizeof args};
    start_call(c, "group_norm_backward", cuda);
    const struct image x = take_image(c, GROUP, stack[1], &args.x);
    view_gradient(c, take_tensor(c, stack[0]), x.dims, x.channels_last, &args.dy);
    view_tensor(c, "mean", take_tensor(c, stack[2]), VECTOR, &args.mean);
    view_tensor(c, "rstd", take_tensor(c, stack[3]), VECTOR, &args.rstd);
    view_tensor(c, "weight", take_optional_tensor(c, stack[4]), VECTOR, &args.weight);
    args.groups = take_groups(c, x.dims, stack + 5);
    add_gradients(c, stack[9], 3, x.dims, x.channels, x.channels_last, &args);
    run(c, GROUP, NULL, &args, stack);
}

// (input, weight?, bias?, running_mean?, running_var?, training, momentum, eps) -> (y, mean, rstd)
void torch_batch_norm(value *stack, bool cuda) {
    struct call call, *c = &call;
    normkit_forward_args args = {.size = sizeof args, .eps = stack[7].real};
    const bool training = stack[5].flag;
    const enum role running = training ? UPDATED_VECTOR : VECTOR;
    start_call(c, "batch_norm", cuda);
    const struct image x = take_image(c, BATCH, stack[0], &args.x);
    view_tensor(c, "weight", take_optional_tensor(c, stack[1]), VECTOR, &args.weight);
    view_tensor(c, "bias", take_optional_tensor(c, stack[2]), VECTOR, &args.bias);
    view_tensor(c, "running_mean", take_optional_tensor(c, stack[3]), running, &args.running_mean);
    view_tensor(c, "running_var", take_optional_tensor(c, stack[4]), running, &args.running_var);
    args.flags = training ? 0 : NORMKIT_INFERENCE;
    args.momentum = stack[6].real;
    const normkit_dtype saved = saved_type(c, &args);
    const struct dims statistics = training ? x.channels : (struct dims){1, &(int64_t){0}};
    add_result(c, true, OPERAND, x.dims, args.x.dtype, x.channels_last, &args.y);
    add_result(c, true, VECTOR, statistics, saved, false, &args.mean);
    add_result(c, true, VECTOR, statistics, saved, false, &args.rstd);
    if (!training)
        args.mean.data = args.rstd.data = NULL;
    run(c, BATCH, &args, NULL, stack);
}

// (grad_out, input, weight?, running_mean?, running_var?, mean?, rstd?, training, eps, output_mask)
void torch_batch_norm_backward(value *stack, bool cuda) {
    struct call call, *c = &call;
    normkit_backward_args args = {.size = sizeof args, .eps = stack[8].real};
    const bool training = stack[7].flag;
    start_call(c, "batch_norm_backward", cuda);
    const struct image x = take_image(c, BATCH, stack[1], &args.x);
    view_gradient(c, take_tensor(c, stack[0]), x.dims, x.channels_last, &args.dy);
    view_tensor(c, "weight", take_optional_tensor(c, stack[2]), VECTOR, &args.weight);
    tensor given[4];
    for (int i = 0; i < 4; i++)
        given[i] = take_optional_tensor(c, stack[3 + i]);
    if (training) {
        view_tensor(c, "save_mean", given[2], VECTOR, &args.mean);
        view_tensor(c, "save_invstd", given[3], VECTOR, &args.rstd);
    } else {
        view_tensor(c, "running_mean", given[0], VECTOR, &args.running_mean);
        view_tensor(c, "running_var", given[1], VECTOR, &args.running_var);
        args.flags = NORMKIT_INFERENCE;
    }
    add_gradients(c, stack[9], 3, x.dims, x.channels, x.channels_last, &args);
    run(c, BATCH, NULL, &args, stack);
}
