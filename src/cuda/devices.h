// Finds the GPU that a call belongs on, and whether our kernels can run there.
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

// Where launches go.
struct queue {
    cudaStream_t stream;
    bool overlaps; // a kernel may start before the one ahead of it ends: see await_previous_kernel
};

// `device` is the thread's current one. Fails if this build has no kernels for it.
normkit_status normkit_open_queue(int device, cudaStream_t stream, struct queue *queue);

#endif
