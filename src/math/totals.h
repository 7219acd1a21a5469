// What becomes of the sums over all samples: parameter gradients and running statistics.
#ifndef NORMKIT_TOTALS_H
#define NORMKIT_TOTALS_H

#include "exact.h"

// They come in pairs: dweight and dbias, dscale and dshift, or the running mean and variance.
enum { TOTALS = 2 };

// A term whose share is 0 is left out, because 0 times a NaN or an infinity would spoil the rest.
EVERYWHERE double updated_running(double before, double batch, double momentum) {
    return momentum == 0   ? before
           : momentum == 1 ? batch
                           : (1 - momentum) * before + momentum * batch;
}

// What one instance's biased variance, of `count` values, is multiplied by to join the batch's.
EVERYWHERE double variance_share(double count, double instances, bool unbiased) {
    const double divisor = count - unbiased;
    return count / ((divisor > 1 ? divisor : 1) * instances);
}

// With padding, an instance may have too few values for a running mean, or for the variance.
EVERYWHERE bool has_enough(double count, int total, bool unbiased) {
    return count > (total == 1 && unbiased);
}

// A modulated sample's own sums of dy * normal and of dy give all four gradients: its terms of
// dweight and dbias, and dscale. The second sum is dshift.
EVERYWHERE double modulated_term(double sum, double scale) { return (1 + scale) * sum; }

EVERYWHERE double modulated_dscale(double product, double dy, double weight, double bias) {
    return weight * product + bias * dy;
}

#endif
