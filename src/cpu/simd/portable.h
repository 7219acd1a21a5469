// For any other machine, in the vector types that gcc and clang have everywhere. vec.h describes
// the names.
#include "platform/vector_fma.h"

// Beside a better instruction set, few programs run these loops, so most are kept small.
#if !(WITH_AVX2 || WITH_NEON) || (STORES_F32 && !defined(NORMKIT_MINIMAL))
#define SIMD_SPECIALIZES USUAL_FORMS
#else
#define SIMD_SPECIALIZES NO_FORMS
#endif
#define SIMD_REGISTER_BYTES 16

#define VECTOR_OF(type) type __attribute__((vector_size(REG_LANES * sizeof(type))))
typedef VECTOR_OF(real) reg;
typedef VECTOR_OF(real_bits) reg_bits;

typedef struct {
    reg lo, hi;
} vec;

#define RETURN_LANES(expression)                                                                   \
    reg result;                                                                                    \
    UNROLLED_FOR (int i = 0; i < REG_LANES; i++)                                                   \
        result[i] = (expression);                                                                  \
    return result

INLINE reg reg_splat(real a) { return a - (reg){0}; }
INLINE reg reg_add(reg a, reg b) { return a + b; }
INLINE reg reg_sub(reg a, reg b) { return a - b; }
INLINE reg reg_mul(reg a, reg b) { return a * b; }
INLINE reg reg_div(reg a, reg b) { return a / b; }
INLINE reg reg_if_less(reg a, reg b, reg then, reg otherwise) {
    const reg_bits less = (reg_bits)(a < b);
    return (reg)((less & (reg_bits)then) | (~less & (reg_bits)otherwise));
}
INLINE reg reg_min(reg a, reg b) { return reg_if_less(a, b, a, b); }
INLINE reg reg_max(reg a, reg b) { return reg_if_less(b, a, a, b); }
INLINE reg reg_bits_to_exponent(reg a) { return (reg)((reg_bits)a << (SIMD_F64 ? 52 : 23)); }
INLINE void simd_fence(void) {}

INLINE reg reg_first(reg a, int n) { RETURN_LANES(i < n ? a[i] : 0); }
INLINE reg reg_blend(reg a, reg b, int n) { RETURN_LANES(i & n ? b[i] : a[i]); }
INLINE reg reg_cross(reg a, reg b, int n) { RETURN_LANES(i & n ? b[i ^ n] : a[i ^ n]); }

#if HAS_FMA
INLINE reg reg_fma(reg a, reg b, reg c) { RETURN_LANES(SCALAR(exact_fma)(a[i], b[i], c[i])); }
#elif SIMD_F64
static NOINLINE MAYBE_UNUSED reg reg_fma(reg a, reg b, reg c) { return emulate_fma_f64(a, b, c); }
#else
static NOINLINE MAYBE_UNUSED reg reg_fma(reg a, reg b, reg c) { return emulate_fma_f32(a, b, c); }
#endif

static NOINLINE MAYBE_UNUSED reg reg_where(const char *bytes, reg a, reg b) {
    RETURN_LANES(bytes[i] ? a[i] : b[i]);
}

INLINE vec vec_where(normkit_dtype type, const char *bytes, vec a, vec b) {
    return (vec){reg_where(bytes, a.lo, b.lo), reg_where(bytes + REG_LANES, a.hi, b.hi)};
}

INLINE void store_low_bytes(char *to, const int32_t *words) {
    for (int i = 0; i < SIMD_REGISTER_BYTES / 2; i++)
        to[i] = (char)words[i];
}

// element.h has the same conversions for one number, and tells how they work.
typedef uint16_t u16x4 __attribute__((vector_size(8)));

INLINE u32x4 choose(i32x4 truths, u32x4 then, u32x4 otherwise) {
    return ((u32x4)truths & then) | (~(u32x4)truths & otherwise);
}

INLINE u32x4 round_off_lanes(u32x4 bits, int count) {
    return (bits + ((UINT32_C(1) << (count - 1)) - 1) + (bits >> count & 1)) >> count;
}

INLINE reg widen_reg(normkit_dtype type, const char *from) {
    u16x4 narrow;
    memcpy(&narrow, from, sizeof narrow);
    const u32x4 halves = __builtin_convertvector(narrow, u32x4), moved = (halves & 0x7fff) << 13;
    if (type == NORMKIT_BF16)
        return (reg)(halves << 16);
    const u32x4 top = (u32x4)((halves & 0x7c00) == 0x7c00) & 0x7f800000;
    return (reg)((halves & 0x8000) << 16 | top | (u32x4)((f32x4)moved * 0x1p112F));
}

INLINE u32x4 narrow_reg(normkit_dtype type, reg a) {
    const u32x4 bits = (u32x4)a, magnitude = bits & 0x7fffffff;
    const i32x4 is_nan = (i32x4)magnitude > 0x7f800000;
    if (type == NORMKIT_BF16)
        return choose(is_nan, bits >> 16 | 0x40, round_off_lanes(bits, 16));
    const u32x4 finite =
        choose((f32x4)magnitude < 0x1p-14F, (u32x4)((f32x4)magnitude + 0.5F) & 0x7ff,
               round_off_lanes(magnitude - (UINT32_C(112) << 23), 13));
    return (bits >> 16 & 0x8000) |
           choose((f32x4)magnitude < 0x1p16F, finite, 0x7c00 | ((u32x4)is_nan & 0x200));
}

INLINE vec widen_halves(normkit_dtype type, const char *from) {
    return (vec){widen_reg(type, from), widen_reg(type, from + 8)};
}

INLINE void narrow_to_halves(normkit_dtype type, char *to, reg lo, reg hi) {
    const u16x4 halves[] = {__builtin_convertvector(narrow_reg(type, lo), u16x4),
                            __builtin_convertvector(narrow_reg(type, hi), u16x4)};
    memcpy(to, halves, sizeof halves);
}

INLINE vec vec_load_all(normkit_dtype type, const void *from) {
    vec all;
    if (!SIMD_F64 && (WITH_F16 || WITH_BF16) && type != REAL_TYPE)
        return widen_halves(type, from);
    return memcpy(&all, from, sizeof all), all;
}

INLINE void vec_store_all(normkit_dtype type, void *to, vec a, bool stream) {
    if (!SIMD_F64 && (WITH_F16 || WITH_BF16) && type != REAL_TYPE)
        narrow_to_halves(type, to, a.lo, a.hi);
    else
        memcpy(to, &a, sizeof a);
}

static NOINLINE MAYBE_UNUSED vec vec_load_first(normkit_dtype type, const void *from, int n) {
    char buffer[sizeof(vec)] = {0};
    memcpy(buffer, from, (size_t)(n * dtype_size(type)));
    return vec_load_all(type, buffer);
}

static NOINLINE MAYBE_UNUSED void vec_store_first(normkit_dtype type, void *to, vec a, int n) {
    char buffer[sizeof(vec)];
    vec_store_all(type, buffer, a, false);
    memcpy(to, buffer, (size_t)(n * dtype_size(type)));
}
