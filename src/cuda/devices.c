#include "devices.h"

#include <stdatomic.h>

#include "call/error.h"
#include "job.h"

static normkit_status explain_driver(const char *action) {
    int version = 0;
    (void)cudaDriverGetVersion(&version);
    if (version == 0)
        return FAIL(NORMKIT_DEVICE_ERROR, "CUDA could not %s: there is no NVIDIA driver", action);
    return FAIL(
        NORMKIT_DEVICE_ERROR,
        "CUDA could not %s: the driver is for CUDA %d.%d, but this build needs one for CUDA "
        "%d (for 12, driver 525 or later; for 13, driver 580 or later)",
        action, version / 1000, version % 1000 / 10, CUDART_VERSION / 1000);
}

normkit_status normkit_cuda_status(cudaError_t error, const char *action) {
    if (error == cudaSuccess)
        return NORMKIT_OK;
    (void)cudaGetLastError(); // or a host that shares the runtime would take it for its own
    if (error == cudaErrorInsufficientDriver)
        return explain_driver(action);
    return FAIL(NORMKIT_DEVICE_ERROR, "CUDA could not %s: %s", action, cudaGetErrorString(error));
}

// ---- What a GPU can run ----

// The architecture that the current GPU's kernels were compiled for, which may be older than it is.
static normkit_status find_architecture(int device, int *architecture) {
    struct cudaFuncAttributes kernel = {0};
    const cudaError_t error =
        cudaFuncGetAttributes(&kernel, address_of(normkit_gpu_f64.finish_empty));
    *architecture = kernel.ptxVersion;
    if (error != cudaErrorNoKernelImageForDevice && error != cudaErrorInvalidDeviceFunction)
        return normkit_cuda_status(error, "load a kernel");
    (void)cudaGetLastError();
    int major = 0, minor = 0;
    (void)cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
    (void)cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
    return FAIL(NORMKIT_DEVICE_ERROR,
                "GPU %d is sm_%d%d, for which this build has no kernels; see "
                "CMAKE_CUDA_ARCHITECTURES",
                device, major, minor);
}

normkit_status normkit_open_queue(int device, cudaStream_t stream, struct queue *queue) {
    enum { REMEMBERED = 64, FIRST_TO_OVERLAP = 90 };
    static atomic_int architectures[REMEMBERED];
    int architecture = device < REMEMBERED ? architectures[device] : 0;
    if (architecture == 0) {
        TRY(find_architecture(device, &architecture));
        if (device < REMEMBERED)
            architectures[device] = architecture;
    }
    *queue = (struct queue){stream, architecture >= FIRST_TO_OVERLAP};
    return NORMKIT_OK;
}

normkit_status normkit_check_cuda(void) {
    int device = 0;
    TRY(normkit_cuda_status(cudaGetDevice(&device), "find a GPU"));
    return normkit_open_queue(device, NULL, &(struct queue){0});
}

// ---- Where the operands lie ----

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
