"""apex's functions."""

from typing import Any

import torch
from torch import Tensor

from .. import functional
from .._call import LAYER, RMS, wide_dtype
from ._layer import Shape, as_size, normalize, rounding


def narrow(tensor: Any) -> Any:
    narrows = tensor is not None and tensor.is_cuda and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype("cuda")) if narrows else tensor


def autocast(
    norm: int, x: Tensor, weight: Tensor | None, bias: Tensor | None, *others: Any
) -> Tensor:
    """Under CUDA's autocast apex narrows its arguments, where PyTorch's norms widen theirs."""
    if torch.is_autocast_enabled():
        x, weight, bias = narrow(x), narrow(weight), narrow(bias)
    return normalize(norm, x, weight, bias, *others)


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return autocast(LAYER, input, None, None, normalized_shape, eps, memory_efficient)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return autocast(LAYER, input, weight, bias, normalized_shape, eps, memory_efficient)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """The output has the weight's type."""
    return autocast(LAYER, input, weight, bias, normalized_shape, eps, memory_efficient, True)


def fused_rms_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return autocast(RMS, input, None, None, normalized_shape, eps, memory_efficient)


def fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return autocast(RMS, input, weight, None, normalized_shape, eps, memory_efficient)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """The output has the weight's type."""
    return autocast(RMS, input, weight, None, normalized_shape, eps, memory_efficient, True)


def manual_rms_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None, eps: float
) -> Tensor:
    """RMSNorm as T5 rounds it: to the type of a 16-bit weight, and otherwise to 32 bits or more."""
    like = input if weight is None else weight
    round_to = None if weight is None else rounding(weight.dtype)
    dtype = round_to or wide_dtype(input.dtype, like.dtype)
    shape = as_size(normalized_shape)
    return functional.rms_norm(input, shape, weight, eps, round_to=round_to, dtype=dtype)
