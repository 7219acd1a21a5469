// The vector type that kernels are written in: two registers of `real` lanes, so that 16-bit data
// fills one register.
//
// The build names an instruction set's header in SIMD_HEADER, and sets SIMD_F64 to choose `real`.
// That header defines SIMD_REGISTER_BYTES, the types `reg` and `vec`, and:
//
//     reg_splat, reg_add, reg_sub, reg_mul, reg_div, reg_fma    exactly rounded, lane by lane
//     reg_min, reg_max (a, b)           b if they are equal or unordered
//     reg_if_less (a, b, then, otherwise)
//     reg_bits_to_exponent (a)          shifts the lowest bits up to the exponent field
//     reg_evens, reg_odds (a, b)        every other lane of a, then of b
//     reg_add_neighbours (a, b)         the sum of those two
//     reg_first (a, n)                  lanes from n on set to 0; n may be out of range
//     vec_load_all, vec_store_all       convert from and to storage, rounding to nearest even
//     vec_load_first, vec_store_first   touch only n < VEC_LANES elements; other lanes load as 0
//     simd_fence                        orders streaming stores before what follows
//
// f32 lanes load and store f32, f16 and bf16; f64 lanes only f64.
#ifndef NORMKIT_VEC_H
#define NORMKIT_VEC_H

#include <string.h>

#include "plan.h"

#ifdef __FAST_MATH__
#error "normkit's accuracy and equal bits need IEEE arithmetic: compile it without -ffast-math"
#endif

#if SIMD_F64
typedef double real;
#define SCALAR(function) function
#define REAL_TYPE NORMKIT_F64
#else
typedef float real;
#define SCALAR(function) function##f
#define REAL_TYPE NORMKIT_F32
#endif

// Forced inlining turns constant arguments into specialized loops. Builds that have no speed
// target set SIMD_UNSPECIALIZED and compile much sooner.
#ifdef SIMD_UNSPECIALIZED
#define INLINE static inline
#else
#define INLINE static inline __attribute__((always_inline))
#endif

#define REG_LANES ((int)(SIMD_REGISTER_BYTES / sizeof(real)))
#define VEC_LANES (2 * REG_LANES)

// bf16 with its even elements in `lo` and its odd ones in `hi`, which takes fewer shuffles to load
// and store. A header that offers it defines SIMD_PAIRS, vec_to_pairs and vec_from_pairs,
// and adds up a vector's lanes by itself: vec_start_total leaves a register, and reg_finish_totals
// turns REG_LANES of those into a lane each.
#define BF16_PAIRS ((normkit_dtype)-NORMKIT_BF16)

#include SIMD_HEADER

#ifndef SIMD_PAIRS
#define SIMD_PAIRS 0
INLINE vec vec_to_pairs(vec a) { __builtin_unreachable(); }
INLINE vec vec_from_pairs(vec a) { __builtin_unreachable(); }
INLINE reg vec_start_total(vec a, bool paired) { __builtin_unreachable(); }
INLINE reg reg_finish_totals(const reg *regs, bool paired) { __builtin_unreachable(); }
#endif

INLINE bool is_paired(normkit_dtype type) { return SIMD_PAIRS && type == BF16_PAIRS; }

// For kernels that seldom load factors for each lane, since those must be put in the same order.
INLINE normkit_dtype in_any_order(normkit_dtype type) {
    return SIMD_PAIRS && type == NORMKIT_BF16 ? BF16_PAIRS : type;
}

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

// In what follows, 0 < n <= VEC_LANES, and is a constant in the hot loops.

// Sets to 0 the lanes past the first n elements of a type.
INLINE vec vec_first(normkit_dtype type, vec a, int n) {
    return n == VEC_LANES    ? a
           : is_paired(type) ? (vec){reg_first(a.lo, (n + 1) / 2), reg_first(a.hi, n / 2)}
                             : (vec){reg_first(a.lo, n), reg_first(a.hi, n - REG_LANES)};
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
