// From f32 values to 8-bit codes and their scales. The formulas have no branch, so that a loop over
// them vectorizes.
#ifndef NORMKIT_QUANTIZE_H
#define NORMKIT_QUANTIZE_H

#include <float.h>
#include <math.h>
#include <string.h>

#include "dtype.h"

EVERYWHERE int32_t bits_of_float(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

EVERYWHERE float float_of_bits(int32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// As integers, magnitudes keep their order, and a NaN is larger than all.
EVERYWHERE int32_t magnitude_of(float value) { return bits_of_float(value) & INT32_MAX; }

EVERYWHERE float largest_of(normkit_dtype type) {
    return type == NORMKIT_I8 ? 127.0F : type == NORMKIT_E4M3 ? 448.0F : 57344.0F;
}

// It is never subnormal, since its reciprocal would overflow.
EVERYWHERE float scale_for(int32_t magnitude, float largest) {
    const int32_t scale = magnitude_of(float_of_bits(magnitude) / largest);
    const int32_t least_scale = bits_of_float(FLT_MIN) & -(magnitude != 0);
    return float_of_bits(scale > least_scale ? scale : least_scale);
}

// What the values are multiplied by. A given scale may be subnormal, and 0 times infinity is NaN.
EVERYWHERE float multiplier_for(float scale) {
    return scale == 0 ? 0 : 1 / (fabsf(scale) < FLT_MIN ? copysignf(FLT_MIN, scale) : scale);
}

#define INFINITY_BITS 0x7f800000

// Adding 1.5 * 2^23 rounds a value, and leaves it in the lowest bits. A NaN gives 0.
EVERYWHERE int32_t integer_code(float value, bool saturates) {
    const int32_t zero = bits_of_float(0x1.8p23F), code = bits_of_float(value + 0x1.8p23F);
    const int32_t above = code > zero - 128 ? code : zero - 128;
    const int32_t is_number = -(value == value); // NOLINT(misc-redundant-expression)
    return saturates ? (above < zero + 127 ? above : zero + 127) & is_number : code;
}

// The same addition, of a power of two whose last digit is worth as much as the code's, rounds the
// magnitude and counts its steps.
EVERYWHERE int32_t float_code(float value, normkit_dtype type, bool saturates) {
    const int digits = type == NORMKIT_E4M3 ? 3 : 2, dropped = FLT_MANT_DIG - 1 - digits;
    const int32_t least_normal = bits_of_float(type == NORMKIT_E4M3 ? 0x1p-6F : 0x1p-14F);
    const int32_t given = magnitude_of(value), largest = bits_of_float(largest_of(type));
    const int32_t magnitude = saturates && given > largest ? largest : given;
    const int32_t power = (magnitude > least_normal ? magnitude : least_normal) & INFINITY_BITS;
    // Its lowest bits take away what the type's exponents are smaller by.
    const int32_t rounder =
        power + (dropped << (FLT_MANT_DIG - 1)) + (-(least_normal >> dropped) & 0xff);
    const int32_t code =
        bits_of_float(float_of_bits(magnitude) + float_of_bits(rounder)) + (power >> dropped);
    const int32_t sign = (int32_t)((uint32_t)(bits_of_float(value) ^ given) >> 24);
    return saturates && given > INFINITY_BITS ? 0x7f : code | sign;
}

// The code is the lowest byte. Unless it `saturates`, the value must lie within the type's range.
EVERYWHERE int32_t code_of(float value, normkit_dtype type, bool saturates) {
    return type == NORMKIT_I8 ? integer_code(value, saturates) : float_code(value, type, saturates);
}

#endif
