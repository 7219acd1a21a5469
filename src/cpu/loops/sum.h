// Makes the loops of measure.c and project.c. Each file lists its specialized forms in SPECIALIZED,
// and defines load_sides.
#include "column_sums.h"
#include "row_sums.h"

INLINE struct sides load_sides(const struct tile *tile, unsigned form, enum terms terms,
                               int64_t row, int64_t column, int n);

// One copy serves the loops that test their form as they run.
static NOINLINE void load_any_sides(const struct tile *tile, unsigned form, enum terms terms,
                                    int64_t row, int64_t column, int n, struct sides *sides) {
    *sides = load_sides(tile, form, terms, row, column, n);
}

INLINE void start_row(struct sum_job job, int64_t row) {
    if (job.terms == PROJECTIONS && job.form & BY_POSITION && UNLIKELY(job.tile->parameter_offsets))
        job.tile->weight = job.weight + job.tile->parameter_offsets[row];
}

INLINE struct sides sides_at(struct sum_job job, int64_t row, int64_t column, int n) {
    if (SIMD_SPECIALIZES && job.specialized)
        return load_sides(job.tile, job.form, job.terms, row, column, n);
    struct sides sides;
    load_any_sides(job.tile, job.form, job.terms, row, column, n, &sides);
    return sides;
}

// A loop works on copies, so that the compiler need not fear the stores.
#define DEFINE(name, walk, its_terms, its_form)                                                    \
    static NOINLINE void name(const struct tile *given, struct records sums, bool first) {         \
        const struct formula formula = *given->formula;                                            \
        struct tile tile = *given;                                                                 \
        tile.formula = &formula;                                                                   \
        walk((struct sum_job){&tile, its_form, its_terms, true, true, tile.weight, NULL}, sums,    \
             first);                                                                               \
    }
SPECIALIZED(DEFINE)

static NOINLINE void sum_any(const struct tile *given, unsigned form, enum terms terms,
                             struct records sums, bool first) {
    struct tile tile = *given;
    const struct sum_job job = {&tile, form, terms, false, true, tile.weight, NULL};
    if (form & BY_COLUMNS && terms != POSITION_TOTALS)
        sum_columns(job, sums, first);
    else
        sum_rows(job, sums, first);
}

#define KEY(terms, form) ((form) << 2 | (terms))
#define CHOOSE(name, walk, terms, form)                                                            \
    case KEY(terms, form):                                                                         \
        name(tile, sums, first);                                                                   \
        return;

// `form` has only the bits that matter to these terms.
INLINE void sum_tile(const struct tile *tile, unsigned form, enum terms terms, struct records sums,
                     bool first) {
    switch (KEY(terms, form)) {
        SPECIALIZED(CHOOSE)
    default:
        sum_any(tile, form, terms, sums, first);
    }
}
