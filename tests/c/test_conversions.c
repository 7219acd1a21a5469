// Every dispatch table's conversions, on every 16-bit number and on both sides of every tie.
#include <stdlib.h>

#include "check.h"
#include "cpu/dispatch.h"
#include "formats.h"
#include "platform/features.h"

enum { HALVES = 1 << 16, PROBES = 4 };

static bool same(double a, double b) {
    return isnan(a) ? isnan(b) : a == b && !signbit(a) == !signbit(b);
}

// `step` is 1 for the vector code and 2 for the code that goes element by element.
static void check_table(normkit_dtype real, normkit_dtype type, int64_t step) {
    const int64_t size = format_of(real).bytes;
    uint16_t *halves = allocate(HALVES * step, 2), *rounded = allocate(HALVES * step, 2);
    char *reals = allocate(HALVES, (size_t)size);
    for (int64_t i = 0; i < HALVES; i++)
        halves[i * step] = (uint16_t)i;
    normkit_widen(normkit_loops(), real,
                  &(struct block){(char *)halves, type, 1, HALVES, 0, 2 * step}, reals, 0);
    for (int64_t i = 0; i < HALVES; i++)
        CHECK(same(decode(real, reals + i * size), decode(type, &halves[i * step])));

    for (int probe = 0; probe < PROBES; probe++) {
        for (int64_t i = 0; i < HALVES; i++) {
            const double value = decode(type, &halves[i * step]);
            const double tie = value + copysign(spacing_at(type, value) / 2, value);
            encode(real, reals + i * size,
                   probe == 0 ? value : tie + (probe - 2) * spacing_at(real, tie));
            if (isnan(value) && probe > 0) { // all ones, which a careless rounding carries over
                memset(reals + i * size, 0xff, (size_t)size);
                reals[i * size + size - 1] = (char)(i % 2 ? 0x7f : 0xff);
            }
        }
        normkit_narrow(normkit_loops(), real,
                       &(struct block){(char *)rounded, type, 1, HALVES, 0, 2 * step}, reals, 0);
        for (int64_t i = 0; i < HALVES; i++) {
            const double value = decode(real, reals + i * size),
                         result = decode(type, &rounded[i * step]);
            CHECK_THAT(same(result, round_to(type, value)), "%a became %a in %s", value, result,
                       format_of(type).name);
        }
    }
    free(halves);
    free(rounded);
    free(reals);
}

TEST(conversions_round_to_nearest_even) {
    const struct features detected = normkit_features();
    struct features features = detected;
    for (features.isa = 0; features.isa <= features.best; features.isa++) {
        normkit_set_features(features);
        for (normkit_dtype type = NORMKIT_F16; type <= NORMKIT_BF16; type++) {
            check_table(NORMKIT_F32, type, 1);
            check_table(NORMKIT_F32, type, 2);
            check_table(NORMKIT_F64, type, 1);
        }
    }
    normkit_set_features(detected);
}
