// Helpers for tests that run on a GPU, or on the emulator.
#ifndef TEST_GPU_H
#define TEST_GPU_H

#include <cuda_runtime_api.h>

#include "check.h"

#define CUDA(call) CHECK((call) == cudaSuccess)

// `from` may be NULL.
void *copy_to_gpu(const void *from, size_t bytes);

// Ends the capture of a stream, and returns what it caught.
cudaGraphExec_t end_capture(cudaStream_t stream);

#ifdef EMULATED
extern int emulated_driver; // the CUDA version that it is for, or 0 if there is none
#endif

#endif
