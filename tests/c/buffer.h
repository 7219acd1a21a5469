// Tensors between guard pages, with poison in every byte that is not an element.
#ifndef BUFFER_H
#define BUFFER_H

#include "check.h"
#include "formats.h"

enum layout {
    SAME_AS_X, // for x itself, PACKED
    PACKED,
    PADDED,   // a slice of a larger tensor, in every axis
    STEPPED,  // every other element
    REVERSED, // negative strides
    TRANSPOSED,
    CHANNELS_LAST,
    CHANNELS_LAST_PADDED,
    LAYOUTS,
    SHUFFLED, // the axes in a random order, each with a random gap and direction
};

// An offset in bytes from the leading guard page, or against the trailing one.
enum { AT_END = -1 };

// The bytes [begin, end) that bound a view's elements, counted from its `data`.
struct span {
    int64_t begin, end;
};
struct span span_of(const normkit_tensor *tensor);

// Sets the strides, for any layout but SHUFFLED.
void lay_out(normkit_tensor *tensor, enum layout layout);

// The elements of any view, in row-major order.
int64_t element_count(const normkit_tensor *tensor);
double *read_view(const normkit_tensor *tensor);
void write_view(const normkit_tensor *tensor, const double *values);
void poison_view(const normkit_tensor *tensor);

struct buffer {
    normkit_tensor tensor;
    char *mapping, *poison;
    size_t size, poisoned;
    int64_t count;
};

// `values` may be NULL, which leaves NaNs.
struct buffer make_buffer(normkit_dtype type, int rank, const int64_t *shape, enum layout layout,
                          int offset, const double *values);
void make_read_only(const struct buffer *buffer);
double *read_buffer(const struct buffer *buffer);
// Checks that nothing between the elements was written.
void free_buffer(struct buffer *buffer);

#endif
