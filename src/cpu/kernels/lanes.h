// What the tile kernels share: their compile-time choices, and a tile's operands as vectors.
#ifndef NORMKIT_LANES_H
#define NORMKIT_LANES_H

#include "../simd/vec.h"

#include "../simd/element.h"
#include "integers.h"
#include "kernels.h"

// Constant in every loop but the one for rescaled lines, which is rare and compiled only once.
struct variant {
    normkit_dtype type;
    enum walk walk;
    bool by_position, plain, rescaled;
    // Has the walk's fusions, and chooses among them as it runs. SiLU's many constants would crowd
    // the others out of the registers, so `smooth` gives it loops of its own.
    bool fused, smooth;
    normkit_dtype round_to;
    normkit_activation activation;
    real negative_slope;
};

INLINE struct variant with_fusions(struct variant v, const struct factors *factors) {
    v.round_to = factors->round_to;
    v.activation = factors->activation;
    v.negative_slope = (real)factors->negative_slope;
    if (v.rescaled) {
        v.fused = factors->round_to || factors->activation;
        v.smooth = factors->activation == NORMKIT_SILU;
    }
    return v;
}

INLINE bool rounds(struct variant v) { return v.fused && v.by_position; }
INLINE bool activates(struct variant v) { return v.fused && !v.by_position; }

INLINE struct variant rescaled_variant(const struct tile *tile, const struct factors *factors) {
    return (struct variant){.type = SIMD_F64 ? REAL_TYPE : tile->type,
                            .walk = tile->walk,
                            .by_position = factors->by_position,
                            .plain = factors->plain,
                            .rescaled = true};
}

// Calls `function` with a storage type that these lanes load, as a constant.
#define WITH_CONSTANT_TYPE(type, function, ...)                                                    \
    (SIMD_F64 || (type) == REAL_TYPE ? function(REAL_TYPE, __VA_ARGS__)                            \
     : (type) == NORMKIT_BF16        ? function(NORMKIT_BF16, __VA_ARGS__)                         \
                                     : function(NORMKIT_F16, __VA_ARGS__))

// Lets the compiler vectorize a loop over arrays that it cannot tell apart. Unrolling a short one
// first would leave it scalar.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed" // it is a hint, and portable C may not follow it
#define INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety) unroll(disable)")
#else
#define INDEPENDENT_ITERATIONS _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#endif

INLINE char *address(struct variant v, struct matrix matrix, int64_t row, int64_t column) {
    return matrix.data + row * matrix.stride + column * dtype_size(v.type);
}

enum cache { L1, L2 };

// Asks for the vector that lies `distance` bytes on, which may be outside the operand.
INLINE void prefetch(enum cache into, struct variant v, const char *from, int64_t distance) {
    for (int64_t byte = 0; byte < VEC_LANES * dtype_size(v.type); byte += 64) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic would be undefined there
        const void *line = (const void *)((uintptr_t)from + (uintptr_t)(distance + byte));
        if (into == L1)
            __builtin_prefetch(line, 0, 3);
        else
            __builtin_prefetch(line, 0, 2);
    }
}

// The factors of one vector of elements. The compiler drops those that a kernel does not use.
struct lanes {
    vec shift, gain, offset, level, slope, weight, bias, scale, damping, boost, rstd;
};

// A column walk over pairs reads copies of its factors, in the same order. Its vectors must start
// at multiples of VEC_LANES.
typedef real paired_factor[SIMD_PAIRS ? WIDEST_COLUMNS : 16] __attribute__((aligned(64)));

static __attribute__((noinline, unused)) real *copy_to_pairs(real *to, const real *from,
                                                             int64_t count) {
    for (int64_t at = 0; at < count; at += VEC_LANES)
        vec_store_all(
            REAL_TYPE, to + at,
            vec_to_pairs(vec_load(REAL_TYPE, from + at, (int)least(count - at, VEC_LANES))), false);
    return to;
}

enum factor_use { SHIFT = 1, GAIN = 2, OFFSET = 4, SLOPES = 8, WEIGHT = 16, BIAS = 32 };

INLINE void pair_factors(struct variant v, int uses, int64_t columns, struct factors *f,
                         paired_factor *to) {
    if (!is_paired(v.type) || v.walk != COLUMNS)
        return;
    f->shift = uses & SHIFT ? copy_to_pairs(to[0], f->shift, columns) : f->shift;
    f->gain = uses & GAIN ? copy_to_pairs(to[1], f->gain, columns) : f->gain;
    f->offset = uses & OFFSET ? copy_to_pairs(to[2], f->offset, columns) : f->offset;
    f->weight =
        uses & WEIGHT && !v.by_position ? copy_to_pairs(to[3], f->weight, columns) : f->weight;
    f->bias = uses & BIAS && !v.by_position ? copy_to_pairs(to[4], f->bias, columns) : f->bias;
    f->level = uses & SLOPES ? copy_to_pairs(to[5], f->level, columns) : f->level;
    f->slope = uses & SLOPES ? copy_to_pairs(to[6], f->slope, columns) : f->slope;
}

enum direction { DOWN, ACROSS };

INLINE vec fetch(struct variant v, const void *array, enum direction direction, int64_t index,
                 int n) {
    const real *at = (const real *)array + index;
    if (direction == DOWN)
        return vec_splat(*at);
    return vec_load(REAL_TYPE, at, is_paired(v.type) ? VEC_LANES : n);
}

// Fetches the statistics if they vary in `direction`: one row's, or those of n columns.
INLINE void fetch_statistics(struct variant v, const struct factors *f, enum direction direction,
                             int64_t index, int n, struct lanes *lanes) {
    if (direction != (v.walk == ROWS ? DOWN : ACROSS))
        return;
    lanes->shift = fetch(v, f->shift, direction, index, n);
    lanes->gain = lanes->rstd = fetch(v, f->gain, direction, index, n);
    lanes->offset = fetch(v, f->offset, direction, index, n);
    lanes->level = fetch(v, f->level, direction, index, n);
    lanes->slope = fetch(v, f->slope, direction, index, n);
    if (v.rescaled) {
        lanes->scale = fetch(v, f->scale, direction, index, n);
        lanes->damping = fetch(v, f->damping, direction, index, n);
        lanes->boost = fetch(v, f->boost, direction, index, n);
        lanes->rstd = fetch(v, f->rstd, direction, index, n);
    }
}

INLINE enum direction parameter_direction(struct variant v) {
    return (v.walk == ROWS) == v.by_position ? ACROSS : DOWN;
}

INLINE vec load_scaled(struct variant v, const char *x, const struct lanes *lanes, int n) {
    const vec value = vec_load(v.type, x, n);
    return v.rescaled ? vec_mul(value, lanes->scale) : value;
}

INLINE vec round_typed(normkit_dtype type, vec a) {
    real memory[VEC_LANES];
    if (!SIMD_F64) {
        vec_store_all(type, memory, a, false);
        return vec_load_all(type, memory);
    }
    vec_store_all(REAL_TYPE, memory, a, false);
    for (char *at = (char *)memory; at < (char *)(memory + VEC_LANES); at += sizeof(real)) {
        element_store(type, at, element_load(REAL_TYPE, at));
        element_store(REAL_TYPE, at, element_load(type, at));
    }
    return vec_load_all(REAL_TYPE, memory);
}

// To a type that is narrower than `real`.
INLINE vec round_lanes(normkit_dtype type, vec a) {
    return SIMD_F64               ? round_typed(type, a)
           : type == NORMKIT_BF16 ? round_typed(in_any_order(NORMKIT_BF16), a)
                                  : round_typed(NORMKIT_F16, a);
}

// Subtracting the shift first is exact for a large mean, where other libraries lose their digits.
INLINE vec load_normal(struct variant v, const char *x, const struct lanes *lanes, int n) {
    const vec value = load_scaled(v, x, lanes, n);
    return v.plain ? vec_mul(value, lanes->gain)
                   : vec_fma(vec_sub(value, lanes->shift), lanes->gain, lanes->offset);
}

#endif
