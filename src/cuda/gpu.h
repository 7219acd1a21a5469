#ifndef NORMKIT_GPU_H
#define NORMKIT_GPU_H

#include "plan.h"

normkit_status normkit_gpu_run(const normkit_context *context, const struct plan *plan);

#endif
