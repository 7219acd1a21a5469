// How the loops that write y or dx go over a tile. normalize.c and differentiate.c bring the
// formula.
#include "formulas.h"

// Of n elements of one row. It may add to `totals`.
INLINE vec find_output(struct apply_job job, const struct lanes *l, int64_t row, int64_t column,
                       int n, vec totals[TOTALS]);

// How many rows are written side by side. A STRIP has any number. One or two keep their factors in
// registers.
enum height { STRIP = 0, ONE_ROW = 1, TWO_ROWS = 2 };

// Writes n columns of rows [row, end). Unless they are a STRIP, `l` has their factors already.
INLINE void apply_strip(struct apply_job job, struct lanes l[TWO_ROWS], enum height height,
                        int64_t row, int64_t end, int64_t column, int n) {
    const int sums = sums_totals(job.form) ? count_totals(job.form) : 0;
    const int numbers = job.type == STORAGE ? n : VEC_LANES; // pairs come in whole vectors
    vec totals[TOTALS] = {vec_splat(0), vec_splat(0)};
    real *pending[TOTALS] = {NULL, NULL};
    UNROLLED_FOR (int i = 0; i < TOTALS; i++)
        if (i < sums)
            pending[i] = (real *)((char *)job.pending[i] + job.offset);
    if (sums > 0)
        totals[0] = load_reals(pending[0], column, numbers);
    if (sums > 1)
        totals[1] = load_reals(pending[1], column, numbers);
    fetch_for_columns(job, l, column, numbers);
    do {
        if (height == STRIP)
            fetch_for_row(job, l, row);
        store(job, find_output(job, l, row, column, n, totals), row, column, n);
    } while (height == STRIP && ++row < end);
    if (BACKWARD && SIMD_REGISTER_BYTES == 64 && height == TWO_ROWS) {
        l[1].weight = l[0].weight;
        store(job, find_output(job, l + 1, row + 1, column, n, totals), row + 1, column, n);
    }
    if (sums > 0)
        vec_store(REAL_TYPE, pending[0] + column, totals[0], numbers);
    if (sums > 1)
        vec_store(REAL_TYPE, pending[1] + column, totals[1], numbers);
}

// A tile's rows, or some of them. If it `streams`, they are whole cache lines.
struct piece {
    struct range rows;
    bool streams;
    void *pending[TOTALS]; // if the loop sums totals
};

// With 512-bit registers come masks, and twice as many registers.
enum { IS_WIDE = SIMD_REGISTER_BYTES == 64 };

// Without masks, part of a vector takes longer than a whole one that ends with the row. That one is
// found first and stored last, since the output may replace an input.
INLINE bool steps_back(struct apply_job job, enum height height) {
    return !IS_WIDE && height == ONE_ROW && !sums_totals(job.form) && !(job.form & BY_COLUMNS) &&
           is_light(job.form) && !job.infers;
}

INLINE void apply_rows(struct apply_job job, enum height height, struct range rows, int64_t strip) {
    const int rest = job.streams ? 0 : (int)job.tile->columns & (VEC_LANES - 1);
    const int64_t whole = job.tile->columns - rest, last = job.tile->columns - VEC_LANES;
    ROLLED_FOR (int64_t row = rows.first; row < end_of(rows); row += strip) {
        const int64_t end = least(row + strip, end_of(rows));
        struct lanes l[TWO_ROWS] = {0};
        vec tail = vec_splat(0);
        if ((job.form & (BY_POSITION | BY_COLUMNS)) == BY_POSITION)
            job.offset = parameter_offset(job.tile, row);
        if (height != STRIP)
            fetch_for_row(job, l, row);
        if (height == TWO_ROWS)
            fetch_for_row(job, l + 1, row + 1);
        if (steps_back(job, height) && rest) {
            fetch_for_columns(job, l, last, VEC_LANES);
            tail = find_output(job, l, row, last, VEC_LANES, NULL);
        }
        ROLLED_FOR (int64_t column = 0; column < whole; column += VEC_LANES)
            apply_strip(job, l, height, row, end, column, VEC_LANES);
        if (steps_back(job, height) && rest)
            vec_store(job.type, address(job.tile->out, row, last), tail, VEC_LANES);
        else if (rest)
            apply_strip(job, l, height, row, end, whole, rest);
    }
}

// Rows of features take no pairs here: a few of them would not repay pairing the parameters.
INLINE normkit_dtype type_for(unsigned form) {
    if (form & BY_COLUMNS || !(form & BY_POSITION))
        return quickest_type();
    return STORAGE;
}

// It works on copies, so that the compiler need not fear the stores.
#define DECLARE_JOB(form, type)                                                                    \
    const struct formula formula = *given->formula;                                                \
    const struct piece piece = *given_piece;                                                       \
    struct tile tile = *given;                                                                     \
    tile.formula = &formula;                                                                       \
    struct apply_job job =                                                                         \
        {&tile,         form, type, false, formula.inference, BACKWARD && tile.addend.data,        \
         piece.pending, 0}

// A strip shares what is loaded for a column, so its rows have the same parameters. It keeps the
// loop over short rows tight. Two rows share the loads and stores of dweight, where there are
// registers for both. The loops with a fusion are large, and have only one way.
INLINE void apply_form(const struct tile *given, const struct piece *given_piece, unsigned form) {
    DECLARE_JOB(form, type_for(form));
    const bool only_strips = IS_WIDE && form & BY_COLUMNS;
    struct range rows = piece.rows;
    if (!(form & BY_POSITION)) // by line, a call with dx_addend takes apply_any
        job.adds = false;
    if (BACKWARD && is_folded(form) && is_light(form) && job.infers) {
        job.infers = true; // as a constant
        apply_rows(job, ONE_ROW, rows, 1);
        return;
    }
    job.infers &= !is_light(form) && !(form & BY_POSITION);
    const bool is_short = formula.strip_rows == 1
                              ? steps_back(job, ONE_ROW) && tile.columns < VEC_LANES
                              : IS_WIDE || tile.columns <= (form & BY_COLUMNS ? 4 : 2) * VEC_LANES;
    if (piece.streams) {
        job.streams = true;
        apply_rows(job, only_strips ? STRIP : ONE_ROW, rows, only_strips ? formula.strip_rows : 1);
    } else if (only_strips || (is_light(form) && is_short)) {
        apply_rows(job, STRIP, rows, formula.strip_rows);
    } else {
        if (BACKWARD && IS_WIDE && is_light(form) && sums_totals(form) && !tile.parameter_offsets) {
            apply_rows(job, TWO_ROWS, (struct range){rows.first, rows.count & -2}, 2);
            rows = (struct range){rows.first + (rows.count & -2), rows.count & 1};
        }
        apply_rows(job, ONE_ROW, rows, 1);
    }
}

// ---- The loops ----

#define SPECIALIZED(DO)                                                                            \
    IF_USUAL(DO(apply_plain, BY_POSITION | PLAIN))                                                 \
    IF_USUAL(DO(apply_features, BY_POSITION))                                                      \
    IF_FUSED(DO(apply_rounded_features, BY_POSITION | ROUNDS))                                     \
    IF_USUAL(DO(apply_channels, 0))                                                                \
    IF_FUSED(DO(apply_rectified, RECTIFIES))                                                       \
    IF_FUSED(DO(apply_smooth, SMOOTH))                                                             \
    IF_USUAL(DO(apply_column_features, BY_COLUMNS | BY_POSITION))                                  \
    IF_USUAL(DO(apply_column_channels, BY_COLUMNS))                                                \
    IF_FUSED(DO(apply_column_rectified, BY_COLUMNS | RECTIFIES))                                   \
    IF_FUSED(DO(apply_column_smooth, BY_COLUMNS | SMOOTH))                                         \
    IF_FUSED(DO(apply_masked, MASKED))                                                             \
    IF_FUSED(DO(apply_column_masked, BY_COLUMNS | MASKED))                                         \
    IF_FUSED(DO(apply_masked_features, BY_POSITION | MASKED))

typedef void piece_loop(const struct tile *, const struct piece *);

#define DEFINE(name, form)                                                                         \
    static void name(const struct tile *tile, const struct piece *piece) {                         \
        apply_form(tile, piece, form);                                                             \
    }
SPECIALIZED(DEFINE)

static void apply_any(const struct tile *given, const struct piece *given_piece) {
    DECLARE_JOB(form_of(given), STORAGE);
    struct lanes l[TWO_ROWS] = {0};
    for (int64_t row = piece.rows.first; row < end_of(piece.rows); row += formula.strip_rows) {
        job.offset = parameter_offset(&tile, row);
        ROLLED_FOR (int64_t column = 0; column < tile.columns; column += VEC_LANES)
            apply_strip(job, l, STRIP, row, least(row + formula.strip_rows, end_of(piece.rows)),
                        column, (int)least(tile.columns - column, VEC_LANES));
    }
}

// ---- Pieces ----

// Makes a tile and its piece those of some of their columns.
INLINE void select_columns(struct tile *tile, struct piece *piece, struct range columns) {
    const unsigned form = tile->formula->form;
    const int64_t bytes = columns.first * ELEMENT, reals = columns.first * (int64_t)sizeof(real);
    tile->columns = columns.count;
    tile->x.data += bytes;
    tile->out.data += bytes;
    if (BACKWARD)
        tile->dy.data += bytes;
    if (BACKWARD && tile->addend.data)
        tile->addend.data += bytes;
    if (tile->mask.data && tile->mask.by_column)
        tile->mask.data += columns.first;
    if (activates(form) && tile->shortcut.data)
        tile->shortcut.data += bytes;
    if (BACKWARD && activates(form) && tile->dshortcut.data)
        tile->dshortcut.data += bytes;
    if (form & BY_COLUMNS) {
        tile->factors.data += reals;
    } else if (form & BY_POSITION) {
        tile->weight += reals;
        if (!BACKWARD && !(form & PLAIN))
            tile->bias += reals;
    }
    for (int i = 0; sums_totals(form) && i < TOTALS; i++)
        piece->pending[i] = (char *)piece->pending[i] + reals;
}

#include "pairs.h"

static void apply_piece(const struct tile *tile, const struct piece *piece) {
#define ENTRY(name, form) [form] = name,
    static piece_loop *const loops[EXTREME] = {SPECIALIZED(ENTRY)[EXTREME - 1] = NULL};
    const bool is_rare = BACKWARD && tile->addend.data && !(tile->formula->form & BY_POSITION);
    piece_loop *loop = tile->factors.extreme || is_rare ? NULL : loops[form_of(tile)];
    if (quickest_type() != STORAGE && loop && tile->formula->form & BY_COLUMNS)
        apply_in_pairs(loop, tile, piece);
    else
        (loop ? loop : apply_any)(tile, piece);
}

// A stream takes only whole cache lines, since one that is written both ways is very slow. The ends
// of its rows go through the cache.
static NOINLINE void stream_rows(const struct tile *tile, const struct piece *all) {
    enum { GRAIN = CACHE_LINE / ELEMENT > VEC_LANES ? CACHE_LINE / ELEMENT : VEC_LANES };
    const int64_t alike = tile->out.stride % CACHE_LINE == 0 ? all->rows.count : 1;
    for (int64_t row = all->rows.first; row < end_of(all->rows); row += alike) {
        const uintptr_t gap = -(uintptr_t)address(tile->out, row, 0) % CACHE_LINE;
        const int64_t head = least((int64_t)gap / ELEMENT, tile->columns);
        const int64_t cuts[] = {0, head, head + ((tile->columns - head) & -GRAIN), tile->columns};
        for (int i = 0; i < 3; i++) {
            if (cuts[i] == cuts[i + 1])
                continue;
            struct tile part = *tile;
            struct piece piece = {{row, alike}, i == 1, {all->pending[0], all->pending[1]}};
            select_columns(&part, &piece, (struct range){cuts[i], cuts[i + 1] - cuts[i]});
            apply_piece(&part, &piece);
        }
    }
}

static void apply(const struct tile *tile, struct range rows, void *const pending[TOTALS]) {
    const struct piece all = {
        rows, false, {pending ? pending[0] : NULL, pending ? pending[1] : NULL}};
    if (tile->stream)
        stream_rows(tile, &all);
    else
        apply_piece(tile, &all);
}
