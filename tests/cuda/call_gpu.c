// Makes a call on copies of its tensors in GPU memory.
#include <stdio.h>
#include <stdlib.h>

#include "call.h"
#include "gpu.h"

#ifdef EMULATED
#include "emulator/grid.h"
#endif

const struct setting settings[] = {
    {.offset = AT_END, .reverse = true},
    {.offset = 1, .captured = true},
};
const int setting_count = COUNT(settings);

void *copy_to_gpu(const void *from, size_t bytes) {
    void *copy = NULL;
    const cudaError_t error = cudaMalloc(&copy, bytes);
    if (error != cudaSuccess) {
        (void)fprintf(stderr, "no memory on a GPU: %s\n", cudaGetErrorString(error));
        _Exit(1);
    }
    if (from)
        CUDA(cudaMemcpy(copy, from, bytes, cudaMemcpyDefault));
    return copy;
}

cudaGraphExec_t end_capture(cudaStream_t stream) {
    cudaGraph_t graph = NULL;
    cudaGraphExec_t executable = NULL;
    CUDA(cudaStreamEndCapture(stream, &graph));
    CUDA(cudaGraphInstantiate(&executable, graph, 0));
    CUDA(cudaGraphDestroy(graph));
    return executable;
}

// The bytes from a tensor's first element to its last. The copy has the same misalignment, and
// ends where its allocation does.
struct mirror {
    char *host, *allocation, *device;
    size_t bytes;
};

struct mirrors {
    int count;
    struct mirror at[24];
};

static void move_to_gpu(struct mirrors *mirrors, normkit_tensor *tensor) {
    if (!tensor->data)
        return;
    const int64_t size = format_of(tensor->dtype).bytes;
    struct mirror m = {.host = (char *)tensor->data, .bytes = (size_t)size};
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] == 0)
            return;
    for (int axis = 0; axis < tensor->rank; axis++) {
        const int64_t reach = (tensor->shape[axis] - 1) * tensor->strides[axis] * size;
        m.host += reach < 0 ? reach : 0;
        m.bytes += (size_t)llabs(reach);
    }
    for (int i = 0; i < mirrors->count; i++)
        m.device = mirrors->at[i].host == m.host ? mirrors->at[i].device : m.device;
    if (!m.device) {
        m.allocation = copy_to_gpu(NULL, (uintptr_t)m.host % 16 + m.bytes);
        m.device = m.allocation + (uintptr_t)m.host % 16;
        CUDA(cudaMemcpy(m.device, m.host, m.bytes, cudaMemcpyDefault));
        mirrors->at[mirrors->count++] = m;
    }
    tensor->data = m.device + ((const char *)tensor->data - m.host);
}

// Inputs are read-only on the host, so one that has changed ends the test.
static void bring_back(const struct mirror *m) {
    char *result = allocate((int64_t)m->bytes, 1);
    CUDA(cudaMemcpy(result, m->device, m->bytes, cudaMemcpyDefault));
    if (memcmp(m->host, result, m->bytes) != 0)
        memcpy(m->host, result, m->bytes);
    free(result);
    CUDA(cudaFree(m->allocation));
}

void call(const struct problem *p, struct setting setting, const normkit_forward_args *forward,
          const normkit_backward_args *backward) {
    normkit_forward_args f = forward ? *forward : normkit_make_forward_args(0);
    normkit_backward_args b = backward ? *backward : normkit_make_backward_args(0);
    normkit_tensor *of_forward[] = {
        &f.x,           &f.y,        &f.weight,  &f.bias,  &f.mean,    &f.rstd,    &f.running_mean,
        &f.running_var, &f.residual, &f.sum,     &f.scale, &f.shift,   &f.moments, &f.gate,
        &f.shortcut,    &f.mask,     &f.lengths, &f.seed,  &f.y_scales};
    normkit_tensor *of_backward[] = {
        &b.x,           &b.dy,        &b.weight,  &b.mean,      &b.rstd,
        &b.dx,          &b.dx_addend, &b.dweight, &b.dbias,     &b.running_mean,
        &b.running_var, &b.bias,      &b.scale,   &b.shift,     &b.dresidual,
        &b.dscale,      &b.dshift,    &b.y,       &b.moments,   &b.gradient_sums,
        &b.gate,        &b.shortcut,  &b.dgate,   &b.dshortcut, &b.mask,
        &b.lengths,     &b.seed};
    struct mirrors mirrors = {0};
    for (int i = 0; i < (forward ? COUNT(of_forward) : COUNT(of_backward)); i++)
        move_to_gpu(&mirrors, forward ? of_forward[i] : of_backward[i]);
    forward = forward ? &f : NULL;
#ifdef EMULATED
    grids_run_in_reverse = setting.reverse;
#endif

    static cudaStream_t stream;
    if (!stream)
        CUDA(cudaStreamCreate(&stream));
    normkit_context context = normkit_make_cuda_context(stream, NULL, 0);
    context.workspace_query = &context.workspace_size;
    call_in(&context, p, forward, &b);
    context.workspace_query = NULL;
    char *workspace = copy_to_gpu(NULL, context.workspace_size + setting.captured);
    context.workspace = workspace + setting.captured;

    if (setting.captured)
        CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    call_in(&context, p, forward, &b);
    if (setting.captured) {
        cudaGraphExec_t graph = end_capture(stream);
        CUDA(cudaGraphLaunch(graph, stream));
        CUDA(cudaGraphExecDestroy(graph));
    }
    CUDA(cudaStreamSynchronize(stream));
    CUDA(cudaFree(workspace));
    for (int i = 0; i < mirrors.count; i++)
        bring_back(&mirrors.at[i]);
}
