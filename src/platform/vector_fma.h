// fma for a register of lanes, on a CPU without the instruction. The method is that of Boldo and
// Melquiond, "Emulation of FMA and correctly rounded sums", 2008: a sum that was rounded to odd
// can be rounded again, to fewer bits, as if it were exact.
#ifndef NORMKIT_VECTOR_FMA_H
#define NORMKIT_VECTOR_FMA_H

#include "fma.h"

typedef float f32x4 __attribute__((vector_size(16)));
typedef double f64x2 __attribute__((vector_size(16)));
typedef double f64x4 __attribute__((vector_size(32)));
typedef int32_t i32x4 __attribute__((vector_size(16)));
typedef uint32_t u32x4 __attribute__((vector_size(16)));
typedef uint64_t u64x2 __attribute__((vector_size(16)));
typedef uint64_t u64x4 __attribute__((vector_size(32)));

// Of a comparison's result.
INLINE bool any_lane(i32x4 truths) {
#ifdef __SSE__
    return __builtin_ia32_movmskps((f32x4)truths);
#else
    return ((u64x2)truths)[0] | ((u64x2)truths)[1];
#endif
}

INLINE f64x2 magnitudes(f64x2 a) { return (f64x2)((u64x2)a & INT64_MAX); }

// A number as the sum of two.
struct unrounded {
    f64x2 high, low;
};

INLINE struct unrounded two_sum(f64x2 a, f64x2 b) {
    const f64x2 sum = a + b, b_part = sum - a;
    return (struct unrounded){sum, (a - (sum - b_part)) + (b - b_part)};
}

// An inexact sum becomes whichever of its two neighbours has the last bit set.
INLINE f64x2 add_to_odd(f64x2 a, f64x2 b) {
    const struct unrounded sum = two_sum(a, b);
    const u64x2 inexact = (u64x2)(magnitudes(sum.low) > 0); // and not NaN
    const u64x2 overshot = (((u64x2)sum.high ^ (u64x2)sum.low) & inexact) >> 63;
    return (f64x2)(((u64x2)sum.high - overshot) | inexact >> 63);
}

// ---- f32 ----

// The product of two floats is exact in a double, so the sum is all that is rounded twice. That
// only matters if it comes to lie halfway between two floats.
static NOINLINE MAYBE_UNUSED f32x4 fma_at_ties(f32x4 a, f32x4 b, f32x4 c) {
    const f64x2 low = add_to_odd((f64x2){a[0], a[1]} * (f64x2){b[0], b[1]}, (f64x2){c[0], c[1]});
    const f64x2 high = add_to_odd((f64x2){a[2], a[3]} * (f64x2){b[2], b[3]}, (f64x2){c[2], c[3]});
    return (f32x4){(float)low[0], (float)low[1], (float)high[0], (float)high[1]};
}

INLINE f32x4 emulate_fma_f32(f32x4 a, f32x4 b, f32x4 c) {
    const f64x4 sum = __builtin_convertvector(a, f64x4) * __builtin_convertvector(b, f64x4) +
                      __builtin_convertvector(c, f64x4);
    const f32x4 result = __builtin_convertvector(sum, f32x4);
    const i32x4 is_halfway = __builtin_convertvector((u64x4)sum, u32x4) << 3 == 0x80000000;
    // From the least subnormal to the least normal number, where halfway is at another bit.
    const i32x4 is_tiny = (i32x4)(0x80000000 - ((u32x4)result << 1)) >= 0x7f000000;
    return UNLIKELY(any_lane(is_halfway | is_tiny)) ? fma_at_ties(a, b, c) : result;
}

// ---- f64 ----

// Into two numbers of 26 bits, whose products are exact.
INLINE struct unrounded split(f64x2 a) {
    const f64x2 spread = a * (0x1p27 + 1), high = spread - (spread - a);
    return (struct unrounded){high, a - high};
}

// Its sum rounds as a * b + c does, unless a step overflows, or the product's low part underflows.
INLINE struct unrounded unrounded_fma(f64x2 a, f64x2 b, f64x2 c) {
    const struct unrounded x = split(a), y = split(b);
    const f64x2 product = a * b;
    const f64x2 lost = x.high * y.high - product + x.high * y.low + x.low * y.high + x.low * y.low;
    const struct unrounded sum = two_sum(c, product);
    return (struct unrounded){sum.high, add_to_odd(sum.low, lost)};
}

// For any operands: it scales them until the product is near 1. It takes no vectors, since files
// for different instruction sets may pass those differently.
double normkit_fma_by_scaling(double a, double b, double c);

INLINE f64x2 emulate_fma_f64(f64x2 a, f64x2 b, f64x2 c) {
    const struct unrounded sum = unrounded_fma(a, b, c);
    // Adding -0 keeps the sign of a zero. An overflow on the way ends as an infinity or a NaN.
    const f64x2 result = sum.high - (0 - sum.low);
    const i32x4 is_tiny = (i32x4)(magnitudes(a * b) < 0x1p-900) & (i32x4)(a != 0) & (i32x4)(b != 0);
    if (UNLIKELY(any_lane(is_tiny | (i32x4)(result * 0 != 0))))
        return (f64x2){normkit_fma_by_scaling(a[0], b[0], c[0]),
                       normkit_fma_by_scaling(a[1], b[1], c[1])};
    return result;
}

#endif
