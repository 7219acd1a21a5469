// Where parameters vary by line, a line's factors and parameters combine into fewer numbers, and
// save each element one operation in forward and two in backward.
#ifndef NORMKIT_FOLD_H
#define NORMKIT_FOLD_H

#include <float.h>
#include <math.h>

#include "lanes.h"

#if SIMD_F64
#define LEAST_FOLDED DBL_MIN
#define MOST_FOLDED 0x1p900
#else
#define LEAST_FOLDED FLT_MIN
#define MOST_FOLDED 0x1p80F
#endif

// Whether a product of `factor` has all its digits, and leaves room for the data.
INLINE bool is_safe(real product, real factor) {
    const real size = SCALAR(fabs)(product);
    return (size <= MOST_FOLDED) & ((size >= LEAST_FOLDED) | (factor == 0));
}

INLINE bool fold_lines(struct factors f, int64_t lines, real *weights, real *biases, bool backward,
                       bool rescaled) {
    real *gains = f.gain, *offsets = f.offset, *levels = f.level, *slopes = f.slope;
    real *rstds = rescaled ? f.rstd : f.gain;
    int unfolded = 0;
    INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < lines; i++) {
        const real weight = ((const real *)f.weight)[i], gain = gains[i], offset = offsets[i];
        const real rstd = backward ? rstds[i] : gain;
        // In forward, slope holds the low part of gain, which spares y a rounding.
        const real slope = slopes[i];
        const real new_weight =
            backward ? weight * rstd : SCALAR(fma)(weight, gain, weight * slope);
        bool folds = is_safe(new_weight, weight);
        if (backward) {
            const real level = levels[i];
            // Where nothing is added to dy's term, as in inference, it needs no room.
            const real size = SCALAR(fabs)(new_weight);
            folds |= (slope == 0) & (level == 0) & (size > 1) & (size < INFINITY);
            const real new_level = SCALAR(fma)(offset, slope, level) * rstd;
            folds &= is_safe(slope * rstd, slope);
            folds &= is_safe(slope * rstd * gain, slope);
            folds &= is_safe(new_level, 0);
            folds &= !rescaled || ((const real *)f.boost)[i] == 1;
            slopes[i] = folds ? slope * rstd * gain : slope;
            levels[i] = folds ? new_level : level;
            rstds[i] = folds ? 1 : rstd;
        } else {
            const real bias = ((const real *)f.bias)[i];
            const real new_bias = SCALAR(fma)(offset, weight, bias);
            folds &= is_safe(new_bias, 0);
            biases[i] = folds ? new_bias : bias;
        }
        weights[i] = folds ? new_weight : weight;
        gains[i] = folds ? 1 : gain;
        offsets[i] = folds ? -(real)0 : offset;
        unfolded |= !folds;
    }
    return !unfolded;
}

static bool fold(struct factors *f, int64_t lines, bool backward, void *weight, void *bias) {
    const bool all = !backward     ? fold_lines(*f, lines, weight, bias, false, false)
                     : f->rescaled ? fold_lines(*f, lines, weight, bias, true, true)
                                   : fold_lines(*f, lines, weight, bias, true, false);
    f->weight = weight;
    f->bias = bias;
    return all;
}

#endif
