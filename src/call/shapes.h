// Checks the shape and type of every operand against x, and finds its layout.
#ifndef NORMKIT_SHAPES_H
#define NORMKIT_SHAPES_H

#include "error.h"
#include "request.h"

struct shape {
    int rank;
    int64_t extents[NORMKIT_MAX_RANK];
};

// What the other operands are checked against.
struct reference {
    const normkit_tensor *x;
    const char *name;
    uint32_t line_axes; // the rest are positions
    struct shape parameters, statistics;
};

#define SHAPE_TEXT(tensor) normkit_shape_text((tensor)->rank, (tensor)->shape).text

static inline uint32_t all_axes(const normkit_tensor *tensor) {
    return NORMKIT_AXIS(tensor->rank) - 1;
}

static inline int64_t count_along(const normkit_tensor *tensor, uint32_t axes) {
    int64_t count = 1;
    for (axes &= all_axes(tensor); axes; axes &= axes - 1)
        count *= tensor->shape[lowest_bit(axes)];
    return count;
}

static inline void select_shape(const normkit_tensor *tensor, uint32_t axes, struct shape *shape) {
    for (shape->rank = 0; axes; axes &= axes - 1)
        shape->extents[shape->rank++] = tensor->shape[lowest_bit(axes)];
}

COLD normkit_status normkit_refuse_type(const char *name, const char *wanted);

static inline normkit_status check_real(const char *name, const normkit_tensor *tensor) {
    return tensor->dtype <= NORMKIT_F64 ? NORMKIT_OK
                                        : normkit_refuse_type(name, "f32, f16, bf16 or f64");
}

// All but x itself, which the geometry has seen already.
normkit_status normkit_describe_operands(const struct request *r, const struct reference *ref,
                                         struct geometry *g);

#endif
