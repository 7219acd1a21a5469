// The loops that sum dy and its products.
#include "activation.h"
#include "terms.h"

#define SPECIALIZED(DO)                                                                            \
    IF_USUAL(DO(project_plain, sum_rows, PROJECTIONS, BY_POSITION | PLAIN))                        \
    IF_USUAL(DO(project_features, sum_rows, PROJECTIONS, BY_POSITION))                             \
    IF_USUAL(DO(project_channels, sum_rows, PROJECTIONS, 0))                                       \
    IF_FUSED(DO(project_rectified, sum_rows, PROJECTIONS, RECTIFIES))                              \
    IF_FUSED(DO(project_smooth, sum_rows, PROJECTIONS, SMOOTH))                                    \
    IF_USUAL(DO(project_column_features, sum_columns, PROJECTIONS, BY_COLUMNS | BY_POSITION))      \
    IF_USUAL(DO(project_column_channels, sum_columns, PROJECTIONS, BY_COLUMNS))                    \
    IF_FUSED(DO(project_column_rectified, sum_columns, PROJECTIONS, BY_COLUMNS | RECTIFIES))       \
    IF_FUSED(DO(project_column_smooth, sum_columns, PROJECTIONS, BY_COLUMNS | SMOOTH))             \
    IF_FUSED(DO(project_masked, sum_rows, PROJECTIONS, MASKED))                                    \
    IF_FUSED(DO(project_column_masked, sum_columns, PROJECTIONS, BY_COLUMNS | MASKED))             \
    IF_FUSED(DO(project_masked_features, sum_rows, PROJECTIONS, BY_POSITION | MASKED))             \
    IF_USUAL(DO(sum_across_lines, sum_rows, POSITION_TOTALS, BY_COLUMNS | BY_POSITION))

#include "sum.h"

INLINE struct sides load_sides(const struct tile *tile, unsigned form, enum terms terms,
                               int64_t row, int64_t column, int n) {
    vec normal = load_scaled(tile, form, row, column, n);
    if (!(form & PLAIN))
        normal = vec_sub(normal, fetch(tile, form, CENTRE, row, column, n));
    const vec gain = fetch(tile, form, GAIN, row, column, n);
    const bool has_offset = terms == POSITION_TOTALS || activates(form);
    normal = has_offset ? vec_fma(normal, gain, fetch(tile, form, OFFSET, row, column, n))
                        : vec_mul(normal, gain);
    normal = vec_first(normal, n);
    vec g = vec_held(load(address(tile->dy, row, column), n));
    if (terms == POSITION_TOTALS && form & ROUNDS)
        normal = round_lanes(tile->formula->round_to, normal);
    if (activates(form)) {
        const vec z = vec_fma(normal, fetch(tile, form, WEIGHT, row, column, n),
                              fetch(tile, form, BIAS, row, column, n));
        g = pass_gradient(form, tile->formula, add_shortcut(tile, STORAGE, z, row, column, n), g);
    }
    if (form & EXTREME && terms == PROJECTIONS)
        g = vec_mul(g, fetch(tile, form, DAMPING, row, column, n));
    if (form & BY_POSITION && terms == PROJECTIONS)
        g = vec_mul(g, fetch_parameter(tile->weight, form, row, column, n));
    if (activates(form) && is_masked(tile, form)) // a NaN weight reaches the lanes past the end
        g = vec_first(g, n);
    if (is_masked(tile, form))
        return (struct sides){if_valid(tile->mask, STORAGE, row, column, g),
                              if_valid(tile->mask, STORAGE, row, column, normal)};
    return (struct sides){g, normal};
}

void LOOPS_NAME(project, VARIANT)(const struct tile *tile, enum terms terms, struct records sums,
                                  bool first) {
    sum_tile(tile, form_of(tile) & ~(terms == PROJECTIONS ? (unsigned)ROUNDS : 0), terms, sums,
             first);
}
