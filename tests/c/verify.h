// Holds the library to its promises on one problem.
#ifndef VERIFY_H
#define VERIFY_H

#include "solve.h"

// Checks the accuracy bounds, and equal bits in every setting and for a sample alone.
void verify(struct problem problem);
// The same in a long sweep, of which a quick run takes a seeded quarter.
void verify_one_of_many(struct problem problem);
// The same on given inputs, for a completed problem. Returns the results.
struct solution verify_inputs(const struct problem *problem, const struct inputs *inputs);

// Checks only that one setting gives the usual bits.
void verify_setting(struct problem problem, struct setting setting);

// Checks the accuracy bounds alone.
void check_accuracy(const struct problem *problem, const struct inputs *inputs,
                    const struct solution *solution);

// Checks that each array of `a` has the bits of `b`'s, NaN payloads aside.
void check_same(const struct problem *problem, const struct inputs *inputs,
                const struct solution *a, const struct solution *b, const char *difference);

// Prints the largest errors since the last call, in units of u.
void print_worst_errors(void);

#endif
