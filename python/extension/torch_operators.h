// Kernels for aten's norm operators, on CPU or CUDA tensors.
#ifndef NORMKIT_TORCH_OPERATORS_H
#define NORMKIT_TORCH_OPERATORS_H

#include "torch_shim.h"

typedef void kernel(value *stack, bool cuda);

kernel torch_layer_norm, torch_layer_norm_backward, torch_group_norm, torch_group_norm_backward,
    torch_batch_norm, torch_batch_norm_backward;
// PyTorch calls these only on CUDA.
kernel torch_rms_norm, torch_rms_norm_backward, torch_cudnn_batch_norm,
    torch_cudnn_batch_norm_backward;

#endif
