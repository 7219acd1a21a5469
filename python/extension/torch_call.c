#include "torch_call.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

void start_call(struct call *call, const char *name, bool cuda) {
    call->name = name;
    call->cuda = cuda;
    call->device_index = call->owned_count = 0;
    call->outcome = GOING;
}

void stop_call(struct call *call, enum outcome outcome, const char *format, ...) {
    if (outcome <= call->outcome)
        return;
    call->outcome = outcome;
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

void require_storage(struct call *call, const char *name, tensor t, struct dims dims,
                     const int64_t *strides, normkit_dtype dtype) {
    int64_t last = 0, bytes = 0;
    for (int64_t axis = 0; axis < dims.rank; axis++) {
        if (dims.sizes[axis] == 0)
            return;
        last += (dims.sizes[axis] - 1) * strides[axis];
    }
    int64_t offset = 0;
    shim.get_storage_offset(t, &offset);
    shim.get_storage_bytes(t, &bytes);
    const int64_t needed = (offset + last + 1) * bytes_in(dtype);
    if (bytes < needed)
        stop_call(call, FAILED,
                  "%s needs %lld bytes, but its storage has %lld; it has been freed or resized",
                  name, (long long)needed, (long long)bytes);
}

_Atomic uint64_t call_counts[FUNCTIONS][2];

void count_call(const struct call *call, enum function function, bool backward) {
    if (!has_stopped(call))
        atomic_fetch_add_explicit(&call_counts[function][backward], 1, memory_order_relaxed);
}

normkit_context torch_context(struct call *call) {
    if (call->cuda) {
        void *stream = NULL;
        if (shim.get_cuda_stream(call->device_index, &stream) != 0)
            stop_call(call, FAILED, "PyTorch has no stream for input's GPU");
        normkit_context context = normkit_make_cuda_context(stream, NULL, 0);
        context.device = &call->device_index;
        return context;
    }
    return torch_threads();
}

// From PyTorch's allocator, which keeps it from other streams until this one has passed the call.
static void add_workspace(struct call *call, size_t bytes, normkit_context *context) {
    tensor workspace = NULL;
    const void *data = NULL;
    if (bytes == 0 || has_stopped(call))
        return;
    if (shim.empty_strided(1, &(int64_t){(int64_t)bytes}, &(int64_t){1}, shim.byte, shim.cuda,
                           call->device_index, &workspace) != 0) {
        stop_call(call, REFUSED, "not enough memory for a workspace of %lld bytes",
                  (long long)bytes);
        return;
    }
    call->owned[call->owned_count++] = workspace;
    shim.get_mutable_data(workspace, &data);
    context->workspace = (void *)data;
    context->workspace_size = bytes;
}

void check_status(struct call *call, normkit_status status) {
    if (status != NORMKIT_OK)
        stop_call(call, status == NORMKIT_INVALID_ARGUMENT ? REFUSED : FAILED, "%s",
                  normkit_last_error());
}

static void attempt(struct call *call, enum function function, const normkit_context *context,
                    const normkit_forward_args *forward, const normkit_backward_args *backward) {
    if (!has_stopped(call))
        check_status(call, call_function(function, context, forward, backward));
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
    count_call(call, function, !forward);
}

void run_prepared_call(struct call *call, normkit_context *context,
                       const normkit_prepared *prepared, size_t workspace_size,
                       const normkit_addresses *addresses) {
    void *scratch = NULL;
    if (call->cuda) {
        add_workspace(call, workspace_size, context);
    } else if (workspace_size > 0) {
        context->workspace = scratch = malloc(context->workspace_size = workspace_size);
        if (!scratch)
            stop_call(call, FAILED, "not enough memory for a workspace of %lld bytes",
                      (long long)workspace_size);
    }
    if (!has_stopped(call))
        check_status(call, normkit_run(prepared, context, addresses));
    free(scratch);
}
