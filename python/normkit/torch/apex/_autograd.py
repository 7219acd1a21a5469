"""apex's autograd Functions. As there, they ignore autocast."""

from typing import Any

import torch
from torch import Tensor

from ..._options import Norm
from . import _passes
from ._passes import Layer, Shape


def record(
    ctx: Any, layer: Layer, x: Tensor, dtype: torch.dtype, memory_efficient: bool
) -> list[Tensor]:
    y, *statistics = _passes.forward(layer, x, dtype)
    mean = statistics[0] if layer.norm == Norm.LAYER and not memory_efficient else None
    ctx.save_for_backward(
        y if memory_efficient else x, mean, statistics[-1], layer.weight, layer.bias
    )
    ctx.settings = layer.norm, layer.shape, layer.eps
    ctx.dtype, ctx.memory_efficient = x.dtype, memory_efficient
    return [y, *statistics]


class Function(torch.autograd.Function):
    """The backward of any forward that starts with input, weight and bias, and calls `record`."""

    @staticmethod
    def backward(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        kept, mean, rstd, weight, bias = ctx.saved_tensors
        norm, shape, eps = ctx.settings
        layer = Layer(norm, shape, eps, weight, bias)
        if not torch.is_grad_enabled():
            found = _passes.backward(layer, dy, kept, mean, rstd, ctx.memory_efficient, ctx.dtype)
        elif ctx.memory_efficient:
            raise RuntimeError(
                "normkit: this Function's memory-efficient backward cannot be differentiated; "
                "that of the modules and the plain functions can"
            )
        else:
            found = _passes.backward_by_formula(layer, dy, kept, None, ctx.dtype)
        gradients = [None if given is None else found.pop(0) for given in (kept, weight, bias)]
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


class FusedLayerNormFunction(Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        layer = Layer(Norm.LAYER, normalized_shape, eps)
        return record(ctx, layer, input, input.dtype, memory_efficient)[0]


class FusedLayerNormAffineFunction(Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        layer = Layer(Norm.LAYER, normalized_shape, eps, weight, bias)
        return record(ctx, layer, input, input.dtype, memory_efficient)[0]


class FusedLayerNormAffineMixedDtypesFunction(FusedLayerNormAffineFunction):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        layer = Layer(Norm.LAYER, normalized_shape, eps, weight, bias)
        return record(ctx, layer, input, weight.dtype, memory_efficient)[0]


class FusedRMSNormFunction(Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        layer = Layer(Norm.RMS, normalized_shape, eps)
        return record(ctx, layer, input, input.dtype, memory_efficient)[0]


class FusedRMSNormAffineFunction(Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        layer = Layer(Norm.RMS, normalized_shape, eps, weight)
        return record(ctx, layer, input, input.dtype, memory_efficient)[0]


class FusedRMSNormAffineMixedDtypesFunction(FusedRMSNormAffineFunction):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        layer = Layer(Norm.RMS, normalized_shape, eps, weight)
        return record(ctx, layer, input, weight.dtype, memory_efficient)[0]


class FastLayerNormFN(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gamma: Tensor,
        beta: Tensor,
        epsilon: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        layer = Layer(Norm.LAYER, gamma.shape, epsilon, gamma, beta)
        return record(ctx, layer, x, gamma.dtype, memory_efficient)[0]
