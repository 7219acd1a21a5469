// The vector type that loops are written in: two registers of `real` lanes, so that 16-bit data
// fills one register.
//
// The build names an instruction set's header in SIMD_HEADER, and sets SIMD_F64 to choose `real`.
// That header defines SIMD_REGISTER_BYTES, the types `reg` and `vec`, and:
//
//     reg_splat, reg_add, reg_sub, reg_mul, reg_div, reg_fma    exactly rounded, lane by lane
//     reg_min, reg_max (a, b)           b if they are equal or unordered
//     reg_if_less (a, b, then, otherwise)
//     reg_bits_to_exponent (a)          shifts the lowest bits up to the exponent field
//     reg_blend (a, b, n)               in each block of 2n lanes, a's low n and then b's high n
//     reg_cross (a, b, n)               a's high n, and then b's low n
//     reg_first (a, n)                  lanes from n on set to 0; n may be out of range
//     vec_load_all, vec_store_all       convert from and to storage, rounding to nearest even
//     vec_load_first, vec_store_first   touch only n < VEC_LANES elements; other lanes load as 0
//     vec_where (type, bytes, a, b)     a in the lanes whose byte is -1, and b where it is 0
//     store_low_bytes (to, words)       of 32-bit words, as many as there are f32 lanes in a vec
//     simd_fence                        orders streaming stores before what follows
//
// f32 lanes load and store f32, f16 and bf16; f64 lanes only f64. Where that is quicker, a header
// also defines BF16_PAIRS: bf16 whose even elements go to the low register, and odd ones to the
// high. vec_to_pairs then brings any other vector into that order.
#ifndef NORMKIT_VEC_H
#define NORMKIT_VEC_H

#include <string.h>

#include "math/dtype.h"

#ifdef __FAST_MATH__
#error "normkit's accuracy and equal bits need IEEE arithmetic: compile it without -ffast-math"
#endif

#if SIMD_F64
typedef double real;
typedef uint64_t real_bits;
#define SCALAR(function) function
#define REAL_TYPE NORMKIT_F64
#else
typedef float real;
typedef uint32_t real_bits;
#define SCALAR(function) function##f
#define REAL_TYPE NORMKIT_F32
#endif

#define REG_LANES ((int)(SIMD_REGISTER_BYTES / sizeof(real)))
#define VEC_LANES (2 * REG_LANES)

// Which of a loop's forms get code of their own. A header may set SIMD_SPECIALIZES to one of these.
#define NO_FORMS 0
#define USUAL_FORMS 1
#define ALL_FORMS 2

#include "element.h"

#include SIMD_HEADER

#ifndef BF16_PAIRS
#define BF16_PAIRS NORMKIT_BF16
INLINE vec vec_to_pairs(vec a) { return a; }
#endif

#ifndef SIMD_SPECIALIZES
#define SIMD_SPECIALIZES ALL_FORMS
#endif

INLINE vec vec_splat(real a) { return (vec){reg_splat(a), reg_splat(a)}; }
INLINE vec vec_add(vec a, vec b) { return (vec){reg_add(a.lo, b.lo), reg_add(a.hi, b.hi)}; }
INLINE vec vec_sub(vec a, vec b) { return (vec){reg_sub(a.lo, b.lo), reg_sub(a.hi, b.hi)}; }
INLINE vec vec_mul(vec a, vec b) { return (vec){reg_mul(a.lo, b.lo), reg_mul(a.hi, b.hi)}; }
INLINE vec vec_div(vec a, vec b) { return (vec){reg_div(a.lo, b.lo), reg_div(a.hi, b.hi)}; }
INLINE vec vec_min(vec a, vec b) { return (vec){reg_min(a.lo, b.lo), reg_min(a.hi, b.hi)}; }
INLINE vec vec_max(vec a, vec b) { return (vec){reg_max(a.lo, b.lo), reg_max(a.hi, b.hi)}; }

INLINE vec vec_if_less(vec a, vec b, vec then, vec otherwise) {
    return (vec){reg_if_less(a.lo, b.lo, then.lo, otherwise.lo),
                 reg_if_less(a.hi, b.hi, then.hi, otherwise.hi)};
}

INLINE vec vec_bits_to_exponent(vec a) {
    return (vec){reg_bits_to_exponent(a.lo), reg_bits_to_exponent(a.hi)};
}

INLINE vec vec_fma(vec a, vec b, vec c) {
    return (vec){reg_fma(a.lo, b.lo, c.lo), reg_fma(a.hi, b.hi, c.hi)};
}

// For a loaded value with several uses: gcc would otherwise load it again for each, and loads are
// what these loops run out of.
INLINE vec vec_held(vec a) {
#ifdef SIMD_REGISTER_CLASS
    __asm__("" : "+" SIMD_REGISTER_CLASS(a.lo), "+" SIMD_REGISTER_CLASS(a.hi));
#endif
    return a;
}

// In what follows, 0 < n <= VEC_LANES, and is a constant in the hot loops.

// Sets to 0 the lanes from n on.
INLINE vec vec_first(vec a, int n) {
    return n == VEC_LANES ? a : (vec){reg_first(a.lo, n), reg_first(a.hi, n - REG_LANES)};
}

INLINE vec vec_load(normkit_dtype type, const void *from, int n) {
    return n == VEC_LANES ? vec_load_all(type, from) : vec_load_first(type, from, n);
}

INLINE void vec_store(normkit_dtype type, void *to, vec a, int n) {
    if (n == VEC_LANES)
        vec_store_all(type, to, a, false);
    else
        vec_store_first(type, to, a, n);
}

#endif
