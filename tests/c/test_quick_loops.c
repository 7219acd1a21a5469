// The loops that may hand their rows back. If they did so with all, the steps would give the same
// bits, and no other test would notice.
#include <math.h>

#include "check.h"
#include "cpu/dispatch.h"
#include "formats.h"
#include "platform/features.h"

enum { ROWS_GIVEN = 7, ROOM = 128, UNTOUCHED = 77 };

struct rows {
    normkit_dtype type;
    int length;
    bool centred;
    char x[ROWS_GIVEN][ROOM * sizeof(double)], y[ROWS_GIVEN][ROOM * sizeof(double)];
    char weight[ROOM * sizeof(double)], bias[ROOM * sizeof(double)]; // of the arithmetic type
};

static double x_at(int row, int i) { return (i + row) % 2 ? 4 + i % 3 : -5; }
static double weight_at(int i) { return 1 + i; }
static double bias_at(const struct rows *r, int i) { return r->centred ? i % 7 : 0; }

static void fill(struct rows *r) {
    const normkit_dtype real = arithmetic_for(r->type);
    for (int i = 0; i < ROOM; i++) {
        encode(real, r->weight + i * dtype_size(real), weight_at(i));
        encode(real, r->bias + i * dtype_size(real), bias_at(r, i));
        for (int row = 0; row < ROWS_GIVEN; row++) {
            encode(r->type, r->x[row] + i * dtype_size(r->type), x_at(row, i));
            encode(r->type, r->y[row] + i * dtype_size(r->type), UNTOUCHED);
        }
    }
}

static void check_row(const struct rows *r, int row) {
    const double u = r->type == NORMKIT_F64 ? 0x1p-53 : 0x1p-24;
    long double mean = 0, variance = 0;
    for (int i = 0; r->centred && i < r->length; i++)
        mean += x_at(row, i) / (long double)r->length;
    for (int i = 0; i < r->length; i++)
        variance += (x_at(row, i) - mean) * (x_at(row, i) - mean) / r->length;
    for (int i = 0; i < ROOM; i++) {
        const long double normal = (x_at(row, i) - mean) / sqrtl(variance);
        const long double exact = normal * weight_at(i) + bias_at(r, i);
        const double y = decode(r->type, r->y[row] + i * dtype_size(r->type));
        const double rounding = dtype_size(r->type) == 2 ? spacing_at(r->type, y) / 2 : 0;
        const long double bound = 4 * u * (weight_at(i) * fmaxl(1, fabsl(normal)) + bias_at(r, i));
        if (i >= r->length || can_judge(r->type))
            CHECK_THAT(i < r->length ? fabsl(y - exact) <= bound + rounding : y == UNTOUCHED,
                       "y[%d] of %d is %g", i, r->length, y);
    }
}

static void for_all_rows(enum isa first, void (*check)(struct rows *)) {
    const struct features detected = normkit_features();
    static struct rows r;
    for (enum isa isa = first; isa <= detected.best; isa++) {
        normkit_set_features((struct features){detected.cache_bytes, detected.best, isa, true});
        for (r.type = NORMKIT_F32; r.type <= NORMKIT_F64; r.type++) {
            const bool is_built = normkit_loops()[r.type].measure; // not if it is another CPU's
            for (int i = 0; is_built && i < 2 * 68; i++) {
                r.length = 32 + i / 2;
                r.centred = i % 2;
                fill(&r);
                check(&r);
            }
        }
    }
    normkit_set_features(detected);
}

#if WITH_AVX2 || WITH_NEON // the portable loops have none for one row
static void check_one_row(struct rows *r) {
    struct one_row row = {.x = r->x[0],
                          .weight = r->weight,
                          .bias = r->centred ? r->bias : NULL,
                          .y = r->y[0],
                          .length = r->length};
    CHECK_THAT(normkit_loops()[r->type].usual_rows->normalize_row(&row), "it declined a row of %d",
               r->length);
    check_row(r, 0);
}

TEST(the_loop_for_one_row_takes_every_ordinary_length) {
    for_all_rows(ISA_PORTABLE + 1, check_one_row);
}
#endif

static const struct usual_row_loops *usual_rows;
static int pipelined_batches;

static void write_and_sum(const struct tile *tile, struct records sums) {
    pipelined_batches++;
    usual_rows->write_and_sum(tile, sums);
}

static void check_whole_rows(struct rows *r) {
    const struct formula formula = {.form = BY_POSITION | (r->centred ? 0 : PLAIN),
                                    .strip_rows = 1};
    const struct tile tile = {.rows = ROWS_GIVEN,
                              .columns = r->length,
                              .x = {r->x[0], sizeof r->x[0], 0},
                              .out = {r->y[0], sizeof r->y[0], 0},
                              .weight = r->weight,
                              .bias = r->bias,
                              .formula = &formula};
    double mean[ROWS_GIVEN], rstd[ROWS_GIVEN];
    float room[2 * ROOM];
    struct loops loops = normkit_loops()[r->type];
    usual_rows = loops.usual_rows;
    const struct usual_row_loops counting = {usual_rows->arrange_parameters, write_and_sum, NULL};
    loops.usual_rows = usual_rows->write_and_sum ? &counting : usual_rows;
    pipelined_batches = 0;
    const struct whole_rows job = {.pipelines = true,
                                   .room = room,
                                   .mean = mean,
                                   .rstd = rstd,
                                   .loops = &loops,
                                   .batch = 2,
                                   .centred = r->centred};
    CHECK(normkit_loops()[arithmetic_for(r->type)].lines->normalize_rows(&tile, &job) ==
          ROWS_GIVEN);
    // Of batches of 2, 2, 2 and 1 rows, the first two have a like one after them.
    CHECK(pipelined_batches == (normkit_features().isa == ISA_PORTABLE ? 0 : 2));
    for (int row = 0; row < ROWS_GIVEN; row++)
        check_row(r, row);
}

TEST(the_loop_for_whole_rows_takes_every_ordinary_length) {
    for_all_rows(ISA_PORTABLE, check_whole_rows);
}
