// The part of DLPack 1's C exchange interface that we use. Through it, PyTorch shows a tensor's
// memory in nanoseconds, where its Python attributes take most of a microsecond.
#ifndef NORMKIT_DLPACK_H
#define NORMKIT_DLPACK_H

#include <stdint.h>

enum { DLPACK_MAJOR_VERSION = 1 };
enum { DLPACK_CPU = 1, DLPACK_CUDA = 2 };
enum {
    DLPACK_INT = 0,
    DLPACK_FLOAT = 2,
    DLPACK_BFLOAT = 4,
    DLPACK_BOOL = 6,
    DLPACK_E4M3 = 10,
    DLPACK_E5M2 = 12
};

struct dlpack_tensor {
    char *data;
    int32_t device_type, device_index;
    int32_t rank;
    uint8_t kind, bits;
    uint16_t lanes;
    const int64_t *shape, *strides; // the tensor's own
    uint64_t byte_offset;
};

struct dlpack_exchange {
    uint32_t major_version, minor_version;
    const struct dlpack_exchange *older;
    void (*unused[3])(void);
    // Returns 0, or sets a Python error.
    int (*view)(void *tensor, struct dlpack_tensor *);
};

#endif
