// Plain C, for any other machine. vec.h describes the names.
#include <tgmath.h>

#include "element.h"

// Written lane by lane, specialized loops would take minutes to compile.
#define SIMD_SPECIALIZES 0
#undef INLINE
#define INLINE static inline

#define SIMD_REGISTER_BYTES 16

typedef struct {
    real at[REG_LANES];
} reg;

typedef struct {
    reg lo, hi;
} vec;

#define RETURN_LANES(expression)                                                                   \
    reg result;                                                                                    \
    for (int i = 0; i < REG_LANES; i++)                                                            \
        result.at[i] = (expression);                                                               \
    return result

INLINE reg reg_splat(real a) { RETURN_LANES(a); }
INLINE reg reg_add(reg a, reg b) { RETURN_LANES(a.at[i] + b.at[i]); }
INLINE reg reg_sub(reg a, reg b) { RETURN_LANES(a.at[i] - b.at[i]); }
INLINE reg reg_mul(reg a, reg b) { RETURN_LANES(a.at[i] * b.at[i]); }
INLINE reg reg_fma(reg a, reg b, reg c) { RETURN_LANES(fma(a.at[i], b.at[i], c.at[i])); }
INLINE reg reg_first(reg a, int n) { RETURN_LANES(i < n ? a.at[i] : 0); }
INLINE reg reg_div(reg a, reg b) { RETURN_LANES(a.at[i] / b.at[i]); }
INLINE reg reg_if_less(reg a, reg b, reg then, reg otherwise) {
    RETURN_LANES(a.at[i] < b.at[i] ? then.at[i] : otherwise.at[i]);
}
INLINE reg reg_min(reg a, reg b) { return reg_if_less(a, b, a, b); }
INLINE reg reg_max(reg a, reg b) { return reg_if_less(b, a, a, b); }
INLINE void simd_fence(void) {}

INLINE real bits_to_exponent(real a) {
    union {
        double value;
        uint64_t bits;
    } f64 = {a};
    f64.bits <<= 52;
    return SIMD_F64 ? (real)f64.value : f32_from_bits(f32_to_bits((float)a) << 23);
}
INLINE reg reg_bits_to_exponent(reg a) { RETURN_LANES(bits_to_exponent(a.at[i])); }

INLINE real lane_of(reg a, reg b, int i) { return i < REG_LANES ? a.at[i] : b.at[i - REG_LANES]; }
INLINE reg reg_blend(reg a, reg b, int n) { RETURN_LANES(i & n ? b.at[i] : a.at[i]); }
INLINE reg reg_cross(reg a, reg b, int n) { RETURN_LANES(i & n ? b.at[i ^ n] : a.at[i ^ n]); }

INLINE reg load_lanes(normkit_dtype type, const char *from) {
    if (type == REAL_TYPE) {
        RETURN_LANES(element_load(REAL_TYPE, from + i * (int)sizeof(real)));
    }
    if (type == NORMKIT_F16) {
        RETURN_LANES(element_load(NORMKIT_F16, from + i * 2));
    }
    RETURN_LANES(element_load(NORMKIT_BF16, from + i * 2));
}

INLINE vec vec_load_all(normkit_dtype type, const void *from) {
    return (vec){load_lanes(type, from),
                 load_lanes(type, (const char *)from + REG_LANES * dtype_size(type))};
}

INLINE void vec_store_all(normkit_dtype type, void *to, vec a, bool stream) {
    for (int i = 0; i < VEC_LANES; i++)
        element_store(type, (char *)to + i * dtype_size(type), lane_of(a.lo, a.hi, i));
}

#include "unmasked.h"
