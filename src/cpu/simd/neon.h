// AArch64 Advanced SIMD. vec.h describes the names.
#include <arm_neon.h>

#define SIMD_REGISTER_BYTES 16

#if SIMD_F64
typedef float64x2_t reg;
#define OP(name) name##_f64
#else
typedef float32x4_t reg;
#define OP(name) name##_f32
#endif

typedef struct {
    reg lo, hi;
} vec;

INLINE reg reg_splat(real a) { return OP(vdupq_n)(a); }
INLINE reg reg_add(reg a, reg b) { return OP(vaddq)(a, b); }
INLINE reg reg_sub(reg a, reg b) { return OP(vsubq)(a, b); }
INLINE reg reg_mul(reg a, reg b) { return OP(vmulq)(a, b); }
INLINE reg reg_fma(reg a, reg b, reg c) { return OP(vfmaq)(c, a, b); }
INLINE reg reg_blend(reg a, reg b, int n) {
    const uint32x4_t offsets = {0, 4, 8, 12};
    const uint32x4_t is_high = vtstq_u32(offsets, vdupq_n_u32((uint32_t)n * sizeof(real)));
    return (reg)vbslq_u32(is_high, (uint32x4_t)b, (uint32x4_t)a);
}
INLINE reg reg_cross(reg a, reg b, int n) {
    return n * sizeof(real) == 8 ? (reg)vextq_u64((uint64x2_t)a, (uint64x2_t)b, 1)
                                 : (reg)vrev64q_u32((uint32x4_t)reg_blend(b, a, n));
}
INLINE reg reg_div(reg a, reg b) { return OP(vdivq)(a, b); }
INLINE reg reg_if_less(reg a, reg b, reg then, reg otherwise) {
    return OP(vbslq)(OP(vcltq)(a, b), then, otherwise);
}
// The instructions of these names treat -0 otherwise.
INLINE reg reg_min(reg a, reg b) { return reg_if_less(a, b, a, b); }
INLINE reg reg_max(reg a, reg b) { return reg_if_less(b, a, a, b); }
INLINE reg reg_bits_to_exponent(reg a) {
    return SIMD_F64 ? (reg)vshlq_n_u64((uint64x2_t)a, 52) : (reg)vshlq_n_u32((uint32x4_t)a, 23);
}
INLINE void simd_fence(void) {}

INLINE vec vec_where(normkit_dtype type, const char *bytes, vec a, vec b) {
    const uint8x8_t given = vld1_u8((const uint8_t *)bytes);
    const int16x8_t halves = vmovl_s8((int8x8_t)vtst_u8(given, given));
    const int32x4_t words = vmovl_s16(vget_low_s16(halves));
    const uint32x4_t lo = SIMD_F64 ? (uint32x4_t)vmovl_s32(vget_low_s32(words)) : (uint32x4_t)words;
    const uint32x4_t hi =
        SIMD_F64 ? (uint32x4_t)vmovl_high_s32(words) : (uint32x4_t)vmovl_high_s16(halves);
    return (vec){(reg)vbslq_u32(lo, (uint32x4_t)a.lo, (uint32x4_t)b.lo),
                 (reg)vbslq_u32(hi, (uint32x4_t)a.hi, (uint32x4_t)b.hi)};
}

INLINE reg reg_first(reg a, int n) {
    const int32x4_t offsets = {0, 4, 8, 12};
    return (reg)vandq_u32((uint32x4_t)a, vcltq_s32(offsets, vdupq_n_s32(n * (int)sizeof(real))));
}

#if SIMD_F64
INLINE vec widen_halves(normkit_dtype type, uint16x8_t halves) { __builtin_unreachable(); }
INLINE uint16x8_t narrow_to_halves(normkit_dtype type, vec a) { __builtin_unreachable(); }
#else
INLINE vec widen_halves(normkit_dtype type, uint16x8_t halves) {
    if (type == NORMKIT_F16)
        return (vec){vcvt_f32_f16((float16x4_t)vget_low_u16(halves)),
                     vcvt_high_f32_f16((float16x8_t)halves)};
    return (vec){(reg)vshll_n_u16(vget_low_u16(halves), 16), (reg)vshll_high_n_u16(halves, 16)};
}

INLINE uint16x8_t narrow_to_halves(normkit_dtype type, vec a) {
    if (type == NORMKIT_F16)
        return (uint16x8_t)vcvt_high_f16_f32(vcvt_f16_f32(a.lo), a.hi);

    const uint16x8_t kept = vuzp2q_u16((uint16x8_t)a.lo, (uint16x8_t)a.hi);
    const uint16x8_t dropped = vuzp1q_u16((uint16x8_t)a.lo, (uint16x8_t)a.hi);
    // Lowering what is dropped by one when `kept` is even turns a tie into less than a half.
    const uint16x8_t up = vshrq_n_u16(vqsubq_u16(dropped, vbicq_u16(vdupq_n_u16(1), kept)), 15);
    // Saturation stops the NaN 0x7fff from wrapping around, and the maximum does so for 0xffff.
    return vmaxq_u16(kept, (uint16x8_t)vqaddq_s16((int16x8_t)kept, (int16x8_t)up));
}
#endif

INLINE vec vec_load_all(normkit_dtype type, const void *from) {
    const uint8_t *bytes = from;
    if (type != REAL_TYPE)
        return widen_halves(type, (uint16x8_t)vld1q_u8(bytes));
    return (vec){(reg)vld1q_u8(bytes), (reg)vld1q_u8(bytes + 16)};
}

// `stream` is not needed: Arm cores detect long runs of stores by themselves.
INLINE void vec_store_all(normkit_dtype type, void *to, vec a, bool stream) {
    uint8_t *bytes = to;
    if (type != REAL_TYPE) {
        vst1q_u8(bytes, (uint8x16_t)narrow_to_halves(type, a));
    } else {
        vst1q_u8(bytes, (uint8x16_t)a.lo);
        vst1q_u8(bytes + 16, (uint8x16_t)a.hi);
    }
}

// NEON has no masks. This copies an even size under 32 in pieces of fixed size, which need no call.
INLINE void copy_few(char *to, const char *from, int64_t size) {
    UNROLLED_FOR (int64_t piece = 16; piece >= 2; piece /= 2)
        if (size & piece) {
            memcpy(to, from, (size_t)piece);
            to += piece;
            from += piece;
        }
}

INLINE vec vec_load_first(normkit_dtype type, const void *from, int n) {
    char buffer[VEC_LANES * sizeof(double)] = {0};
    copy_few(buffer, from, n * dtype_size(type));
    return vec_load_all(type, buffer);
}

INLINE void vec_store_first(normkit_dtype type, void *to, vec a, int n) {
    char buffer[VEC_LANES * sizeof(double)] = {0};
    vec_store_all(type, buffer, a, false);
    copy_few(to, buffer, n * dtype_size(type));
}
