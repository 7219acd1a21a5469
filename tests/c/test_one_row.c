// The loop for a single row, called by itself.
#include <math.h>

#include "check.h"
#include "cpu/dispatch.h"
#include "platform/features.h"

static void check_one_row(const struct sum_loops *loops, int length, bool centred) {
    enum { ROOM = 128, UNTOUCHED = 77 };
    float x[ROOM], weight[ROOM], bias[ROOM], y[ROOM];
    double mean = 0, variance = 0;
    for (int i = 0; i < ROOM; i++) {
        x[i] = (float)(i % 2 ? 4 + i % 3 : -5);
        weight[i] = (float)(1 + i);
        bias[i] = (float)(centred ? i % 7 : 0);
        y[i] = UNTOUCHED;
        mean += centred && i < length ? x[i] / (double)length : 0;
    }
    for (int i = 0; i < length; i++)
        variance += (x[i] - mean) * (x[i] - mean) / length;
    struct one_row row = {.x = (char *)x,
                          .weight = (char *)weight,
                          .bias = centred ? (char *)bias : NULL,
                          .y = (char *)y,
                          .length = length};
    CHECK_THAT(loops->normalize_row(&row), "it declined a row of %d", length);
    for (int i = 0; i < ROOM; i++) {
        const double normal = (x[i] - mean) / sqrt(variance);
        const double bound = 4 * 0x1p-24 * (weight[i] * fmax(1, fabs(normal)) + bias[i]);
        CHECK_THAT(i < length ? fabs(y[i] - (normal * weight[i] + bias[i])) <= bound
                              : y[i] == UNTOUCHED,
                   "y[%d] of %d is %g", i, length, y[i]);
    }
}

// If it declined them all, the driver would give the same bits, and no other test would notice.
TEST(the_loop_for_one_row_takes_every_ordinary_length) {
    const struct features detected = *normkit_features();
    for (enum isa isa = 0; isa <= detected.best; isa++) {
        normkit_features()->isa = isa;
        const struct sum_loops *loops = normkit_loops()[NORMKIT_F32].sum; // NULL for another CPU's
        for (int length = 32; loops && length < 100; length++) {
            check_one_row(loops, length, false);
            check_one_row(loops, length, true);
        }
    }
    *normkit_features() = detected;
}
