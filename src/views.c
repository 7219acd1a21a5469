#include "views.h"

#include <inttypes.h>
#include <stdlib.h>

#include "error.h"
#include "plan.h"

// No machine holds more, and sums and small multiples of such sizes still fit in 64 bits.
#define LARGEST_SIZE (INT64_C(1) << 56)

static int64_t byte_stride(const normkit_tensor *tensor, int axis) {
    return tensor->shape[axis] > 1 ? tensor->strides[axis] * dtype_size(tensor->dtype) : 0;
}

static bool multiply_within_limit(int64_t a, int64_t b, int64_t *product) {
    return !__builtin_mul_overflow(a, b, product) && *product <= LARGEST_SIZE &&
           *product >= -LARGEST_SIZE;
}

// Sets the view's bounds, which are equal if it has no elements.
static normkit_status find_bounds(struct view *view) {
    const normkit_tensor *tensor = view->tensor;
    if (tensor->dtype < NORMKIT_F32 || tensor->dtype > NORMKIT_F64)
        return tensor->dtype == 0 && !tensor->data
                   ? REFUSE("%s is required", view->name)
                   : REFUSE("%s has dtype %d, which is not a normkit_dtype", view->name,
                            tensor->dtype);
    if (tensor->rank < 0 || tensor->rank > NORMKIT_MAX_RANK)
        return REFUSE("%s has rank %d, but ranks go from 0 to %d", view->name, tensor->rank,
                      NORMKIT_MAX_RANK);
    if (tensor->extension)
        return FAIL(NORMKIT_UNSUPPORTED, "%s has an extension, which this version does not know",
                    view->name);

    int64_t elements = 1, below = 0, above = 0;
    bool empty = false;
    for (int axis = 0; axis < tensor->rank; axis++) {
        const int64_t extent = tensor->shape[axis];
        int64_t reach = 0;
        if (extent < 0)
            return REFUSE("%s has a negative extent in its shape %s", view->name,
                          normkit_shape_text(tensor->rank, tensor->shape).text);
        if (extent == 0)
            empty = true;
        else if (!multiply_within_limit(elements, extent, &elements) ||
                 !multiply_within_limit(extent - 1, tensor->strides[axis], &reach))
            return REFUSE("%s is too large to address, with shape %s and strides %s", view->name,
                          normkit_shape_text(tensor->rank, tensor->shape).text,
                          normkit_shape_text(tensor->rank, tensor->strides).text);
        below += reach < 0 ? reach : 0;
        above += reach > 0 ? reach : 0;
    }
    if (!empty && !tensor->data)
        return REFUSE("%s has elements, but its data is NULL", view->name);

    const int64_t size = dtype_size(tensor->dtype);
    view->begin = (uintptr_t)tensor->data + (uintptr_t)(below * size);
    view->end = empty ? view->begin : (uintptr_t)tensor->data + (uintptr_t)((above + 1) * size);
    if (view->end < view->begin)
        return REFUSE("%s runs off the end of the address space, with strides %s", view->name,
                      normkit_shape_text(tensor->rank, tensor->strides).text);
    return NORMKIT_OK;
}

// True if each axis steps over everything that the axes with shorter strides reach.
static bool elements_are_distinct(const normkit_tensor *tensor) {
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
            return false;
    }
    return true;
}

static bool same_view(const normkit_tensor *a, const normkit_tensor *b) {
    bool same =
        a->data == b->data && a->rank == b->rank && dtype_size(a->dtype) == dtype_size(b->dtype);
    for (int axis = 0; same && axis < a->rank; axis++)
        same = a->shape[axis] == b->shape[axis] && byte_stride(a, axis) == byte_stride(b, axis);
    return same;
}

// The view's width in bytes if addresses are taken modulo `period`.
static uintptr_t width_modulo(const normkit_tensor *tensor, int64_t period) {
    int64_t width = dtype_size(tensor->dtype);
    for (int axis = 0; axis < tensor->rank; axis++)
        if (byte_stride(tensor, axis) % period != 0)
            width += (tensor->shape[axis] - 1) * llabs(byte_stride(tensor, axis));
    return (uintptr_t)width;
}

// Slices of one buffer keep to different parts of some stride's period.
static bool interleaved(const struct view *a, const struct view *b) {
    for (int axis = 0; axis < a->tensor->rank; axis++) {
        const int64_t stride = llabs(byte_stride(a->tensor, axis));
        if (stride == 0)
            continue;
        const uintptr_t period = (uintptr_t)stride;
        const uintptr_t gap = (b->begin % period + period - a->begin % period) % period;
        if (width_modulo(a->tensor, stride) <= gap &&
            gap + width_modulo(b->tensor, stride) <= period)
            return true;
    }
    return false;
}

static bool may_overwrite(const struct view *output, const struct view *other) {
    if (output->end <= other->begin || other->end <= output->begin)
        return false;
    if (output->access == WRITE_ELEMENTWISE && other->access == READ_ELEMENTWISE &&
        same_view(output->tensor, other->tensor))
        return false;
    return !interleaved(output, other) && !interleaved(other, output);
}

normkit_status normkit_admit_view(struct views *views, const char *name,
                                  const normkit_tensor *tensor, enum access access) {
    struct view *view = &views->at[views->count];
    view->tensor = tensor;
    view->name = name;
    view->access = access;
    TRY(find_bounds(view));
    if (view->begin == view->end)
        return NORMKIT_OK;

    if (access == WRITE || access == WRITE_ELEMENTWISE) {
        if (!elements_are_distinct(tensor))
            return REFUSE("%s is an output, but its elements overlap: shape %s, strides %s", name,
                          normkit_shape_text(tensor->rank, tensor->shape).text,
                          normkit_shape_text(tensor->rank, tensor->strides).text);
        for (const struct view *other = views->at; other < view; other++)
            if (may_overwrite(view, other))
                return REFUSE(access == WRITE_ELEMENTWISE && other->access == READ_ELEMENTWISE
                                  ? "%s overlaps %s without being the same view"
                                  : "%s overlaps %s",
                              name, other->name);
    }
    views->count++;
    return NORMKIT_OK;
}

normkit_status normkit_check_workspace(const struct views *views, const void *workspace,
                                       size_t size) {
    if (size > LARGEST_SIZE)
        return REFUSE("context->workspace_size is %zu, which is more than any memory holds", size);
    // As a view, it may lie in the gaps of another. An odd last byte is never used.
    const normkit_tensor halves = NORMKIT_TENSOR(NORMKIT_F16, workspace, (int64_t)size / 2);
    const struct view view = {&halves, NULL, WRITE, (uintptr_t)workspace,
                              (uintptr_t)workspace + size / 2 * 2};
    for (int i = 0; view.begin != view.end && i < views->count; i++)
        if (may_overwrite(&view, &views->at[i]))
            return REFUSE("context->workspace overlaps %s", views->at[i].name);
    return NORMKIT_OK;
}
