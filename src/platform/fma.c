// The rare case of vector_fma.h, and its forms for one number.
#include "integers.h"
#include "vector_fma.h"

// For a value within 2^-120 and 2^120. Only the last product rounds: not every ldexp does it right.
static double times_power_of_two(double value, int exponent) {
    const int last = (int)clamp(exponent, -1022, 1023);
    return ldexp(value, (int)clamp(exponent - last, -900, 900)) * ldexp(1, last);
}

double normkit_fma_by_scaling(double a, double b, double c) {
    enum { FAR_APART = 110 }; // in exponent: the smaller term then only breaks a tie
    if (!isfinite(a) || !isfinite(b) || a == 0 || b == 0)
        return a * b + c;
    if (c == 0)
        return a * b;
    int a_exponent, b_exponent, c_exponent;
    const double x = frexp(a, &a_exponent), y = frexp(b, &b_exponent), z = frexp(c, &c_exponent);
    const int exponent = a_exponent + b_exponent;
    if (!isfinite(c) || c_exponent - exponent > FAR_APART)
        return c;
    const double addend = ldexp(z, (int)most(c_exponent - exponent, -FAR_APART));
    const struct unrounded parts = unrounded_fma((f64x2){x}, (f64x2){y}, (f64x2){addend});
    const struct unrounded sum = two_sum(parts.high, parts.low);
    const double result = times_power_of_two(sum.high[0], exponent);

    // A subnormal result was rounded twice. If the second time was a tie, the first's loss decides.
    if (fabs(result) > 0x1p-1022 || sum.low[0] == 0 || exponent < -1022 - 2 * FAR_APART)
        return result;
    const double half_step = ldexp(1, -1075 - exponent);
    if (fabs(sum.high[0] - ldexp(result, -exponent)) != half_step)
        return result;
    return copysign(times_power_of_two(sum.high[0] + copysign(half_step, sum.low[0]), exponent),
                    result);
}

double normkit_emulate_fma(double a, double b, double c) {
    return emulate_fma_f64((f64x2){a}, (f64x2){b}, (f64x2){c})[0];
}

float normkit_emulate_fmaf(float a, float b, float c) {
    return (float)add_to_odd((f64x2){(double)a * b}, (f64x2){c})[0];
}
