// Finds the GPU that a call belongs on.
#ifndef NORMKIT_DEVICES_H
#define NORMKIT_DEVICES_H

#include <cuda_runtime_api.h>

#include "call/geometry.h"

// Turns CUDA's error, if any, into ours. `action` completes "CUDA could not ...".
normkit_status normkit_cuda_status(cudaError_t error, const char *action);

// Checks that all operands, and `workspace` if given, lie on one GPU. If none has any elements,
// `device` is left as it is.
normkit_status normkit_find_device(const struct geometry *g, const struct addresses *at,
                                   const void *workspace, cudaStream_t stream, int *device);

#endif
