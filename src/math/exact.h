// Additions that keep what rounding would lose.
#ifndef NORMKIT_EXACT_H
#define NORMKIT_EXACT_H

#include "platform/compiler.h"

// The rules in this folder work in doubles. Their argument `f64` tells whether the call's
// arithmetic is f64, which has no wider type and so needs more care, or f32.
EVERYWHERE double in_arithmetic(double value, bool f64) { return f64 ? value : (float)value; }

// Knuth's two-sum: returns a + b rounded, and stores what the rounding lost.
EVERYWHERE double add_exactly(double a, double b, double *lost) {
    const double sum = a + b, b_part = sum - a;
    *lost = (a - (sum - b_part)) + (b - b_part);
    return sum;
}

// A running sum. A plain double is precise enough for f32 data; f64 data asks for `precise`.
struct tally {
    double sum, lost;
};

EVERYWHERE void tally_add(struct tally *tally, double value, bool precise) {
    tally->sum =
        precise ? add_exactly(tally->sum, value + tally->lost, &tally->lost) : tally->sum + value;
}

#endif
