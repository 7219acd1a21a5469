// AVX2 with FMA and F16C. vec.h describes the names.
#include <immintrin.h>

#define SIMD_REGISTER_CLASS "v" // to inline assembly
#define SIMD_REGISTER_BYTES 32

#if SIMD_F64
typedef __m256d reg;
#define OP(name) _mm256_##name##_pd
#else
typedef __m256 reg;
#define OP(name) _mm256_##name##_ps
#endif

typedef struct {
    reg lo, hi;
} vec;

// Shuffles and packs work within 128-bit halves; this puts their four results in order.
INLINE __m256i order_quarters(__m256i a) { return _mm256_permute4x64_epi64(a, 0xd8); }

INLINE reg reg_splat(real a) { return OP(set1)(a); }
INLINE reg reg_add(reg a, reg b) { return OP(add)(a, b); }
INLINE reg reg_sub(reg a, reg b) { return OP(sub)(a, b); }
INLINE reg reg_mul(reg a, reg b) { return OP(mul)(a, b); }
INLINE reg reg_fma(reg a, reg b, reg c) { return OP(fmadd)(a, b, c); }
INLINE reg reg_div(reg a, reg b) { return OP(div)(a, b); }
INLINE reg reg_min(reg a, reg b) { return OP(min)(a, b); }
INLINE reg reg_max(reg a, reg b) { return OP(max)(a, b); }
INLINE reg reg_if_less(reg a, reg b, reg then, reg otherwise) {
    return OP(blendv)(otherwise, then, OP(cmp)(a, b, _CMP_LT_OQ));
}
INLINE reg reg_bits_to_exponent(reg a) {
    return (reg)(SIMD_F64 ? _mm256_slli_epi64((__m256i)a, 52) : _mm256_slli_epi32((__m256i)a, 23));
}
INLINE void simd_fence(void) { _mm_sfence(); }

INLINE reg reg_blend(reg a, reg b, int n) {
    const int bytes = n * (int)sizeof(real);
    return (reg)(bytes == 16  ? _mm256_blend_ps((__m256)a, (__m256)b, 0xf0)
                 : bytes == 8 ? _mm256_blend_ps((__m256)a, (__m256)b, 0xcc)
                              : _mm256_blend_ps((__m256)a, (__m256)b, 0xaa));
}

INLINE reg reg_cross(reg a, reg b, int n) {
    const int bytes = n * (int)sizeof(real);
    return bytes == 16  ? OP(permute2f128)(a, b, 0x21)
           : bytes == 8 ? (reg)_mm256_shuffle_pd((__m256d)a, (__m256d)b, 0x5)
                        : (reg)_mm256_permute_ps((__m256)reg_blend(b, a, n), 0xb1);
}

// Selects the 32-bit words that lie wholly within the first `bytes`.
INLINE __m256i first_words(int bytes) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(bytes),
                              _mm256_setr_epi32(3, 7, 11, 15, 19, 23, 27, 31));
}

INLINE reg reg_first(reg a, int n) {
    return (reg)_mm256_and_si256((__m256i)a, first_words(n * (int)sizeof(real)));
}

#if SIMD_F64
INLINE vec widen_halves(normkit_dtype type, __m128i lo, __m128i hi) { __builtin_unreachable(); }
INLINE vec widen_bits(normkit_dtype type, __m256i bits) { __builtin_unreachable(); }
INLINE __m256i narrow_to_halves(normkit_dtype type, vec a) { __builtin_unreachable(); }
#else
// Shifts and blends convert these, and leave the two ports that shuffle to the arithmetic.
#define BF16_PAIRS ((normkit_dtype)SPARE_DTYPE)

INLINE vec vec_to_pairs(vec a) {
    const reg low = _mm256_permute2f128_ps(a.lo, a.hi, 0x20);
    const reg high = _mm256_permute2f128_ps(a.lo, a.hi, 0x31);
    return (vec){_mm256_shuffle_ps(low, high, 0x88), _mm256_shuffle_ps(low, high, 0xdd)};
}

INLINE reg widen_bf16(__m128i halves) {
    const __m256i to_upper_words =
        _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7, -1, -1, 8, 9, -1,
                         -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
    return (reg)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), to_upper_words);
}

INLINE vec widen_halves(normkit_dtype type, __m128i lo, __m128i hi) {
    return type == NORMKIT_F16 ? (vec){_mm256_cvtph_ps(lo), _mm256_cvtph_ps(hi)}
                               : (vec){widen_bf16(lo), widen_bf16(hi)};
}

INLINE vec widen_bits(normkit_dtype type, __m256i bits) {
    if (type != BF16_PAIRS)
        return widen_halves(type, _mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
    return (vec){(reg)_mm256_slli_epi32(bits, 16),
                 (reg)_mm256_and_si256(bits, _mm256_set1_epi32(~0xffff))};
}

// From the upper and lower halves of 16 floats.
INLINE __m256i round_to_bf16(__m256i kept, __m256i dropped) {
    // Lowering what is dropped by one when `kept` is even turns a tie into less than a half.
    const __m256i even = _mm256_andnot_si256(kept, _mm256_set1_epi16(1));
    const __m256i up = _mm256_srli_epi16(_mm256_subs_epu16(dropped, even), 15);
    // Saturation stops the NaN 0x7fff from wrapping around, and the maximum does so for 0xffff.
    return _mm256_max_epu16(kept, _mm256_adds_epi16(kept, up));
}

INLINE __m256i narrow_to_halves(normkit_dtype type, vec a) {
    if (type == NORMKIT_F16)
        return _mm256_setr_m128i(_mm256_cvtps_ph(a.lo, _MM_FROUND_TO_NEAREST_INT),
                                 _mm256_cvtps_ph(a.hi, _MM_FROUND_TO_NEAREST_INT));
    if (type == BF16_PAIRS) {
        const __m256i evens = (__m256i)a.lo, odds = (__m256i)a.hi;
        return round_to_bf16(_mm256_blend_epi16(_mm256_srli_epi32(evens, 16), odds, 0xaa),
                             _mm256_blend_epi16(evens, _mm256_slli_epi32(odds, 16), 0xaa));
    }
    const __m256i sort_words = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const __m256i lo = _mm256_shuffle_epi8((__m256i)a.lo, sort_words);
    const __m256i hi = _mm256_shuffle_epi8((__m256i)a.hi, sort_words);
    return order_quarters(
        round_to_bf16(_mm256_unpackhi_epi64(lo, hi), _mm256_unpacklo_epi64(lo, hi)));
}
#endif

INLINE reg reg_where(__m256i lanes, reg a, reg b) {
    const __m256i zero = _mm256_setzero_si256();
    const __m256i is_b =
        SIMD_F64 ? _mm256_cmpeq_epi64(lanes, zero) : _mm256_cmpeq_epi32(lanes, zero);
    return (reg)((~is_b & (__m256i)a) | (is_b & (__m256i)b));
}

INLINE vec vec_where(normkit_dtype type, const char *bytes, vec a, vec b) {
    const __m128i low = _mm_loadl_epi64((const void *)bytes);
    if (SIMD_F64)
        return (vec){reg_where(_mm256_cvtepu8_epi64(low), a.lo, b.lo),
                     reg_where(_mm256_cvtepu8_epi64(_mm_srli_epi64(low, 32)), a.hi, b.hi)};
    if (type > NORMKIT_F64) { // pairs
        const __m256i both = _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)bytes));
        return (vec){reg_where(both & _mm256_set1_epi32(0xff), a.lo, b.lo),
                     reg_where(both & _mm256_set1_epi32(0xff00), a.hi, b.hi)};
    }
    return (vec){
        reg_where(_mm256_cvtepu8_epi32(low), a.lo, b.lo),
        reg_where(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)(bytes + 8))), a.hi, b.hi)};
}

INLINE vec vec_load_all(normkit_dtype type, const void *from) {
    const char *bytes = from;
    if (type == NORMKIT_F16 || type == NORMKIT_BF16) // two loads spare them a shuffle
        return widen_halves(type, _mm_loadu_si128(from),
                            _mm_loadu_si128((const void *)(bytes + 16)));
    if (type != REAL_TYPE)
        return widen_bits(type, _mm256_lddqu_si256(from));
    return (vec){OP(loadu)(from), OP(loadu)((const void *)(bytes + 32))};
}

INLINE vec vec_load_first(normkit_dtype type, const void *from, int n) {
    const char *bytes = from;
    const int size = n * (int)dtype_size(type);
    __m256i bits = _mm256_maskload_epi32(from, first_words(size));
    if (type == REAL_TYPE)
        return (vec){(reg)bits, (reg)_mm256_maskload_epi32((const void *)(bytes + 32),
                                                           first_words(size - 32))};
    if (n % 2 != 0) { // the masks move whole 32-bit words
        uint16_t last;
        memcpy(&last, bytes + size - 2, 2);
        const __m256i word = _mm256_andnot_si256(first_words(size), first_words(size + 2));
        bits = _mm256_blendv_epi8(bits, _mm256_set1_epi32(last), word);
    }
    return widen_bits(type, bits);
}

INLINE void store_bits(void *to, __m256i bits, bool stream) {
    if (stream)
        _mm256_stream_si256(to, bits);
    else
        _mm256_storeu_si256(to, bits);
}

INLINE void vec_store_all(normkit_dtype type, void *to, vec a, bool stream) {
    if (type != REAL_TYPE) {
        store_bits(to, narrow_to_halves(type, a), stream);
    } else {
        store_bits(to, (__m256i)a.lo, stream);
        store_bits((char *)to + 32, (__m256i)a.hi, stream);
    }
}

// Stores an even size under 32. In pieces, because masked stores are microcoded on AMD.
INLINE void store_first_bytes(char *to, __m256i bits, int size) {
    __m128i half = _mm256_castsi256_si128(bits);
    if (size & 16) {
        _mm_storeu_si128((void *)to, half);
        half = _mm256_extracti128_si256(bits, 1);
    }
    if (size & 8) {
        _mm_storel_epi64((void *)(to + (size & 16)), half);
        half = _mm_unpackhi_epi64(half, half);
    }
    uint64_t rest = (uint64_t)_mm_cvtsi128_si64(half);
    if (size & 4) {
        memcpy(to + (size & 24), &rest, 4);
        rest >>= 32;
    }
    if (size & 2)
        memcpy(to + (size & 28), &rest, 2);
}

INLINE void vec_store_first(normkit_dtype type, void *to, vec a, int n) {
    const int size = n * (int)dtype_size(type);
    __m256i bits = type == REAL_TYPE ? (__m256i)a.lo : narrow_to_halves(type, a);
    if (type == REAL_TYPE && size & 32) {
        store_bits(to, bits, false);
        if (size == 32) // spares the work on the other register too
            return;
        bits = (__m256i)a.hi;
    }
    store_first_bytes((char *)to + (size & 32), bits, size & 31);
}
