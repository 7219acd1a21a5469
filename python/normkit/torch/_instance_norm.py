"""aten::instance_norm, as GroupNorm with one channel in each group.

PyTorch's own copies its input to channels-first, and spoils the running mean on an empty batch.
"""

import math

import torch
from torch import Tensor


def instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    if not use_input_stats:
        return torch.batch_norm(
            input, weight, bias, running_mean, running_var, False, 0, eps, False
        )
    if input.dim() < 2:
        raise RuntimeError("instance_norm (normkit): input must have at least 2 dimensions")
    samples, channels, *image = input.shape
    pixels = math.prod(image)
    running = {"running_mean": running_mean, "running_var": running_var}
    tracked = {name: tensor for name, tensor in running.items() if tensor is not None}
    for name, tensor in tracked.items():
        if tensor.shape != (channels,):
            raise RuntimeError(
                f"instance_norm (normkit): {name} has shape {tuple(tensor.shape)}, "
                f"but input has {channels} channels"
            )
    if running_var is not None and pixels == 1:
        raise RuntimeError("instance_norm (normkit): running_var needs more than one pixel")
    if tracked and input.itemsize == 2:  # float32 parameters bring float32 statistics
        weight = input.new_ones(channels).float() if weight is None else weight.float()
        bias = None if bias is None else bias.float()

    groups = max(channels, 1)
    y, mean, rstd = torch.native_group_norm(
        input, weight, bias, samples, channels, pixels, groups, eps
    )
    if tracked and input.numel() > 0:
        variance = (rstd.detach().double() ** -2 - eps).clamp(min=0) * (pixels / max(pixels - 1, 1))
        batch = {"running_mean": mean.detach().double(), "running_var": variance}
        for name, tensor in tracked.items():
            # Through .data, so that a graph that saved the buffer for inference stays valid.
            tensor.data.copy_(torch.lerp(tensor.detach().double(), batch[name].mean(0), momentum))
    return y
