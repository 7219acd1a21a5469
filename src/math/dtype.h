#ifndef NORMKIT_DTYPE_H
#define NORMKIT_DTYPE_H

#include "normkit.h"
#include "platform/integers.h"

// The loops use this number for a type of their own, of 16 bits.
enum { SPARE_DTYPE = NORMKIT_I64 + 1 };

static inline int64_t dtype_size(normkit_dtype type) {
    static const uint8_t sizes[SPARE_DTYPE + 1] = {0, 4, 2, 2, 8, 1, 1, 1, 1, 4, 8, 2};
    return sizes[type];
}

EVERYWHERE bool is_quantized(normkit_dtype type) {
    return type >= NORMKIT_I8 && type <= NORMKIT_E5M2;
}

// False for the types that this build leaves out.
static inline bool is_built(normkit_dtype type) {
    return type == NORMKIT_F16    ? WITH_F16
           : type == NORMKIT_BF16 ? WITH_BF16
           : type == NORMKIT_F64  ? WITH_F64
                                  : WITH_8_BIT || !is_quantized(type);
}

// The type of the arithmetic on data of this type.
static inline normkit_dtype arithmetic_for(normkit_dtype type) {
    return type == NORMKIT_F64 ? NORMKIT_F64 : NORMKIT_F32;
}

#endif
