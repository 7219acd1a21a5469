// One call on PyTorch's tensors: what it owns, and whether it has failed.
//
// An operator must free everything on its stack before it returns or throws. So after a failure
// these functions do nothing harmful, and `finish_call` cleans up and reports it.
#ifndef NORMKIT_TORCH_CALL_H
#define NORMKIT_TORCH_CALL_H

#include "functions.h"
#include "torch_shim.h"

enum { MOST_TORCH_RANK = 64 };

struct dims {
    int64_t rank;
    const int64_t *sizes;
};

struct call {
    const char *name;
    bool cuda;
    int32_t device_index; // input's, where the results go too
    // If x has more axes than the library takes, it is flattened to these, and the rest to one.
    int flat_rank;
    int64_t flat_shape[3];
    int owned_count, result_count;
    tensor owned[20], results[3];
    char error[512];
};

void start_call(struct call *call, const char *name, bool cuda);
__attribute__((format(printf, 2, 3))) void fail_call(struct call *call, const char *format, ...);
static inline bool has_failed(const struct call *call) { return call->error[0] != 0; }
// Frees the arguments and temporaries.
void release_call(struct call *call);
// Does that, and puts the results on the stack, or throws.
void finish_call(struct call *call, value *stack);

// These take over an argument. An absent tensor is NULL.
tensor take_tensor(struct call *call, value argument);
tensor take_input(struct call *call, value argument);
tensor take_optional_tensor(struct call *call, value argument);
double take_optional_real(value argument, double otherwise);
// Returns the list's length, and stores as many items as fit.
int64_t take_list(value argument, value *items, int64_t capacity);

struct dims dims_of(tensor t);
// Fails the call unless the tensor holds floating-point numbers.
normkit_dtype dtype_of(struct call *call, const char *name, tensor t);
bool is_packed(tensor t, bool channels_last);
// As PyTorch's suggest_memory_format decides it.
bool looks_channels_last(tensor t);

// An operand has x's shape, and a vector has an element for each parameter or statistic.
enum role { OPERAND, VECTOR, UPDATED_VECTOR };

// Leaves `view` as it is if `t` is NULL.
void view_tensor(struct call *call, const char *name, tensor t, enum role role,
                 normkit_tensor *view);
// For x and dy. A GPU gathers slowly, so there one that lies across the result's layout is copied.
void view_operand(struct call *call, const char *name, tensor t, bool channels_last,
                  normkit_tensor *view);
// Adds a result, which is None unless `wanted`, and views it.
void add_result(struct call *call, bool wanted, enum role role, struct dims dims,
                normkit_dtype dtype, bool channels_last, normkit_tensor *view);

// Calls the library, on PyTorch's threads or its current stream. One of the arguments is NULL.
void run_call(struct call *call, enum function function, const normkit_forward_args *forward,
              const normkit_backward_args *backward);

extern _Atomic uint64_t call_counts[FUNCTIONS][2]; // forward and backward

#endif
