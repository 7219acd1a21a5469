// A BatchNorm as three processes would run it, one of them without samples.
#ifndef PARTS_H
#define PARTS_H

#include "call.h"

// The arguments are those of the whole batch.
void call_in_parts(const struct problem *problem, struct setting setting,
                   const normkit_forward_args *forward, const normkit_backward_args *backward);

#endif
