// Activations and their derivatives, from exactly rounded operations alone, so that every
// instruction set gives the same bits.
#ifndef NORMKIT_ACTIVATION_H
#define NORMKIT_ACTIVATION_H

#include "lanes.h"

// exp(-z) = 2^k * exp(-r), with z = r - k * ln 2, and exp(-r) = 1 + r * polynomial(r) to 1.6u.
// Adding ROUNDER leaves 2^k's exponent field in a number's lowest bits.
// Beyond -SATURATED and SATURATED, the sigmoid is 0 or 1 to far less than u. At OVERFLOWING, 2^k is
// infinite.
#if SIMD_F64
#define ROUNDER (0x1.8p52 + 1023)
#define SATURATED 600.0
#define OVERFLOWING (-709.8)
static const real EXP_POLYNOMIAL[] = {-0x1.af4ddd84882fep-26,
                                      0x1.28a2c0a7209fbp-22,
                                      -0x1.71de02375656cp-19,
                                      0x1.a019a66a75dd4p-16,
                                      -0x1.a01a01abe62ddp-13,
                                      0x1.6c16c17f43a58p-10,
                                      -0x1.11111111100dfp-7,
                                      0x1.55555555520afp-5,
                                      -0x1.5555555555557p-3,
                                      0x1.0000000000005p-1,
                                      -1};
#else
#define ROUNDER (0x1.8p23F + 127)
#define SATURATED 60.0F
#define OVERFLOWING (-88.8F)
static const real EXP_POLYNOMIAL[] = {-0x1.0fa788p-7F, 0x1.573b52p-5F, -0x1.555a7p-3F,
                                      0x1.fffdc2p-2F, -0x1.fffff6p-1F};
#endif

// For z in [OVERFLOWING, SATURATED]. One part of ln 2 is enough: what it lacks counts for less than
// the rounding of z.
INLINE vec exp_of_negative(vec z) {
    const vec rounded = vec_fma(z, vec_splat((real)-0x1.71547652b82fep0), vec_splat(ROUNDER));
    const vec k = vec_sub(rounded, vec_splat(ROUNDER));
    const vec r = vec_fma(k, vec_splat((real)0x1.62e42fefa39efp-1), z);
    vec sum = vec_splat(EXP_POLYNOMIAL[0]);
    UNROLLED_FOR (size_t i = 1; i < sizeof EXP_POLYNOMIAL / sizeof(real); i++)
        sum = vec_fma(sum, r, vec_splat(EXP_POLYNOMIAL[i]));
    return vec_mul(vec_fma(sum, r, vec_splat(1)), vec_bits_to_exponent(rounded));
}

INLINE vec clamp_lanes(vec z, real low, real high) {
    return vec_min(vec_splat(high), vec_max(vec_splat(low), z));
}

INLINE vec silu(vec z) {
    return vec_div(z,
                   vec_add(vec_splat(1), exp_of_negative(clamp_lanes(z, OVERFLOWING, SATURATED))));
}

INLINE vec silu_gradient(vec z, vec dy) {
    const vec one = vec_splat(1);
    z = clamp_lanes(z, -SATURATED, SATURATED);
    const vec odds = exp_of_negative(z), sigmoid = vec_div(one, vec_add(one, odds));
    // odds * sigmoid is 1 - sigmoid, without the cancellation.
    return vec_mul(dy, vec_mul(sigmoid, vec_fma(vec_mul(z, odds), sigmoid, one)));
}

// `type` is STORAGE, or its pairs.
INLINE vec add_shortcut(const struct tile *tile, normkit_dtype type, vec z, int64_t row,
                        int64_t column, int n) {
    if (!tile->shortcut.data)
        return z;
    const char *from = address(tile->shortcut, row, column);
    prefetch(L2, from, tile->shortcut.ahead);
    return vec_add(z, vec_load(type, from, n));
}

INLINE vec activate(unsigned form, const struct formula *formula, vec z) {
    const vec zero = vec_splat(0);
    if (form & SMOOTH)
        return silu(z);
    return formula->leaks
               ? vec_if_less(zero, z, z, vec_mul(z, vec_splat((real)formula->negative_slope)))
               : vec_max(zero, z);
}

// The gradient of the activation's input z, from that of its output.
INLINE vec pass_gradient(unsigned form, const struct formula *formula, vec z, vec dy) {
    const vec zero = vec_splat(0);
    if (form & SMOOTH)
        return silu_gradient(z, dy);
    return formula->leaks
               ? vec_if_less(zero, z, dy, vec_mul(dy, vec_splat((real)formula->negative_slope)))
               : vec_if_less(zero, z, dy, zero);
}

#endif
