// Sums along a tile's rows or down its columns, in `real` lanes.
//
// A lane takes at most CHAIN addends before its sum joins a tree or a compensated total, so the
// error does not grow with the length. The order of additions depends only on that length, never
// on the register width or on the tile's other lines.
#ifndef NORMKIT_SUMS_H
#define NORMKIT_SUMS_H

#include "activation.h"

enum { CHAIN = 8 };

// Element i of a row goes to lane i % ROW_LANES, however many registers that takes.
#define ROW_LANES ((int)(128 / sizeof(real)))
#define ROW_VECS (ROW_LANES / VEC_LANES)
#define ROW_REGS (ROW_LANES / REG_LANES)

enum terms {
    POWERS,     // x^2 and x
    DEVIATIONS, // the same of x - shift
    GRADIENTS,  // dy * normal, dy and normal
    WEIGHTED,   // the same with dy * weight for dy
};

struct sum_job {
    struct variant v;
    enum terms terms;
    enum direction direction;
    const struct tile *tile;
    const struct factors *factors;
};

// A plain norm needs only the first term.
INLINE int term_count(struct sum_job job) {
    return job.v.plain ? 1 : job.terms < GRADIENTS || activates(job.v) ? 2 : 3;
}

struct sums {
    vec first, second, third;
};

INLINE vec sum_at(struct sums sums, int term) {
    return term == 0 ? sums.first : term == 1 ? sums.second : sums.third;
}

// -0 rather than 0, because adding to it changes nothing and so compiles to nothing.
INLINE struct sums no_sums(void) {
    return (struct sums){vec_splat(-(real)0), vec_splat(-(real)0), vec_splat(-(real)0)};
}

INLINE struct sums add_sums(struct sums a, struct sums b) {
    return (struct sums){vec_add(a.first, b.first), vec_add(a.second, b.second),
                         vec_add(a.third, b.third)};
}

// Adds the terms of n elements of one row.
INLINE struct sums add_own_terms(struct sum_job job, struct sums sums, int64_t row, int64_t column,
                                 int n) {
    const struct variant v = job.v;
    const struct tile *tile = job.tile;
    struct lanes lanes = {0};
    fetch_statistics(v, job.factors, DOWN, row, n, &lanes);
    fetch_statistics(v, job.factors, ACROSS, column, n, &lanes);
    const char *x = address(v, tile->x, row, column);
    if (job.direction == DOWN) // the hardware does not foresee a walk down strips
        prefetch(v, x, tile->x.ahead);

    // Lanes past n load as 0, but are not 0 once shifted.
    if (job.terms < GRADIENTS) {
        vec value = load_scaled(v, x, &lanes, n);
        if (job.terms == DEVIATIONS)
            value = vec_first(v.type, vec_sub(value, lanes.shift), n);
        return (struct sums){vec_fma(value, value, sums.first), vec_add(sums.second, value),
                             sums.third};
    }

    const bool along_lines = (job.direction == ACROSS) == (v.walk == ROWS);
    if (along_lines && !activates(v))
        lanes.offset = vec_splat(-(real)0);
    vec normal = vec_first(v.type, load_normal(v, x, &lanes, n), n);
    if (rounds(v) && !along_lines)
        normal = round_lanes(v.round_to, normal);
    const char *dy = address(v, tile->dy, row, column);
    if (job.direction == DOWN)
        prefetch(v, dy, tile->dy.ahead);
    vec g = vec_load(v.type, dy, n);
    if (activates(v)) {
        const enum direction lines = parameter_direction(v);
        const int64_t line = lines == DOWN ? row : column;
        g = pass_gradient(v,
                          vec_fma(normal, fetch(v, job.factors->weight, lines, line, n),
                                  fetch(v, job.factors->bias, lines, line, n)),
                          g);
    }
    if (v.rescaled && along_lines)
        g = vec_mul(g, lanes.damping);
    if (job.terms == WEIGHTED)
        g = vec_mul(g, fetch(v, job.factors->weight, job.direction,
                             job.direction == ACROSS ? column : row, n));
    return (struct sums){vec_fma(g, normal, sums.first), vec_add(sums.second, g),
                         vec_add(sums.third, normal)};
}

// One copy serves all the loops for rescaled lines. By value, each call's sums would take stack.
static __attribute__((noinline)) void add_rescaled_terms(const struct sum_job *job,
                                                         struct sums *sums, int64_t row,
                                                         int64_t column, int n) {
    *sums = add_own_terms(*job, *sums, row, column, n);
}

INLINE struct sums add_terms(struct sum_job job, struct sums sums, int64_t row, int64_t column,
                             int n) {
    if (!job.v.rescaled)
        return add_own_terms(job, sums, row, column, n);
    const struct sum_job copy = job; // or the other loops would keep theirs in memory
    struct sums added = sums;
    add_rescaled_terms(&copy, &added, row, column, n);
    return added;
}

// Adds the terms at a number of steps from (row, column) in the job's direction.
INLINE struct sums add_step(struct sum_job job, struct sums sums, int64_t row, int64_t column,
                            int64_t step, int n) {
    return job.direction == DOWN ? add_terms(job, sums, row + step, column, n)
                                 : add_terms(job, sums, row, column + step * ROW_LANES, n);
}

// Sums steps [first, end), of which there is at least one.
INLINE struct sums sum_chain(struct sum_job job, int64_t row, int64_t column, int64_t first,
                             int64_t end, int n) {
    struct sums sums = add_step(job, no_sums(), row, column, first, n);
#pragma GCC unroll 1
    for (int64_t step = first + 1; step < end; step++)
        sums = add_step(job, sums, row, column, step, n);
    return sums;
}

// Two chains at once hide the latency of the additions. With three terms they would spill from
// AVX2's 16 registers, and an activation has enough else to do.
INLINE bool fits_two_chains(struct sum_job job) {
    return !job.v.fused && (SIMD_REGISTER_BYTES != 32 || term_count(job) < SUMS);
}

// ---- Along rows ----

_Static_assert(!SIMD_PAIRS || ROW_VECS == 2, "sum_row folds pairs from two vectors");

// Constants, so that the loop over rows is tight where they are short.
enum row_length { ONE_STEP, ONE_CHAIN, ANY_LENGTH };

// The sums in all of a row's lanes.
struct row_sums {
    struct sums at[ROW_VECS];
};

#define FOR_EACH_ROW_VEC(i) _Pragma("GCC unroll 4") for (int i = 0; i < ROW_VECS; i++)

INLINE struct row_sums no_row_sums(void) {
    struct row_sums sums;
    FOR_EACH_ROW_VEC(i) { sums.at[i] = no_sums(); }
    return sums;
}

INLINE struct row_sums add_row_sums(struct row_sums a, struct row_sums b) {
    FOR_EACH_ROW_VEC(i) { a.at[i] = add_sums(a.at[i], b.at[i]); }
    return a;
}

// A row is read in order, as far as the registers allow, which hardware prefetchers repay.
INLINE struct row_sums sum_row_chain(struct sum_job job, int64_t row, int64_t first, int64_t end) {
    struct row_sums sums;
    if (!fits_two_chains(job)) {
        FOR_EACH_ROW_VEC(i) {
            sums.at[i] = sum_chain(job, row, i * VEC_LANES, first, end, VEC_LANES);
        }
        return sums;
    }
    FOR_EACH_ROW_VEC(i) {
        sums.at[i] = add_step(job, no_sums(), row, i * VEC_LANES, first, VEC_LANES);
    }
#pragma GCC unroll 1
    for (int64_t step = first + 1; step < end; step++)
        FOR_EACH_ROW_VEC(i) {
            sums.at[i] = add_step(job, sums.at[i], row, i * VEC_LANES, step, VEC_LANES);
        }
    return sums;
}

// Sums a block of at most 2 * CHAIN steps.
INLINE struct row_sums sum_row_block(struct sum_job job, int64_t row, int64_t first,
                                     int64_t steps) {
    const struct row_sums sums = sum_row_chain(job, row, first, first + least(steps, CHAIN));
    return steps <= CHAIN
               ? sums
               : add_row_sums(sums, sum_row_chain(job, row, first + CHAIN, first + steps));
}

INLINE struct row_sums sum_row_lanes(struct sum_job job, int64_t row, enum row_length length) {
    const int64_t columns = job.tile->columns, steps = (int64_t)((uint64_t)columns / ROW_LANES);
    struct row_sums sums = no_row_sums();
    if (length != ANY_LENGTH) {
        sums = sum_row_chain(job, row, 0, length == ONE_STEP ? 1 : steps);
    } else {
        const int64_t blocks = steps / (2 * CHAIN);
        for (int64_t block = 0; block < blocks;) {
            struct row_sums some = sum_row_block(job, row, block * 2 * CHAIN, 2 * CHAIN);
            while (++block < blocks && block % CHAIN != 0)
                some = add_row_sums(some, sum_row_block(job, row, block * 2 * CHAIN, 2 * CHAIN));
            sums = add_row_sums(sums, some);
        }
        if (steps % (2 * CHAIN) != 0)
            sums = add_row_sums(sums,
                                sum_row_block(job, row, blocks * 2 * CHAIN, steps % (2 * CHAIN)));
    }
    FOR_EACH_ROW_VEC(i) {
        const int64_t last = steps * ROW_LANES + i * VEC_LANES;
        if (last < columns)
            sums.at[i] =
                add_terms(job, sums.at[i], row, last, (int)least(VEC_LANES, columns - last));
    }
    return sums;
}

// Halves `count` registers down to one by adding neighbouring lanes.
INLINE reg fold_registers(reg *regs, int count) {
#pragma GCC unroll 4
    for (; count > 1; count /= 2)
#pragma GCC unroll 8
        for (int i = 0; i < count / 2; i++)
            regs[i] = reg_add_neighbours(regs[2 * i], regs[2 * i + 1]);
    return regs[0];
}

// Leaves one register for each term, `spacing` apart, whose lanes remain to be added.
INLINE void sum_row(struct sum_job job, int64_t row, enum row_length length, reg *folded,
                    int spacing) {
    reg regs[SUMS][ROW_REGS];
    const struct row_sums sums = sum_row_lanes(job, row, length);
    FOR_EACH_ROW_VEC(i) {
        for (int term = 0; term < term_count(job); term++) {
            regs[term][2 * i] = sum_at(sums.at[i], term).lo;
            regs[term][2 * i + 1] = sum_at(sums.at[i], term).hi;
        }
    }
    for (int term = 0; term < term_count(job); term++) {
        for (int i = 0; i < ROW_REGS / 2; i++)
            regs[term][i] = reg_add(regs[term][i], regs[term][i + ROW_REGS / 2]);
        // In pairs, neighbouring elements already share a lane.
        folded[term * spacing] = is_paired(job.v.type) ? reg_add(regs[term][0], regs[term][1])
                                                       : fold_registers(regs[term], ROW_REGS / 2);
    }
}

INLINE reg add_few_lanes(reg *regs, int count) {
#pragma GCC unroll 4
    for (int width = REG_LANES / 2; width > 1; width /= 2)
        if (count > width / 2) {
            reg few[REG_LANES / 2];
            for (int i = 0; i < width; i++)
                few[i] = regs[i < count ? i : 0];
            reg all = fold_registers(few, width);
            for (int done = width; done < REG_LANES; done *= 2)
                all = reg_add_neighbours(all, all);
            return all;
        }
    reg all = regs[0];
    for (int done = 1; done < REG_LANES; done *= 2)
        all = reg_add_neighbours(all, all);
    return all;
}

// Adds up the lanes of each of `count` <= REG_LANES registers. Later totals repeat earlier ones.
INLINE void add_lanes(reg *regs, int count, double *totals) {
    reg all;
    if (count > REG_LANES / 2) {
        for (int i = count; i < REG_LANES; i++)
            regs[i] = regs[0];
        all = fold_registers(regs, REG_LANES);
    } else {
        all = add_few_lanes(regs, count);
    }
    real lanes[REG_LANES];
    memcpy(lanes, &all, sizeof all);
    for (int i = 0; i < REG_LANES; i++)
        totals[i] = lanes[i];
}

// Rows go a register's worth at a time and share the shuffles of their last additions, whose
// latency would otherwise bound short rows.
INLINE void sum_rows(struct sum_job job, int64_t first, int64_t end, double *const totals[SUMS]) {
    for (int64_t row = first; row < end; row += REG_LANES) {
        const int count = (int)least(REG_LANES, end - row);
        reg folded[SUMS * REG_LANES];
        const int64_t steps = job.tile->columns / ROW_LANES;
        const bool specializes = !job.v.rescaled && !job.v.fused;
        if (steps == 1 && specializes)
            for (int i = 0; i < count; i++)
                sum_row(job, row + i, ONE_STEP, folded + i, REG_LANES);
        else if (steps > 1 && steps <= CHAIN && specializes)
            for (int i = 0; i < count; i++)
                sum_row(job, row + i, ONE_CHAIN, folded + i, REG_LANES);
        else
            for (int i = 0; i < count; i++)
                sum_row(job, row + i, ANY_LENGTH, folded + i, REG_LANES);
        for (int term = 0; term < term_count(job); term++)
            add_lanes(folded + term * REG_LANES, count, totals[term] + row);
    }
}

// ---- Down columns ----

#define PANEL ((int)(2048 / sizeof(real)))

struct panel {
    _Alignas(64) real high[SUMS][PANEL], low[SUMS][PANEL];
};

// Kahan's summation: `low` keeps what `high` could not hold.
INLINE void add_to_panel(struct sum_job job, struct sums sums, bool is_first, struct panel *panel,
                         int64_t at) {
    for (int term = 0; term < term_count(job); term++) {
        vec high = sum_at(sums, term), low = vec_splat(0);
        if (!is_first) {
            const vec before = vec_load_all(REAL_TYPE, panel->high[term] + at);
            const vec addend = vec_add(high, vec_load_all(REAL_TYPE, panel->low[term] + at));
            high = vec_add(before, addend);
            low = vec_sub(addend, vec_sub(high, before));
        }
        vec_store_all(REAL_TYPE, panel->high[term] + at, high, false);
        vec_store_all(REAL_TYPE, panel->low[term] + at, low, false);
    }
}

INLINE void unpair_lanes(real *lanes) {
    vec_store_all(REAL_TYPE, lanes, vec_from_pairs(vec_load_all(REAL_TYPE, lanes)), false);
}

// Sums at most 2 * CHAIN steps, and at least one.
INLINE struct sums sum_chains_in_turn(struct sum_job job, int64_t row, int64_t column,
                                      int64_t steps, int n) {
    const struct sums sums = sum_chain(job, row, column, 0, least(steps, CHAIN), n);
    return steps <= CHAIN ? sums : add_sums(sums, sum_chain(job, row, column, CHAIN, steps, n));
}

// The same for exactly 2 * CHAIN steps.
INLINE struct sums sum_chains_at_once(struct sum_job job, int64_t row, int64_t column, int n) {
    struct sums first = add_step(job, no_sums(), row, column, 0, n);
    struct sums second = add_step(job, no_sums(), row, column, CHAIN, n);
#pragma GCC unroll 1
    for (int64_t step = 1; step < CHAIN; step++) {
        first = add_step(job, first, row, column, step, n);
        second = add_step(job, second, row, column, CHAIN + step, n);
    }
    return add_sums(first, second);
}

INLINE struct sums sum_strip(struct sum_job job, int64_t row, int64_t column, int n) {
    const int64_t steps = job.tile->rows - row;
    if (steps < 2 * CHAIN)
        return sum_chains_in_turn(job, row, column, steps, n);
    return fits_two_chains(job) ? sum_chains_at_once(job, row, column, n)
                                : sum_chains_in_turn(job, row, column, 2 * CHAIN, n);
}

INLINE void sum_columns(struct sum_job job, int64_t first, int64_t end, double *const totals[SUMS],
                        struct panel *panel) {
    for (; first < end; first += PANEL) {
        const int64_t width = least(PANEL, end - first);
        for (int64_t row = 0; row < job.tile->rows; row += 2 * CHAIN) {
            int64_t at = 0;
            for (; at + VEC_LANES <= width; at += VEC_LANES)
                add_to_panel(job, sum_strip(job, row, first + at, VEC_LANES), row == 0, panel, at);
            if (at < width)
                add_to_panel(job, sum_strip(job, row, first + at, (int)(width % VEC_LANES)),
                             row == 0, panel, at);
        }
        for (int term = 0; term < term_count(job); term++) {
            real *high = panel->high[term], *low = panel->low[term];
            for (int64_t at = 0; is_paired(job.v.type) && at < width; at += VEC_LANES) {
                unpair_lanes(high + at);
                unpair_lanes(low + at);
            }
            for (int64_t i = 0; i < width; i++)
                totals[term][first + i] = (double)high[i] + low[i];
        }
    }
}

// ---- Specializations ----

// Sums rows or columns [first, end) of a tile, each term to its own array.
typedef void sum_function(const struct tile *, const struct factors *, int64_t first, int64_t end,
                          double *const totals[SUMS]);

INLINE void sum_tile(struct sum_job job, int64_t first, int64_t end, double *const totals[SUMS],
                     struct panel *panel) {
    // Copies, so that the compiler need not fear the stores.
    const struct tile tile = *job.tile;
    const struct factors factors = *job.factors;
    job.tile = &tile;
    job.factors = &factors;
    job.v = with_fusions(job.v, &factors);
    if (job.direction == ACROSS)
        sum_rows(job, first, end, totals);
    else
        sum_columns(job, first, end, totals, panel);
}

INLINE void sum_typed(normkit_dtype type, struct sum_job job, int64_t first, int64_t end,
                      double *const totals[SUMS], struct panel *panel) {
    const bool loads_factors =
        job.direction == ACROSS && (job.terms == WEIGHTED || job.v.walk == COLUMNS);
    job.v.type = loads_factors ? type : in_any_order(type);
    sum_tile(job, first, end, totals, panel);
}

static __attribute__((noinline, cold)) void sum_rescaled(struct sum_job job, int64_t first,
                                                         int64_t end, double *const totals[SUMS]) {
    struct panel panel;
    job.v.type = SIMD_F64 ? REAL_TYPE : job.tile->type;
    job.v.rescaled = true;
    sum_tile(job, first, end, totals, &panel);
}

#define DEFINE_SUM(name, terms, direction, ...)                                                    \
    static void name(const struct tile *tile, const struct factors *factors, int64_t first,        \
                     int64_t end, double *const totals[SUMS]) {                                    \
        const struct sum_job job = {{__VA_ARGS__}, terms, direction, tile, factors};               \
        struct panel panel;                                                                        \
        if (factors->rescaled)                                                                     \
            sum_rescaled((struct sum_job){{__VA_ARGS__}, terms, direction, tile, factors}, first,  \
                         end, totals);                                                             \
        else                                                                                       \
            WITH_CONSTANT_TYPE(tile->type, sum_typed, job, first, end, totals, &panel);            \
    }

DEFINE_SUM(sum_row_squares, POWERS, ACROSS, .walk = ROWS, .by_position = true, .plain = true)
DEFINE_SUM(sum_row_powers, POWERS, ACROSS, .walk = ROWS, .by_position = true)
DEFINE_SUM(sum_row_deviations, DEVIATIONS, ACROSS, .walk = ROWS)
DEFINE_SUM(sum_row_products, WEIGHTED, ACROSS, .walk = ROWS, .by_position = true, .plain = true)
DEFINE_SUM(sum_row_weighted, WEIGHTED, ACROSS, .walk = ROWS, .by_position = true)
DEFINE_SUM(sum_row_gradients, GRADIENTS, ACROSS, .walk = ROWS)
DEFINE_SUM(sum_column_powers, POWERS, DOWN, .walk = COLUMNS)
DEFINE_SUM(sum_column_deviations, DEVIATIONS, DOWN, .walk = COLUMNS)
DEFINE_SUM(sum_column_weighted, WEIGHTED, DOWN, .walk = COLUMNS, .by_position = true)
DEFINE_SUM(sum_column_gradients, GRADIENTS, DOWN, .walk = COLUMNS)
DEFINE_SUM(sum_row_rectified, GRADIENTS, ACROSS, .walk = ROWS, .fused = true)
DEFINE_SUM(sum_row_smooth, GRADIENTS, ACROSS, .walk = ROWS, .fused = true, .smooth = true)
DEFINE_SUM(sum_column_rectified, GRADIENTS, DOWN, .walk = COLUMNS, .fused = true)
DEFINE_SUM(sum_column_smooth, GRADIENTS, DOWN, .walk = COLUMNS, .fused = true, .smooth = true)
DEFINE_SUM(sum_across_lines, GRADIENTS, ACROSS, .walk = COLUMNS, .by_position = true)

INLINE int64_t line_count(const struct tile *tile) {
    return tile->walk == ROWS ? tile->rows : tile->columns;
}

INLINE int64_t position_count(const struct tile *tile) {
    return tile->walk == ROWS ? tile->columns : tile->rows;
}

#endif
