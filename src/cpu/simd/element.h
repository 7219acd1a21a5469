// Loads and stores one element of any type, at any alignment, rounding as the vector code does.
#ifndef NORMKIT_ELEMENT_H
#define NORMKIT_ELEMENT_H

#include <math.h>

union f32_bits {
    float value;
    uint32_t bits;
};

INLINE float f32_from_bits(uint32_t bits) { return (union f32_bits){.bits = bits}.value; }
INLINE uint32_t f32_to_bits(float value) { return (union f32_bits){.value = value}.bits; }

INLINE float f16_widen(uint32_t half) {
    const uint32_t moved = (half & 0x7fff) << 13;
    // Multiplying corrects the exponent's bias, for subnormals too.
    const uint32_t magnitude = (half & 0x7c00) == 0x7c00
                                   ? moved | 0x7f800000
                                   : f32_to_bits(f32_from_bits(moved) * 0x1p112F);
    return f32_from_bits((half & 0x8000) << 16 | magnitude);
}

// Drops the low `count` bits, rounding to nearest even.
INLINE uint32_t round_off(uint32_t bits, int count) {
    return (bits + (UINT32_C(1) << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

INLINE uint16_t f16_narrow(float value) {
    const uint32_t sign = f32_to_bits(value) >> 16 & 0x8000;
    const uint32_t magnitude = f32_to_bits(value) & 0x7fffffff;
    if (magnitude >= f32_to_bits(0x1p16F))
        return (uint16_t)(sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00));
    // Next to 0.5, f32 has the spacing of f16's subnormals, so the addition does the rounding.
    if (magnitude < f32_to_bits(0x1p-14F))
        return (uint16_t)(sign | (f32_to_bits(f32_from_bits(magnitude) + 0.5F) & 0x7ff));
    return (uint16_t)(sign | round_off(magnitude - (UINT32_C(112) << 23), 13));
}

INLINE uint16_t bf16_narrow(float value) {
    const uint32_t bits = f32_to_bits(value);
    return (uint16_t)((bits & 0x7fffffff) > 0x7f800000 ? bits >> 16 | 0x40 : round_off(bits, 16));
}

// Rounding to odd on the way through f32 keeps a second rounding, to 16 bits, correct.
INLINE float f32_round_to_odd(real value) {
    const float nearest = (float)value;
    if (!SIMD_F64)
        return nearest;
    const uint32_t overshot = fabs((double)nearest) > fabs((double)value);
    return f32_from_bits((f32_to_bits(nearest) - overshot) | (nearest != value));
}

// In a loop, `type` must be a constant. gcc 12 would otherwise load the widest type, and choose
// later.
INLINE real element_load(normkit_dtype type, const char *from) {
    double f64;
    float f32;
    uint16_t half;
    if (type == NORMKIT_F64)
        return memcpy(&f64, from, sizeof f64), (real)f64;
    if (type == NORMKIT_F32)
        return memcpy(&f32, from, sizeof f32), (real)f32;
    memcpy(&half, from, sizeof half);
    return type == NORMKIT_F16 ? f16_widen(half) : f32_from_bits((uint32_t)half << 16);
}

INLINE void element_store(normkit_dtype type, char *to, real value) {
    const double f64 = value;
    const float f32 = (float)value;
    if (type == NORMKIT_F64)
        memcpy(to, &f64, sizeof f64);
    else if (type == NORMKIT_F32)
        memcpy(to, &f32, sizeof f32);
    else
        memcpy(to,
               &(uint16_t){type == NORMKIT_F16 ? f16_narrow(f32_round_to_odd(value))
                                               : bf16_narrow(f32_round_to_odd(value))},
               2);
}

#endif
