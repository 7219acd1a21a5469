#include "torch_call.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

void start_call(struct call *call, const char *name, bool cuda) {
    call->name = name;
    call->cuda = cuda;
    call->device_index = call->flat_rank = call->owned_count = call->result_count = 0;
    call->error[0] = 0;
}

void fail_call(struct call *call, const char *format, ...) {
    if (has_failed(call))
        return;
    const int length = snprintf(call->error, sizeof call->error, "%s (normkit): ", call->name);
    va_list values;
    va_start(values, format);
    (void)vsnprintf(call->error + length, sizeof call->error - (size_t)length, format, values);
    va_end(values);
}

void release_call(struct call *call) {
    for (int i = 0; i < call->owned_count; i++)
        shim.delete_tensor(call->owned[i]);
}

void finish_call(struct call *call, value *stack) {
    release_call(call);
    for (int i = 0; i < call->result_count; i++)
        if (has_failed(call))
            shim.delete_tensor(call->results[i]);
        else
            stack[i].tensor = call->results[i];
    if (has_failed(call))
        shim.check(false, call->name, "normkit", 0, call->error);
}

// ---- Arguments ----

tensor take_tensor(struct call *call, value argument) {
    bool defined = false;
    call->owned[call->owned_count++] = argument.tensor;
    shim.is_defined(argument.tensor, &defined);
    return defined ? argument.tensor : NULL;
}

// One CUDA argument brings a call to the CUDA kernel. The library checks where the others lie.
tensor take_input(struct call *call, value argument) {
    tensor x = take_tensor(call, argument);
    if (x && call->cuda) {
        int32_t type = 0;
        shim.get_device_type(x, &type);
        shim.get_device_index(x, &call->device_index);
        if (type != shim.cuda)
            fail_call(call, "another argument is on a GPU, but input is not");
    }
    return x;
}

static value unbox(value argument) {
    const value content = *argument.box;
    shim.delete_box(argument.box);
    return content;
}

tensor take_optional_tensor(struct call *call, value argument) {
    return argument.box ? take_tensor(call, unbox(argument)) : NULL;
}

double take_optional_real(value argument, double otherwise) {
    return argument.box ? unbox(argument).real : otherwise;
}

int64_t take_list(value argument, value *items, int64_t capacity) {
    size_t length = 0;
    shim.list_size(argument.list, &length);
    for (size_t i = 0; i < length && i < (size_t)capacity; i++)
        shim.list_get(argument.list, i, &items[i]);
    shim.delete_list(argument.list);
    return (int64_t)length;
}

// ---- Tensors ----

struct dims dims_of(tensor t) {
    int64_t rank = 0, *sizes = NULL;
    if (t) {
        shim.get_dim(t, &rank);
        shim.get_sizes(t, &sizes);
    }
    return (struct dims){rank, sizes};
}

static const int64_t *strides_of(tensor t) {
    int64_t *strides = NULL;
    shim.get_strides(t, &strides);
    return strides;
}

normkit_dtype dtype_of(struct call *call, const char *name, tensor t) {
    int32_t code = -1;
    if (t)
        shim.get_dtype(t, &code);
    for (normkit_dtype dtype = NORMKIT_F32; dtype <= NORMKIT_F64; dtype++)
        if (shim.dtypes[dtype] == code)
            return dtype;
    fail_call(call, "%s must be a tensor of float16, bfloat16, float32 or float64", name);
    return NORMKIT_F32;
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

static tensor allocate(struct call *call, struct dims dims, normkit_dtype dtype, bool channels_last,
                       int64_t strides[MOST_TORCH_RANK]) {
    tensor result = NULL;
    if (dims.rank > MOST_TORCH_RANK)
        fail_call(call, "input has more than %d dimensions", MOST_TORCH_RANK);
    if (has_failed(call))
        return NULL;
    for (int64_t place = 0, packed = 1; place < dims.rank; place++) {
        const int64_t axis = axis_in_place(dims.rank, place, channels_last);
        strides[axis] = packed;
        packed *= dims.sizes[axis] > 1 ? dims.sizes[axis] : 1;
    }
    if (shim.empty_strided(dims.rank, dims.sizes, strides, shim.dtypes[dtype],
                           call->cuda ? shim.cuda : shim.cpu, call->device_index, &result) != 0)
        fail_call(call, "not enough memory for an output");
    return result;
}

static tensor copy_packed(struct call *call, const char *name, tensor t, bool channels_last) {
    int64_t strides[MOST_TORCH_RANK];
    tensor copy = allocate(call, dims_of(t), dtype_of(call, name, t), channels_last, strides);
    if (!copy)
        return NULL;
    call->owned[call->owned_count++] = copy;
    shim.copy(copy, t, false);
    return copy;
}

void view_operand(struct call *call, const char *name, tensor t, bool channels_last,
                  normkit_tensor *view) {
    const struct dims dims = call->cuda ? dims_of(t) : (struct dims){0, NULL};
    if (dims.rank > 1) {
        const int64_t inner = axis_in_place(dims.rank, 0, channels_last);
        if (dims.sizes[inner] > 1 && strides_of(t)[inner] != 1)
            t = copy_packed(call, name, t, channels_last);
    }
    view_tensor(call, name, t, OPERAND, view);
}

static void describe(const struct call *call, enum role role, struct dims dims,
                     const int64_t *strides, normkit_tensor *view) {
    if (call->flat_rank > 0) {
        int64_t count = 1;
        for (int64_t axis = 0; axis < dims.rank; axis++)
            count *= dims.sizes[axis];
        *view = normkit_make_tensor(view->dtype, view->data, role == OPERAND ? call->flat_rank : 1,
                                    role == OPERAND ? call->flat_shape : &count, NULL);
        return;
    }
    view->rank = (int32_t)dims.rank;
    for (int64_t axis = 0; axis < dims.rank && axis < NORMKIT_MAX_RANK; axis++) {
        view->shape[axis] = dims.sizes[axis];
        view->strides[axis] = strides[axis];
    }
}

void view_tensor(struct call *call, const char *name, tensor t, enum role role,
                 normkit_tensor *view) {
    if (!t || has_failed(call))
        return;
    const struct dims dims = dims_of(t);
    view->dtype = dtype_of(call, name, t);
    if (call->flat_rank > 0 && role == UPDATED_VECTOR && !is_packed(t, false))
        fail_call(call, "%s must be contiguous when input has so many dimensions", name);
    if (call->flat_rank > 0 && !is_packed(t, false))
        t = copy_packed(call, name, t, false);
    if (!t)
        return;
    if ((role == UPDATED_VECTOR ? shim.get_mutable_data : shim.get_const_data)(t, &view->data) != 0)
        fail_call(call, "%s has no data", name);
    if (!view->data && role != OPERAND) // an empty tensor, which must not pass for an absent one
        view->data = view;
    describe(call, role, dims, strides_of(t), view);
}

void add_result(struct call *call, bool wanted, enum role role, struct dims dims,
                normkit_dtype dtype, bool channels_last, normkit_tensor *view) {
    int64_t strides[MOST_TORCH_RANK];
    tensor result = wanted ? allocate(call, dims, dtype, channels_last, strides) : NULL;
    if (result) {
        view->dtype = dtype;
        shim.get_mutable_data(result, &view->data);
        describe(call, role, dims, strides, view);
    } else {
        shim.new_undefined(&result);
    }
    call->results[call->result_count++] = result;
}

// ---- Running ----

_Atomic uint64_t call_counts[FUNCTIONS][2];

static normkit_context torch_context(struct call *call) {
    if (call->cuda) {
        void *stream = NULL;
        if (shim.get_cuda_stream(call->device_index, &stream) != 0)
            fail_call(call, "PyTorch has no stream for input's GPU");
        return normkit_make_cuda_context(stream, NULL, 0);
    }
    return torch_threads();
}

// From PyTorch's allocator, which keeps it from other streams until this one has passed the call.
static void add_workspace(struct call *call, size_t bytes, normkit_context *context) {
    tensor workspace = NULL;
    const void *data = NULL;
    if (bytes == 0 || has_failed(call))
        return;
    if (shim.empty_strided(1, &(int64_t){(int64_t)bytes}, &(int64_t){1}, shim.byte, shim.cuda,
                           call->device_index, &workspace) != 0) {
        fail_call(call, "not enough memory for a workspace of %zu bytes", bytes);
        return;
    }
    call->owned[call->owned_count++] = workspace;
    shim.get_mutable_data(workspace, &data);
    context->workspace = (void *)data;
    context->workspace_size = bytes;
}

static void attempt(struct call *call, enum function function, const normkit_context *context,
                    const normkit_forward_args *forward, const normkit_backward_args *backward) {
    if (!has_failed(call) && call_function(function, context, forward, backward) != NORMKIT_OK)
        fail_call(call, "%s", normkit_last_error());
}

void run_call(struct call *call, enum function function, const normkit_forward_args *forward,
              const normkit_backward_args *backward) {
    normkit_context context = torch_context(call);
    if (call->cuda) {
        size_t bytes = 0;
        normkit_context query = context;
        query.workspace_query = &bytes;
        attempt(call, function, &query, forward, backward);
        add_workspace(call, bytes, &context);
    }
    attempt(call, function, &context, forward, backward);
    if (!has_failed(call))
        atomic_fetch_add_explicit(&call_counts[function][!forward], 1, memory_order_relaxed);
}
