#include "torch_stack.h"

#include <stdio.h>
#include <string.h>

void start_operator(struct frame *frame, const char *name, const char *kinds, value *stack,
                    bool cuda) {
    start_call(&frame->call, name, cuda);
    frame->stack = stack;
    frame->kinds = kinds;
    frame->flat_rank = frame->result_count = 0;
}

static void free_arguments(const struct frame *frame) {
    for (int place = 0; frame->kinds[place]; place++) {
        const value argument = frame->stack[place];
        if (frame->kinds[place] == 'T') {
            shim.delete_tensor(argument.tensor);
        } else if (frame->kinds[place] == 'L') {
            shim.delete_list(argument.list);
        } else if (frame->kinds[place] != '-' && argument.box) {
            if (frame->kinds[place] == 'O')
                shim.delete_tensor(argument.box->tensor);
            shim.delete_box(argument.box);
        }
    }
}

static _Thread_local char pytorchs_error[1024];
static _Thread_local void *errors_raiser;

void report_pytorchs_error(const char *message, void *raiser) {
    errors_raiser = raiser;
    (void)snprintf(pytorchs_error, sizeof pytorchs_error, "%s", message);
}

// The C interface cannot call a replaced kernel, so _override.py wraps each in an operator.
static void pass_on(const struct frame *frame) {
    char name[64];
    (void)snprintf(name, sizeof name, "normkit::pytorchs_%s", frame->call.name);
    pytorchs_error[0] = 0;
    if (shim.call_dispatcher(name, "", frame->stack, TORCH_2_10) != 0)
        shim.check(false, frame->call.name, "normkit", 0, frame->call.error);
    if (pytorchs_error[0]) {
        for (int i = 0; i < frame->result_count; i++)
            shim.delete_tensor(frame->stack[i].tensor);
        throw_through(errors_raiser);
        shim.check(false, frame->call.name, "normkit", 0, pytorchs_error);
    }
}

void finish_operator(struct frame *frame) {
    struct call *call = &frame->call;
    release_call(call);
    if (call->outcome != REFUSED)
        free_arguments(frame);
    for (int i = 0; i < frame->result_count; i++)
        if (has_stopped(call))
            shim.delete_tensor(frame->results[i]);
        else
            frame->stack[i].tensor = frame->results[i];
    if (call->outcome == REFUSED)
        pass_on(frame);
    else if (call->outcome == FAILED)
        shim.check(false, call->name, "normkit", 0, call->error);
}

// ---- Arguments ----

tensor tensor_at(const struct frame *frame, int place) {
    const value *argument = &frame->stack[place];
    argument = frame->kinds[place] == 'O' ? argument->box : argument;
    bool defined = false;
    if (argument)
        shim.is_defined(argument->tensor, &defined);
    return defined ? argument->tensor : NULL;
}

tensor input_at(struct frame *frame, int place) {
    tensor x = tensor_at(frame, place);
    if (x && frame->call.cuda)
        shim.get_device_index(x, &frame->call.device_index);
    return x;
}

// One CUDA argument brings a call to the CUDA kernel, wherever the others lie.
static void require_gpu(struct call *call, const char *name, tensor t) {
    int32_t type = 0, index = 0;
    shim.get_device_type(t, &type);
    shim.get_device_index(t, &index);
    if (type != shim.cuda || index != call->device_index)
        stop_call(call, REFUSED, "%s is on another device than the other arguments", name);
}

int64_t list_at(const struct frame *frame, int place, value *items, int64_t capacity) {
    size_t length = 0;
    shim.list_size(frame->stack[place].list, &length);
    for (size_t i = 0; i < length && i < (size_t)capacity; i++)
        shim.list_get(frame->stack[place].list, i, &items[i]);
    return (int64_t)length;
}

// ---- Shapes and layouts ----

struct dims dims_of(tensor t) {
    int64_t rank = 0, *sizes = NULL;
    if (t) {
        shim.get_dim(t, &rank);
        shim.get_sizes(t, &sizes);
    }
    return (struct dims){rank, sizes};
}

int64_t count_of(struct dims dims, int64_t first_axis, int64_t end_axis) {
    int64_t count = 1;
    for (int64_t axis = first_axis; axis < end_axis; axis++)
        count *= dims.sizes[axis];
    return count;
}

static const int64_t *strides_of(tensor t) {
    int64_t *strides = NULL;
    shim.get_strides(t, &strides);
    return strides;
}

// The axis with the `place`-th shortest stride.
static int64_t axis_in_place(int64_t rank, int64_t place, bool channels_last) {
    if (!channels_last || place == rank - 1)
        return rank - 1 - place;
    return place == 0 ? 1 : rank - place;
}

bool is_packed(tensor t, bool channels_last) {
    const struct dims dims = dims_of(t);
    const int64_t *strides = strides_of(t);
    bool packed = !channels_last || dims.rank == 4 || dims.rank == 5;
    for (int64_t place = 0, covered = 1; packed && place < dims.rank; place++) {
        const int64_t axis = axis_in_place(dims.rank, place, channels_last);
        packed = dims.sizes[axis] == 1 || strides[axis] == covered;
        covered *= dims.sizes[axis];
    }
    return packed;
}

bool looks_channels_last(tensor t) {
    const struct dims dims = dims_of(t);
    if (dims.rank != 4 && dims.rank != 5)
        return false;
    const int64_t *strides = strides_of(t);
    int64_t covered = 1;
    for (int64_t place = 0; place < dims.rank; place++) {
        const int64_t axis = axis_in_place(dims.rank, place, true);
        // One value for each sample fits both layouts, and counts as channels-first.
        if (dims.sizes[axis] == 0 || strides[axis] < covered ||
            (axis == 0 && covered == strides[1]))
            return false;
        covered = strides[axis] * dims.sizes[axis];
    }
    return true;
}

static void pack(struct dims dims, bool channels_last, int64_t strides[MOST_TORCH_RANK]) {
    for (int64_t place = 0, packed = 1; place < dims.rank; place++) {
        const int64_t axis = axis_in_place(dims.rank, place, channels_last);
        strides[axis] = packed;
        packed *= dims.sizes[axis] > 1 ? dims.sizes[axis] : 1;
    }
}

// ---- Views and results ----

static normkit_dtype dtype_of(struct call *call, const char *name, tensor t) {
    int32_t code = -1;
    shim.get_dtype(t, &code);
    for (normkit_dtype dtype = NORMKIT_F32; dtype <= NORMKIT_F64; dtype++)
        if (shim.dtypes[dtype] == code)
            return dtype;
    stop_call(call, REFUSED, "%s must hold floating-point numbers", name);
    return 0;
}

static tensor allocate_strided(struct call *call, struct dims dims, normkit_dtype dtype,
                               const int64_t *strides) {
    tensor result = NULL;
    if (!has_stopped(call) &&
        shim.empty_strided(dims.rank, dims.sizes, strides, shim.dtypes[dtype],
                           call->cuda ? shim.cuda : shim.cpu, call->device_index, &result) != 0)
        stop_call(call, REFUSED, "not enough memory for an output");
    return result;
}

static tensor allocate(struct call *call, struct dims dims, normkit_dtype dtype, bool channels_last,
                       int64_t strides[MOST_TORCH_RANK]) {
    if (dims.rank > MOST_TORCH_RANK)
        stop_call(call, REFUSED, "input has more than %d dimensions", MOST_TORCH_RANK);
    else
        pack(dims, channels_last, strides);
    return allocate_strided(call, dims, dtype, strides);
}

static void describe(const struct frame *frame, enum role role, struct dims dims,
                     const int64_t *strides, normkit_tensor *view) {
    if (frame->flat_rank > 0) {
        const int64_t count = count_of(dims, 0, dims.rank);
        *view = normkit_make_tensor(view->dtype, view->data, role == OPERAND ? frame->flat_rank : 1,
                                    role == OPERAND ? frame->flat_shape : &count, NULL);
        return;
    }
    view->rank = (int32_t)dims.rank;
    for (int64_t axis = 0; axis < dims.rank && axis < NORMKIT_MAX_RANK; axis++) {
        view->shape[axis] = dims.sizes[axis];
        view->strides[axis] = strides[axis];
    }
}

// The storage is checked even after a refusal, since PyTorch's kernel might not check it.
static void view_as_is_or_packed(struct frame *frame, const char *name, tensor t, enum role role,
                                 bool packs, bool channels_last, normkit_tensor *view) {
    struct call *call = &frame->call;
    const struct dims dims = dims_of(t);
    const int64_t *strides = strides_of(t);
    int64_t packed[MOST_TORCH_RANK];
    view->dtype = dtype_of(call, name, t);
    if (view->dtype)
        require_storage(call, name, t, dims, strides, view->dtype);
    if (call->cuda)
        require_gpu(call, name, t);
    if (packs && role == UPDATED_VECTOR)
        stop_call(call, REFUSED, "a copy of %s would be updated", name);
    tensor copy = packs ? allocate(call, dims, view->dtype, channels_last, packed) : NULL;
    if (copy) {
        if (shim.copy(copy, t, false) != 0)
            stop_call(call, FAILED, "%s could not be copied", name);
        t = call->owned[call->owned_count++] = copy;
        strides = packed;
    }
    if (has_stopped(call))
        return;
    if ((role == UPDATED_VECTOR ? shim.get_mutable_data : shim.get_const_data)(t, &view->data) != 0)
        stop_call(call, FAILED, "%s has no data", name);
    if (count_of(dims, 0, dims.rank) == 0) // or it would pass for an absent tensor
        view->data = view;
    else if (!view->data)
        stop_call(call, FAILED, "%s has no data", name);
    describe(frame, role, dims, strides, view);
}

void view_tensor(struct frame *frame, const char *name, tensor t, enum role role,
                 normkit_tensor *view) {
    if (t)
        view_as_is_or_packed(frame, name, t, role, frame->flat_rank > 0 && !is_packed(t, false),
                             false, view);
}

void view_operand(struct frame *frame, const char *name, tensor t, bool channels_last,
                  normkit_tensor *view) {
    const struct dims dims = frame->call.cuda ? dims_of(t) : (struct dims){0, NULL};
    const int64_t inner = axis_in_place(dims.rank, 0, channels_last);
    if (dims.rank > 1 && dims.sizes[inner] > 1 && strides_of(t)[inner] != 1)
        view_as_is_or_packed(frame, name, t, OPERAND, true, channels_last, view);
    else
        view_tensor(frame, name, t, OPERAND, view);
}

static void add(struct frame *frame, tensor result, enum role role, struct dims dims,
                const int64_t *strides, normkit_dtype dtype, normkit_tensor *view) {
    if (result) {
        view->dtype = dtype;
        shim.get_mutable_data(result, &view->data);
        describe(frame, role, dims, strides, view);
    } else {
        shim.new_undefined(&result);
    }
    frame->results[frame->result_count++] = result;
}

void add_result(struct frame *frame, bool wanted, enum role role, struct dims dims,
                normkit_dtype dtype, bool channels_last, normkit_tensor *view) {
    int64_t strides[MOST_TORCH_RANK];
    tensor result = wanted ? allocate(&frame->call, dims, dtype, channels_last, strides) : NULL;
    add(frame, result, role, dims, strides, dtype, view);
}

void add_result_like(struct frame *frame, tensor x, normkit_dtype dtype, normkit_tensor *view) {
    if (!has_stopped(&frame->call) && !is_packed(x, false) && !is_packed(x, true))
        stop_call(&frame->call, REFUSED, "only PyTorch knows the layout of the result");
    const int64_t *strides = has_stopped(&frame->call) ? NULL : strides_of(x);
    tensor result = allocate_strided(&frame->call, dims_of(x), dtype, strides);
    add(frame, result, OPERAND, dims_of(x), strides, dtype, view);
}

void add_empty_result(struct frame *frame) {
    struct call *call = &frame->call;
    tensor *result = &frame->results[frame->result_count++];
    if (has_stopped(call) || shim.empty_strided(1, &(int64_t){0}, &(int64_t){1}, shim.byte,
                                                shim.cuda, call->device_index, result) != 0)
        shim.new_undefined(result);
}

// ---- eps behind rstd ----

struct trailer {
    char mark[8];
    double eps;
};
static const struct trailer blank_trailer = {"normkit", 0};

void add_rstd(struct frame *frame, struct dims dims, normkit_dtype dtype, double eps,
              normkit_tensor *view) {
    struct call *call = &frame->call;
    if (bytes_in(dtype) != 2 || call->cuda || has_stopped(call) || !shim.is_grad_enabled()) {
        add_result(frame, true, VECTOR, dims, dtype, false, view);
        return;
    }
    const int64_t count = count_of(dims, 0, dims.rank);
    const int64_t room = count + (int64_t)sizeof(struct trailer) / 2;
    int64_t strides[MOST_TORCH_RANK];
    tensor whole = allocate(call, (struct dims){1, &room}, dtype, false, strides), rstd = NULL;
    if (whole) {
        call->owned[call->owned_count++] = whole;
        const void *data = NULL;
        struct trailer trailer = blank_trailer;
        trailer.eps = eps;
        shim.get_mutable_data(whole, &data);
        memcpy((char *)data + 2 * count, &trailer, sizeof trailer);
        pack(dims, false, strides);
        if (shim.new_view(whole, dims.rank, dims.sizes, strides, 0, &rstd) != 0)
            stop_call(call, FAILED, "rstd could not be made");
    }
    add(frame, rstd, VECTOR, dims, strides, dtype, view);
}

bool find_eps(tensor rstd, const normkit_tensor *view, double *eps) {
    if (!view->data || bytes_in(view->dtype) != 2 || !is_packed(rstd, false))
        return false;
    const struct dims dims = dims_of(rstd);
    const int64_t count = count_of(dims, 0, dims.rank);
    int32_t device = 0;
    int64_t offset = 0, bytes = 0;
    struct trailer trailer;
    shim.get_device_type(rstd, &device);
    shim.get_storage_offset(rstd, &offset);
    shim.get_storage_bytes(rstd, &bytes);
    if (device != shim.cpu || count == 0 || offset != 0 ||
        bytes != 2 * count + (int64_t)sizeof trailer)
        return false;
    memcpy(&trailer, (const char *)view->data + 2 * count, sizeof trailer);
    if (memcmp(trailer.mark, blank_trailer.mark, sizeof trailer.mark) != 0)
        return false;
    *eps = trailer.eps;
    return true;
}
