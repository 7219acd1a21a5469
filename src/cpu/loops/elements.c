// Copies between the arithmetic type and a block of any type and strides, element by element.
#include "carry.h"

INLINE void copy_row(bool widens, normkit_dtype type, char *stored, int64_t stride, char *packed,
                     int64_t count) {
    VECTORIZED_FOR (int64_t i = 0; i < count; i++) {
        char *at = packed + i * (int64_t)sizeof(real);
        if (widens)
            element_store(REAL_TYPE, at, element_load(type, stored + i * stride));
        else
            element_store(type, stored + i * stride, element_load(REAL_TYPE, at));
    }
}

// Statistics pass between doubles and narrower types in most calls, and an absent vector is a
// repeated number. So those have loops with a constant stride, as have reversed and stepped input.
INLINE void copy_typed(bool widens, normkit_dtype type, struct block b, char *packed,
                       int64_t pitch) {
    for (int64_t row = 0; row < b.rows; row++, b.data += b.row_stride, packed += pitch)
        if (SIMD_F64 && type != REAL_TYPE && b.column_stride == dtype_size(type))
            copy_row(widens, type, b.data, dtype_size(type), packed, b.columns);
        else if (type == REAL_TYPE && b.column_stride == 0 && widens)
            copy_row(true, type, b.data, 0, packed, b.columns);
        else if (type == REAL_TYPE && b.column_stride == -dtype_size(type) && widens)
            copy_row(true, type, b.data, -dtype_size(type), packed, b.columns);
        else if (type == REAL_TYPE && b.column_stride == 2 * dtype_size(type) && widens)
            copy_row(true, type, b.data, 2 * dtype_size(type), packed, b.columns);
        else
            copy_row(widens, type, b.data, b.column_stride, packed, b.columns);
}

INLINE void copy_elements(bool widens, struct block b, char *packed, int64_t pitch) {
    if (b.type == NORMKIT_F32)
        copy_typed(widens, NORMKIT_F32, b, packed, pitch);
    else if (WITH_BF16 && b.type == NORMKIT_BF16)
        copy_typed(widens, NORMKIT_BF16, b, packed, pitch);
    else if (WITH_F16 && b.type == NORMKIT_F16)
        copy_typed(widens, NORMKIT_F16, b, packed, pitch);
    else
        copy_typed(widens, NORMKIT_F64, b, packed, pitch);
}

static void widen(const struct block *block, char *packed, int64_t pitch) {
    copy_elements(true, *block, packed, pitch);
}

static void narrow(const struct block *block, char *packed, int64_t pitch) {
    copy_elements(false, *block, packed, pitch);
}

const struct element_loops LOOPS_NAME(elements, VARIANT) = {widen, narrow};
