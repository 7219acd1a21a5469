// The part of the CUDA runtime that the library and its tests call, for a machine of three GPUs.
// A launch runs at once, unless its stream is being captured.
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/job.h"
#include "grid.h"
#include "platform/float_mode.h"

enum { DEVICES = 3, MOST_ALLOCATIONS = 64, MOST_LAUNCHES = 16, SHARED_BYTES = 48 << 10 };

static int current_device;
static cudaError_t last_error;

static cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t cudaGetLastError(void) {
    const cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorInvalidResourceHandle ? "invalid resource handle" : "emulated error";
}

// ---- Devices ----

// The last is too old for the build.
static const struct {
    int architecture, kernels;
} emulated_gpus[DEVICES] = {{90, 90}, {90, 80}, {70, 0}};

int emulated_driver = CUDART_VERSION;

cudaError_t cudaDriverGetVersion(int *version) {
    *version = emulated_driver;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    const int architecture = emulated_gpus[device].architecture;
    *value = attribute == cudaDevAttrComputeCapabilityMajor ? architecture / 10 : architecture % 10;
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    attributes->ptxVersion = emulated_gpus[current_device].kernels;
    return attributes->ptxVersion ? cudaSuccess : fail(cudaErrorNoKernelImageForDevice);
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = DEVICES;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = current_device;
    return emulated_driver < CUDART_VERSION ? fail(cudaErrorInsufficientDriver) : cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= DEVICES)
        return fail(cudaErrorInvalidDevice);
    current_device = device;
    return cudaSuccess;
}

// ---- Streams and graphs ----

struct launch {
    gpu_kernel kernel;
    dim3 grid, block;
    size_t shared_bytes;
    struct job_with_axes given;
};

struct CUgraph_st {
    int count;
    struct launch launches[MOST_LAUNCHES];
};

struct CUstream_st {
    int device;
};

static struct {
    cudaStream_t stream;
    cudaGraph_t graph;
} capture;

static void run_thread(void *arg) {
    const struct launch *launch = arg;
    if (launch->given.job.schedule.form == GATHERING)
        ((void (*)(struct job_with_axes))launch->kernel)(launch->given);
    else
        ((void (*)(struct gpu_job))launch->kernel)(launch->given.job);
}

static void run(struct launch *launch) {
    const uint64_t float_mode = enter_default_float_mode(); // a GPU knows nothing of the host's
    run_grid(launch->grid, launch->block, launch->shared_bytes, run_thread, launch);
    restore_float_mode(float_mode);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **args) {
    const dim3 grid = config->gridDim, block = config->blockDim;
    const size_t shared_bytes = config->dynamicSmemBytes;
    cudaStream_t stream = config->stream;
    if (config->numAttrs > 0 && emulated_gpus[current_device].kernels < 90)
        return fail(cudaErrorInvalidValue); // its kernels would not wait for each other
    if (!kernel)
        return fail(cudaErrorInvalidDeviceFunction);
    if (grid.x == 0 || grid.x > INT32_MAX || block.x * block.y == 0 || shared_bytes > SHARED_BYTES)
        return fail(cudaErrorInvalidConfiguration);
    if (stream && stream->device != current_device)
        return fail(cudaErrorInvalidResourceHandle);
    if (capture.stream && stream != capture.stream)
        return fail(cudaErrorStreamCaptureImplicit);
    struct launch launch = {NULL, grid, block, shared_bytes, *(struct job_with_axes *)args[0]};
    if (block.x * block.y > (launch.given.job.call.in_rows ? MOST_ROW_THREADS : MOST_THREADS))
        return fail(cudaErrorInvalidConfiguration); // past the kernels' launch bounds
    memcpy(&launch.kernel, &kernel, sizeof kernel);
    if (capture.stream)
        capture.graph->launches[capture.graph->count++] = launch;
    else
        run(&launch);
    return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    *stream = malloc(sizeof **stream);
    (*stream)->device = current_device;
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    free(stream);
    return cudaSuccess;
}

// As on a GPU, whatever waits or allocates is refused during a capture.
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return capture.stream ? fail(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    capture.stream = stream;
    capture.graph = calloc(1, sizeof *capture.graph);
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = stream && stream == capture.stream ? cudaStreamCaptureStatusActive
                                                 : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    capture.stream = NULL;
    *graph = capture.graph;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph,
                                 unsigned long long flags) {
    *executable = memcpy(malloc(sizeof *graph), graph, sizeof *graph);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    cudaGraph_t graph = (cudaGraph_t)executable;
    for (int i = 0; i < graph->count; i++)
        run(&graph->launches[i]);
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    free(graph);
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    free(executable);
    return cudaSuccess;
}

// ---- Memory: of its exact size, so that ASan sees overruns ----

static struct allocation {
    void *data;
    size_t size;
    struct cudaPointerAttributes attributes;
} allocations[MOST_ALLOCATIONS];

static cudaError_t allocate(void **data, size_t size, enum cudaMemoryType type) {
    if (capture.stream && type != cudaMemoryTypeUnregistered)
        return fail(cudaErrorStreamCaptureUnsupported);
    for (struct allocation *a = allocations; a < allocations + MOST_ALLOCATIONS; a++)
        if (!a->data && posix_memalign(data, 256, size) == 0) {
            *a = (struct allocation){*data, size, {.type = type, .device = current_device}};
            if (size < 1 << 30) // a larger one is a sparse tensor's, whose pages stay untouched
                memset(*data, 0xff, size);
            return cudaSuccess;
        }
    return fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaMalloc(void **data, size_t size) {
    return allocate(data, size, cudaMemoryTypeDevice);
}

cudaError_t cudaMallocAsync(void **data, size_t size, cudaStream_t stream) {
    return allocate(data, size, capture.stream ? cudaMemoryTypeUnregistered : cudaMemoryTypeDevice);
}

cudaError_t cudaMallocManaged(void **data, size_t size, unsigned flags) {
    return allocate(data, size, cudaMemoryTypeManaged);
}

cudaError_t cudaFree(void *data) {
    for (struct allocation *a = allocations; a < allocations + MOST_ALLOCATIONS; a++)
        if (a->data == data)
            *a = (struct allocation){0};
    free(data);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    memcpy(to, from, size);
    return cudaStreamSynchronize(NULL);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *data) {
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    for (const struct allocation *a = allocations; a < allocations + MOST_ALLOCATIONS; a++)
        if ((uintptr_t)data - (uintptr_t)a->data < a->size)
            *attributes = a->attributes;
    return cudaSuccess;
}
