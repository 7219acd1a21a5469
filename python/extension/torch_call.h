// One call of the library on PyTorch's tensors: what it owns, and whether it has stopped.
#ifndef NORMKIT_TORCH_CALL_H
#define NORMKIT_TORCH_CALL_H

#include "functions.h"
#include "torch_shim.h"

struct dims {
    int64_t rank;
    const int64_t *sizes;
};

// A refused call has written nothing, and PyTorch gets it next. A failed one is an error. A call
// that PyTorch has no memory for is refused, so that the error is PyTorch's own.
enum outcome { GOING, REFUSED, FAILED };

struct call {
    const char *name;
    bool cuda;
    int32_t device_index; // input's, where the results go too
    enum outcome outcome;
    int owned_count;
    tensor owned[12]; // temporaries
    char error[512];
};

void start_call(struct call *call, const char *name, bool cuda);
// Keeps the first reason for the worst outcome.
__attribute__((format(printf, 3, 4))) void stop_call(struct call *call, enum outcome outcome,
                                                     const char *format, ...);
static inline bool has_stopped(const struct call *call) { return call->outcome != GOING; }
// Frees the temporaries.
void release_call(struct call *call);

static inline int64_t bytes_in(normkit_dtype dtype) {
    return dtype == NORMKIT_F64 || dtype == NORMKIT_I64   ? 8
           : dtype == NORMKIT_F32 || dtype == NORMKIT_I32 ? 4
           : dtype <= NORMKIT_BF16                        ? 2
                                                          : 1;
}

// Fails the call unless the tensor's storage holds all of it. FSDP, for one, frees the storage of
// a parameter and leaves its shape.
void require_storage(struct call *call, const char *name, tensor t, struct dims dims,
                     const int64_t *strides, normkit_dtype dtype);

// Stops the call unless the library has said NORMKIT_OK.
void check_status(struct call *call, normkit_status status);

// PyTorch's threads, or its current stream. The caller has checked that all tensors lie on one GPU.
normkit_context torch_context(struct call *call);

// Calls the library in that context. One of the arguments is NULL.
void run_call(struct call *call, enum function function, const normkit_forward_args *forward,
              const normkit_backward_args *backward);

// Gives a prepared call its workspace, and runs it.
void run_prepared_call(struct call *call, normkit_context *context,
                       const normkit_prepared *prepared, size_t workspace_size,
                       const normkit_addresses *addresses);

void count_call(const struct call *call, enum function function, bool backward);
extern _Atomic uint64_t call_counts[FUNCTIONS][2]; // forward and backward

#endif
