"""What apex registers as custom operators, as plain functions: `torch.ops.apex` is left to apex.

A `_fwd` takes the arguments of the function of its name, and also returns the statistics. A `_bwd`
takes those of the extension's backward, which has no keywords in apex, under names of its own.
"""

from torch import Tensor

from .._call import LAYER, RMS
from . import fused_layer_norm_cuda as extension
from ._layer import Shape, with_statistics

Tensors = tuple[Tensor, ...]


def fused_layer_norm_fwd(
    input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
) -> Tensors:
    return tuple(with_statistics(LAYER, input, None, None, normalized_shape, eps, memory_efficient))


def fused_layer_norm_affine_fwd(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensors:
    return tuple(
        with_statistics(LAYER, input, weight, bias, normalized_shape, eps, memory_efficient)
    )


def fused_rms_norm_fwd(
    input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
) -> Tensors:
    return tuple(with_statistics(RMS, input, None, None, normalized_shape, eps, memory_efficient))


def fused_rms_norm_affine_fwd(
    input: Tensor,
    weight: Tensor,
    normalized_shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensors:
    return tuple(with_statistics(RMS, input, weight, None, normalized_shape, eps, memory_efficient))


def fused_layer_norm_bwd(
    grad_output: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    input_or_output: Tensor,
    normalized_shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    kept = grad_output, mean, invvar, input_or_output
    return extension.backward(*kept, normalized_shape, eps, memory_efficient)


def fused_layer_norm_affine_bwd(
    grad_output: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    input_or_output: Tensor,
    normalized_shape: Shape,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> Tensors:
    kept = grad_output, mean, invvar, input_or_output
    return tuple(
        extension.backward_affine(*kept, normalized_shape, weight, bias, eps, memory_efficient)
    )


def fused_rms_norm_bwd(
    grad_output: Tensor,
    invvar: Tensor,
    input_or_output: Tensor,
    normalized_shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    kept = grad_output, invvar, input_or_output
    return extension.rms_backward(*kept, normalized_shape, eps, memory_efficient)


def fused_rms_norm_affine_bwd(
    grad_output: Tensor,
    invvar: Tensor,
    input_or_output: Tensor,
    normalized_shape: Shape,
    weight: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> Tensors:
    kept = grad_output, invvar, input_or_output
    return tuple(
        extension.rms_backward_affine(*kept, normalized_shape, weight, eps, memory_efficient)
    )


def supports_custom_op() -> bool:
    """Whether the functions above exist, which in apex depends on the release of PyTorch."""
    return True
