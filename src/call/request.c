#include "request.h"

// An optional operand is there if it has data. A required one may be empty, and so have none.
INLINE void find_operands(struct request *request, operand_set required, struct addresses *at) {
    operand_set operands = required, written = 0;
    UNROLLED_FOR (int operand = 0; operand < OPERANDS; operand++) {
        const enum access access = operand_rules[operand].in[request->backward].access;
        if (access == UNUSED)
            continue;
        at->of[operand] = (char *)view_of(request, operand)->data;
        operands |= at->of[operand] ? BIT(operand) : 0;
        written |= access == WRITTEN ? BIT(operand) : 0;
    }
    if (request->flags & NORMKIT_INFERENCE)
        written &= ~(BIT(OP_RUNNING_MEAN) | BIT(OP_RUNNING_VAR));
    if (request->flags & NORMKIT_GIVEN_SCALES)
        written &= ~BIT(OP_Y_SCALES);
    request->operands = operands;
    request->written = operands & written;
}

// The two structs name these alike.
#define SHARED_FIELDS(given)                                                                       \
    .args = (const char *)(given), .axes = (given)->axes, .flags = (given)->flags,                 \
    .groups = (given)->groups, .round_to = (given)->round_to, .activation = (given)->activation,   \
    .eps = (given)->eps, .negative_slope = (given)->negative_slope,                                \
    .group_size = (given)->group_size, .gate_activation = (given)->gate_activation,                \
    .length_axis = (given)->length_axis, .dropout = (given)->dropout

struct request normkit_forward_request(normkit_norm norm, const normkit_forward_args *args,
                                       struct addresses *at) {
    struct request request = {.norm = norm,
                              .input = OP_X,
                              .momentum = args->momentum,
                              .block_size = args->block_size,
                              SHARED_FIELDS(args)};
    find_operands(&request, BIT(OP_X) | BIT(OP_Y), at);
    return request;
}

struct request normkit_backward_request(normkit_norm norm, const normkit_backward_args *args,
                                        struct addresses *at) {
    const bool has_y = args->y.data || (args->y.dtype && !args->x.dtype);
    struct request request = {
        .norm = norm, .backward = true, .input = has_y ? OP_Y : OP_X, SHARED_FIELDS(args)};
    find_operands(&request, BIT(request.input) | BIT(OP_DY), at);
    return request;
}

struct request normkit_moments_request(const normkit_forward_args *args, struct addresses *at) {
    const operand_set padding = normkit_forward_request(NORMKIT_BATCH_NORM, args, at).operands &
                                (BIT(OP_MASK) | BIT(OP_LENGTHS));
    return (struct request){.norm = NORMKIT_BATCH_NORM,
                            .args = (const char *)args,
                            .operands = BIT(OP_X) | BIT(OP_MOMENTS) | padding,
                            .written = BIT(OP_MOMENTS),
                            .input = OP_X,
                            .axes = args->axes,
                            .length_axis = args->length_axis};
}

struct request normkit_gradient_sums_request(const normkit_backward_args *args,
                                             struct addresses *at) {
    struct request request = normkit_backward_request(NORMKIT_BATCH_NORM, args, at);
    request.operands &= ~(request.written | BIT(OP_DX_ADDEND));
    request.operands |= request.written = BIT(OP_GRADIENT_SUMS);
    request.flags &= ~(uint32_t)NORMKIT_ACCUMULATE;
    return request;
}
