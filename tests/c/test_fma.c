// The emulated fma, against the product and sum in integers.
#include <float.h>
#include <string.h>

#include "check.h"
#include "platform/vector_fma.h"

// A sum of products of doubles, as a fixed-point number in two's complement with 32-bit digits.
enum { POINT = 2304, DIGITS = 2 * POINT / 32 };
struct exact {
    int64_t digits[DIGITS];
};

static void carry_digits(struct exact *sum) {
    for (int i = 0; i + 1 < DIGITS; i++) {
        sum->digits[i + 1] += sum->digits[i] >> 32;
        sum->digits[i] &= UINT32_MAX;
    }
}

static void add_product(struct exact *sum, double a, double b) {
    int a_exponent, b_exponent;
    const int64_t x = (int64_t)ldexp(frexp(fabs(a), &a_exponent), 53);
    const int64_t y = (int64_t)ldexp(frexp(fabs(b), &b_exponent), 53);
    for (int i = 0; i < 53; i += 14)
        for (int j = 0; j < 53; j += 14) {
            const int bit = POINT + a_exponent + b_exponent - 106 + i + j;
            const int64_t part = (x >> i & 0x3fff) * (y >> j & 0x3fff) << bit % 32;
            sum->digits[bit / 32] += (a < 0) == (b < 0) ? part : -part;
        }
}

static int64_t bit_of(const struct exact *sum, int bit) {
    return sum->digits[bit / 32] >> bit % 32 & 1;
}

// To nearest even, with `precision` bits, of which none lies under 2^least.
static double expected_fma(double a, double b, double c, int precision, int least) {
    if (!isfinite(a) || !isfinite(b) || a == 0 || b == 0)
        return a * b + c;
    if (!isfinite(c))
        return c;
    struct exact sum = {{0}};
    add_product(&sum, a, b);
    add_product(&sum, c, 1);
    carry_digits(&sum);
    const double sign = sum.digits[DIGITS - 1] < 0 ? -1 : 1;
    for (int i = 0; i < DIGITS; i++)
        sum.digits[i] *= (int64_t)sign;
    carry_digits(&sum);

    int top = 2 * POINT - 1, bottom = 0;
    while (top >= 0 && !bit_of(&sum, top))
        top -= sum.digits[top / 32] ? 1 : 32;
    if (top < 0)
        return 0;
    while (!bit_of(&sum, bottom))
        bottom += sum.digits[bottom / 32] ? 1 : 32;
    const int last = top + 1 - precision > POINT + least ? top + 1 - precision : POINT + least;
    int64_t kept = 0;
    for (int bit = top; bit >= last; bit--)
        kept = 2 * kept + bit_of(&sum, bit);
    kept += bit_of(&sum, last - 1) && (bottom < last - 1 || kept % 2);
    return sign * ldexp((double)kept, last - POINT);
}

// Runs of ones and of zeros make ties and long carries likely.
static double random_number(int precision, int exponent) {
    const double specials[] = {0, INFINITY, NAN, 1, DBL_MAX, FLT_MAX, 0x1p-1074, 0x1p-149};
    const double sign = random_below(2) ? 1 : -1;
    if (random_below(40) == 0)
        return sign * specials[random_below(COUNT(specials))];
    uint64_t bits = random_below(4) == 0 ? random_bits() : 0;
    for (int64_t runs = random_below(4); runs > 0; runs--)
        bits ^= (UINT64_C(1) << random_below(precision)) - 1;
    bits = (bits & ((UINT64_C(1) << precision) - 1)) | UINT64_C(1) << (precision - 1);
    return sign * ldexp((double)bits, exponent - precision);
}

// The product lies anywhere or at an end of the range, and the addend mostly overlaps it.
static void draw_operands(int precision, int range, double operands[3]) {
    const int ends[] = {0, range, -range, -range - precision,
                        (int)random_below(4 * range) - 2 * range};
    const int product = ends[random_below(COUNT(ends))] + (int)random_below(9) - 4;
    const int first = random_below(2) ? product / 2 : (int)random_below(2 * range) - range;
    const int reach = random_below(8) ? precision + 3 : 3 * precision;
    operands[0] = random_number(precision, first);
    operands[1] = random_number(precision, product - first);
    operands[2] = random_below(8)
                      ? random_number(precision, product + (int)random_below(2 * reach) - reach)
                      : -operands[0] * operands[1];
}

static void check_same(double found, double expected, const double operands[3]) {
    CHECK_THAT(
        isnan(expected) ? isnan(found) : found == expected && !signbit(found) == !signbit(expected),
        "%a * %a + %a is %a, not %a", operands[0], operands[1], operands[2], expected, found);
}

static void check_f64(const double x[3]) {
    const double expected = expected_fma(x[0], x[1], x[2], DBL_MANT_DIG, -1074);
    check_same(normkit_emulate_fma(x[0], x[1], x[2]), expected, x);
    check_same(emulate_fma_f64((f64x2){1, x[0]}, (f64x2){1, x[1]}, (f64x2){1, x[2]})[1], expected,
               x);
}

static void check_f32(const double given[3], int lane) {
    f32x4 lanes[3] = {{0}};
    double x[3];
    for (int i = 0; i < 3; i++) {
        const volatile float rounded = (float)given[i]; // or gcc 12 may not round it
        x[i] = lanes[i][lane] = rounded;
    }
    const double expected = (float)expected_fma(x[0], x[1], x[2], FLT_MANT_DIG, -149);
    check_same(normkit_emulate_fmaf((float)x[0], (float)x[1], (float)x[2]), expected, x);
    check_same(emulate_fma_f32(lanes[0], lanes[1], lanes[2])[lane], expected, x);
}

TEST(the_emulated_fma_rounds_once) {
    // In doubles, these come to lie halfway between two subnormal floats, and under the least
    // normal.
    check_f32((double[]){0x1.000002p-75, 0x1.fffffcp-76, 0x1.000004p-127}, 0);
    check_f32((double[]){0x1.000002p-75, 0x1.fffffcp-76, 0x1.fffffcp-127}, 3);
    for (int i = 0; i < (quick ? 50000 : 500000); i++) {
        double x[3];
        draw_operands(DBL_MANT_DIG, DBL_MAX_EXP, x);
        check_f64(x);
        draw_operands(FLT_MANT_DIG, FLT_MAX_EXP, x);
        check_f32(x, i % 4);
    }
}
