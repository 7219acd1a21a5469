#include "buffer.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { GUARD = 1 << 16, POISON = 0xff }; // all ones is a NaN in every type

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

enum action { ENCODE, DECODE, ERASE };

// Always inlined, so that the type is a constant in the loop.
static inline __attribute__((always_inline)) void
visit_typed(normkit_dtype type, enum action action, const struct buffer *buffer, double *values) {
    const normkit_tensor *tensor = &buffer->tensor;
    const int64_t size = format_of(type).bytes, last = tensor->rank - 1;
    const int64_t length = tensor->shape[last], step = tensor->strides[last] * size;
    int64_t index[NORMKIT_MAX_RANK] = {0};
    char *row = (char *)tensor->data;
    for (int64_t first = 0; first < buffer->count;
         first += length, row = next_row(tensor, index, row))
        for (int64_t i = 0; i < length; i++)
            if (action == ENCODE)
                encode(type, row + i * step, values[first + i]);
            else if (action == DECODE)
                values[first + i] = decode(type, row + i * step);
            else
                memset(row + i * step, POISON, (size_t)size);
}

static void visit(enum action action, const struct buffer *buffer, double *values) {
    const normkit_dtype type = buffer->tensor.dtype;
    if (type == NORMKIT_F32)
        visit_typed(NORMKIT_F32, action, buffer, values);
    else if (type == NORMKIT_F64)
        visit_typed(NORMKIT_F64, action, buffer, values);
    else if (type == NORMKIT_F16)
        visit_typed(NORMKIT_F16, action, buffer, values);
    else
        visit_typed(NORMKIT_BF16, action, buffer, values);
}

// The axis with the `place`-th shortest stride.
static int axis_in_place(enum layout layout, int rank, int place) {
    if (layout == TRANSPOSED)
        return place;
    if (layout < CHANNELS_LAST || rank < 3 || place == rank - 1)
        return rank - 1 - place;
    return place == 0 ? 1 : rank - place;
}

struct buffer make_buffer(normkit_dtype type, int rank, const int64_t *shape, enum layout layout,
                          int offset, const double *values) {
    struct buffer buffer = {.tensor = normkit_make_tensor(type, NULL, rank, shape, NULL),
                            .count = 1};
    const int64_t size = format_of(type).bytes;
    int64_t stride = layout == STEPPED ? 2 : 1, reach = 0;
    for (int place = 0; place < rank; place++) {
        const int axis = axis_in_place(layout, rank, place);
        buffer.tensor.strides[axis] = layout == REVERSED ? -stride : stride;
        buffer.count *= shape[axis];
        reach += (shape[axis] - 1) * stride;
        stride *= shape[axis] + (layout == PADDED || layout == CHANNELS_LAST_PADDED);
    }
    reach = buffer.count > 0 ? reach : -1;

    const int64_t bytes = (reach + 1) * size;
    buffer.size = (size_t)((bytes + 64) / GUARD + 1) * GUARD;
    buffer.mapping =
        mmap(NULL, buffer.size + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffer.mapping == MAP_FAILED ||
        mprotect(buffer.mapping + GUARD, buffer.size, PROT_READ | PROT_WRITE) != 0)
        abort();
    char *start =
        buffer.mapping + GUARD + (offset == AT_END ? (int64_t)buffer.size - bytes : offset);
    // Poison reaches a page beyond the elements, which spares small tensors most page faults.
    buffer.poisoned = (size_t)bytes + 4096 < buffer.size ? (size_t)bytes + 4096 : buffer.size;
    buffer.poison = buffer.mapping + GUARD + (offset == AT_END ? buffer.size - buffer.poisoned : 0);
    memset(buffer.poison, POISON, buffer.poisoned);
    buffer.tensor.data = layout == REVERSED && reach > 0 ? start + reach * size : start;
    if (values)
        visit(ENCODE, &buffer, (double *)values);
    return buffer;
}

void make_read_only(const struct buffer *buffer) {
    CHECK(!buffer->mapping || mprotect(buffer->mapping + GUARD, buffer->size, PROT_READ) == 0);
}

double *read_buffer(const struct buffer *buffer) {
    if (!buffer->mapping)
        return NULL;
    double *values = allocate(buffer->count, sizeof(double));
    visit(DECODE, buffer, values);
    return values;
}

void free_buffer(struct buffer *buffer) {
    if (!buffer->mapping)
        return;
    CHECK(mprotect(buffer->mapping + GUARD, buffer->size, PROT_READ | PROT_WRITE) == 0);
    visit(ERASE, buffer, NULL);
    CHECK_THAT((unsigned char)*buffer->poison == POISON &&
                   memcmp(buffer->poison, buffer->poison + 1, buffer->poisoned - 1) == 0,
               "a byte outside a tensor's elements was written");
    munmap(buffer->mapping, buffer->size + 2 * GUARD);
}
