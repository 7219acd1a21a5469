// The four number formats, written from their definitions and not as the kernels do it.
#ifndef FORMATS_H
#define FORMATS_H

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "normkit.h"

struct format {
    const char *name;
    int bytes, precision, least_exponent; // the exponent of the smallest normal number
};

// The other types pass for integers here, and those of one byte for unsigned ones.
static inline struct format format_of(normkit_dtype type) {
    if (type > NORMKIT_F64)
        return (struct format){"integer", type == NORMKIT_I64 ? 8 : type == NORMKIT_I32 ? 4 : 1};
    return type == NORMKIT_F64   ? (struct format){"f64", 8, 53, -1022}
           : type == NORMKIT_F32 ? (struct format){"f32", 4, 24, -126}
           : type == NORMKIT_F16 ? (struct format){"f16", 2, 11, -14}
                                 : (struct format){"bf16", 2, 8, -126};
}

// These two are ilogb and ldexp for normal doubles, in a fraction of the time.
static inline int exponent_of(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (int)(bits >> 52 & 0x7ff) - 1023;
}

static inline double power_of_two(int exponent) {
    const uint64_t bits = (uint64_t)(exponent + 1023) << 52;
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// The distance between neighbouring numbers near `value`.
static inline double spacing_at(normkit_dtype type, double value) {
    const struct format format = format_of(type);
    const int exponent = isfinite(value) ? exponent_of(value) : format.least_exponent;
    return power_of_two(exponent > format.least_exponent ? exponent : format.least_exponent) *
           power_of_two(1 - format.precision);
}

static inline double round_to(normkit_dtype type, double value) {
    if (type == NORMKIT_F64 || type == NORMKIT_F32)
        return type == NORMKIT_F64 ? value : (float)value;
    const double spacing = spacing_at(type, value), rounded = rint(value / spacing) * spacing;
    return fabs(rounded) >= power_of_two(2 - format_of(type).least_exponent)
               ? copysign(INFINITY, value)
               : rounded;
}

// On Apple's arm64 and with Microsoft's headers, a long double is a double. That has the digits and
// the range to judge f32 arithmetic, but not f64, which is then held only to equal bits.
static inline bool can_judge(normkit_dtype arithmetic) {
    return arithmetic != NORMKIT_F64 || LDBL_MANT_DIG > DBL_MANT_DIG;
}

// NaN payloads aside.
static inline bool same_bits(double a, double b) {
    return isnan(a) ? isnan(b) : a == b && !signbit(a) == !signbit(b);
}

static inline double decode(normkit_dtype type, const void *from) {
    union {
        double f64;
        float f32;
        uint16_t half;
        uint8_t byte;
        int32_t i32;
        int64_t i64;
    } stored = {0};
    const struct format format = format_of(type);
    memcpy(&stored, from, (size_t)format.bytes);
    if (type > NORMKIT_F64)
        return format.bytes == 8   ? (double)stored.i64
               : format.bytes == 4 ? stored.i32
                                   : stored.byte;
    if (format.bytes > 2)
        return format.bytes == 8 ? stored.f64 : stored.f32;
    const int one = 1 << (format.precision - 1);
    const int exponent = (stored.half & 0x7fff) / one, fraction = stored.half % one;
    double magnitude = fraction ? NAN : INFINITY;
    if (exponent != 0x7fff / one)
        magnitude = (exponent ? (one + fraction) * power_of_two(exponent - 1) : fraction) *
                    spacing_at(type, 0);
    return stored.half & 0x8000 ? -magnitude : magnitude;
}

static inline void encode(normkit_dtype type, void *to, double value) {
    const struct format format = format_of(type);
    const float f32 = (float)value;
    if (type > NORMKIT_F64) { // on a little-endian machine
        memcpy(to, &(int64_t){fabs(value) < 0x1p63 ? (int64_t)value : 0}, (size_t)format.bytes);
        return;
    }
    if (format.bytes > 2) {
        memcpy(to, format.bytes == 8 ? (const void *)&value : &f32, (size_t)format.bytes);
        return;
    }
    const int one = 1 << (format.precision - 1);
    const double magnitude = fabs(round_to(type, value)), spacing = spacing_at(type, magnitude);
    int bits = isnan(value) ? 0x7fff : 0x7fff / one * one;
    if (isfinite(magnitude))
        bits = exponent_of(spacing / spacing_at(type, 0)) * one + (int)(magnitude / spacing);
    memcpy(to, &(uint16_t){(uint16_t)(signbit(value) ? bits | 0x8000 : bits)}, 2);
}

// ---- Quantized types ----

static inline double largest_code(normkit_dtype type) {
    return type == NORMKIT_I8 ? 127 : type == NORMKIT_E4M3 ? 448 : 57344;
}

static inline double value_of_code(normkit_dtype type, int code) {
    if (type == NORMKIT_I8)
        return code < 128 ? code : code - 256;
    const int one = type == NORMKIT_E4M3 ? 8 : 4, bias = type == NORMKIT_E4M3 ? 7 : 15;
    const int exponent = code % 128 / one, fraction = code % one;
    const double magnitude =
        ldexp((exponent > 0) + (double)fraction / one, (exponent ? exponent : 1) - bias);
    return magnitude > largest_code(type) ? NAN : code < 128 ? magnitude : -magnitude;
}

#endif
