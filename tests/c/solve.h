// Runs a problem through the public calls, forward and then backward.
#ifndef SOLVE_H
#define SOLVE_H

#include "problem.h"

// What must never change a result.
struct setting {
    int isa;     // counted down from the best that the CPU has
    int threads; // 0: no context; 2: the bundled pool; otherwise a host that runs tasks in reverse
    int offset;  // of every buffer
    bool tiny_cache; // so that outputs are streamed
    bool workspace;  // of exactly the queried size
};

// An array is NULL if the problem does not ask for it.
struct solution {
    double *results[RESULTS];
};

struct solution solve(const struct problem *problem, const struct inputs *inputs,
                      struct setting setting);
void free_solution(struct solution *solution);

int isa_count(void);

#endif
