// Stands in for the CUDA back end in a build without it.
#include "call/error.h"
#include "gpu.h"

normkit_status normkit_check_cuda(void) {
    return FAIL(NORMKIT_UNSUPPORTED, "this normkit was built without CUDA");
}

normkit_status normkit_gpu_plan(struct gpu_plan *plan, size_t *workspace_size) {
    return normkit_check_cuda();
}

normkit_status normkit_gpu_run(const normkit_context *context, const struct gpu_plan *plan,
                               const struct addresses *at) {
    return normkit_check_cuda();
}
