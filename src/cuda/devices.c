#include "devices.h"

#include "error.h"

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

normkit_status normkit_find_device(const struct plan *plan, const void *workspace,
                                   cudaStream_t stream, int *device) {
    const bool backward = plan->backward;
    const int64_t elements = plan->lines * plan->positions;
    const int64_t modulations = plan->modulations * plan->parameters;
    const struct {
        const char *name;
        const void *data;
        int64_t count;
    } operands[] = {
        {plan->from_output ? "y" : "x", plan->x.data, elements},
        {"dy", plan->dy.data, elements},
        {backward ? "dx_addend" : "residual", plan->addend.data, elements},
        {backward ? "dx" : "y", plan->out.data, elements},
        {backward ? "dresidual" : "sum", plan->sum.data, elements},
        {"scale", plan->scale.first.data, modulations},
        {"shift", plan->shift.first.data, modulations},
        {"dscale", plan->sample_totals[0].first.data, modulations},
        {"dshift", plan->sample_totals[1].first.data, modulations},
        {plan->moments_out.data ? "parts" : "moments", plan->moments.data,
         plan->moments.data ? plan->moments.parts * plan->parameters : 0},
        {"moments", plan->moments_out.data, plan->parameters},
        {"gradient_sums", plan->gradient_sums.data, plan->parameters},
        {"weight", plan->weight.data, plan->parameters},
        {"bias", plan->bias.data, plan->parameters},
        {"mean", plan->mean.data, plan->statistics},
        {"rstd", plan->rstd.data, plan->statistics},
        {"running_mean", plan->running_mean.data, plan->parameters},
        {"running_var", plan->running_var.data, plan->parameters},
        {backward ? "dweight" : "running_mean", plan->totals[0].data, plan->parameters},
        {backward ? "dbias" : "running_var", plan->totals[1].data, plan->parameters},
        {"context->workspace", workspace, 1},
    };
    const char *first = NULL;
    for (size_t i = 0; i < sizeof operands / sizeof *operands; i++) {
        struct cudaPointerAttributes where;
        if (!operands[i].data || operands[i].count == 0)
            continue;
        const normkit_status status = normkit_cuda_status(
            cudaPointerGetAttributes(&where, operands[i].data), "locate an operand");
        // What a graph allocates has no place until the graph runs.
        if ((status != NORMKIT_OK || where.type == cudaMemoryTypeUnregistered) &&
            is_capturing(stream))
            continue;
        TRY(status);
        if (where.type == cudaMemoryTypeManaged) // any GPU reaches it
            continue;
        if (where.type != cudaMemoryTypeDevice)
            return REFUSE("%s is in host memory, but the context asks for CUDA", operands[i].name);
        if (first && where.device != *device)
            return REFUSE("%s is on GPU %d, but %s is on GPU %d", operands[i].name, where.device,
                          first, *device);
        first = first ? first : operands[i].name;
        *device = where.device;
    }
    return NORMKIT_OK;
}
