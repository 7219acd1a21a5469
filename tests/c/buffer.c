#include "buffer.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { GUARD = 1 << 16, POISON = 0xff }; // all ones is a NaN in every type

// Returns the element after `at`, whose coordinates are `index`.
static char *next_element(const normkit_tensor *tensor, int64_t *index, char *at) {
    const int64_t size = format_of(tensor->dtype).bytes;
    for (int axis = tensor->rank; axis-- > 0;) {
        if (++index[axis] < tensor->shape[axis])
            return at + tensor->strides[axis] * size;
        at -= (tensor->shape[axis] - 1) * tensor->strides[axis] * size;
        index[axis] = 0;
    }
    return at;
}

#define FOR_EACH_ELEMENT(buffer, i, at)                                                            \
    char *at = (char *)(buffer)->tensor.data;                                                      \
    for (int64_t i = 0, index[NORMKIT_MAX_RANK] = {0}; i < (buffer)->count;                        \
         i++, at = next_element(&(buffer)->tensor, index, at))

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
    if (values) {
        FOR_EACH_ELEMENT(&buffer, i, at) { encode(type, at, values[i]); }
    }
    return buffer;
}

void make_read_only(const struct buffer *buffer) {
    CHECK(!buffer->mapping || mprotect(buffer->mapping + GUARD, buffer->size, PROT_READ) == 0);
}

double *read_buffer(const struct buffer *buffer) {
    if (!buffer->mapping)
        return NULL;
    double *values = allocate(buffer->count, sizeof(double));
    FOR_EACH_ELEMENT(buffer, i, at) { values[i] = decode(buffer->tensor.dtype, at); }
    return values;
}

void free_buffer(struct buffer *buffer) {
    if (!buffer->mapping)
        return;
    CHECK(mprotect(buffer->mapping + GUARD, buffer->size, PROT_READ | PROT_WRITE) == 0);
    const size_t size = (size_t)format_of(buffer->tensor.dtype).bytes;
    FOR_EACH_ELEMENT(buffer, i, at) { memset(at, POISON, size); }
    CHECK_THAT((unsigned char)*buffer->poison == POISON &&
                   memcmp(buffer->poison, buffer->poison + 1, buffer->poisoned - 1) == 0,
               "a byte outside a tensor's elements was written");
    munmap(buffer->mapping, buffer->size + 2 * GUARD);
}
