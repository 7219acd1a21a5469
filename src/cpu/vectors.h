// Moves ranges of the small operands, of any type and strides, to and from plain arrays.
#ifndef NORMKIT_VECTORS_H
#define NORMKIT_VECTORS_H

#include "call/geometry.h"
#include "dispatch.h"

// One row of an operand, or the only one. It is absent if `data` is NULL.
struct vector {
    char *data;
    const struct layout *layout;
};

static inline struct vector vector_of(const struct geometry *g, const struct addresses *at,
                                      enum operand operand, int64_t row) {
    if (!has(g, operand) || !at->of[operand])
        return (struct vector){NULL, NULL};
    const struct layout *layout = &g->layouts[operand];
    return (struct vector){at->of[operand] + axes_offset(outer_axes(layout), row), layout};
}

// The arrays have the type `as`, f32 or f64. An absent vector reads as `if_absent`, and ignores
// what is written.
void normkit_read_vector(const struct loops *loops, struct vector vector, struct range range,
                         double if_absent, normkit_dtype as, void *to);
void normkit_write_vector(const struct loops *loops, struct vector vector, struct range range,
                          normkit_dtype as, const void *from);

#endif
