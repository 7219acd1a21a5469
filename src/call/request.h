// From the caller's arguments to a geometry.
#ifndef NORMKIT_REQUEST_H
#define NORMKIT_REQUEST_H

#include "geometry.h"

// What the caller asks for, forward or backward, before any check.
struct request {
    normkit_norm norm;
    bool backward;
    const char *args; // which hold the operands' views, where the table says
    operand_set operands, written;
    enum operand input;

    uint32_t axes, flags;
    int64_t groups, group_size, gate_activation, length_axis, block_size;
    int32_t round_to, activation;
    double eps, momentum, negative_slope, dropout;
};

static inline bool gives(const struct request *request, enum operand operand) {
    return request->operands >> operand & 1;
}

static inline const normkit_tensor *view_of(const struct request *request, enum operand operand) {
    return (const normkit_tensor *)(request->args +
                                    operand_rules[operand].in[request->backward].offset);
}

static inline bool asks_for_epilogue(const struct request *request) {
    return request->activation || gives(request, OP_SHORTCUT) ||
           (gives(request, OP_GATE) && !(request->flags & NORMKIT_GATE_FIRST));
}

static inline bool asks_to_quantize(const struct request *request) {
    return !request->backward && gives(request, OP_Y) &&
           is_quantized((normkit_dtype)view_of(request, OP_Y)->dtype);
}

// ---- request.c: each also stores the operands' addresses ----

struct request normkit_forward_request(normkit_norm norm, const normkit_forward_args *args,
                                       struct addresses *at);
struct request normkit_backward_request(normkit_norm norm, const normkit_backward_args *args,
                                        struct addresses *at);
// The steps of a batch across processes that write a table.
struct request normkit_moments_request(const normkit_forward_args *args, struct addresses *at);
struct request normkit_gradient_sums_request(const normkit_backward_args *args,
                                             struct addresses *at);

// ---- options.c ----

// Checks that the norm takes these options and operands.
normkit_status normkit_check_options(const struct request *request);
// Checks that each operand has those that it needs.
normkit_status normkit_check_companions(const struct request *request);

// ---- geometry.c ----

// Makes every check that needs no address.
normkit_status normkit_find_geometry(const struct request *request, struct geometry *g);
normkit_status normkit_find_merge_geometry(const normkit_tensor *parts,
                                           const normkit_tensor *moments, struct geometry *g);

#endif
