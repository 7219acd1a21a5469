// The arguments and results of an operator, on the stack that PyTorch's dispatcher hands it.
//
// The arguments are only looked at, so that a refused call can still go to PyTorch's own kernel.
// Once a call has stopped these functions do nothing harmful, and `finish_operator` cleans up.
#ifndef NORMKIT_TORCH_STACK_H
#define NORMKIT_TORCH_STACK_H

#include "torch_call.h"

enum { MOST_TORCH_RANK = 64, MOST_RESULTS = 4 };

struct frame {
    struct call call;
    value *stack;
    // A letter for each argument: a Tensor, an Optional tensor, a List, a Number that is
    // optional, or '-' for another number.
    const char *kinds;
    // If x has more axes than the library takes, it is flattened to these, and the rest to one.
    int flat_rank;
    int64_t flat_shape[3];
    int result_count;
    tensor results[MOST_RESULTS];
};

// `name` is the operator's.
void start_operator(struct frame *frame, const char *name, const char *kinds, value *stack,
                    bool cuda);
// Replaces the arguments with our results or with PyTorch's, or frees them and throws.
void finish_operator(struct frame *frame);
// For the Python function that calls PyTorch's kernel, whose exceptions could not reach us.
// `raiser` is the address of a tensor that raises the exception anew when it is negated.
void report_pytorchs_error(const char *message, void *raiser);

// An absent tensor is NULL.
tensor tensor_at(const struct frame *frame, int place);
// For x, whose device is the call's.
tensor input_at(struct frame *frame, int place);
// Returns the list's length, and stores as many items as fit.
int64_t list_at(const struct frame *frame, int place, value *items, int64_t capacity);

struct dims dims_of(tensor t);
int64_t count_of(struct dims dims, int64_t first_axis, int64_t end_axis);
bool is_packed(tensor t, bool channels_last);
// As PyTorch's suggest_memory_format decides it.
bool looks_channels_last(tensor t);

// An operand has x's shape, and a vector has an element for each parameter or statistic.
enum role { OPERAND, VECTOR, UPDATED_VECTOR };

// Leaves `view` as it is if `t` is NULL.
void view_tensor(struct frame *frame, const char *name, tensor t, enum role role,
                 normkit_tensor *view);
// For x and dy. A GPU gathers slowly, so there one that lies across the result's layout is copied.
void view_operand(struct frame *frame, const char *name, tensor t, bool channels_last,
                  normkit_tensor *view);
// Adds a result, which is None unless `wanted`, and views it.
void add_result(struct frame *frame, bool wanted, enum role role, struct dims dims,
                normkit_dtype dtype, bool channels_last, normkit_tensor *view);
// As `empty_like` lays it out. Refuses the call unless `x` is packed in one of the two layouts.
void add_result_like(struct frame *frame, tensor x, normkit_dtype dtype, normkit_tensor *view);
// Adds a result that holds no bytes.
void add_empty_result(struct frame *frame);

// PyTorch's CPU kernels save mean and rstd in the parameters' type, and so must we, since either
// backward may follow. But 16 bits lose the gradients' accuracy, and rstd may overflow. So our
// backward measures x again, for which it needs eps, and its operator has no such argument.
// `add_rstd` puts eps behind a 16-bit rstd's elements, where only `find_eps` looks.
void add_rstd(struct frame *frame, struct dims dims, normkit_dtype dtype, double eps,
              normkit_tensor *view);
bool find_eps(tensor rstd, const normkit_tensor *view, double *eps);

#endif
