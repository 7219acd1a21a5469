// The reference is the judge of everything else, so it is checked by other means.
#include "reference.h"

static wide loss(const struct problem *problem, const struct inputs *in) {
    struct reference reference = compute_reference(problem, in, NULL);
    wide sum = 0;
    for (int64_t i = 0; i < in->elements; i++)
        sum += reference.results[Y][i] * in->dy[i];
    free_reference(&reference);
    return sum;
}

static void check_gradient(const struct problem *problem, const struct inputs *in, double *values,
                           const wide *gradient, int64_t count) {
    const double step = 0x1p-20;
    for (int64_t i = 0; i < count; i++) {
        const double value = values[i];
        values[i] = value + step;
        const wide above = loss(problem, in);
        values[i] = value - step;
        const wide slope = (above - loss(problem, in)) / (2 * step);
        values[i] = value;
        CHECK_THAT(fabsl(slope - gradient[i]) < 1e-8, "%s: gradient %Lg, but slope %Lg",
                   describe(problem), gradient[i], slope);
    }
}

TEST(reference_gradients_match_finite_differences) {
    static const struct problem problems[] = {
        {LAYER, SHAPE(3, 7)},
        {LAYER, SHAPE(2, 5, 3), .axes = NORMKIT_AXIS(1)},
        {RMS, SHAPE(2, 3, 4), .axes = NORMKIT_AXIS(1) | NORMKIT_AXIS(2)},
        {GROUP, SHAPE(2, 6, 3), .groups = 2},
        {INSTANCE, SHAPE(2, 3, 5)},
        {BATCH, SHAPE(3, 2, 4)},
        {BATCH, SHAPE(3, 2, 4), .options = INFERENCE},
    };
    for (int i = 0; i < COUNT(problems); i++) {
        const struct problem problem = complete(problems[i]);
        struct inputs in = make_inputs(&problem);
        struct reference reference = compute_reference(&problem, &in, NULL);
        check_gradient(&problem, &in, in.x, reference.results[DX], in.elements);
        check_gradient(&problem, &in, in.weight, reference.results[DWEIGHT], in.parameters);
        check_gradient(&problem, &in, in.bias, reference.results[DBIAS], in.parameters);
        free_reference(&reference);
        free_inputs(&in);
    }
}
