// Fusions that prepare what the other kernels read: a tile's x, or a window of parameters.
#ifndef NORMKIT_STAGES_H
#define NORMKIT_STAGES_H

#include <math.h>

#include "lanes.h"

// ---- A residual ----

INLINE void add_vector(struct variant of_x, struct variant v, const struct addition *job,
                       bool streams, int64_t row, int64_t column, int n) {
    const char *x = address(of_x, job->x, row, column);
    const char *residual = address(v, job->residual, row, column);
    prefetch(L2, of_x, x, job->x.ahead);
    prefetch(L2, v, residual, job->residual.ahead);
    vec sum = vec_add(vec_load(of_x.type, x, n), vec_load(v.type, residual, n));
    if (v.type == REAL_TYPE && __builtin_expect(job->round_to != 0, false))
        sum = round_lanes(job->round_to, sum);
    char *out = address(v, job->sum, row, column);
    if (!streams)
        prefetch(L1, v, out, NEAR_AHEAD);
    vec_store(v.type, out, sum, n);
    if (streams)
        vec_store_all(v.type, address(v, job->streamed, row, column), sum, true);
}

INLINE void add_rows(normkit_dtype x_type, normkit_dtype type, struct addition job) {
    const struct variant of_x = {.type = x_type}, v = {.type = type};
    const int64_t whole = job.columns & -VEC_LANES;
    for (int64_t row = 0; row < job.rows; row++) {
        if (job.streamed.data)
            for (int64_t column = 0; column < whole; column += VEC_LANES)
                add_vector(of_x, v, &job, true, row, column, VEC_LANES);
        else
            for (int64_t column = 0; column < whole; column += VEC_LANES)
                add_vector(of_x, v, &job, false, row, column, VEC_LANES);
        if (whole < job.columns)
            add_vector(of_x, v, &job, false, row, whole, (int)(job.columns % VEC_LANES));
    }
}

INLINE void add_typed(normkit_dtype x_type, const struct addition *job) {
    if (job->type == x_type)
        add_rows(in_any_order(x_type), in_any_order(x_type), *job);
    else if (x_type != REAL_TYPE)
        add_rows(x_type, REAL_TYPE, *job);
}

static void add(const struct addition *job) { WITH_CONSTANT_TYPE(job->x_type, add_typed, job); }

// ---- x from y ----

// Where a weight is 0 the value is lost. Where it is tiny, y's rounding must not pass for a value
// that no line of this length can hold.
INLINE real recover_normal(real y, real weight, real bias, real largest) {
    const real normal = (y - bias) / weight, capped = normal > largest ? largest : normal;
    return weight == 0 ? 0 : capped < -largest ? -largest : capped;
}

static void recover(const struct tile *tile, const struct factors *factors, int64_t positions) {
    const real *weight = factors->weight, *bias = factors->bias, *gain = factors->gain;
    const real largest = (real)sqrt((double)positions);
    const int64_t columns = tile->columns;
    for (int64_t row = 0; row < tile->rows; row++) {
        real *x = (real *)(tile->x.data + row * tile->x.stride);
        if (tile->walk == ROWS) {
            const real deviation = 1 / gain[row];
            INDEPENDENT_ITERATIONS
            for (int64_t i = 0; i < columns; i++)
                x[i] = recover_normal(x[i], weight[i], bias[i], largest) * deviation;
        } else {
            INDEPENDENT_ITERATIONS
            for (int64_t i = 0; i < columns; i++)
                x[i] = recover_normal(x[i], weight[row], bias[row], largest) / gain[i];
        }
    }
}

// ---- Parameters ----

static void modulate(void *values, const void *scales, const void *shifts, bool from_one,
                     int64_t count) {
    real *value = values;
    const real *scale = scales, *shift = shifts;
    if (from_one)
        for (int64_t i = 0; i < count; i++)
            value[i] += 1;
    if (scale) {
        INDEPENDENT_ITERATIONS
        for (int64_t i = 0; i < count; i++)
            value[i] = SCALAR(fma)(value[i], scale[i], value[i]);
    }
    if (shift) {
        INDEPENDENT_ITERATIONS
        for (int64_t i = 0; i < count; i++)
            value[i] += shift[i];
    }
}

#endif
