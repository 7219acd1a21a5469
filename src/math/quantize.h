// From f32 values to 8-bit codes and their scales. The formulas have no branch, so that a loop over
// them vectorizes.
#ifndef NORMKIT_QUANTIZE_H
#define NORMKIT_QUANTIZE_H

#include <float.h>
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
    return type == NORMKIT_I8 ? 127 : type == NORMKIT_E4M3 ? 448 : 57344;
}

// It is never subnormal, since its reciprocal would overflow.
EVERYWHERE float scale_for(int32_t magnitude, normkit_dtype type) {
    const float scale = float_of_bits(magnitude) / largest_of(type);
    return magnitude != 0 && scale < FLT_MIN ? FLT_MIN : scale;
}

// What the values are multiplied by.
EVERYWHERE float multiplier_for(float scale) { return scale == 0 ? 0 : 1 / scale; }

// Adding 1.5 * 2^23 rounds a value, and leaves it in the lowest bits. A NaN gives 0.
EVERYWHERE int32_t integer_code(float value) {
    value = value == value ? value : 0; // NOLINT(misc-redundant-expression)
    value = value < -128 ? -128 : value;
    return bits_of_float((value > 127 ? 127 : value) + 0x1.8p23F);
}

// The same addition, of a power of two whose last digit is worth as much as the code's, rounds the
// magnitude and counts its steps.
EVERYWHERE int32_t float_code(float value, normkit_dtype type) {
    const int digits = type == NORMKIT_E4M3 ? 3 : 2, dropped = FLT_MANT_DIG - 1 - digits;
    const int32_t least_normal = bits_of_float(type == NORMKIT_E4M3 ? 0x1p-6F : 0x1p-14F);
    const int32_t largest = bits_of_float(largest_of(type)), infinity = 0x7f800000;
    const int32_t given = magnitude_of(value), magnitude = given < largest ? given : largest;
    const int32_t power = (magnitude > least_normal ? magnitude : least_normal) & infinity;
    const int32_t rounder = power + (dropped << (FLT_MANT_DIG - 1));
    const int32_t steps =
        bits_of_float(float_of_bits(magnitude) + float_of_bits(rounder)) - rounder;
    const int32_t sign = (int32_t)((uint32_t)bits_of_float(value) >> 24 & 0x80);
    return given > infinity ? 0x7f : (steps + ((power - least_normal) >> dropped)) | sign;
}

// The code is the lowest byte.
EVERYWHERE int32_t code_of(float value, normkit_dtype type) {
    return type == NORMKIT_I8 ? integer_code(value) : float_code(value, type);
}

#endif
