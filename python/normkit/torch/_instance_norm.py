"""aten::instance_norm, on a CPU as GroupNorm with one channel in each group.

PyTorch's own copies its input to channels-first, and spoils the running mean on an empty batch.
"""

import math

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._formulas import wide_dtype


def normalize(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    samples, channels, *image = input.shape
    if input.is_cuda and input.numel() > 0:
        # PyTorch's CUDA GroupNorm takes no float32 statistics for 16-bit input, and must be able to
        # run backward after `disable`.
        lines = input.reshape(1, samples * channels, -1)
        weight, bias = (
            None if vector is None else vector.repeat(samples) for vector in (weight, bias)
        )
        y, mean, rstd = torch.native_batch_norm(lines, weight, bias, None, None, True, 0, eps)
        return y.view(input.shape), mean.view(samples, channels), rstd.view(samples, channels)
    if forward_ad._current_level >= 0:  # PyTorch's formula for the tangent needs this layout
        input = input.contiguous()
    sizes = samples, channels, math.prod(image), max(channels, 1)
    return torch.native_group_norm(input, weight, bias, *sizes, eps)


def check_running(input: Tensor, running: dict[str, Tensor]) -> None:
    for name, tensor in running.items():
        if tensor.shape != input.shape[1:2]:
            raise RuntimeError(
                f"instance_norm (normkit): {name} has shape {tuple(tensor.shape)}, "
                f"but input has {input.shape[1]} channels"
            )
    if "running_var" in running and math.prod(input.shape[2:]) == 1:
        raise RuntimeError("instance_norm (normkit): running_var needs more than one pixel")


def batch_statistics(input: Tensor) -> dict[str, Tensor]:
    """A call of its own: eps would hide a small variance, and 16-bit parameters would round it."""
    ones = torch.ones(input.shape[1], dtype=wide_dtype(input.dtype), device=input.device)
    _, mean, rstd = normalize(input.detach(), ones, None, eps=0)
    pixels = math.prod(input.shape[2:])
    variance = rstd.double() ** -2 * (pixels / max(pixels - 1, 1))
    return {"running_mean": mean.double().mean(0), "running_var": variance.mean(0)}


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
        # Copies, since training may change the statistics before this call's backward.
        copies = [None if v is None else v.clone() for v in (running_mean, running_var)]
        vectors = [weight, bias, *copies]
        if len({vector.dtype for vector in vectors if vector is not None}) > 1:
            vectors = [
                None if vector is None else vector.to(wide_dtype(input.dtype)) for vector in vectors
            ]
        weight, bias, running_mean, running_var = vectors
        return torch.batch_norm(
            input, weight, bias, running_mean, running_var, False, 0, eps, False
        )

    if input.dim() < 2:
        raise RuntimeError("instance_norm (normkit): input must have at least 2 dimensions")
    given = {"running_mean": running_mean, "running_var": running_var}
    running = {name: tensor for name, tensor in given.items() if tensor is not None}
    check_running(input, running)
    # Measured first, so that its unused output is freed; stored last, once nothing can fail.
    batch = batch_statistics(input) if running and input.numel() > 0 else {}
    y, _, _ = normalize(input, weight, bias, eps)
    for name in running.keys() & batch.keys():
        # Through .data, so that a graph that saved the buffer stays valid,
        # and through an alias, since nested torch.func transforms let no other view change.
        buffer = torch.ops.aten.alias(running[name].data)
        buffer.copy_(torch.lerp(buffer.double(), batch[name], momentum))
    return y
