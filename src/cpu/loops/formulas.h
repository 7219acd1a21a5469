// What the formulas for y and dx share: one vector's factors, its normalized x, and its store.
// The file that includes this defines BACKWARD.
#ifndef NORMKIT_FORMULAS_H
#define NORMKIT_FORMULAS_H

#include "activation.h"

// All but the pointers are constants in a specialized loop.
struct apply_job {
    const struct tile *tile;
    unsigned form;
    normkit_dtype type;         // STORAGE, or BF16_PAIRS
    bool streams, infers, adds; // the last says that there is a dx_addend
    void *const *pending;       // of dweight and dbias
    int64_t offset;             // of the row's parameters and totals
};

// Whether the loop adds to dweight and dbias as it goes.
INLINE bool sums_totals(unsigned form) {
    return BACKWARD && (form & (BY_POSITION | BY_COLUMNS)) == BY_POSITION;
}

INLINE bool is_folded(unsigned form) {
    return !(form & (BY_POSITION | EXTREME)) && !activates(form);
}

INLINE bool is_light(unsigned form) { return !(form & (ROUNDS | MASKED)) && !activates(form); }

INLINE vec load_at(struct apply_job job, struct matrix matrix, int64_t row, int64_t column, int n) {
    return vec_load(job.type, address(matrix, row, column), n);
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
    if (BACKWARD) {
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
        l->weight = fetch_parameter(job.tile->weight + job.offset, job.form, row, column, n);
    if (job.form & BY_POSITION && !(job.form & PLAIN) && !BACKWARD)
        l->bias = fetch_parameter(job.tile->bias + job.offset, job.form, row, column, n);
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
    vec x = load_at(job, job.tile->x, row, column, n);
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

INLINE vec unless_padding(struct apply_job job, vec value, int64_t row, int64_t column) {
    return is_masked(job.tile, job.form) ? if_valid(job.tile->mask, job.type, row, column, value)
                                         : value;
}

// An output that is streamed is too large for the cache, and so then are the inputs. Prefetching
// them keeps memory busy in both directions. In cache, it is the output that needs prefetching: a
// store that misses holds up all others.
INLINE void store(struct apply_job job, vec value, int64_t row, int64_t column, int n) {
    const struct tile *tile = job.tile;
    char *out = address(tile->out, row, column);
    if (!job.streams) {
        prefetch(L1, out, tile->out.ahead);
        vec_store(job.type, out, value, n);
        return;
    }
    prefetch(L2, address(tile->x, row, column), tile->x.ahead);
    if (BACKWARD)
        prefetch(L2, address(tile->dy, row, column), tile->dy.ahead);
    if (job.adds)
        prefetch(L2, address(tile->addend, row, column), tile->addend.ahead);
    vec_store_all(job.type, out, value, true);
}

#endif
