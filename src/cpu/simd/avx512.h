// AVX-512 F, BW, DQ and VL, and under SIMD_BF16 also BF16 and VBMI. vec.h describes the names.
#include <immintrin.h>

#define SIMD_REGISTER_CLASS "v" // to inline assembly
#define SIMD_REGISTER_BYTES 64

#if SIMD_F64
typedef __m512d reg;
typedef __mmask8 reg_mask;
#define OP(name) _mm512_##name##_pd
#define COMPARE _mm512_cmp_pd_mask
#define LANE_NUMBERS ((__v8di){0, 1, 2, 3, 4, 5, 6, 7})
#else
typedef __m512 reg;
typedef __mmask16 reg_mask;
#define OP(name) _mm512_##name##_ps
#define COMPARE _mm512_cmp_ps_mask
#define LANE_NUMBERS ((__v16si){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#endif

typedef struct {
    reg lo, hi;
} vec;

INLINE reg reg_splat(real a) { return OP(set1)(a); }
INLINE reg reg_add(reg a, reg b) { return OP(add)(a, b); }
INLINE reg reg_sub(reg a, reg b) { return OP(sub)(a, b); }
INLINE reg reg_mul(reg a, reg b) { return OP(mul)(a, b); }
INLINE reg reg_fma(reg a, reg b, reg c) { return OP(fmadd)(a, b, c); }
INLINE reg reg_blend(reg a, reg b, int n) {
    return OP(mask_blend)((reg_mask)(n == 1   ? 0xaaaa
                                     : n == 2 ? 0xcccc
                                     : n == 4 ? 0xf0f0
                                              : 0xff00),
                          a, b);
}
INLINE reg reg_cross(reg a, reg b, int n) {
    const __m512i from = (__m512i)((LANE_NUMBERS ^ n) + (((LANE_NUMBERS & n) != 0) & REG_LANES));
    return OP(permutex2var)(a, from, b);
}
INLINE reg reg_div(reg a, reg b) { return OP(div)(a, b); }
INLINE reg reg_min(reg a, reg b) { return OP(min)(a, b); }
INLINE reg reg_max(reg a, reg b) { return OP(max)(a, b); }
INLINE reg reg_if_less(reg a, reg b, reg then, reg otherwise) {
    return OP(mask_blend)(COMPARE(a, b, _CMP_LT_OQ), otherwise, then);
}
INLINE reg reg_bits_to_exponent(reg a) {
    return (reg)(SIMD_F64 ? _mm512_slli_epi64((__m512i)a, 52) : _mm512_slli_epi32((__m512i)a, 23));
}
INLINE void simd_fence(void) { _mm_sfence(); }

INLINE uint32_t first_bits(int n) { return n <= 0 ? 0 : (UINT32_C(1) << n) - 1; }
INLINE reg reg_first(reg a, int n) { return OP(maskz_mov)((reg_mask)first_bits(n), a); }

#if SIMD_F64
INLINE vec widen_halves(normkit_dtype type, __m512i halves) { __builtin_unreachable(); }
INLINE __m512i narrow_to_halves(normkit_dtype type, vec a) { __builtin_unreachable(); }
#else
// Indices for permuting 16-bit words: i * step + first, for each word i.
INLINE __m512i word_indices(short step, short first) {
    const __m512i i = _mm512_set_epi16(31, 30, 29, 28, 27, 26, 25, 24, 23, 22, 21, 20, 19, 18, 17,
                                       16, 15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    return _mm512_add_epi16(_mm512_mullo_epi16(i, _mm512_set1_epi16(step)),
                            _mm512_set1_epi16(first));
}

INLINE reg widen_bf16(__m512i halves, short first) {
#ifdef SIMD_BF16 // Intel permutes bytes in one step, and words in two
    const __m512i byte_pairs = word_indices(0x101, (short)(0x202 * first - 1));
    return (reg)_mm512_maskz_permutexvar_epi8(0xcccccccccccccccc, byte_pairs, halves);
#else
    const __m512i words = _mm512_srli_epi16(word_indices(1, (short)(2 * first)), 1);
    return (reg)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, words, halves);
#endif
}

INLINE vec widen_halves(normkit_dtype type, __m512i halves) {
    if (type == NORMKIT_F16)
        return (vec){_mm512_cvtph_ps(_mm512_castsi512_si256(halves)),
                     _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1))};
    return (vec){widen_bf16(halves, 0), widen_bf16(halves, REG_LANES)};
}

INLINE __m512i narrow_to_halves(normkit_dtype type, vec a) {
    if (type == NORMKIT_F16)
        return _mm512_inserti64x4(
            _mm512_castsi256_si512(_mm512_cvtps_ph(a.lo, _MM_FROUND_TO_NEAREST_INT)),
            _mm512_cvtps_ph(a.hi, _MM_FROUND_TO_NEAREST_INT), 1);

#ifdef SIMD_BF16
    // The instruction flushes subnormals, so a result with any zero is rounded again by hand.
    const __m512i quick = (__m512i)_mm512_cvtne2ps_pbh(a.hi, a.lo);
    if (__builtin_expect(_mm512_testn_epi16_mask(quick, _mm512_set1_epi16(INT16_MAX)) == 0, true))
        return quick;
#endif
    const __m512i lo = _mm512_castps_si512(a.lo), hi = _mm512_castps_si512(a.hi);
    const __m512i kept = _mm512_permutex2var_epi16(lo, word_indices(2, 1), hi);
    const __m512i dropped = _mm512_permutex2var_epi16(lo, word_indices(2, 0), hi);
    const __m512i one = _mm512_set1_epi16(1);
    const __m512i dropped_or_odd = _mm512_ternarylogic_epi32(dropped, kept, one, 0xf8);
    const __mmask32 up = _mm512_cmpgt_epu16_mask(dropped_or_odd, _mm512_set1_epi16(INT16_MIN));
    // Saturation stops the NaN 0x7fff from wrapping around, and the maximum does so for 0xffff.
    return _mm512_mask_max_epu16(kept, up, kept, _mm512_adds_epi16(kept, one));
}
#endif

INLINE reg reg_where(const char *bytes, reg a, reg b) {
    const __m128i lanes = _mm_loadu_si128((const void *)bytes);
    return OP(mask_blend)((reg_mask)_mm_test_epi8_mask(lanes, lanes), b, a);
}

INLINE vec vec_where(normkit_dtype type, const char *bytes, vec a, vec b) {
    return (vec){reg_where(bytes, a.lo, b.lo), reg_where(bytes + REG_LANES, a.hi, b.hi)};
}

INLINE void store_low_bytes(char *to, const int32_t *words) {
    _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8(_mm512_loadu_si512(words)));
    _mm_storeu_si128((void *)(to + 16), _mm512_cvtepi32_epi8(_mm512_loadu_si512(words + 16)));
}

INLINE vec vec_load_all(normkit_dtype type, const void *from) {
    if (type != REAL_TYPE)
        return widen_halves(type, _mm512_loadu_si512(from));
    return (vec){OP(loadu)(from), OP(loadu)((const char *)from + 64)};
}

INLINE vec vec_load_first(normkit_dtype type, const void *from, int n) {
    const uint32_t mask = first_bits(n);
    if (type != REAL_TYPE)
        return widen_halves(type, _mm512_maskz_loadu_epi16(mask, from));
    return (vec){OP(maskz_loadu)((reg_mask)mask, from),
                 OP(maskz_loadu)((reg_mask)(mask >> REG_LANES), (const char *)from + 64)};
}

INLINE void store_bits(void *to, __m512i bits, bool stream) {
    if (stream)
        _mm512_stream_si512(to, bits);
    else
        _mm512_storeu_si512(to, bits);
}

INLINE void vec_store_all(normkit_dtype type, void *to, vec a, bool stream) {
    if (type != REAL_TYPE) {
        store_bits(to, narrow_to_halves(type, a), stream);
    } else {
        store_bits(to, (__m512i)a.lo, stream);
        store_bits((char *)to + 64, (__m512i)a.hi, stream);
    }
}

INLINE void vec_store_first(normkit_dtype type, void *to, vec a, int n) {
    const uint32_t mask = first_bits(n);
    if (type != REAL_TYPE) {
        _mm512_mask_storeu_epi16(to, mask, narrow_to_halves(type, a));
    } else {
        OP(mask_storeu)(to, (reg_mask)mask, a.lo);
        OP(mask_storeu)((char *)to + 64, (reg_mask)(mask >> REG_LANES), a.hi);
    }
}
