// What the tile loops share: a tile's elements and factors as vectors. STORAGE is its type.
#ifndef NORMKIT_LANES_H
#define NORMKIT_LANES_H

#include "carry.h"

// NOLINTNEXTLINE(misc-redundant-expression): in one of the builds, STORAGE is that very type
enum { IS_NARROW = STORAGE != REAL_TYPE, ELEMENT = IS_NARROW ? 2 : sizeof(real) };

// Fusions on f64 data are too rare for loops of their own.
#if SIMD_SPECIALIZES >= USUAL_FORMS
#define IF_USUAL(loop) loop
#else
#define IF_USUAL(loop)
#endif
#if SIMD_SPECIALIZES == ALL_FORMS && !SIMD_F64 && WITH_FUSIONS
#define IF_FUSED(loop) loop
#else
#define IF_FUSED(loop)
#endif

INLINE char *address(struct matrix matrix, int64_t row, int64_t column) {
    return matrix.data + row * matrix.stride + column * ELEMENT;
}

INLINE vec load(const char *from, int n) { return vec_load(STORAGE, from, n); }
INLINE vec load_reals(const void *array, int64_t index, int n) {
    return vec_load(REAL_TYPE, (const char *)array + index * (int64_t)sizeof(real), n);
}

// The caller's weights may lie at any address.
INLINE vec splat_real(const void *array, int64_t index) {
    return vec_splat(element_load(REAL_TYPE, (const char *)array + index * (int64_t)sizeof(real)));
}

// STORAGE, or its pairs. A loop that takes pairs needs each column's numbers in the same order.
INLINE normkit_dtype quickest_type(void) {
    const normkit_dtype type = STORAGE;
    return type == NORMKIT_BF16 ? BF16_PAIRS : type;
}

// Fills whole vectors.
INLINE const char *copy_to_pairs(real *to, const void *from, int64_t count) {
    int64_t at = 0;
    for (; at + VEC_LANES <= count; at += VEC_LANES)
        vec_store_all(REAL_TYPE, to + at, vec_to_pairs(load_reals(from, at, VEC_LANES)), false);
    if (at < count)
        vec_store_all(REAL_TYPE, to + at,
                      vec_to_pairs(load_reals(from, at, (int)count & (VEC_LANES - 1))), false);
    return (const char *)to;
}

enum cache { L1, L2 };

// Asks for the vector that lies `distance` bytes on.
INLINE void prefetch(enum cache into, const char *from, int64_t distance) {
    UNROLLED_FOR (int byte = 0; byte < VEC_LANES * ELEMENT; byte += CACHE_LINE)
        (into == L1 ? fetch_to_l1 : fetch_to_l2)((uintptr_t)from + (uintptr_t)(distance + byte));
}

INLINE bool activates(unsigned form) { return WITH_FUSIONS && form & (RECTIFIES | SMOOTH); }

INLINE unsigned form_of(const struct tile *tile) {
    const unsigned form = tile->formula->form & (WITH_FUSIONS ? ~0U : ~(unsigned)(ROUNDS | MASKED));
    return form | (tile->factors.extreme ? EXTREME : 0) |
           (WITH_FUSIONS && tile->mask.data && !activates(form) ? MASKED : 0);
}

INLINE bool is_masked(const struct tile *tile, unsigned form) {
    return form & MASKED || (activates(form) && tile->mask.data);
}

// `type` says whether the vectors are pairs.
INLINE vec where_valid(struct mask mask, normkit_dtype type, int64_t row, int64_t column, vec valid,
                       vec padding) {
    const char *bytes = mask.data + row * mask.stride;
    if (mask.by_column)
        return vec_where(type, bytes + column, valid, padding);
    return UNLIKELY(!*bytes) ? padding : valid;
}

INLINE vec if_valid(struct mask mask, normkit_dtype type, int64_t row, int64_t column, vec value) {
    return where_valid(mask, type, row, column, value, vec_splat(0));
}

// One row's factor in every lane, or those of n columns.
INLINE vec fetch(const struct tile *tile, unsigned form, enum factor which, int64_t row,
                 int64_t column, int n) {
    const void *array = factor(tile->factors, which);
    return form & BY_COLUMNS ? load_reals(array, column, n) : splat_real(array, row);
}

// The same for a weight or bias by position.
INLINE vec fetch_parameter(const char *array, unsigned form, int64_t row, int64_t column, int n) {
    return form & BY_COLUMNS ? splat_real(array, row) : load_reals(array, column, n);
}

INLINE vec round_typed(normkit_dtype type, vec a) {
    real memory[VEC_LANES];
    if (!SIMD_F64) {
        vec_store_all(type, memory, a, false);
        return vec_load_all(type, memory);
    }
    vec_store_all(REAL_TYPE, memory, a, false);
    ROLLED_FOR (char *at = (char *)memory; at < (char *)(memory + VEC_LANES); at += sizeof(real)) {
        element_store(type, at, element_load(REAL_TYPE, at));
        element_store(REAL_TYPE, at, element_load(type, at));
    }
    return vec_load_all(REAL_TYPE, memory);
}

// To a type that is narrower than `real`.
INLINE vec round_lanes(normkit_dtype type, vec a) {
    return SIMD_F64               ? round_typed(type, a)
           : type == NORMKIT_BF16 ? round_typed(BF16_PAIRS, a)
                                  : round_typed(NORMKIT_F16, a);
}

#endif
