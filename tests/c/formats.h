// The four number formats, written from their definitions and not as the kernels do it.
#ifndef FORMATS_H
#define FORMATS_H

#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "normkit.h"

struct format {
    const char *name;
    int bytes, precision, least_exponent; // the exponent of the smallest normal number
};

static inline struct format format_of(normkit_dtype type) {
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

// NaN payloads aside.
static inline bool same_bits(double a, double b) {
    return isnan(a) ? isnan(b) : a == b && !signbit(a) == !signbit(b);
}

static inline double decode(normkit_dtype type, const void *from) {
    union {
        double f64;
        float f32;
        uint16_t half;
    } stored = {0};
    const struct format format = format_of(type);
    memcpy(&stored, from, (size_t)format.bytes);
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

#endif
