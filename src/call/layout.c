#include "layout.h"

#include <stdlib.h>
#include <string.h>

#include "error.h"

// No machine holds more, and sums and small multiples of such sizes still fit in 64 bits.
#define LARGEST_SIZE (INT64_C(1) << 56)

static bool multiply_within_limit(int64_t a, int64_t b, int64_t *product) {
    return !multiply_overflows(a, b, product) && *product <= LARGEST_SIZE &&
           *product >= -LARGEST_SIZE;
}

static COLD normkit_status refuse_shape(const char *name, const normkit_tensor *tensor, int axis) {
    const struct shape_text shape = normkit_shape_text(tensor->rank, tensor->shape);
    if (tensor->shape[axis] < 0)
        return REFUSE("%s has a negative extent in its shape %s", name, shape.text);
    return REFUSE("%s is too large to address, with shape %s and strides %s", name, shape.text,
                  normkit_shape_text(tensor->rank, tensor->strides).text);
}

INLINE normkit_status find_bounds(const char *name, const normkit_tensor *tensor, int rank,
                                  struct layout *layout) {
    int64_t elements = 1, below = 0, above = 0;
    bool empty = false;
    for (int axis = 0; axis < rank; axis++) {
        const int64_t extent = tensor->shape[axis];
        int64_t reach = 0;
        if (extent == 0)
            empty = true;
        else if (extent < 0 || !multiply_within_limit(elements, extent, &elements) ||
                 !multiply_within_limit(extent - 1, tensor->strides[axis], &reach))
            return refuse_shape(name, tensor, axis);
        below += reach < 0 ? reach : 0;
        above += reach > 0 ? reach : 0;
    }
    layout->begin = empty ? 0 : below * dtype_size(tensor->dtype);
    layout->end = empty ? 0 : (above + 1) * dtype_size(tensor->dtype);
    return NORMKIT_OK;
}

// Returns how many axes it wrote.
INLINE int16_t merge_axes(const normkit_tensor *tensor, int all, uint32_t selected,
                          struct axis *axes) {
    const int64_t size = dtype_size(tensor->dtype);
    int16_t rank = 0;
    axes[0] = (struct axis){1, size};
    for (int axis = all; axis-- > 0;) {
        const int64_t extent = tensor->shape[axis];
        if (!(selected >> axis & 1) || extent <= 1)
            continue;
        const int64_t stride = tensor->strides[axis] * size;
        if (rank > 0 && stride == axes[rank - 1].stride * axes[rank - 1].extent)
            axes[rank - 1].extent *= extent;
        else
            axes[rank++] = (struct axis){extent, stride};
    }
    return (int16_t)(rank > 0 ? rank : 1);
}

INLINE normkit_status describe(const char *name, const normkit_tensor *tensor, int rank,
                               uint32_t outer, struct layout *layout) {
    TRY(find_bounds(name, tensor, rank, layout));
    layout->inner_rank = merge_axes(tensor, rank, ~outer, layout->at);
    layout->outer_rank = merge_axes(tensor, rank, outer, layout->at + layout->inner_rank);
    return NORMKIT_OK;
}

normkit_status normkit_make_layout(const char *name, const normkit_tensor *tensor, uint32_t outer,
                                   struct layout *layout) {
    if (tensor->dtype < NORMKIT_F32 || tensor->dtype > NORMKIT_I64)
        return tensor->dtype == 0 && !tensor->data
                   ? REFUSE("%s is required", name)
                   : REFUSE("%s has dtype %d, which is not a normkit_dtype", name, tensor->dtype);
    if (tensor->rank < 0 || tensor->rank > NORMKIT_MAX_RANK)
        return REFUSE("%s has rank %d, but ranks go from 0 to %d", name, tensor->rank,
                      NORMKIT_MAX_RANK);
    if (tensor->extension)
        return FAIL(NORMKIT_UNSUPPORTED, "%s has an extension, which this version does not know",
                    name);
    layout->type = tensor->dtype;
    // Most operands are vectors or matrices. As constants, their ranks unroll the loops.
    return tensor->rank == 1   ? describe(name, tensor, 1, outer, layout)
           : tensor->rank == 2 ? describe(name, tensor, 2, outer, layout)
                               : describe(name, tensor, tensor->rank, outer, layout);
}

// Each axis must step over everything that the axes with shorter strides reach.
normkit_status normkit_check_distinct(const char *name, const normkit_tensor *tensor) {
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] == 1)
            continue;
        const int64_t stride = llabs(tensor->strides[axis]);
        int64_t reach = 0;
        for (int other = 0; other < tensor->rank; other++)
            if (other != axis && tensor->shape[other] > 1 &&
                llabs(tensor->strides[other]) <= stride)
                reach += (tensor->shape[other] - 1) * llabs(tensor->strides[other]);
        if (reach >= stride)
            return REFUSE("%s is an output, but its elements overlap: shape %s, strides %s", name,
                          normkit_shape_text(tensor->rank, tensor->shape).text,
                          normkit_shape_text(tensor->rank, tensor->strides).text);
    }
    return NORMKIT_OK;
}

void normkit_move_inwards(struct layout *layout, int64_t extent) {
    struct axis *last = &layout->at[layout->inner_rank - 1], *outer = last + 1;
    const struct axis moved = {extent, outer->stride};
    *outer = (struct axis){outer->extent / extent, outer->stride * extent};
    if (outer->extent == 1 && layout->outer_rank > 1)
        memmove(outer, outer + 1, (size_t)--layout->outer_rank * sizeof *outer);
    if (last->extent == 1) {
        *last = moved;
    } else if (moved.stride == last->stride * last->extent) {
        last->extent *= extent;
    } else {
        memmove(outer + 1, outer, (size_t)layout->outer_rank * sizeof *outer);
        *outer = moved;
        layout->inner_rank++;
    }
}

void normkit_move_outwards(struct layout *layout, int64_t kept) {
    const struct layout whole = *layout;
    const int64_t stride = whole.at[0].stride;
    layout->at[0] = (struct axis){kept, kept > 1 ? stride : dtype_size(whole.type)};
    layout->inner_rank = 1;
    layout->outer_rank = 0;
    for (int i = 0; i < whole.inner_rank + whole.outer_rank; i++) {
        const struct axis axis =
            i ? whole.at[i] : (struct axis){whole.at[0].extent / kept, stride * kept};
        struct axis *last = &layout->at[layout->outer_rank];
        if (layout->outer_rank > 0 && axis.stride == last->stride * last->extent)
            last->extent *= axis.extent;
        else if (axis.extent > 1)
            layout->at[++layout->outer_rank] = axis;
    }
}

static void append_inner(struct layout *layout, struct axis axis) {
    struct axis *next = &layout->at[layout->inner_rank];
    if (layout->inner_rank > 0 && axis.stride == next[-1].stride * next[-1].extent)
        next[-1].extent *= axis.extent;
    else if (axis.extent > 1)
        layout->at[layout->inner_rank++] = axis;
}

void normkit_shorten(struct layout *layout, int64_t step, int64_t extent, int64_t kept) {
    const struct layout whole = *layout;
    layout->inner_rank = 0;
    layout->at[0] = (struct axis){1, dtype_size(whole.type)};
    for (int64_t i = 0, below = 1; i < whole.inner_rank; below *= whole.at[i++].extent) {
        const struct axis axis = whole.at[i];
        if (below > step || below * axis.extent <= step || kept == extent) {
            append_inner(layout, axis);
            continue;
        }
        const int64_t faster = step / below; // of the axes that were merged with it
        append_inner(layout, (struct axis){faster, axis.stride});
        append_inner(layout, (struct axis){kept, axis.stride * faster});
        append_inner(layout,
                     (struct axis){axis.extent / faster / extent, axis.stride * faster * extent});
    }
    layout->inner_rank = (int16_t)most(layout->inner_rank, 1);
    memcpy(layout->at + layout->inner_rank, whole.at + whole.inner_rank,
           (size_t)whole.outer_rank * sizeof(struct axis));
}
