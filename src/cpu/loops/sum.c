// Sums along a tile's rows or down its columns.
//
// No lane takes more than 8 or 16 addends before its sum joins a longer one, so the error does not
// grow with the length. The order of additions depends only on that length: never on the width of
// a register, or on the tile's other lines.
#include "activation.h"
#include "math/factors.h"
#include "math/moments.h"

// Every sum is of left * right, of left, or of right.
struct pair {
    vec left, right;
};

INLINE int count_sums(unsigned form, enum terms terms) {
    return form & PLAIN ? 1 : terms == PROJECTIONS && !activates(form) ? 3 : 2;
}

// Of n elements of one row. The other lanes are 0.
INLINE struct pair load_pair(const struct tile *tile, unsigned form, enum terms terms, int64_t row,
                             int64_t column, int n) {
    vec normal = load(address(tile->x, row, column), n);
    if (form & EXTREME)
        normal = vec_mul(normal, fetch(tile, form, PRESCALE, row, column, n));
    if (terms != POWERS && !(form & PLAIN))
        normal = vec_first(vec_sub(normal, fetch(tile, form, CENTRE, row, column, n)), n);
    if (terms <= DEVIATIONS) {
        normal = vec_held(normal);
        return (struct pair){normal, normal};
    }

    const vec gain = fetch(tile, form, GAIN, row, column, n);
    const bool has_offset = terms == POSITION_TOTALS || activates(form);
    normal = has_offset ? vec_fma(normal, gain, fetch(tile, form, OFFSET, row, column, n))
                        : vec_mul(normal, gain);
    normal = vec_first(normal, n);
    vec g = vec_held(load(address(tile->dy, row, column), n));
    if (terms == POSITION_TOTALS)
        return (struct pair){g,
                             form & ROUNDS ? round_lanes(tile->formula->round_to, normal) : normal};
    if (activates(form)) {
        const vec z = vec_fma(normal, fetch(tile, form, WEIGHT, row, column, n),
                              fetch(tile, form, BIAS, row, column, n));
        g = pass_gradient(form, tile->formula, z, g);
    }
    if (form & EXTREME)
        g = vec_mul(g, fetch(tile, form, DAMPING, row, column, n));
    if (form & BY_POSITION)
        g = vec_mul(g, fetch_parameter(tile->weight, form, row, column, n));
    return (struct pair){g, normal};
}

// One copy serves the loops that test their form as they run.
static NOINLINE void load_any_pair(const struct tile *tile, unsigned form, enum terms terms,
                                   int64_t row, int64_t column, int n, struct pair *pair) {
    *pair = load_pair(tile, form, terms, row, column, n);
}

// All but `tile` are constants in a specialized loop.
struct sum_job {
    const struct tile *tile;
    unsigned form;
    enum terms terms;
    bool specialized, prefetches;
};

// Whether the loop is small enough to be worth several copies.
INLINE bool is_light(struct sum_job job) { return job.specialized && !activates(job.form); }

INLINE struct pair pair_at(struct sum_job job, int64_t row, int64_t column, int n) {
    if (job.specialized)
        return load_pair(job.tile, job.form, job.terms, row, column, n);
    struct pair pair;
    load_any_pair(job.tile, job.form, job.terms, row, column, n, &pair);
    return pair;
}

INLINE void prefetch_inputs(struct sum_job job, int64_t row, int64_t column, int64_t x_ahead,
                            int64_t dy_ahead) {
    prefetch(L1, address(job.tile->x, row, column), x_ahead);
    if (job.terms >= PROJECTIONS)
        prefetch(L1, address(job.tile->dy, row, column), dy_ahead);
}

#define FOR_EACH_SUM(sum) UNROLLED_FOR (int sum = 0; sum < SUM_FIELDS; sum++)

INLINE reg add_term(reg total, int sum, reg left, reg right) {
    return sum == 0 ? reg_fma(left, right, total) : reg_add(total, sum == 1 ? left : right);
}

// ---- Along rows ----

// A row goes in steps of 128 bytes of lanes, however many registers those take. A chain is 8 steps,
// and a block 8 chains. In all sums but the first, a step's two halves share their lanes, so that
// three sums fit AVX2's 16 registers.
enum {
    STEP_REGS = 128 / SIMD_REGISTER_BYTES,
    HALF = STEP_REGS / 2,
    STEP = STEP_REGS * REG_LANES,
    CHAIN = 8 * STEP,
    BLOCK = 8 * CHAIN,
    NEAR_AHEAD = 2048,
};

struct row_sums {
    reg at[SUM_FIELDS][STEP_REGS];
};

#define FOR_EACH_REG(sum, i)                                                                       \
    FOR_EACH_SUM (sum)                                                                             \
        UNROLLED_FOR (int i = 0, regs = (sum) ? HALF : STEP_REGS; i < regs; i++)

// -0, because adding to it changes nothing, and so compiles to nothing.
INLINE void clear(struct row_sums *sums) {
    FOR_EACH_REG (sum, i)
        sums->at[sum][i] = reg_splat(-(real)0);
}

INLINE void add_sums(struct row_sums *into, const struct row_sums *from) {
    FOR_EACH_REG (sum, i)
        into->at[sum][i] = reg_add(into->at[sum][i], from->at[sum][i]);
}

// Adds the n <= STEP elements from `column` on. For moments, which have the registers to spare, the
// halves are added to each other first, so that each step need not wait long for the last.
INLINE void add_step(struct sum_job job, struct row_sums *sums, int64_t row, int64_t column,
                     int n) {
    struct row_sums halves;
    clear(&halves);
    UNROLLED_FOR (int i = 0; i < STEP_REGS; i += 2) {
        const int done = i * REG_LANES;
        if (done > 0 && done >= n)
            break;
        const struct pair p = pair_at(job, row, column + done, (int)least(n - done, VEC_LANES));
        FOR_EACH_SUM (sum) {
            reg *regs = (sum == 1 && job.terms <= DEVIATIONS ? &halves : sums)->at[sum];
            const int lo = sum ? i % HALF : i, hi = sum ? (i + 1) % HALF : i + 1;
            regs[lo] = add_term(regs[lo], sum, p.left.lo, p.right.lo);
            regs[hi] = add_term(regs[hi], sum, p.left.hi, p.right.hi);
        }
    }
    UNROLLED_FOR (int i = 0; i < HALF; i++)
        sums->at[1][i] = reg_add(sums->at[1][i], halves.at[1][i]);
}

INLINE void add_steps(struct sum_job job, struct row_sums *sums, int64_t row, int64_t start,
                      int64_t end) {
    ROLLED_FOR (int64_t column = start; column < end; column += STEP) {
        // The hardware stops prefetching at each page, but only wide vectors leave time to help it.
        if (SIMD_REGISTER_BYTES == 64 && job.prefetches)
            prefetch_inputs(job, row, column, NEAR_AHEAD, NEAR_AHEAD);
        add_step(job, sums, row, column, STEP);
    }
}

INLINE void sum_chains(struct sum_job job, int64_t row, int64_t chains, struct row_sums *blocks) {
    clear(blocks);
    for (int64_t column = 0; column < chains;) {
        struct row_sums block, chain;
        clear(&block);
        for (const int64_t end = least(column + BLOCK, chains); column < end; column += CHAIN) {
            clear(&chain);
            add_steps(job, &chain, row, column, column + CHAIN);
            add_sums(&block, &chain);
        }
        add_sums(blocks, &block);
    }
}

// Leaves a register for each sum, whose lanes remain to be added. It `is_short` of a whole chain.
INLINE void sum_row(struct sum_job job, int64_t row, bool is_short, reg totals[SUM_FIELDS]) {
    const int64_t columns = job.tile->columns, steps = columns & -STEP;
    const int64_t chains = is_short ? 0 : columns & -CHAIN;
    struct row_sums blocks, rest;
    sum_chains(job, row, chains, &blocks);
    clear(&rest);
    add_steps(job, &rest, row, chains, steps);
    if (steps < columns)
        add_step(job, &rest, row, steps, (int)columns & (STEP - 1));
    add_sums(&rest, &blocks);
    FOR_EACH_SUM (sum) {
        UNROLLED_FOR (int half = HALF; half > 0; half /= 2)
            UNROLLED_FOR (int i = 0; i < half; i++)
                if (sum == 0 || half < HALF)
                    rest.at[sum][i] = reg_add(rest.at[sum][i], rest.at[sum][i + half]);
        totals[sum] = rest.at[sum][0];
    }
}

// Lane i of the result is the total of regs[i], for `count` <= `width` of them. Each round adds
// the two halves of what is left, and lets two registers share the lanes that this frees.
INLINE reg add_lanes_of(const reg *regs, int count, int width) {
    reg left[REG_LANES];
    UNROLLED_FOR (int i = 0; i < width; i++)
        left[i] = regs[i < count ? i : 0];
    UNROLLED_FOR (int half = REG_LANES / 2; half > 0; half /= 2)
        UNROLLED_FOR (int i = 0; i < half; i++)
            if (i < width) {
                const reg a = left[i], b = i + half < width ? left[i + half] : a;
                left[i] = reg_add(reg_blend(a, b, half), reg_cross(a, b, half));
            }
    return left[0];
}

INLINE void carry_lanes(const reg *regs, int count, int width, int fields, struct records sums,
                        bool first) {
    for (int sum = 0; sum < fields; sum++, regs += REG_LANES) {
        const reg totals = add_lanes_of(regs, count, width);
        real lanes[REG_LANES];
        memcpy(lanes, &totals, sizeof lanes);
        carry(sums, sum, lanes, count, first);
    }
}

static NOINLINE void carry_rows(const reg *regs, int count, int fields, struct records sums,
                                bool first) {
    enum { FEW = REG_LANES < 4 ? REG_LANES : 4 };
    if (count == REG_LANES)
        carry_lanes(regs, REG_LANES, REG_LANES, fields, sums, first);
    else if (count == 1)
        carry_lanes(regs, 1, 1, fields, sums, first);
    else if (count == FEW)
        carry_lanes(regs, FEW, FEW, fields, sums, first);
    else if (count < FEW)
        carry_lanes(regs, count, FEW, fields, sums, first);
    else
        carry_lanes(regs, count, REG_LANES, fields, sums, first);
}

INLINE void sum_few_rows(struct sum_job job, int64_t row, int count, bool is_short,
                         reg regs[SUM_FIELDS][REG_LANES]) {
    ROLLED_FOR (int i = 0; i < count; i++) {
        reg totals[SUM_FIELDS];
        sum_row(job, row + i, is_short, totals);
        FOR_EACH_SUM (sum)
            if (sum < count_sums(job.form, job.terms))
                regs[sum][i] = totals[sum];
    }
}

// Rows go a register's worth at a time and share the shuffles of their last additions, whose
// latency would otherwise bound short rows.
INLINE void sum_rows(struct sum_job job, struct records sums, bool first) {
    for (int64_t row = 0; row < job.tile->rows; row += REG_LANES) {
        const int count = (int)least(REG_LANES, job.tile->rows - row);
        reg regs[SUM_FIELDS][REG_LANES];
        if (is_light(job) && job.tile->columns < CHAIN)
            sum_few_rows(job, row, count, true, regs);
        else
            sum_few_rows(job, row, count, false, regs);
        carry_rows(regs[0], count, count_sums(job.form, job.terms), records_from(sums, row), first);
    }
}

// ---- Down columns ----

// More rows at once would outrun the hardware's prefetchers, and evict each other where they lie a
// power of two apart.
enum { STRIP_ROWS = 4 };

struct pending {
    _Alignas(64) real at[SUM_FIELDS][WIDEST_SUM];
};

INLINE void add_row(struct sum_job job, vec strip[SUM_FIELDS], int64_t row, int64_t column, int n) {
    prefetch_inputs(job, row, column, job.tile->x.ahead,
                    job.terms >= PROJECTIONS ? job.tile->dy.ahead : 0);
    const struct pair p = pair_at(job, row, column, n);
    FOR_EACH_SUM (sum) {
        strip[sum].lo = add_term(strip[sum].lo, sum, p.left.lo, p.right.lo);
        strip[sum].hi = add_term(strip[sum].hi, sum, p.left.hi, p.right.hi);
    }
}

// Adds rows [row, end) of n columns. They are STRIP_ROWS if it `unrolls`.
INLINE void add_strip(struct sum_job job, struct pending *pending, int64_t row, int64_t end,
                      int64_t column, int n, bool unrolls) {
    vec strip[SUM_FIELDS] = {vec_splat(-(real)0), vec_splat(-(real)0), vec_splat(-(real)0)};
    if (unrolls) {
        UNROLLED_FOR (int i = 0; i < STRIP_ROWS; i++)
            add_row(job, strip, row + i, column, n);
    } else {
        ROLLED_FOR (; row < end; row++)
            add_row(job, strip, row, column, n);
    }
    FOR_EACH_SUM (sum)
        if (sum < count_sums(job.form, job.terms)) {
            real *at = pending->at[sum] + column;
            vec_store_all(REAL_TYPE, at, vec_add(vec_load_all(REAL_TYPE, at), strip[sum]), false);
        }
}

static NOINLINE void clear_columns(struct pending *pending, int fields, int64_t columns) {
    for (int sum = 0; sum < fields; sum++)
        memset(pending->at[sum], 0, (size_t)round_up(columns, VEC_LANES) * sizeof(real));
}

static NOINLINE void carry_columns(const struct pending *pending, int fields, int64_t columns,
                                   struct records sums, bool first) {
    for (int sum = 0; sum < fields; sum++)
        carry(sums, sum, pending->at[sum], columns, first);
}

INLINE void sum_columns(struct sum_job job, struct records sums, bool first) {
    const int64_t rows = job.tile->rows, columns = job.tile->columns;
    const int fields = count_sums(job.form, job.terms);
    struct pending pending;
    for (int64_t row = 0; row < rows; first = false) {
        clear_columns(&pending, fields, columns);
        for (const int64_t last = least(row + ROWS_PER_CARRY, rows); row < last;
             row += STRIP_ROWS) {
            const int64_t end = least(row + STRIP_ROWS, last);
            int64_t column = 0;
            for (; is_light(job) && end - row == STRIP_ROWS && column + VEC_LANES <= columns;
                 column += VEC_LANES)
                add_strip(job, &pending, row, end, column, VEC_LANES, true);
            for (; column + VEC_LANES <= columns; column += VEC_LANES)
                add_strip(job, &pending, row, end, column, VEC_LANES, false);
            if (column < columns)
                add_strip(job, &pending, row, end, column, (int)columns & (VEC_LANES - 1), false);
        }
        carry_columns(&pending, fields, columns, sums, first);
    }
}

#include "one_row.h"

// ---- The loops ----

INLINE bool goes_down(unsigned form, enum terms terms) {
    return form & BY_COLUMNS && terms != POSITION_TOTALS;
}

// It works on copies, so that the compiler need not fear the stores.
INLINE void sum_tile(const struct tile *given, unsigned form, enum terms terms, bool specialized,
                     struct records sums, bool first) {
    const struct formula formula = *given->formula;
    struct tile tile = *given;
    tile.formula = &formula;
    const struct sum_job job = {&tile, form, terms, specialized, true};
    if (goes_down(form, terms))
        sum_columns(job, sums, first);
    else
        sum_rows(job, sums, first);
}

#if SIMD_SPECIALIZES
#define SPECIALIZED(DO)                                                                            \
    DO(sum_squares, POWERS, PLAIN)                                                                 \
    DO(sum_powers, POWERS, 0)                                                                      \
    DO(sum_deviations, DEVIATIONS, 0)                                                              \
    DO(sum_column_powers, POWERS, BY_COLUMNS)                                                      \
    DO(sum_column_deviations, DEVIATIONS, BY_COLUMNS)                                              \
    DO(project_plain, PROJECTIONS, BY_POSITION | PLAIN)                                            \
    DO(project_features, PROJECTIONS, BY_POSITION)                                                 \
    DO(project_channels, PROJECTIONS, 0)                                                           \
    DO(project_rectified, PROJECTIONS, RECTIFIES)                                                  \
    DO(project_smooth, PROJECTIONS, SMOOTH)                                                        \
    DO(project_column_features, PROJECTIONS, BY_COLUMNS | BY_POSITION)                             \
    DO(project_column_channels, PROJECTIONS, BY_COLUMNS)                                           \
    DO(project_column_rectified, PROJECTIONS, BY_COLUMNS | RECTIFIES)                              \
    DO(project_column_smooth, PROJECTIONS, BY_COLUMNS | SMOOTH)                                    \
    DO(sum_across_lines, POSITION_TOTALS, BY_COLUMNS | BY_POSITION)
#else
#define SPECIALIZED(DO)
#endif

#define DEFINE(name, terms, form)                                                                  \
    static NOINLINE void name(const struct tile *tile, struct records sums, bool first) {          \
        sum_tile(tile, form, terms, true, sums, first);                                            \
    }
SPECIALIZED(DEFINE)

static NOINLINE void sum_any(const struct tile *tile, unsigned form, enum terms terms,
                             struct records sums, bool first) {
    sum_tile(tile, form, terms, false, sums, first);
}

#define KEY(terms, form) ((form) << 2 | (terms))
#define CHOOSE(name, terms, form)                                                                  \
    case KEY(terms, form):                                                                         \
        name(tile, sums, first);                                                                   \
        return;

static void sum(const struct tile *tile, enum terms terms, struct records sums, bool first) {
    const unsigned matters = terms <= DEVIATIONS    ? BY_COLUMNS | PLAIN | EXTREME
                             : terms == PROJECTIONS ? ~(unsigned)ROUNDS
                                                    : ~0U;
    const unsigned form = form_of(tile) & matters;
    switch (KEY(terms, form)) {
        SPECIALIZED(CHOOSE)
    default:
        sum_any(tile, form, terms, sums, first);
    }
}

const struct sum_loops LOOPS_NAME(sum, VARIANT) = {sum, normalize_row};
