// Sums along a tile's rows or down its columns, in `real` lanes.
//
// A lane takes CHAIN addends, or twice that, before its sum joins a tree or a compensated total, so
// the error does not grow with the length. The order of additions depends only on that length,
// never on the register width or on the tile's other lines.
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

// The hardware does not foresee a walk down strips. Along rows it stops at each page, but only
// wide vectors leave the time to help it.
INLINE const char *summed_at(struct sum_job job, struct matrix matrix, int64_t row,
                             int64_t column) {
    const char *at = address(job.v, matrix, row, column);
    if (job.direction == DOWN)
        prefetch(L1, job.v, at, matrix.ahead);
    else if (SIMD_REGISTER_BYTES == 64)
        prefetch(L1, job.v, at, NEAR_AHEAD);
    return at;
}

// Adds the terms of n elements of one row.
INLINE struct sums add_own_terms(struct sum_job job, struct sums sums, int64_t row, int64_t column,
                                 int n) {
    const struct variant v = job.v;
    const struct tile *tile = job.tile;
    struct lanes lanes = {0};
    fetch_statistics(v, job.factors, DOWN, row, n, &lanes);
    fetch_statistics(v, job.factors, ACROSS, column, n, &lanes);
    const char *x = summed_at(job, tile->x, row, column);

    // Lanes past n load as 0, but are not 0 once shifted.
    if (job.terms < GRADIENTS) {
        vec value = load_scaled(v, x, &lanes, n);
        if (job.terms == DEVIATIONS)
            value = vec_first(v.type, vec_sub(value, lanes.shift), n);
        return (struct sums){vec_fma(value, value, sums.first), vec_add(sums.second, value),
                             sums.third};
    }

    const bool along_lines = (job.direction == ACROSS) == (v.walk == ROWS);
    vec normal = along_lines && !activates(v) && !v.plain
                     ? vec_mul(vec_sub(load_scaled(v, x, &lanes, n), lanes.shift), lanes.gain)
                     : load_normal(v, x, &lanes, n);
    normal = vec_first(v.type, normal, n);
    if (rounds(v) && !along_lines)
        normal = round_lanes(v.round_to, normal);
    vec g = vec_load(v.type, summed_at(job, tile->dy, row, column), n);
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

// ---- Along rows ----

_Static_assert(!SIMD_PAIRS || ROW_VECS == 2, "sum_row folds pairs from two vectors");

// Constants, so that the loop over rows is tight where they are short.
enum row_length { UNDER_A_STEP, ONE_STEP, ONE_CHAIN, ANY_LENGTH };

// The sums in all of a row's lanes. In all terms but the first, the two halves of a step share
// their lanes, so that three terms fit AVX2's 16 registers.
struct row_sums {
    reg at[SUMS][ROW_REGS];
};

#define UNROLLED _Pragma("GCC unroll 8")
#define FOR_EACH_ROW_SUM(job, term, i)                                                             \
    UNROLLED for (int term = 0; term < SUMS; term++) if (term < term_count(job))                   \
        UNROLLED for (int i = 0; i < ROW_REGS; i++) if (term == 0 || i < ROW_REGS / 2)

INLINE struct row_sums no_row_sums(void) {
    struct row_sums sums;
    UNROLLED for (int term = 0; term < SUMS; term++) UNROLLED for (int i = 0; i < ROW_REGS; i++)
        sums.at[term][i] = no_sums().first.lo;
    return sums;
}

// Leaves them in memory, or the compiler would spill the inner loop's sums instead.
INLINE void set_aside(struct sum_job job, struct row_sums *into, const struct row_sums *sums,
                      bool is_first) {
    if (is_first) {
        FOR_EACH_ROW_SUM(job, term, i) { into->at[term][i] = sums->at[term][i]; }
    } else {
        FOR_EACH_ROW_SUM(job, term, i) {
            into->at[term][i] = reg_add(into->at[term][i], sums->at[term][i]);
        }
    }
    __asm__("" : "+m"(*into));
}

// Adds the terms of a step's first n elements.
INLINE struct row_sums add_row_step(struct sum_job job, struct row_sums sums, int64_t row,
                                    int64_t step, int n) {
    // Moments add the halves to each other first, which keeps their chains short.
    const bool joins_halves = job.terms < GRADIENTS;
    struct row_sums own = joins_halves ? no_row_sums() : sums;
    UNROLLED for (int i = 0; i < ROW_VECS; i++) {
        if (i * VEC_LANES >= n)
            break;
        const struct sums terms = add_terms(
            job,
            (struct sums){
                {sums.at[0][2 * i], sums.at[0][2 * i + 1]}, no_sums().second, no_sums().third},
            row, step * ROW_LANES + i * VEC_LANES, (int)least(n - i * VEC_LANES, VEC_LANES));
        sums.at[0][2 * i] = terms.first.lo;
        sums.at[0][2 * i + 1] = terms.first.hi;
        UNROLLED for (int term = 1; term < SUMS; term++) {
            reg *lo = &own.at[term][2 * i % (ROW_REGS / 2)],
                *hi = &own.at[term][(2 * i + 1) % (ROW_REGS / 2)];
            *lo = reg_add(*lo, sum_at(terms, term).lo);
            *hi = reg_add(*hi, sum_at(terms, term).hi);
        }
    }
    FOR_EACH_ROW_SUM(job, term, i) {
        if (term > 0)
            sums.at[term][i] =
                joins_halves ? reg_add(sums.at[term][i], own.at[term][i]) : own.at[term][i];
    }
    return sums;
}

// Sums steps [first, end), of which there is at least one.
INLINE struct row_sums sum_row_chain(struct sum_job job, int64_t row, int64_t first, int64_t end) {
    struct row_sums sums = add_row_step(job, no_row_sums(), row, first, ROW_LANES);
#pragma GCC unroll 1
    for (int64_t step = first + 1; step < end; step++)
        sums = add_row_step(job, sums, row, step, ROW_LANES);
    return sums;
}

// Steps make chains, chains make blocks, and blocks the whole.
INLINE struct row_sums sum_row_blocks(struct sum_job job, int64_t row, int64_t steps) {
    struct row_sums block, whole;
    for (int64_t first = 0; first < steps; first += CHAIN * CHAIN) {
        const int64_t end = least(first + CHAIN * CHAIN, steps);
#pragma GCC unroll 1
        for (int64_t step = first; step < end; step += CHAIN) {
            const struct row_sums chain = sum_row_chain(job, row, step, least(step + CHAIN, end));
            set_aside(job, &block, &chain, step == first);
        }
        set_aside(job, &whole, &block, first == 0);
    }
    struct row_sums sums = no_row_sums();
    FOR_EACH_ROW_SUM(job, term, i) { sums.at[term][i] = whole.at[term][i]; }
    return sums;
}

INLINE struct row_sums sum_row_lanes(struct sum_job job, int64_t row, enum row_length length) {
    const int64_t columns = job.tile->columns, steps = (int64_t)((uint64_t)columns / ROW_LANES);
    struct row_sums sums = no_row_sums();
    if (length == UNDER_A_STEP)
        return add_row_step(job, sums, row, 0, (int)columns & (ROW_LANES - 1));
    if (length != ANY_LENGTH)
        sums = sum_row_chain(job, row, 0, length == ONE_STEP ? 1 : steps);
    else if (steps > 0)
        sums = sum_row_blocks(job, row, steps);
    const int rest = (int)columns & (ROW_LANES - 1);
    return rest == 0 ? sums : add_row_step(job, sums, row, steps, rest);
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
    struct row_sums sums = sum_row_lanes(job, row, length);
    UNROLLED for (int i = 0; i < ROW_REGS / 2; i++) sums.at[0][i] =
        reg_add(sums.at[0][i], sums.at[0][i + ROW_REGS / 2]);
    UNROLLED for (int term = 0; term < term_count(job); term++) {
        reg *regs = sums.at[term];
        folded[term * spacing] =
            SIMD_PAIRS ? vec_start_total((vec){regs[0], regs[1]}, is_paired(job.v.type))
                       : fold_registers(regs, ROW_REGS / 2);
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
INLINE void add_lanes(reg *regs, int count, bool paired, double *totals) {
    reg all;
    if (SIMD_PAIRS || count > REG_LANES / 2) {
        for (int i = count; i < REG_LANES; i++)
            regs[i] = regs[0];
        all = SIMD_PAIRS ? reg_finish_totals(regs, paired) : fold_registers(regs, REG_LANES);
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
        if (steps == 0 && specializes)
            for (int i = 0; i < count; i++)
                sum_row(job, row + i, UNDER_A_STEP, folded + i, REG_LANES);
        else if (steps == 1 && specializes)
            for (int i = 0; i < count; i++)
                sum_row(job, row + i, ONE_STEP, folded + i, REG_LANES);
        else if (steps > 1 && steps <= CHAIN && specializes)
            for (int i = 0; i < count; i++)
                sum_row(job, row + i, ONE_CHAIN, folded + i, REG_LANES);
        else
            for (int i = 0; i < count; i++)
                sum_row(job, row + i, ANY_LENGTH, folded + i, REG_LANES);
        for (int term = 0; term < term_count(job); term++)
            add_lanes(folded + term * REG_LANES, count, is_paired(job.v.type), totals[term] + row);
    }
}

// ---- Down columns ----

#define PANEL ((int)(2048 / sizeof(real)))

enum { ROWS_PER_CARRY = CHAIN * STRIP_ROWS };

// Strips are added to `low`, which is carried into `high` before its error can grow.
struct panel {
    _Alignas(64) real high[SUMS][PANEL], low[SUMS][PANEL];
    paired_factor pairs[5];
};

// Adds the strips of rows [first, end) to `low`.
INLINE void add_strips(struct sum_job job, int64_t first, int64_t end, int64_t column, int n,
                       struct panel *panel, int64_t at) {
    struct sums low = {vec_load_all(REAL_TYPE, panel->low[0] + at),
                       vec_load_all(REAL_TYPE, panel->low[1] + at),
                       vec_load_all(REAL_TYPE, panel->low[2] + at)};
    const bool unrolls = __builtin_constant_p(n) && !job.v.fused && !job.v.rescaled;
    for (; unrolls && first + STRIP_ROWS <= end; first += STRIP_ROWS) {
        struct sums strip = no_sums();
        UNROLLED for (int i = 0; i < STRIP_ROWS; i++) strip =
            add_terms(job, strip, first + i, column, n);
        low = add_sums(low, strip);
    }
#pragma GCC unroll 1
    for (; first < end; first += STRIP_ROWS) {
        struct sums strip = no_sums();
#pragma GCC unroll 1
        for (int64_t row = first; row < least(first + STRIP_ROWS, end); row++)
            strip = add_terms(job, strip, row, column, n);
        low = add_sums(low, strip);
    }
    UNROLLED for (int term = 0; term < term_count(job); term++)
        vec_store_all(REAL_TYPE, panel->low[term] + at, sum_at(low, term), false);
}

// Kahan's summation: `low` keeps what `high` could not hold.
static void carry_panel(struct panel *panel, int terms, int64_t width) {
    for (int term = 0; term < terms; term++)
        for (int64_t at = 0; at < width; at += VEC_LANES) {
            real *high = panel->high[term] + at, *low = panel->low[term] + at;
            const vec before = vec_load_all(REAL_TYPE, high), addend = vec_load_all(REAL_TYPE, low);
            const vec sum = vec_add(before, addend);
            vec_store_all(REAL_TYPE, high, sum, false);
            vec_store_all(REAL_TYPE, low, vec_sub(addend, vec_sub(sum, before)), false);
        }
}

INLINE void unpair_lanes(real *lanes) {
    vec_store_all(REAL_TYPE, lanes, vec_from_pairs(vec_load_all(REAL_TYPE, lanes)), false);
}

static void clear_panel(struct panel *panel, int terms, int64_t width) {
    for (int term = 0; term < terms; term++) {
        memset(panel->high[term], 0, (size_t)round_up(width, VEC_LANES) * sizeof(real));
        memset(panel->low[term], 0, (size_t)round_up(width, VEC_LANES) * sizeof(real));
    }
}

static void read_panel(struct panel *panel, int term, bool paired, int64_t width, double *totals) {
    real *high = panel->high[term], *low = panel->low[term];
    for (int64_t at = 0; SIMD_PAIRS && paired && at < width; at += VEC_LANES) {
        unpair_lanes(high + at);
        unpair_lanes(low + at);
    }
    for (int64_t i = 0; i < width; i++)
        totals[i] = (double)high[i] + low[i];
}

INLINE void sum_columns(struct sum_job job, int64_t first, int64_t end, double *const totals[SUMS],
                        struct panel *panel) {
    for (; first < end; first += PANEL) {
        const int64_t width = least(PANEL, end - first);
        clear_panel(panel, term_count(job), width);
        const int64_t rows = job.tile->rows;
        const int64_t depth = strip_depth(width * dtype_size(job.v.type));
        for (int64_t row = 0; row < rows; row += depth) {
            const int64_t last = least(row + depth, rows);
            if (row > 0 && row % ROWS_PER_CARRY == 0)
                carry_panel(panel, term_count(job), width);
            int64_t at = 0;
            if (last - row == STRIP_ROWS && !job.v.fused && !job.v.rescaled)
                for (; at + VEC_LANES <= width; at += VEC_LANES)
                    add_strips(job, row, row + STRIP_ROWS, first + at, VEC_LANES, panel, at);
            for (; at + VEC_LANES <= width; at += VEC_LANES)
                add_strips(job, row, last, first + at, VEC_LANES, panel, at);
            if (at < width)
                add_strips(job, row, last, first + at, (int)(width % VEC_LANES), panel, at);
        }
        for (int term = 0; term < term_count(job); term++)
            read_panel(panel, term, is_paired(job.v.type), width, totals[term] + first);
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
    struct factors factors = *job.factors;
    job.tile = &tile;
    job.factors = &factors;
    job.v = with_fusions(job.v, &factors);
    pair_factors(job.v,
                 (job.terms > POWERS ? SHIFT : 0) | (job.terms > DEVIATIONS ? GAIN : 0) |
                     (activates(job.v) ? OFFSET | WEIGHT | BIAS : 0),
                 end, &factors, panel ? panel->pairs : NULL);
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
                                                         int64_t end, double *const totals[SUMS],
                                                         struct panel *panel) {
    job.v.type = SIMD_F64 ? REAL_TYPE : job.tile->type;
    job.v.rescaled = true;
    sum_tile(job, first, end, totals, panel);
}

// A row walk gets no panel, so that the compiler can leave it off the stack.
#define DEFINE_SUM(name, terms, direction, ...)                                                    \
    static void name(const struct tile *tile, const struct factors *factors, int64_t first,        \
                     int64_t end, double *const totals[SUMS]) {                                    \
        const struct sum_job job = {{__VA_ARGS__}, terms, direction, tile, factors};               \
        struct panel storage;                                                                      \
        struct panel *panel = job.v.walk == COLUMNS ? &storage : NULL;                             \
        if (factors->rescaled)                                                                     \
            sum_rescaled((struct sum_job){{__VA_ARGS__}, terms, direction, tile, factors}, first,  \
                         end, totals, panel);                                                      \
        else                                                                                       \
            WITH_CONSTANT_TYPE(tile->type, sum_typed, job, first, end, totals, panel);             \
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
