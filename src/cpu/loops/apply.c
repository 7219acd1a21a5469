// The elementwise loops, which write y or dx.
#include "copy.h"
#include "formulas.h"

// The rows that are written side by side: a strip of any height, or so many, which are few enough
// to keep their factors in registers.
enum height { STRIP = 0, ONE_ROW = 1, TWO_ROWS = 2 };

INLINE void apply_vector(struct apply_job job, const struct lanes *l, int64_t row, int64_t column,
                         int n, vec totals[TOTALS]) {
    const vec value =
        job.backward ? find_dx(job, l, row, column, n, totals) : find_y(job, l, row, column, n);
    store(job, value, row, column, n);
}

// Writes n columns of rows [row, end). Unless they are a STRIP, `l` has their factors already.
INLINE void apply_strip(struct apply_job job, struct lanes l[TWO_ROWS], enum height height,
                        int64_t row, int64_t end, int64_t column, int n) {
    const int sums = !sums_totals(job) ? 0 : job.form & PLAIN ? 1 : TOTALS;
    vec totals[TOTALS] = {vec_splat(0), vec_splat(0)};
    UNROLLED_FOR (int i = 0; i < TOTALS; i++) {
        if (i < sums)
            totals[i] = load_reals(job.pending[i], column, n);
    }
    fetch_for_columns(job, l, column, n);
    l[1].weight = l[0].weight;
    UNROLLED_FOR (int i = 0; i < (int)height; i++) {
        apply_vector(job, l + i, row + i, column, n, totals);
    }
    if (height == STRIP) {
        do {
            fetch_for_row(job, l, row);
            apply_vector(job, l, row, column, n, totals);
        } while (++row < end);
    }
    UNROLLED_FOR (int i = 0; i < TOTALS; i++) {
        if (i < sums)
            vec_store(REAL_TYPE, (real *)job.pending[i] + column, totals[i], n);
    }
}

// Some of a tile. If it `streams`, its rows are whole cache lines.
struct piece {
    int64_t row, end_row, column, end_column;
    bool streams;
    void *const *pending; // of the totals, if the loop sums them
};

INLINE void apply_rows(struct apply_job job, enum height height, struct piece piece,
                       int64_t strip) {
    const int rest = (int)(piece.end_column - piece.column) & (VEC_LANES - 1);
    const int64_t whole = piece.end_column - rest;
    ROLLED_FOR (int64_t row = piece.row; row < piece.end_row; row += strip) {
        const int64_t end = least(row + strip, piece.end_row);
        struct lanes l[TWO_ROWS] = {0};
        UNROLLED_FOR (int i = 0; i < (int)height; i++)
            fetch_for_row(job, l + i, row + i);
        ROLLED_FOR (int64_t column = piece.column; column < whole; column += VEC_LANES)
            apply_strip(job, l, height, row, end, column, VEC_LANES);
        if (rest && !job.streams)
            apply_strip(job, l, height, row, end, whole, rest);
    }
}

// A strip shares what is loaded for a column, and keeps the loop over short rows tight. Two rows
// share the loads and stores of dweight, where there are registers for both. The loops with a
// fusion are large, and have only the way that suits their walk.
INLINE void apply_piece(const struct tile *given, const struct piece *piece, unsigned form,
                        bool backward, bool specialized) {
    // Copies, so that the compiler need not fear the stores.
    const struct formula formula = *given->formula;
    struct tile tile = *given;
    tile.formula = &formula;
    void *pending[TOTALS] = {NULL, NULL};
    struct apply_job job = {&tile, form, backward, false, pending};
    if (sums_totals(job))
        memcpy(pending, piece->pending, sizeof pending);

    const bool only_strips = !specialized || form & BY_COLUMNS;
    if (specialized && piece->streams) {
        job.streams = true;
        // Where a vector is half a cache line, each row of a strip holds one of the core's few
        // write buffers until the next column.
        enum { MOST_ROWS = VEC_LANES * ELEMENT < CACHE_LINE ? 4 : INT32_MAX };
        apply_rows(job, only_strips ? STRIP : ONE_ROW, *piece,
                   only_strips ? least(formula.strip_rows, MOST_ROWS) : 1);
    } else if (!only_strips && (activates(form) || form & ROUNDS || formula.strip_rows == 1)) {
        struct piece rest = *piece;
        if (SIMD_REGISTER_BYTES == 64 && sums_totals(job) && !(form & ROUNDS)) {
            rest.end_row -= (rest.end_row - rest.row) % 2;
            apply_rows(job, TWO_ROWS, rest, 2);
            rest.row = rest.end_row;
            rest.end_row = piece->end_row;
        }
        apply_rows(job, ONE_ROW, rest, 1);
    } else {
        apply_rows(job, STRIP, *piece, formula.strip_rows);
    }
}

// ---- The loops ----

#if SIMD_SPECIALIZES
#define SPECIALIZED(DO)                                                                            \
    DO(plain, BY_POSITION | PLAIN)                                                                 \
    DO(features, BY_POSITION)                                                                      \
    DO(rounded, BY_POSITION | ROUNDS)                                                              \
    DO(channels, 0)                                                                                \
    DO(rectified, RECTIFIES)                                                                       \
    DO(smooth, SMOOTH)                                                                             \
    DO(column_features, BY_COLUMNS | BY_POSITION)                                                  \
    DO(column_channels, BY_COLUMNS)                                                                \
    DO(column_rectified, BY_COLUMNS | RECTIFIES)                                                   \
    DO(column_smooth, BY_COLUMNS | SMOOTH)
#else
#define SPECIALIZED(DO)
#endif

typedef void piece_loop(const struct tile *, const struct piece *);

#define DEFINE(name, form)                                                                         \
    static void normalize_##name(const struct tile *tile, const struct piece *piece) {             \
        apply_piece(tile, piece, form, false, true);                                               \
    }                                                                                              \
    static void differentiate_##name(const struct tile *tile, const struct piece *piece) {         \
        apply_piece(tile, piece, form, true, true);                                                \
    }
SPECIALIZED(DEFINE)

static void normalize_any(const struct tile *tile, const struct piece *piece) {
    apply_piece(tile, piece, form_of(tile), false, false);
}

static void differentiate_any(const struct tile *tile, const struct piece *piece) {
    apply_piece(tile, piece, form_of(tile), true, false);
}

INLINE piece_loop *choose_loop(const struct tile *tile, bool backward) {
#define ENTRY(name, form) [form] = {normalize_##name, differentiate_##name},
    static piece_loop *const loops[EXTREME][2] = {SPECIALIZED(ENTRY)[EXTREME - 1] = {NULL, NULL}};
    piece_loop *own = tile->factors.extreme ? NULL : loops[tile->formula->form][backward];
    return own ? own : backward ? differentiate_any : normalize_any;
}

// A stream takes only whole cache lines, since one that is written both ways is very slow. The ends
// of its rows go through the cache.
static NOINLINE void stream_rows(piece_loop *loop, const struct tile *tile, struct piece all) {
    enum { GRAIN = CACHE_LINE / ELEMENT > VEC_LANES ? CACHE_LINE / ELEMENT : VEC_LANES };
    const int64_t alike = tile->out.stride % CACHE_LINE == 0 ? all.end_row - all.row : 1;
    for (int64_t row = all.row; row < all.end_row; row += alike) {
        const uintptr_t gap = -(uintptr_t)address(tile->out, row, 0) % CACHE_LINE;
        const int64_t head = least((int64_t)gap / ELEMENT, tile->columns);
        const int64_t cuts[] = {0, head, head + ((tile->columns - head) & -GRAIN), tile->columns};
        for (int i = 0; i < 3; i++)
            if (cuts[i] < cuts[i + 1])
                loop(tile,
                     &(struct piece){row, row + alike, cuts[i], cuts[i + 1], i == 1, all.pending});
    }
}

INLINE void apply(const struct tile *tile, bool backward, int64_t row, int64_t end,
                  void *const pending[TOTALS]) {
    const struct piece all = {row, end, 0, tile->columns, false, pending};
    if (tile->stream)
        stream_rows(choose_loop(tile, backward), tile, all);
    else
        choose_loop(tile, backward)(tile, &all);
}

static void *const NO_TOTALS[TOTALS];

static void normalize(const struct tile *tile) { apply(tile, false, 0, tile->rows, NO_TOTALS); }

// Totals are carried at fixed lines of their chunk, so that its cuts into tiles do not matter.
static void differentiate(const struct tile *tile, const struct row_totals *totals) {
    if (!totals || !totals->sums.data) {
        apply(tile, true, 0, tile->rows, totals ? totals->pending : NO_TOTALS);
        return;
    }
    for (int64_t row = 0, end = 0; row < tile->rows; row = end) {
        const int64_t line = totals->lines_before + row;
        const int64_t due = least((line | (LINES_PER_CARRY - 1)) + 1, totals->lines);
        end = least(due - totals->lines_before, tile->rows);
        apply(tile, true, row, end, totals->pending);
        const int sums = tile->formula->form & PLAIN ? 1 : TOTALS;
        for (int i = 0; i < sums && totals->lines_before + end == due; i++) {
            carry(totals->sums, i, totals->pending[i], tile->columns, due <= LINES_PER_CARRY);
            memset(totals->pending[i], 0, (size_t)tile->columns * sizeof(real));
        }
    }
}

static void fence(void) { simd_fence(); }

const struct apply_loops LOOPS_NAME(apply, VARIANT) = {normalize, differentiate, add,
                                                       widen,     narrow,        fence};
