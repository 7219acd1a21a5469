#ifndef NORMKIT_DTYPE_H
#define NORMKIT_DTYPE_H

#include "normkit.h"
#include "platform/integers.h"

static inline int64_t dtype_size(normkit_dtype type) {
    return type == NORMKIT_F64 ? 8 : type == NORMKIT_F32 ? 4 : 2;
}

// The type of the arithmetic on data of this type.
static inline normkit_dtype arithmetic_for(normkit_dtype type) {
    return type == NORMKIT_F64 ? NORMKIT_F64 : NORMKIT_F32;
}

#endif
