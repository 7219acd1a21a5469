// Forward loops for the usual rows of LayerNorm and RMSNorm: ordinary ones, whose centre is 0. They
// have the bits of the general loops.
#include "lanes.h"
#include "math/factors.h"
#include "math/moments.h"

#if SIMD_SPECIALIZES == ALL_FORMS
#include "row_sums.h"

// A row whose factors are known.
struct ready_row {
    vec gain, offset;
    const char *x, *weight, *bias;
    char *y;
    normkit_dtype type, parameter_type;
    bool streams;
};

// The formula of normalize.c, without the centre.
INLINE void write_ready(const struct ready_row *row, unsigned form, int64_t column, int n) {
    const normkit_dtype type = row->parameter_type;
    const int64_t at = column * dtype_size(type);
    const int numbers =
        row->type != STORAGE && type == REAL_TYPE ? VEC_LANES : n; // pairs come whole
    const vec x = vec_load(row->type, row->x + column * ELEMENT, n);
    const vec weight = vec_load(type, row->weight + at, numbers);
    const vec y = form & PLAIN ? vec_mul(vec_mul(x, row->gain), weight)
                               : vec_fma(vec_fma(x, row->gain, row->offset), weight,
                                         vec_load(type, row->bias + at, numbers));
    if (n == VEC_LANES && UNLIKELY(row->streams))
        vec_store_all(row->type, row->y + column * ELEMENT, y, true);
    else
        vec_store(row->type, row->y + column * ELEMENT, y, n);
}

// ---- A batch, while the next is summed ----

// With the sums of each row, the loop writes the same row of this tile.
struct writing {
    struct ready_row row;
    struct tile tile;
};

INLINE void start_row(struct sum_job job, int64_t row) {
    if (!job.writing)
        return;
    const struct tile *tile = &job.writing->tile;
    job.writing->row = (struct ready_row){.gain = fetch(tile, 0, GAIN, row, 0, VEC_LANES),
                                          .offset = fetch(tile, 0, OFFSET, row, 0, VEC_LANES),
                                          .x = address(tile->x, row, 0),
                                          .weight = tile->weight,
                                          .bias = tile->bias,
                                          .y = address(tile->out, row, 0),
                                          .type = quickest_type(),
                                          .parameter_type = REAL_TYPE,
                                          .streams = tile->stream};
}

INLINE struct sides sides_at(struct sum_job job, int64_t row, int64_t column, int n) {
    const vec x = vec_held(load(address(job.tile->x, row, column), n));
    if (!job.writing)
        return (struct sides){x, x};
    const struct ready_row *ready = &job.writing->row;
    if (UNLIKELY(ready->streams)) // formulas.h tells why these are the ones to prefetch
        prefetch(L2, address(job.tile->x, row, column), job.tile->x.ahead);
    else
        prefetch(L1, ready->y + column * ELEMENT, NEAR_AHEAD / 2);
    write_ready(ready, job.form, column, n);
    return (struct sides){x, x};
}

// One loop that does both keeps loads and stores in flight together. It works on copies, so that
// the compiler need not fear the stores.
INLINE void write_and_sum_as(unsigned form, const struct tile *given, struct records sums) {
    struct writing writing;
    struct tile next = writing.tile = *given;
    next.x.data = address(next.x, next.rows, 0);
    sum_rows((struct sum_job){&next, form, POWERS, true, true, NULL, &writing}, sums, true);
}

static void arrange_parameters(struct tile *tile, void *room) {
    if (quickest_type() == STORAGE)
        return;
    real *weight = room, *bias = weight + round_up(tile->columns, VEC_LANES);
    tile->weight = copy_to_pairs(weight, tile->weight, tile->columns);
    if (!(tile->formula->form & PLAIN))
        tile->bias = copy_to_pairs(bias, tile->bias, tile->columns);
}

static void write_and_sum(const struct tile *tile, struct records sums) {
    if (tile->formula->form & PLAIN)
        write_and_sum_as(PLAIN, tile, sums);
    else
        write_and_sum_as(0, tile, sums);
}

// ---- One row, such as a token's ----

INLINE double total_of(reg lanes) {
    real total;
    lanes = add_lanes_of(&lanes, 1, 1);
    memcpy(&total, &lanes, sizeof total);
    return total + 0;
}

// `type` is the parameters'.
INLINE void write_row(struct one_row row, unsigned form, normkit_dtype type, struct normalizer n) {
    const struct ready_row ready = {vec_splat((real)n.gain),
                                    vec_splat((real)n.offset),
                                    row.x,
                                    row.weight,
                                    row.bias,
                                    row.y,
                                    type == REAL_TYPE ? STORAGE : type,
                                    type,
                                    false};
    int64_t at = 0;
    ROLLED_FOR (; at + VEC_LANES <= row.length; at += VEC_LANES)
        write_ready(&ready, form, at, VEC_LANES);
    if (at < row.length)
        write_ready(&ready, form, at, (int)row.length & (VEC_LANES - 1));
}

// It takes less time than the steps would need to call each other.
INLINE bool normalize_row_as(unsigned form, struct one_row *row) {
    const bool centred = !(form & PLAIN);
    struct tile tile;
    tile.columns = row->length;
    tile.x = (struct matrix){(char *)row->x, 0, 0};
    reg sums[SUM_FIELDS][REG_LANES];
    sum_few_rows((struct sum_job){&tile, form, POWERS, true, false, NULL, NULL}, 0, 1, sums);

    const double values = (double)row->length, per_value = 1 / values;
    const struct moments m = {0, centred ? total_of(sums[SUM][0]) : 0, total_of(sums[SQUARES][0]),
                              0};
    const struct spread s = find_spread(m, per_value, SIMD_F64);
    row->mean = s.mean + s.mean_low;
    row->rstd = find_rstd(s, values, row->eps, SIMD_F64);
    const struct normalizer n =
        make_normalizer(s.mean, s.mean_low, s.m2 * per_value, row->rstd, SIMD_F64);
    if (!is_ordinary(row->mean, row->rstd, SIMD_F64) ||
        (centred && (n.centre != 0 || is_off_centre(m, values, per_value))))
        return false;
    if (IS_NARROW && row->narrow_parameters) // NOLINT(bugprone-branch-clone): the types differ
        write_row(*row, form, quickest_type(), n);
    else
        write_row(*row, form, REAL_TYPE, n);
    return true;
}

static bool normalize_row(struct one_row *row) {
    return row->bias ? normalize_row_as(0, row) : normalize_row_as(PLAIN, row);
}

const struct usual_row_loops LOOPS_NAME(usual_rows, VARIANT) = {arrange_parameters, write_and_sum,
                                                                normalize_row};
#else
const struct usual_row_loops LOOPS_NAME(usual_rows, VARIANT) = {NULL, NULL, NULL};
#endif
