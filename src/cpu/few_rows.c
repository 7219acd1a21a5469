#include "few_rows.h"

#include "platform/float_mode.h"
#include "schedule.h"
#include "vectors.h"

// Only the loop for one row takes 16-bit parameters.
static bool takes_parameters(const struct geometry *g) {
    if (!has(g, OP_WEIGHT) || has(g, OP_BIAS) != g->centred)
        return false;
    const normkit_dtype type = type_of(g, OP_WEIGHT);
    return (type == g->arithmetic || (type == type_of(g, OP_X) && g->lines == 1)) &&
           is_dense(g, OP_WEIGHT, type) && (!g->centred || is_dense(g, OP_BIAS, type));
}

bool normkit_is_few_rows(const struct geometry *g) {
    const operand_set usual =
        BIT(OP_X) | BIT(OP_Y) | BIT(OP_WEIGHT) | BIT(OP_BIAS) | BIT(OP_MEAN) | BIT(OP_RSTD);
    if (g->operands & ~usual || !g->by_position || g->walk != ROWS || is_empty(g) ||
        g->lines > LARGEST_BATCH || g->lines * g->positions > normkit_tuning.few_rows_elements)
        return false;
    const normkit_dtype type = type_of(g, OP_X);
    return !g->zero_centred && !g->round_to && !g->activation && !g->is_l2 && g->groups == 1 &&
           !prefers_columns(g) && g->positions * dtype_size(g->arithmetic) <= LONGEST_SUM &&
           is_dense(g, OP_X, type) && is_dense(g, OP_Y, type) && g->layouts[OP_X].outer_rank == 1 &&
           g->layouts[OP_Y].outer_rank == 1 && takes_parameters(g);
}

static bool has_statistics(const struct geometry *g) { return has(g, OP_MEAN) || has(g, OP_RSTD); }

static NOINLINE void write_statistics(const struct geometry *g, const struct addresses *at,
                                      const struct loops *loops, const double *mean,
                                      const double *rstd) {
    const struct range all = {0, g->lines};
    normkit_write_vector(loops, vector_of(g, at, OP_MEAN, 0), all, NORMKIT_F64, mean);
    normkit_write_vector(loops, vector_of(g, at, OP_RSTD, 0), all, NORMKIT_F64, rstd);
}

static bool run_one_row(const struct geometry *g, const struct addresses *at,
                        const struct loops *loops) {
    struct one_row row;
    row.x = at->of[OP_X];
    row.weight = at->of[OP_WEIGHT];
    row.bias = at->of[OP_BIAS];
    row.y = at->of[OP_Y];
    row.length = g->positions;
    row.eps = g->eps;
    row.narrow_parameters = type_of(g, OP_WEIGHT) != g->arithmetic;
    const struct usual_row_loops *own = loops[type_of(g, OP_X)].usual_rows;
    if (!own->normalize_row || !own->normalize_row(&row))
        return false;
    if (has_statistics(g))
        write_statistics(g, at, loops, &row.mean, &row.rstd);
    return true;
}

// The rows are one batch, so the loop writes all or nothing.
static NOINLINE bool run_batch(const struct geometry *g, const struct addresses *at,
                               const struct loops *loops) {
    double mean[LARGEST_BATCH], rstd[LARGEST_BATCH];
    const struct formula formula = {.form = BY_POSITION | (g->centred ? 0 : PLAIN),
                                    .strip_rows = 1};
    const struct tile tile = {.rows = g->lines,
                              .columns = g->positions,
                              .x = {at->of[OP_X], outer_axes(&g->layouts[OP_X]).at[0].stride, 0},
                              .out = {at->of[OP_Y], outer_axes(&g->layouts[OP_Y]).at[0].stride, 0},
                              .weight = at->of[OP_WEIGHT],
                              .bias = at->of[OP_BIAS],
                              .formula = &formula};
    const struct whole_rows job = {.loops = &loops[type_of(g, OP_X)],
                                   .batch = g->lines,
                                   .centred = g->centred,
                                   .eps = g->eps,
                                   .mean = mean,
                                   .rstd = rstd};
    if (loops[g->arithmetic].lines->normalize_rows(&tile, &job) == 0)
        return false;
    if (has_statistics(g))
        write_statistics(g, at, loops, mean, rstd);
    return true;
}

bool normkit_run_few_rows(const struct geometry *g, const struct addresses *at) {
    const struct loops *loops = normkit_loops();
    const uint64_t float_mode = enter_default_float_mode();
    const bool done = (g->lines == 1 && run_one_row(g, at, loops)) ||
                      (type_of(g, OP_WEIGHT) == g->arithmetic && run_batch(g, at, loops));
    restore_float_mode(float_mode);
    return done;
}
