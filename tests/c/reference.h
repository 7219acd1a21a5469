// The norms as their formulas read, in long double. No code is shared with the library.
#ifndef REFERENCE_H
#define REFERENCE_H

#include "problem.h"

typedef long double wide;

struct reference {
    wide *results[RESULTS];
    // For each element: y = activation(rounded * weight + bias), with the modulation in these two.
    wide *normal, *rounded, *weight, *bias_size;
    // How far `rounded` may move where normal is all but halfway between two values.
    wide *play;
    // 1 where the activation's input all but lies on a ReLU's corner, and else 0.
    wide *on_corner;
    // The gate's activation and its derivative, or 1 and 0; and the former again if it comes last.
    wide *gate, *gate_slope, *last_gate;
    // For each statistic: by how much centring magnifies the roundings of a gate that comes first.
    wide *condition;
};

// `y`, if given, decides which side of a ReLU's corner a value is on if it all but lies on it.
struct reference compute_reference(const struct problem *problem, const struct inputs *inputs,
                                   const double *y);
void free_reference(struct reference *reference);

#endif
