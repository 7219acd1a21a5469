"""What apex registers as custom operators, as plain functions: `torch.ops.apex` is left to apex.

A `_fwd` takes the arguments of the function of its name, and also returns the statistics. A `_bwd`
takes those of the extension's backward.
"""

from typing import Any

from torch import Tensor

from ..._options import Norm
from . import fused_layer_norm_cuda
from ._autograd import Function, record
from ._passes import Layer, Shape

Tensors = tuple[Tensor, ...]


class WithStatistics(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        norm: Norm,
        shape: Shape,
        eps: float,
        memory_efficient: bool,
    ) -> Tensors:
        layer = Layer(norm, shape, eps, weight, bias)
        y, *statistics = record(ctx, layer, x, x.dtype, memory_efficient)
        ctx.mark_non_differentiable(*statistics)
        return y, *statistics


def with_statistics(*arguments: object) -> Tensors:
    return tuple(WithStatistics.apply(*arguments))  # type: ignore[no-untyped-call]


def fused_layer_norm_fwd(
    input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
) -> Tensors:
    return with_statistics(input, None, None, Norm.LAYER, normalized_shape, eps, memory_efficient)


def fused_layer_norm_affine_fwd(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensors:
    return with_statistics(input, weight, bias, Norm.LAYER, normalized_shape, eps, memory_efficient)


def fused_rms_norm_fwd(
    input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
) -> Tensors:
    return with_statistics(input, None, None, Norm.RMS, normalized_shape, eps, memory_efficient)


def fused_rms_norm_affine_fwd(
    input: Tensor,
    weight: Tensor,
    normalized_shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensors:
    return with_statistics(input, weight, None, Norm.RMS, normalized_shape, eps, memory_efficient)


fused_layer_norm_bwd = fused_layer_norm_cuda.backward
fused_layer_norm_affine_bwd = fused_layer_norm_cuda.backward_affine
fused_rms_norm_bwd = fused_layer_norm_cuda.rms_backward
fused_rms_norm_affine_bwd = fused_layer_norm_cuda.rms_backward_affine


def supports_custom_op() -> bool:
    """Whether the functions above exist, which in apex depends on the release of PyTorch."""
    return True
