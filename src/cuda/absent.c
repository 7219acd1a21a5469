// Stands in for the CUDA back end in a build without it.
#include "error.h"
#include "gpu.h"

normkit_status normkit_check_cuda(void) {
    return FAIL(NORMKIT_UNSUPPORTED, "this normkit was built without CUDA");
}

normkit_status normkit_gpu_run(const normkit_context *context, const struct plan *plan) {
    return normkit_check_cuda();
}
