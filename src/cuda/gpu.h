#ifndef NORMKIT_GPU_H
#define NORMKIT_GPU_H

#include "call/geometry.h"

// Launches a checked call.
normkit_status normkit_gpu_run(const normkit_context *context, const struct geometry *g,
                               const struct addresses *at);

// The size of the workspace, for operands at any addresses.
normkit_status normkit_gpu_workspace(const struct geometry *g, size_t *bytes);

#endif
