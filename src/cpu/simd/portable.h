// For any other machine, in the vector types that gcc and clang have everywhere. vec.h describes
// the names.
#include "platform/vector_fma.h"

// Few programs run these loops, so they are kept small.
#define SIMD_SPECIALIZES 0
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

INLINE vec widen_typed(normkit_dtype type, const char *from) {
    real lanes[VEC_LANES];
    vec all;
    VECTORIZED_FOR (int i = 0; i < VEC_LANES; i++)
        lanes[i] = element_load(type, from + i * 2);
    return memcpy(&all, lanes, sizeof all), all;
}

INLINE void narrow_typed(normkit_dtype type, char *to, vec a) {
    real lanes[VEC_LANES];
    memcpy(lanes, &a, sizeof a);
    VECTORIZED_FOR (int i = 0; i < VEC_LANES; i++)
        element_store(type, to + i * 2, lanes[i]);
}

static NOINLINE MAYBE_UNUSED vec widen_halves(normkit_dtype type, const char *from) {
    return type == NORMKIT_F16 ? widen_typed(NORMKIT_F16, from) : widen_typed(NORMKIT_BF16, from);
}

static NOINLINE MAYBE_UNUSED void narrow_to_halves(normkit_dtype type, char *to, vec a) {
    if (type == NORMKIT_F16)
        narrow_typed(NORMKIT_F16, to, a);
    else
        narrow_typed(NORMKIT_BF16, to, a);
}

INLINE vec vec_load_all(normkit_dtype type, const void *from) {
    vec all;
    if (!SIMD_F64 && type != REAL_TYPE)
        return widen_halves(type, from);
    return memcpy(&all, from, sizeof all), all;
}

INLINE void vec_store_all(normkit_dtype type, void *to, vec a, bool stream) {
    if (!SIMD_F64 && type != REAL_TYPE)
        narrow_to_halves(type, to, a);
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
