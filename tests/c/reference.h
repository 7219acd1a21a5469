// The norms as their formulas read, in long double. No code is shared with the library.
#ifndef REFERENCE_H
#define REFERENCE_H

#include "problem.h"

typedef long double wide;

struct reference {
    wide *results[RESULTS];
    wide *normal;
};

struct reference compute_reference(const struct problem *problem, const struct inputs *inputs);
void free_reference(struct reference *reference);

#endif
