// The loops that sum moments.
#include "terms.h"

#define SPECIALIZED(DO)                                                                            \
    IF_USUAL(DO(sum_squares, sum_rows, POWERS, PLAIN))                                             \
    IF_USUAL(DO(sum_powers, sum_rows, POWERS, 0))                                                  \
    IF_USUAL(DO(sum_deviations, sum_rows, DEVIATIONS, 0))                                          \
    IF_USUAL(DO(sum_column_powers, sum_columns, POWERS, BY_COLUMNS))                               \
    IF_USUAL(DO(sum_column_deviations, sum_columns, DEVIATIONS, BY_COLUMNS))                       \
    IF_FUSED(DO(sum_masked, sum_rows, DEVIATIONS, MASKED))                                         \
    IF_FUSED(DO(sum_column_masked, sum_columns, DEVIATIONS, BY_COLUMNS | MASKED))

#include "sum.h"

INLINE struct sides load_sides(const struct tile *tile, unsigned form, enum terms terms,
                               int64_t row, int64_t column, int n) {
    vec x = load_scaled(tile, form, row, column, n);
    if (terms == DEVIATIONS && !(form & PLAIN))
        x = vec_first(vec_sub(x, fetch(tile, form, CENTRE, row, column, n)), n);
    if (form & MASKED)
        x = if_valid(tile->mask, STORAGE, row, column, x);
    x = vec_held(x);
    return (struct sides){x, x};
}

void LOOPS_NAME(measure, VARIANT)(const struct tile *tile, enum terms terms, struct records sums,
                                  bool first) {
    const unsigned masked = WITH_FUSIONS && tile->mask.data ? MASKED : 0;
    sum_tile(tile, (form_of(tile) & (BY_COLUMNS | PLAIN | EXTREME)) | masked, terms, sums, first);
}
