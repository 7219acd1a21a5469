// How a kernel begins.
#pragma once

#include "elements.cuh"

namespace {

template <bool DENSE>
using arguments = std::conditional_t<DENSE, gpu_job, job_with_axes>;

DEVICE const gpu_job &job_in(const gpu_job &given) { return given; }
DEVICE const gpu_job &job_in(const job_with_axes &given) { return given.job; }

// From sm_90 on, a kernel is launched while the one before it is still running, which hides the
// microseconds that a launch takes. It must call this before it touches what that one does. Only
// then may the next be launched, so that no more than two ever overlap.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" : : : "memory");
#endif
}

} // namespace
