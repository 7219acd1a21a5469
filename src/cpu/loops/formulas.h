// One vector of y or dx, by the formulas of math/factors.h.
#ifndef NORMKIT_FORMULAS_H
#define NORMKIT_FORMULAS_H

#include "activation.h"

// All but the pointers are constants in a specialized loop.
struct apply_job {
    const struct tile *tile;
    unsigned form;
    bool backward, streams;
    void *const *pending; // of dweight and dbias
};

INLINE bool sums_totals(struct apply_job job) {
    return job.backward && (job.form & (BY_POSITION | BY_COLUMNS)) == BY_POSITION;
}

INLINE bool is_folded(unsigned form) {
    return !(form & (BY_POSITION | EXTREME)) && !activates(form);
}

// What one vector of elements meets.
struct lanes {
    vec centre, gain, offset, rstd, level, slope, weight, bias, prescale, damping, boost;
};

// The compiler drops those that a specialized loop does not use.
INLINE void fetch_factors(struct apply_job job, struct lanes *l, int64_t row, int64_t column,
                          int n) {
#define FETCH(which) fetch(job.tile, job.form, which, row, column, n)
    l->centre = FETCH(CENTRE);
    l->gain = FETCH(GAIN);
    l->offset = FETCH(OFFSET);
    if (job.backward) {
        l->rstd = FETCH(RSTD);
        l->level = FETCH(LEVEL);
        l->slope = FETCH(SLOPE);
    }
    if (!(job.form & BY_POSITION)) {
        l->weight = FETCH(WEIGHT);
        l->bias = FETCH(BIAS);
    }
    if (job.form & EXTREME) {
        l->prescale = FETCH(PRESCALE);
        l->damping = FETCH(DAMPING);
        l->boost = FETCH(BOOST);
    }
#undef FETCH
}

INLINE void fetch_parameters(struct apply_job job, struct lanes *l, int64_t row, int64_t column,
                             int n) {
    if (job.form & BY_POSITION)
        l->weight = fetch_parameter(job.tile->weight, job.form, row, column, n);
    if (job.form & BY_POSITION && !(job.form & PLAIN) && !job.backward)
        l->bias = fetch_parameter(job.tile->bias, job.form, row, column, n);
}

INLINE void fetch_for_row(struct apply_job job, struct lanes *l, int64_t row) {
    if (job.form & BY_COLUMNS)
        fetch_parameters(job, l, row, 0, VEC_LANES);
    else
        fetch_factors(job, l, row, 0, VEC_LANES);
}

INLINE void fetch_for_columns(struct apply_job job, struct lanes *l, int64_t column, int n) {
    if (job.form & BY_COLUMNS)
        fetch_factors(job, l, 0, column, n);
    else
        fetch_parameters(job, l, 0, column, n);
}

// With folded factors, it is only x - centre.
INLINE vec find_normal(struct apply_job job, const struct lanes *l, int64_t row, int64_t column,
                       int n) {
    vec x = load(address(job.tile->x, row, column), n);
    if (job.form & EXTREME)
        x = vec_mul(x, l->prescale);
    if (job.form & PLAIN)
        return vec_mul(x, l->gain);
    x = vec_sub(x, l->centre);
    return is_folded(job.form) ? x : vec_fma(x, l->gain, l->offset);
}

INLINE vec rounded(struct apply_job job, vec normal) {
    return job.form & ROUNDS ? round_lanes(job.tile->formula->round_to, normal) : normal;
}

INLINE vec find_y(struct apply_job job, const struct lanes *l, int64_t row, int64_t column, int n) {
    const vec normal = rounded(job, find_normal(job, l, row, column, n));
    const vec z =
        job.form & PLAIN ? vec_mul(normal, l->weight) : vec_fma(normal, l->weight, l->bias);
    return activates(job.form) ? activate(job.form, job.tile->formula, z) : z;
}

// Also adds to `totals`.
INLINE vec find_dx(struct apply_job job, const struct lanes *l, int64_t row, int64_t column, int n,
                   vec totals[TOTALS]) {
    const struct tile *tile = job.tile;
    const bool has_slope = job.form & BY_POSITION || !UNLIKELY(tile->formula->inference);
    vec normal = vec_splat(0), dx = vec_held(load(address(tile->dy, row, column), n));
    if (has_slope || activates(job.form))
        normal = find_normal(job, l, row, column, n);
    if (activates(job.form))
        dx = pass_gradient(job.form, tile->formula, vec_fma(normal, l->weight, l->bias), dx);
    if (sums_totals(job)) {
        totals[0] = vec_fma(dx, rounded(job, normal), totals[0]);
        totals[1] = vec_add(totals[1], dx);
    }
    if (job.form & EXTREME)
        dx = vec_mul(dx, l->damping);
    dx = job.form & PLAIN ? vec_mul(dx, l->weight) : vec_fma(dx, l->weight, l->level);
    if (has_slope)
        dx = vec_fma(normal, l->slope, dx);
    if (job.form & EXTREME)
        dx = vec_mul(dx, l->boost);
    if (!UNLIKELY(tile->addend.data))
        return is_folded(job.form) ? dx : vec_mul(dx, l->rstd);
    const vec addend = load(address(tile->addend, row, column), n);
    return is_folded(job.form) ? vec_add(dx, addend) : vec_fma(dx, l->rstd, addend);
}

// An output that is streamed is too large for the cache, and so then are the inputs. Prefetching
// them keeps memory busy in both directions. In cache, it is the output that needs prefetching: a
// store that misses holds up all others.
INLINE void store(struct apply_job job, vec value, int64_t row, int64_t column, int n) {
    const struct tile *tile = job.tile;
    char *out = address(tile->out, row, column);
    if (!job.streams) {
        prefetch(L1, out, tile->out.ahead);
        vec_store(STORAGE, out, value, n);
        return;
    }
    prefetch(L2, address(tile->x, row, column), tile->x.ahead);
    if (job.backward)
        prefetch(L2, address(tile->dy, row, column), tile->dy.ahead);
    if (job.backward && tile->addend.data)
        prefetch(L2, address(tile->addend, row, column), tile->addend.ahead);
    vec_store_all(STORAGE, out, value, true);
}

#endif
