#ifndef NORMKIT_CPU_H
#define NORMKIT_CPU_H

#include "plan.h"

// Runs a plan, or answers the context's workspace query. `context->threads` is at least 1.
normkit_status normkit_cpu_run(const normkit_context *context, const struct plan *plan);

#endif
