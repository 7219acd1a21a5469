// Kernels for aten's norm operators. Shapes, types and layouts of the results are PyTorch's,
// so a graph may be recorded with one set of kernels and differentiated with the other.
//
// A call that PyTorch would refuse is refused here too, so that the error is PyTorch's own.
#include "torch_operators.h"

#include <float.h>

#include "torch_plans.h"
#include "torch_stack.h"

static void run(struct frame *frame, enum function norm, const normkit_forward_args *forward,
                const normkit_backward_args *backward) {
    (frame->call.cuda ? run_planned_call : run_call)(&frame->call, norm, forward, backward);
    finish_operator(frame);
}

static normkit_dtype accumulation_type(int32_t dtype) {
    return dtype == NORMKIT_F64 ? NORMKIT_F64 : NORMKIT_F32;
}

// The parameters must agree on it.
static normkit_dtype parameter_type(struct frame *frame, const normkit_forward_args *args) {
    const normkit_tensor *parameters[] = {&args->weight, &args->bias, &args->running_mean,
                                          &args->running_var};
    int32_t dtype = 0;
    for (int i = 0; i < 4; i++) {
        const int32_t given = parameters[i]->dtype;
        dtype = dtype ? dtype : given;
        if (given && (given != dtype || (given != args->x.dtype &&
                                         given != (int32_t)accumulation_type(args->x.dtype))))
            stop_call(&frame->call, REFUSED, "the parameters' types do not suit input's");
    }
    return dtype ? dtype : args->x.dtype;
}

// Of LayerNorm's and BatchNorm's statistics. GroupNorm's have the parameters' type on CUDA too.
static normkit_dtype saved_type(struct frame *frame, const normkit_forward_args *args) {
    const normkit_dtype parameters = parameter_type(frame, args);
    return frame->call.cuda ? accumulation_type(args->x.dtype) : parameters;
}

// PyTorch's kernels leave this check to their callers, and would read past a short vector.
static void view_vector(struct frame *frame, const char *name, int place, enum role role,
                        int64_t length, normkit_tensor *view) {
    tensor t = tensor_at(frame, place);
    const struct dims dims = dims_of(t);
    const int64_t count = count_of(dims, 0, dims.rank);
    if (t && count != length && !has_stopped(&frame->call))
        stop_call(&frame->call, FAILED, "%s has %lld elements, but needs %lld", name,
                  (long long)count, (long long)length);
    view_tensor(frame, name, t, role, view);
}

static void view_gradient(struct frame *frame, int place, struct dims x, bool channels_last,
                          normkit_tensor *view) {
    tensor dy = tensor_at(frame, place);
    const struct dims dims = dims_of(dy);
    if (count_of(dims, 0, dims.rank) != count_of(x, 0, x.rank))
        stop_call(&frame->call, FAILED, "grad_out must have the shape of input");
    view_operand(frame, "grad_out", dy, channels_last, view);
}

// The type of a parameter's gradient. Without the parameter, the saved statistics tell.
static normkit_dtype gradient_type(const normkit_backward_args *args) {
    const normkit_tensor *sources[] = {&args->weight, &args->rstd, &args->running_var};
    for (int i = 0; i < 3; i++)
        if (sources[i]->dtype)
            return sources[i]->dtype;
    return args->x.dtype;
}

enum { NO_MASK = -1 };

// Adds dx, dweight and dbias, as the output mask at `place` asks.
static void add_gradients(struct frame *f, int place, struct dims x, struct dims parameters,
                          bool channels_last, normkit_backward_args *args) {
    const bool all = place == NO_MASK;
    value wanted[] = {{.flag = all}, {.flag = all}, {.flag = all}};
    if (!all)
        list_at(f, place, wanted, 3);
    add_result(f, wanted[0].flag, OPERAND, x, args->x.dtype, channels_last, &args->dx);
    add_result(f, wanted[1].flag, VECTOR, parameters, gradient_type(args), false, &args->dweight);
    if (!(args->flags & NORMKIT_NO_BIAS))
        add_result(f, wanted[2].flag, VECTOR, parameters, gradient_type(args), false, &args->dbias);
}

// Without them, the library measures x again. torch_stack.h says why, at `add_rstd`.
static void ignore_statistics(normkit_backward_args *args) {
    args->mean.data = args->rstd.data = NULL;
}

// ---- LayerNorm and RMSNorm ----

struct trailing {
    struct dims x, parameters, statistics;
    uint32_t axes;
    int64_t statistic_sizes[MOST_TORCH_RANK];
};

// x is at `place`, and normalized_shape follows it.
static void view_rows(struct frame *frame, int place, struct trailing *shapes,
                      normkit_tensor *view) {
    tensor x = input_at(frame, place);
    value sizes[MOST_TORCH_RANK];
    const int64_t count = list_at(frame, place + 1, sizes, MOST_TORCH_RANK);
    const struct dims dims = dims_of(x);
    const int64_t first = dims.rank - count;
    bool fits = count > 0 && first >= 0 && dims.rank <= MOST_TORCH_RANK;
    for (int64_t i = 0; fits && i < count; i++)
        fits = sizes[i].integer == dims.sizes[first + i];
    shapes->x = shapes->parameters = shapes->statistics = dims;
    shapes->axes = 0;
    if (!fits) {
        stop_call(&frame->call, REFUSED, "normalized_shape is not the end of input's shape");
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
        frame->flat_rank = 2;
        frame->flat_shape[0] = count_of(dims, 0, first);
        frame->flat_shape[1] = count_of(dims, first, dims.rank);
    }
    view_operand(frame, "input", x, false, view);
}

static void view_row(struct frame *frame, const char *name, int place, struct dims shape,
                     normkit_tensor *view) {
    tensor t = tensor_at(frame, place);
    const struct dims dims = dims_of(t);
    bool fits = dims.rank == shape.rank;
    for (int64_t axis = 0; fits && axis < dims.rank; axis++)
        fits = dims.sizes[axis] == shape.sizes[axis];
    if (t && !fits)
        stop_call(&frame->call, REFUSED, "%s must have normalized_shape", name);
    view_tensor(frame, name, t, VECTOR, view);
}

// (input, normalized_shape, weight?, bias?, eps) -> (y, mean, rstd)
void torch_layer_norm(value *stack, bool cuda) {
    struct frame frame, *f = &frame;
    struct trailing shapes;
    normkit_forward_args args = {.size = sizeof args, .eps = stack[4].real};
    start_operator(f, "native_layer_norm", "TLOO-", stack, cuda);
    view_rows(f, 0, &shapes, &args.x);
    args.axes = shapes.axes;
    view_row(f, "weight", 2, shapes.parameters, &args.weight);
    view_row(f, "bias", 3, shapes.parameters, &args.bias);
    const normkit_dtype saved = saved_type(f, &args);
    add_result(f, true, OPERAND, shapes.x, args.x.dtype, false, &args.y);
    add_result(f, true, VECTOR, shapes.statistics, saved, false, &args.mean);
    add_rstd(f, shapes.statistics, saved, args.eps, &args.rstd);
    run(f, LAYER, &args, NULL);
}

// (grad_out, input, normalized_shape, mean, rstd, weight?, bias?, output_mask)
void torch_layer_norm_backward(value *stack, bool cuda) {
    struct frame frame, *f = &frame;
    struct trailing shapes;
    normkit_backward_args args = {.size = sizeof args};
    start_operator(f, "native_layer_norm_backward", "TTLTTOOL", stack, cuda);
    view_rows(f, 1, &shapes, &args.x);
    args.axes = shapes.axes;
    view_gradient(f, 0, shapes.x, false, &args.dy);
    const int64_t rows = count_of(shapes.statistics, 0, shapes.statistics.rank);
    view_vector(f, "mean", 3, VECTOR, rows, &args.mean);
    view_vector(f, "rstd", 4, VECTOR, rows, &args.rstd);
    view_row(f, "weight", 5, shapes.parameters, &args.weight);
    add_gradients(f, 7, shapes.x, shapes.parameters, false, &args);
    if (find_eps(tensor_at(f, 4), &args.rstd, &args.eps))
        ignore_statistics(&args);
    run(f, LAYER, NULL, &args);
}

// PyTorch's kernel takes no other weight.
static void require_type_of_x(struct frame *f, const normkit_tensor *weight,
                              const normkit_tensor *x) {
    if (weight->dtype && weight->dtype != x->dtype)
        stop_call(&f->call, REFUSED, "weight must have input's type");
}

// (input, normalized_shape, weight?, eps?) -> (y, rstd)
void torch_rms_norm(value *stack, bool cuda) {
    struct frame frame, *f = &frame;
    struct trailing shapes;
    normkit_forward_args args = {.size = sizeof args};
    start_operator(f, "_fused_rms_norm", "TLON", stack, cuda);
    view_rows(f, 0, &shapes, &args.x);
    args.axes = shapes.axes;
    view_row(f, "weight", 2, shapes.parameters, &args.weight);
    require_type_of_x(f, &args.weight, &args.x);
    const normkit_dtype saved = accumulation_type(args.x.dtype);
    args.eps = stack[3].box ? stack[3].box->real : saved == NORMKIT_F64 ? DBL_EPSILON : FLT_EPSILON;
    add_result(f, true, OPERAND, shapes.x, args.x.dtype, false, &args.y);
    add_result(f, true, VECTOR, shapes.statistics, saved, false, &args.rstd);
    run(f, RMS, &args, NULL);
}

// (grad_out, input, normalized_shape, rstd, weight?, output_mask)
void torch_rms_norm_backward(value *stack, bool cuda) {
    struct frame frame, *f = &frame;
    struct trailing shapes;
    normkit_backward_args args = {.size = sizeof args, .flags = NORMKIT_NO_BIAS};
    start_operator(f, "_fused_rms_norm_backward", "TTLTOL", stack, cuda);
    view_rows(f, 1, &shapes, &args.x);
    args.axes = shapes.axes;
    view_gradient(f, 0, shapes.x, false, &args.dy);
    const int64_t rows = count_of(shapes.statistics, 0, shapes.statistics.rank);
    view_vector(f, "rstd", 3, VECTOR, rows, &args.rstd);
    view_row(f, "weight", 4, shapes.parameters, &args.weight);
    require_type_of_x(f, &args.weight, &args.x);
    add_gradients(f, 5, shapes.x, shapes.parameters, false, &args);
    run(f, RMS, NULL, &args);
}

// ---- GroupNorm and BatchNorm ----

struct image {
    struct dims dims, vector;
    int64_t channels;
    bool channels_last;
};

// How a kernel of PyTorch's chooses the layout of its result.
enum choice { AS_SUGGESTED, PACKED_FIRST };

static struct image view_image(struct frame *frame, enum choice choice, int place,
                               normkit_tensor *view) {
    tensor x = input_at(frame, place);
    const struct dims dims = dims_of(x);
    if (dims.rank < 2) {
        stop_call(&frame->call, REFUSED, "input must have at least 2 dimensions");
        return (struct image){dims, dims, 0, false};
    }
    if (dims.rank > NORMKIT_MAX_RANK) {
        frame->flat_rank = 3;
        frame->flat_shape[0] = dims.sizes[0];
        frame->flat_shape[1] = dims.sizes[1];
        frame->flat_shape[2] = count_of(dims, 2, dims.rank);
    }
    const bool channels_last =
        choice == PACKED_FIRST
            ? !is_packed(x, false) && (is_packed(x, true) || looks_channels_last(x))
            : looks_channels_last(x);
    view_operand(frame, "input", x, channels_last, view);
    return (struct image){dims, {1, dims.sizes + 1}, dims.sizes[1], channels_last};
}

// `sizes` holds N, C, HxW and group.
static int64_t read_groups(struct call *call, struct dims x, const value *sizes) {
    if (!has_stopped(call) && (sizes[0].integer != x.sizes[0] || sizes[1].integer != x.sizes[1] ||
                               sizes[2].integer != count_of(x, 2, x.rank) || sizes[3].integer < 1))
        stop_call(call, REFUSED, "N, C and HxW must be the sizes of input, and group positive");
    return sizes[3].integer;
}

// (input, weight?, bias?, N, C, HxW, group, eps) -> (y, mean, rstd)
void torch_group_norm(value *stack, bool cuda) {
    struct frame frame, *f = &frame;
    normkit_forward_args args = {.size = sizeof args, .eps = stack[7].real};
    start_operator(f, "native_group_norm", "TOO-----", stack, cuda);
    const struct image x = view_image(f, AS_SUGGESTED, 0, &args.x);
    args.groups = read_groups(&f->call, x.dims, stack + 3);
    view_vector(f, "weight", 1, VECTOR, x.channels, &args.weight);
    view_vector(f, "bias", 2, VECTOR, x.channels, &args.bias);
    const normkit_dtype saved = parameter_type(f, &args);
    const struct dims statistics = {2, (int64_t[]){stack[3].integer, args.groups}};
    add_result(f, true, OPERAND, x.dims, args.x.dtype, x.channels_last, &args.y);
    add_result(f, true, VECTOR, statistics, saved, false, &args.mean);
    add_rstd(f, statistics, saved, args.eps, &args.rstd);
    run(f, GROUP, &args, NULL);
}

// (grad_out, input, mean, rstd, weight?, N, C, HxW, group, output_mask)
void torch_group_norm_backward(value *stack, bool cuda) {
    struct frame frame, *f = &frame;
    normkit_backward_args args = {.size = sizeof args};
    start_operator(f, "native_group_norm_backward", "TTTTO----L", stack, cuda);
    const struct image x = view_image(f, AS_SUGGESTED, 1, &args.x);
    args.groups = read_groups(&f->call, x.dims, stack + 5);
    view_gradient(f, 0, x.dims, x.channels_last, &args.dy);
    view_vector(f, "mean", 2, VECTOR, stack[5].integer * args.groups, &args.mean);
    view_vector(f, "rstd", 3, VECTOR, stack[5].integer * args.groups, &args.rstd);
    view_vector(f, "weight", 4, VECTOR, x.channels, &args.weight);
    add_gradients(f, 9, x.dims, x.vector, x.channels_last, &args);
    if (find_eps(tensor_at(f, 3), &args.rstd, &args.eps))
        ignore_statistics(&args);
    run(f, GROUP, NULL, &args);
}

// Without it, PyTorch's kernels would crash.
static void require(struct frame *frame, const char *name, int place) {
    if (!tensor_at(frame, place))
        stop_call(&frame->call, FAILED, "%s is required", name);
}

static void view_saved_statistics(struct frame *f, int64_t channels, normkit_backward_args *args) {
    require(f, "save_mean", 5);
    require(f, "save_invstd", 6);
    view_vector(f, "save_mean", 5, VECTOR, channels, &args->mean);
    view_vector(f, "save_invstd", 6, VECTOR, channels, &args->rstd);
}

// (input, weight?, bias?, running_mean?, running_var?, training, momentum, eps) -> (y, mean, rstd)
static void batch_norm(struct frame *f, bool for_cudnn) {
    const value *stack = f->stack;
    normkit_forward_args args = {.size = sizeof args, .eps = stack[7].real};
    const bool training = stack[5].flag;
    const enum role running = training ? UPDATED_VECTOR : VECTOR;
    const struct image x = view_image(f, for_cudnn ? AS_SUGGESTED : PACKED_FIRST, 0, &args.x);
    view_vector(f, "weight", 1, VECTOR, x.channels, &args.weight);
    view_vector(f, "bias", 2, VECTOR, x.channels, &args.bias);
    view_vector(f, "running_mean", 3, running, x.channels, &args.running_mean);
    view_vector(f, "running_var", 4, running, x.channels, &args.running_var);
    if (!training) {
        require(f, "running_mean", 3);
        require(f, "running_var", 4);
    } else if (!tensor_at(f, 3) != !tensor_at(f, 4)) {
        stop_call(&f->call, REFUSED, "running_mean and running_var must be given together");
    }
    args.flags = training ? 0 : NORMKIT_INFERENCE;
    args.momentum = stack[6].real;
    const normkit_dtype saved = saved_type(f, &args);
    const struct dims statistics = training ? x.vector : (struct dims){1, &(int64_t){0}};
    if (f->call.cuda && !for_cudnn)
        add_result_like(f, tensor_at(f, 0), args.x.dtype, &args.y);
    else
        add_result(f, true, OPERAND, x.dims, args.x.dtype, x.channels_last, &args.y);
    add_result(f, true, VECTOR, statistics, saved, false, &args.mean);
    add_result(f, true, VECTOR, statistics, saved, false, &args.rstd);
    if (for_cudnn) // its reserve, which only its fused forms fill
        add_empty_result(f);
    if (!training)
        args.mean.data = args.rstd.data = NULL;
    run(f, BATCH, &args, NULL);
}

void torch_batch_norm(value *stack, bool cuda) {
    struct frame frame;
    start_operator(&frame, "native_batch_norm", "TOOOO---", stack, cuda);
    batch_norm(&frame, false);
}

void torch_cudnn_batch_norm(value *stack, bool cuda) {
    struct frame frame;
    start_operator(&frame, "cudnn_batch_norm", "TTOOO---", stack, cuda);
    batch_norm(&frame, true);
}

// (input, grad_output, weight, running_mean?, running_var?, mean?, rstd?, eps, reserve)
void torch_cudnn_batch_norm_backward(value *stack, bool cuda) {
    struct frame frame, *f = &frame;
    normkit_backward_args args = {.size = sizeof args, .eps = stack[7].real};
    start_operator(f, "cudnn_batch_norm_backward", "TTTOOOO-T", stack, cuda);
    const struct image x = view_image(f, AS_SUGGESTED, 0, &args.x);
    view_gradient(f, 1, x.dims, x.channels_last, &args.dy);
    view_vector(f, "weight", 2, VECTOR, x.channels, &args.weight);
    view_saved_statistics(f, x.channels, &args);
    add_gradients(f, NO_MASK, x.dims, x.vector, x.channels_last, &args);
    run(f, BATCH, NULL, &args);
}

// (grad_out, input, weight?, running_mean?, running_var?, mean?, rstd?, training, eps, output_mask)
void torch_batch_norm_backward(value *stack, bool cuda) {
    struct frame frame, *f = &frame;
    normkit_backward_args args = {.size = sizeof args, .eps = stack[8].real};
    const bool training = stack[7].flag;
    start_operator(f, "native_batch_norm_backward", "TTOOOOO--L", stack, cuda);
    const struct image x = view_image(f, PACKED_FIRST, 1, &args.x);
    view_gradient(f, 0, x.dims, x.channels_last, &args.dy);
    view_vector(f, "weight", 2, VECTOR, x.channels, &args.weight);
    if (training) {
        view_saved_statistics(f, x.channels, &args);
    } else {
        require(f, "running_mean", 3);
        require(f, "running_var", 4);
        view_vector(f, "running_mean", 3, VECTOR, x.channels, &args.running_mean);
        view_vector(f, "running_var", 4, VECTOR, x.channels, &args.running_var);
        args.flags = NORMKIT_INFERENCE;
    }
    add_gradients(f, 9, x.dims, x.vector, x.channels_last, &args);
    if (training && bytes_in(args.rstd.dtype) == 2)
        ignore_statistics(&args);
    run(f, BATCH, NULL, &args);
}
