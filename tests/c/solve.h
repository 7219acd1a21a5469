// Runs a problem through the public calls, forward and then backward.
#ifndef SOLVE_H
#define SOLVE_H

#include "call.h"

// An array is NULL if the problem does not ask for it.
struct solution {
    double *results[RESULTS];
};

struct solution solve(const struct problem *problem, const struct inputs *inputs,
                      struct setting setting);
void free_solution(struct solution *solution);

#endif
