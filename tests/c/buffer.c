#include "buffer.h"

#include <stdlib.h>

enum { GUARD = PAGE_MULTIPLE, POISON = 0xff }; // all ones is a NaN in every type

// Returns the row after the one at `at`, whose coordinates are `index`.
static char *next_row(const normkit_tensor *tensor, int64_t *index, char *at) {
    const int64_t size = format_of(tensor->dtype).bytes;
    for (int axis = tensor->rank - 1; axis-- > 0;) {
        if (++index[axis] < tensor->shape[axis])
            return at + tensor->strides[axis] * size;
        at -= (tensor->shape[axis] - 1) * tensor->strides[axis] * size;
        index[axis] = 0;
    }
    return at;
}

int64_t element_count(const normkit_tensor *tensor) {
    int64_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++)
        count *= tensor->shape[axis];
    return count;
}

struct span span_of(const normkit_tensor *tensor) {
    const int64_t size = format_of(tensor->dtype).bytes;
    struct span span = {0, size};
    for (int axis = 0; axis < tensor->rank; axis++) {
        const int64_t reach = (tensor->shape[axis] - 1) * tensor->strides[axis] * size;
        *(reach < 0 ? &span.begin : &span.end) += reach;
    }
    return element_count(tensor) > 0 ? span : (struct span){0, 0};
}

enum action { ENCODE, DECODE, ERASE };

// Always inlined, so that the type is a constant in the loop.
static inline __attribute__((always_inline)) void
visit_typed(normkit_dtype type, enum action action, const normkit_tensor *tensor, double *values) {
    const int64_t size = format_of(type).bytes, last = tensor->rank - 1;
    const int64_t length = last < 0 ? 1 : tensor->shape[last], count = element_count(tensor);
    const int64_t step = length > 1 ? tensor->strides[last] * size : 0;
    int64_t index[NORMKIT_MAX_RANK] = {0};
    char *row = (char *)tensor->data;
    for (int64_t first = 0; first < count; first += length, row = next_row(tensor, index, row))
        for (int64_t i = 0; i < length; i++)
            if (action == ENCODE)
                encode(type, row + i * step, values[first + i]);
            else if (action == DECODE)
                values[first + i] = decode(type, row + i * step);
            else
                memset(row + i * step, POISON, (size_t)size);
}

static void visit(enum action action, const normkit_tensor *tensor, double *values) {
    const normkit_dtype type = tensor->dtype;
    if (type == NORMKIT_F32)
        visit_typed(NORMKIT_F32, action, tensor, values);
    else if (type == NORMKIT_F64)
        visit_typed(NORMKIT_F64, action, tensor, values);
    else if (type == NORMKIT_F16)
        visit_typed(NORMKIT_F16, action, tensor, values);
    else if (type == NORMKIT_BF16)
        visit_typed(NORMKIT_BF16, action, tensor, values);
    else
        visit_typed(type, action, tensor, values);
}

double *read_view(const normkit_tensor *tensor) {
    double *values = allocate(element_count(tensor), sizeof(double));
    visit(DECODE, tensor, values);
    return values;
}

void write_view(const normkit_tensor *tensor, const double *values) {
    visit(ENCODE, tensor, (double *)values);
}

void poison_view(const normkit_tensor *tensor) { visit(ERASE, tensor, NULL); }

// The axis with the `place`-th shortest stride.
static int axis_in_place(enum layout layout, int rank, int place) {
    if (layout == TRANSPOSED)
        return place;
    if (layout < CHANNELS_LAST || rank < 3 || place == rank - 1)
        return rank - 1 - place;
    return place == 0 ? 1 : rank - place;
}

void lay_out(normkit_tensor *tensor, enum layout layout) {
    int64_t stride = layout == STEPPED ? 2 : 1;
    for (int place = 0; place < tensor->rank; place++) {
        const int axis = axis_in_place(layout, tensor->rank, place);
        tensor->strides[axis] = layout == REVERSED ? -stride : stride;
        stride *= tensor->shape[axis] + (layout == PADDED || layout == CHANNELS_LAST_PADDED);
    }
}

static void shuffle(normkit_tensor *tensor) {
    int64_t stride = 1;
    for (uint32_t left = NORMKIT_AXIS(tensor->rank) - 1; left;) {
        const int axis = (int)(random_bits() % (uint64_t)tensor->rank);
        if (!(left & NORMKIT_AXIS(axis)))
            continue;
        left -= NORMKIT_AXIS(axis);
        stride += random_bits() % 4 == 0;
        tensor->strides[axis] = random_bits() % 4 == 0 ? -stride : stride;
        stride *= tensor->shape[axis];
    }
}

struct buffer make_buffer(normkit_dtype type, int rank, const int64_t *shape, enum layout layout,
                          int offset, const double *values) {
    struct buffer buffer = {.tensor = normkit_make_tensor(type, NULL, rank, shape, NULL)};
    buffer.count = element_count(&buffer.tensor);
    if (layout == SHUFFLED)
        shuffle(&buffer.tensor);
    else
        lay_out(&buffer.tensor, layout);

    const struct span span = span_of(&buffer.tensor);
    const int64_t bytes = span.end - span.begin;
    buffer.size = (size_t)((bytes + 64) / GUARD + 1) * GUARD;
    buffer.mapping = map_pages(buffer.size + 2 * GUARD);
    open_pages(buffer.mapping + GUARD, buffer.size, READ_AND_WRITE);
    char *start =
        buffer.mapping + GUARD + (offset == AT_END ? (int64_t)buffer.size - bytes : offset);
    // Poison reaches a page beyond the elements, which spares small tensors most page faults.
    buffer.poisoned = (size_t)bytes + 4096 < buffer.size ? (size_t)bytes + 4096 : buffer.size;
    buffer.poison = buffer.mapping + GUARD + (offset == AT_END ? buffer.size - buffer.poisoned : 0);
    memset(buffer.poison, POISON, buffer.poisoned);
    buffer.tensor.data = start - span.begin;
    if (values)
        write_view(&buffer.tensor, values);
    return buffer;
}

void make_read_only(const struct buffer *buffer) {
    if (buffer->mapping)
        open_pages(buffer->mapping + GUARD, buffer->size, READ_ONLY);
}

double *read_buffer(const struct buffer *buffer) {
    return buffer->mapping ? read_view(&buffer->tensor) : NULL;
}

void free_buffer(struct buffer *buffer) {
    if (!buffer->mapping)
        return;
    open_pages(buffer->mapping + GUARD, buffer->size, READ_AND_WRITE);
    poison_view(&buffer->tensor);
    CHECK_THAT((unsigned char)*buffer->poison == POISON &&
                   memcmp(buffer->poison, buffer->poison + 1, buffer->poisoned - 1) == 0,
               "a byte outside a tensor's elements was written");
    unmap_pages(buffer->mapping, buffer->size + 2 * GUARD);
}
