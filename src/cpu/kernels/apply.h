// The elementwise pass that writes y or dx, by the formulas at `struct factors`.
#ifndef NORMKIT_APPLY_H
#define NORMKIT_APPLY_H

#include "activation.h"

struct apply_job {
    struct variant v;
    bool backward;
    bool stream; // the tile's, as a constant
    // How many rows share what is loaded for a column. One or two keep their own factors in
    // registers; MANY_ROWS load them again at each column.
    int group;
    const struct tile *tile;
    const struct factors *factors;
    real *dweight, *dbias;
};

enum { MANY_ROWS = 0, CACHE_LINE = 64 };

INLINE bool sums_columns(struct apply_job job) {
    return job.backward && job.v.walk == ROWS && job.v.by_position;
}

INLINE bool is_folded(struct variant v) { return !v.by_position && !v.rescaled && !v.fused; }

INLINE struct lanes fetch_factors(struct apply_job job, enum direction direction, int64_t index,
                                  int n, struct lanes lanes) {
    fetch_statistics(job.v, job.factors, direction, index, n, &lanes);
    if (direction != parameter_direction(job.v))
        return lanes;
    lanes.weight = fetch(job.v, job.factors->weight, direction, index, n);
    if (job.backward ? activates(job.v) : !job.v.plain)
        lanes.bias = fetch(job.v, job.factors->bias, direction, index, n);
    return lanes;
}

// An output that is streamed is too large for the cache, and so then is the input. Prefetching it
// keeps memory busy in both directions. In cache, prefetches only cost time.
INLINE const char *input_at(struct apply_job job, struct matrix matrix, int64_t row,
                            int64_t column) {
    const char *at = address(job.v, matrix, row, column);
    if (job.stream)
        prefetch(L2, job.v, at, matrix.ahead);
    return at;
}

struct column_sums {
    vec dweight, dbias;
};

// Writes n elements of one row.
INLINE void apply_vector(struct apply_job job, struct lanes lanes, int64_t row, int64_t column,
                         int n, struct column_sums *sums) {
    const struct variant v = job.v;
    const struct tile *tile = job.tile;
    const char *x = input_at(job, tile->x, row, column);
    const bool folded = is_folded(v);
    const vec normal =
        folded ? vec_sub(vec_load(v.type, x, n), lanes.shift) : load_normal(v, x, &lanes, n);
    if (folded)
        lanes.rstd = vec_splat(1);
    const vec rounded = rounds(v) ? round_lanes(v.round_to, normal) : normal;
    vec result;
    if (job.backward) {
        vec dy = vec_load(v.type, input_at(job, tile->dy, row, column), n);
        if (activates(v))
            dy = pass_gradient(v, vec_fma(normal, lanes.weight, lanes.bias), dy);
        sums->dweight = vec_fma(dy, rounded, sums->dweight);
        sums->dbias = vec_add(sums->dbias, dy);
        const vec g = v.rescaled ? vec_mul(dy, lanes.damping) : dy;
        result = v.plain ? vec_mul(g, lanes.weight) : vec_fma(g, lanes.weight, lanes.level);
        if (!(activates(v) && job.factors->inference))
            result = vec_fma(normal, lanes.slope, result);
        if (v.rescaled)
            result = vec_mul(result, lanes.boost);
        if (__builtin_expect(tile->addend.data != NULL, false))
            result = vec_fma(result, lanes.rstd,
                             vec_load(v.type, input_at(job, tile->addend, row, column), n));
        else
            result = vec_mul(result, lanes.rstd);
    } else {
        result =
            v.plain ? vec_mul(normal, lanes.weight) : vec_fma(rounded, lanes.weight, lanes.bias);
        if (activates(v))
            result = activate(v, result);
    }
    char *out = address(v, tile->out, row, column);
    if (!job.stream)
        prefetch(L1, v, out, tile->out.ahead);
    if (n == VEC_LANES)
        vec_store_all(v.type, out, result, job.stream);
    else
        vec_store_first(v.type, out, result, n);
}

// Writes n columns of rows [first, end). `upper` and `lower` are the factors of a group of two.
INLINE void apply_strip(struct apply_job job, struct lanes upper, struct lanes lower, int64_t first,
                        int64_t end, int64_t column, int n) {
    struct column_sums sums = {vec_splat(0), vec_splat(0)};
    if (sums_columns(job))
        sums.dweight = vec_load(REAL_TYPE, job.dweight + column, n);
    if (sums_columns(job) && !job.v.plain)
        sums.dbias = vec_load(REAL_TYPE, job.dbias + column, n);

    upper = fetch_factors(job, ACROSS, column, n, upper);
    lower = fetch_factors(job, ACROSS, column, n, lower);
    if (job.group == MANY_ROWS)
        for (int64_t row = first; row < end; row++)
            apply_vector(job, fetch_factors(job, DOWN, row, n, upper), row, column, n, &sums);
    if (job.group >= 1)
        apply_vector(job, upper, first, column, n, &sums);
    if (job.group == 2)
        apply_vector(job, lower, first + 1, column, n, &sums);

    if (sums_columns(job))
        vec_store(REAL_TYPE, job.dweight + column, sums.dweight, n);
    if (sums_columns(job) && !job.v.plain)
        vec_store(REAL_TYPE, job.dbias + column, sums.dbias, n);
}

// Writes columns [column, stop) through the cache.
INLINE void apply_edge(struct apply_job job, struct lanes upper, struct lanes lower, int64_t first,
                       int64_t end, int64_t column, int64_t stop) {
    const bool has_vectors = job.stream && VEC_LANES * dtype_size(job.v.type) < CACHE_LINE;
    job.stream = false;
    for (; has_vectors && column + VEC_LANES <= stop; column += VEC_LANES)
        apply_strip(job, upper, lower, first, end, column, VEC_LANES);
    // Without masks, part of a 16-bit vector takes longer than writing some elements twice.
    const bool steps_back = SIMD_REGISTER_BYTES < 64 && job.v.type != REAL_TYPE &&
                            job.v.walk == ROWS && !job.v.by_position && !job.v.rescaled &&
                            job.tile->repeatable && !job.tile->stream && stop >= VEC_LANES;
    if (column < stop && steps_back)
        apply_strip(job, upper, lower, first, end, stop - VEC_LANES, VEC_LANES);
    else if (column < stop)
        apply_strip(job, upper, lower, first, end, column, (int)(stop - column) & (VEC_LANES - 1));
}

INLINE void apply_group(struct apply_job job, int64_t first, int64_t end) {
    const int64_t columns = job.tile->columns;
    struct lanes upper = {0}, lower = {0};
    if (job.group >= 1)
        upper = fetch_factors(job, DOWN, first, VEC_LANES, upper);
    if (job.group == 2)
        lower = fetch_factors(job, DOWN, first + 1, VEC_LANES, lower);

    int64_t column = 0, whole = columns & -VEC_LANES;
    if (job.stream) { // only whole cache lines, since one that is written both ways is very slow
        const int64_t grain = most(CACHE_LINE / dtype_size(job.v.type), VEC_LANES);
        const uintptr_t gap = -(uintptr_t)address(job.v, job.tile->out, first, 0) % CACHE_LINE;
        column = least((int64_t)gap / dtype_size(job.v.type), columns);
        whole = column + ((columns - column) & -grain);
        apply_edge(job, upper, lower, first, end, 0, column);
    }
    for (; column < whole; column += VEC_LANES)
        apply_strip(job, upper, lower, first, end, column, VEC_LANES);
    apply_edge(job, upper, lower, first, end, column, columns);
}

// Returns the first row that is left, if the groups do not divide them.
INLINE int64_t apply_groups(struct apply_job job, int group, int64_t size, int64_t first,
                            int64_t end) {
    job.group = group;
    for (; first + (group == MANY_ROWS ? 1 : group) <= end; first += size)
        apply_group(job, first, least(first + size, end));
    return first;
}

INLINE int64_t longest_short_row(struct variant v) {
    if (SIMD_REGISTER_BYTES == 64)
        return 96;
    return v.walk == COLUMNS ? 0 : !v.by_position ? 16 : 32;
}

INLINE void apply_rows(struct apply_job job, bool stream, int64_t first, int64_t end) {
    // Copies, so that the compiler need not fear the stores.
    const struct tile tile = *job.tile;
    struct factors factors = *job.factors;
    job.tile = &tile;
    job.factors = &factors;
    job.stream = stream;
    paired_factor pairs[7];
    pair_factors(job.v,
                 SHIFT | (is_folded(job.v) ? 0 : GAIN | OFFSET) | (job.backward ? SLOPES : 0) |
                     WEIGHT | (!job.backward || activates(job.v) ? BIAS : 0),
                 tile.columns, &factors, pairs);

    // A group repays what is loaded per column, and keeps the loop over short rows tight. It must
    // be small enough that memory is still written nearly in order: streams that lie a power of two
    // apart are several times slower than one.
    const bool one_alignment = tile.out.stride % CACHE_LINE == 0;
    const bool is_short = !job.v.fused && tile.columns <= (stream ? 32 : longest_short_row(job.v));
    const bool is_narrow =
        job.v.walk == COLUMNS && tile.columns * dtype_size(job.v.type) <= NARROW_ROW;
    if (job.v.rescaled || is_narrow || is_short) {
        const int64_t size = stream ? 4 : is_short ? 16 : is_paired(job.v.type) ? 8 : 4;
        apply_groups(job, MANY_ROWS, one_alignment || !stream ? size : 1, first, end);
        return;
    }
    // Two rows share the loads and stores of dweight, which pays only with 32 wide registers.
    if (sums_columns(job) && SIMD_REGISTER_BYTES == 64 && !stream && !job.v.fused)
        first = apply_groups(job, 2, 2, first, end);
    apply_groups(job, 1, 1, first, end);
}

// ---- Specializations ----

// Writes rows [first, end) of a tile. `sums` is for backward in a row walk by position.
typedef void apply_function(const struct tile *, const struct factors *, int64_t first, int64_t end,
                            void *const sums[TOTALS]);

INLINE void apply_typed(normkit_dtype type, struct apply_job job, int64_t first, int64_t end) {
    const bool in_rows = job.v.walk == ROWS;
    job.v.type = in_rows && job.v.by_position ? type : in_any_order(type);
    // A stream's vectors start where its cache lines do, which paired factors cannot follow.
    const struct matrix out = job.tile->out;
    if (!job.tile->stream) {
        apply_rows(job, false, first, end);
    } else if (is_paired(job.v.type) && !in_rows &&
               ((uintptr_t)out.data | (uintptr_t)out.stride) % CACHE_LINE != 0) {
        job.v.type = type;
        apply_rows(job, true, first, end);
    } else {
        apply_rows(job, true, first, end);
    }
}

INLINE struct apply_job make_apply_job(struct variant v, bool backward, const struct tile *tile,
                                       const struct factors *factors, void *const sums[TOTALS]) {
    struct apply_job job = {
        .v = with_fusions(v, factors), .backward = backward, .tile = tile, .factors = factors};
    if (sums_columns(job)) {
        job.dweight = sums[0];
        job.dbias = sums[1];
    }
    return job;
}

#define DEFINE_APPLY(name, backward, ...)                                                          \
    static __attribute__((noinline)) void name(const struct tile *tile,                            \
                                               const struct factors *factors, int64_t first,       \
                                               int64_t end, void *const sums[TOTALS]) {            \
        const struct apply_job job =                                                               \
            make_apply_job((struct variant){__VA_ARGS__}, backward, tile, factors, sums);          \
        WITH_CONSTANT_TYPE(tile->type, apply_typed, job, first, end);                              \
    }

DEFINE_APPLY(normalize_plain_rows, false, .walk = ROWS, .by_position = true, .plain = true)
DEFINE_APPLY(normalize_sample_rows, false, .walk = ROWS, .by_position = true)
DEFINE_APPLY(normalize_channel_rows, false, .walk = ROWS)
DEFINE_APPLY(normalize_sample_columns, false, .walk = COLUMNS, .by_position = true)
DEFINE_APPLY(normalize_channel_columns, false, .walk = COLUMNS)
DEFINE_APPLY(differentiate_plain_rows, true, .walk = ROWS, .by_position = true, .plain = true)
DEFINE_APPLY(differentiate_sample_rows, true, .walk = ROWS, .by_position = true)
DEFINE_APPLY(differentiate_channel_rows, true, .walk = ROWS)
DEFINE_APPLY(differentiate_sample_columns, true, .walk = COLUMNS, .by_position = true)
DEFINE_APPLY(differentiate_channel_columns, true, .walk = COLUMNS)
DEFINE_APPLY(normalize_rounded_rows, false, .walk = ROWS, .by_position = true, .fused = true)
DEFINE_APPLY(normalize_rectified_rows, false, .walk = ROWS, .fused = true)
DEFINE_APPLY(normalize_smooth_rows, false, .walk = ROWS, .fused = true, .smooth = true)
DEFINE_APPLY(normalize_rectified_columns, false, .walk = COLUMNS, .fused = true)
DEFINE_APPLY(normalize_smooth_columns, false, .walk = COLUMNS, .fused = true, .smooth = true)
DEFINE_APPLY(differentiate_rounded_rows, true, .walk = ROWS, .by_position = true, .fused = true)
DEFINE_APPLY(differentiate_rectified_rows, true, .walk = ROWS, .fused = true)
DEFINE_APPLY(differentiate_smooth_rows, true, .walk = ROWS, .fused = true, .smooth = true)
DEFINE_APPLY(differentiate_rectified_columns, true, .walk = COLUMNS, .fused = true)
DEFINE_APPLY(differentiate_smooth_columns, true, .walk = COLUMNS, .fused = true, .smooth = true)

static __attribute__((cold)) void normalize_rescaled(const struct tile *tile,
                                                     const struct factors *factors, int64_t first,
                                                     int64_t end, void *const sums[TOTALS]) {
    apply_rows(make_apply_job(rescaled_variant(tile, factors), false, tile, factors, sums), false,
               first, end);
}

static __attribute__((cold)) void differentiate_rescaled(const struct tile *tile,
                                                         const struct factors *factors,
                                                         int64_t first, int64_t end,
                                                         void *const sums[TOTALS]) {
    apply_rows(make_apply_job(rescaled_variant(tile, factors), true, tile, factors, sums), false,
               first, end);
}

#define BY_WALK(name, tile) ((tile)->walk == ROWS ? name##_rows : name##_columns)
#define CHOOSE_APPLY(verb, tile, factors)                                                          \
    ((factors)->rescaled                     ? verb##_rescaled                                     \
     : (factors)->plain                      ? verb##_plain_rows                                   \
     : (factors)->round_to                   ? verb##_rounded_rows                                 \
     : (factors)->by_position                ? BY_WALK(verb##_sample, tile)                        \
     : !(factors)->activation                ? BY_WALK(verb##_channel, tile)                       \
     : (factors)->activation == NORMKIT_SILU ? BY_WALK(verb##_smooth, tile)                        \
                                             : BY_WALK(verb##_rectified, tile))

static void normalize(const struct tile *tile, const struct factors *factors) {
    CHOOSE_APPLY(normalize, tile, factors)(tile, factors, 0, tile->rows, NULL);
}

// Knuth's two-sum.
INLINE void carry_lanes(real *high, real *low, const real *values, int64_t at, int n) {
    const vec a = vec_load(REAL_TYPE, high + at, n);
    vec b = vec_load(REAL_TYPE, low + at, n);
    if (values)
        b = vec_add(b, vec_load(REAL_TYPE, values + at, n));
    const vec sum = vec_add(a, b), b_part = vec_sub(sum, a);
    const vec lost = vec_add(vec_sub(a, vec_sub(sum, b_part)), vec_sub(b, b_part));
    vec_store(REAL_TYPE, high + at, sum, n);
    vec_store(REAL_TYPE, low + at, lost, n);
}

static void carry(void *high, void *low, const void *values, int64_t count) {
    int64_t at = 0;
    for (; at + VEC_LANES <= count; at += VEC_LANES)
        carry_lanes(high, low, values, at, VEC_LANES);
    if (at < count)
        carry_lanes(high, low, values, at, (int)(count - at));
}

static __attribute__((noinline)) void carry_columns(const struct column_totals *totals, bool plain,
                                                    int64_t columns) {
    for (int i = 0; i < (plain ? 1 : TOTALS); i++)
        carry(totals->high[i], totals->low[i], NULL, columns);
}

INLINE void differentiate_rows(const struct tile *tile, const struct factors *factors,
                               int64_t first, int64_t end, const struct column_totals *totals) {
    apply_function *apply = CHOOSE_APPLY(differentiate, tile, factors);
    while (first < end) {
        const int64_t line = totals ? totals->lines_before + first : 0;
        const int64_t stop =
            totals ? least(first + LINES_PER_CARRY - (line & (LINES_PER_CARRY - 1)), end) : end;
        if (line > 0 && line % LINES_PER_CARRY == 0)
            carry_columns(totals, factors->plain, tile->columns);
        apply(tile, factors, first, stop, totals ? totals->low : NULL);
        first = stop;
    }
}

static void differentiate(const struct tile *tile, const struct factors *factors,
                          const struct column_totals *totals) {
    differentiate_rows(tile, factors, 0, tile->rows, totals);
}

#endif
