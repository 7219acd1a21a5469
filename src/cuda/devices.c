#include "devices.h"

#include "call/error.h"

normkit_status normkit_cuda_status(cudaError_t error, const char *action) {
    if (error == cudaSuccess)
        return NORMKIT_OK;
    (void)cudaGetLastError(); // or a host that shares the runtime would take it for its own
    return FAIL(NORMKIT_DEVICE_ERROR, "CUDA could not %s: %s", action, cudaGetErrorString(error));
}

normkit_status normkit_check_cuda(void) {
    int count = 0;
    return normkit_cuda_status(cudaGetDeviceCount(&count), "find a GPU");
}

static bool is_capturing(cudaStream_t stream) {
    enum cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    (void)normkit_cuda_status(cudaStreamIsCapturing(stream, &status), "query the stream");
    return status == cudaStreamCaptureStatusActive;
}

// The GPU that the call's memory lies on, and the name of the first operand that was found there.
struct whereabouts {
    int device;
    const char *first;
};

static normkit_status locate(const char *name, const void *address, cudaStream_t stream,
                             struct whereabouts *found) {
    struct cudaPointerAttributes where;
    const normkit_status status =
        normkit_cuda_status(cudaPointerGetAttributes(&where, address), "locate an operand");
    // What a graph allocates has no place until the graph runs.
    if ((status != NORMKIT_OK || where.type == cudaMemoryTypeUnregistered) && is_capturing(stream))
        return NORMKIT_OK;
    TRY(status);
    if (where.type == cudaMemoryTypeManaged) // any GPU reaches it
        return NORMKIT_OK;
    if (where.type != cudaMemoryTypeDevice)
        return REFUSE("%s is in host memory, but the context asks for CUDA", name);
    if (!found->first)
        *found = (struct whereabouts){where.device, name};
    if (where.device != found->device)
        return REFUSE("%s is on GPU %d, but %s is on GPU %d", name, where.device, found->first,
                      found->device);
    return NORMKIT_OK;
}

normkit_status normkit_find_device(const struct geometry *g, const struct addresses *at,
                                   const void *workspace, cudaStream_t stream, int *device) {
    struct whereabouts found = {*device, NULL};
    FOR_EACH_OPERAND (operand, g->operands) {
        if (g->layouts[operand].begin != g->layouts[operand].end)
            TRY(locate(operand_rules[operand].name, at->of[operand], stream, &found));
    }
    if (workspace)
        TRY(locate("context->workspace", workspace, stream, &found));
    *device = found.device;
    return NORMKIT_OK;
}
