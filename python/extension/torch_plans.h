// The prepared calls of the operators on CUDA. A GPU call must be planned before its workspace can
// be allocated, and would otherwise be planned again to be run.
#ifndef NORMKIT_TORCH_PLANS_H
#define NORMKIT_TORCH_PLANS_H

#include "torch_call.h"

// As run_call, but prepares only what it has not seen lately. `function` is one of the NORMS.
void run_planned_call(struct call *call, enum function function,
                      const normkit_forward_args *forward, const normkit_backward_args *backward);

#endif
