"""apex's functions, by way of `normkit.torch.functional`."""

import torch
from torch import Tensor

from ..._options import Norm
from .. import functional
from .._formulas import wide_dtype
from ._passes import Layer, Shape, as_size, rounding


def autocast(tensor: Tensor) -> Tensor:
    """Under CUDA's autocast apex narrows its arguments, where PyTorch's norms widen theirs."""
    if tensor.is_cuda and tensor.dtype != torch.float64 and torch.is_autocast_enabled("cuda"):
        return tensor.to(torch.get_autocast_dtype("cuda"))
    return tensor


def normalize(layer: Layer, x: Tensor, memory_efficient: bool, mixed: bool = False) -> Tensor:
    """The output has the weight's type if `mixed`, and otherwise that of x."""
    x = autocast(x)
    weight, bias = (None if p is None else autocast(p) for p in (layer.weight, layer.bias))
    dtype = weight.dtype if mixed and weight is not None else x.dtype
    return Layer(layer.norm, layer.shape, layer.eps, weight, bias).normalize(
        x, dtype, memory_efficient
    )


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return normalize(Layer(Norm.LAYER, normalized_shape, eps), input, memory_efficient)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    layer = Layer(Norm.LAYER, normalized_shape, eps, weight, bias)
    return normalize(layer, input, memory_efficient)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """The output has the weight's type."""
    layer = Layer(Norm.LAYER, normalized_shape, eps, weight, bias)
    return normalize(layer, input, memory_efficient, mixed=True)


def fused_rms_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return normalize(Layer(Norm.RMS, normalized_shape, eps), input, memory_efficient)


def fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return normalize(Layer(Norm.RMS, normalized_shape, eps, weight), input, memory_efficient)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """The output has the weight's type."""
    layer = Layer(Norm.RMS, normalized_shape, eps, weight)
    return normalize(layer, input, memory_efficient, mixed=True)


def manual_rms_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None, eps: float
) -> Tensor:
    """RMSNorm as T5 rounds it: to the type of a 16-bit weight, and otherwise to 32 bits or more."""
    like = input if weight is None else weight
    round_to = None if weight is None else rounding(weight.dtype)
    dtype = round_to or wide_dtype(input.dtype, like.dtype)
    shape = as_size(normalized_shape)
    return functional.rms_norm(input, shape, weight, eps, round_to=round_to, dtype=dtype)
