"""Forward and backward as separate calls, which hand flat statistics to each other as apex's do."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._options import Norm, Options
from .. import functional
from .._formulas import wide_dtype
from .._library import CODES, can_serve, in_layout_of, layout_for, run

Shape = int | Sequence[int]


def as_size(shape: Shape) -> torch.Size:
    return torch.Size(shape if isinstance(shape, Sequence) else [shape])


def rounding(dtype: torch.dtype) -> torch.dtype | None:
    """apex rounds the normalized value to the output's type before it applies the weight."""
    return dtype if dtype in (torch.float16, torch.bfloat16) else None


class Layer(NamedTuple):
    norm: Norm
    shape: Shape
    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None

    def axes(self, x: Tensor) -> list[int]:
        shape = as_size(self.shape)
        if not shape or x.shape[-len(shape) :] != shape:
            raise RuntimeError(
                f"input of shape {list(x.shape)} must end in normalized_shape {list(shape)}"
            )
        return list(range(x.dim() - len(shape), x.dim()))

    def options(self, x: Tensor, round_to: torch.dtype | None = None) -> Options:
        axes = sum(1 << axis for axis in self.axes(x))
        return Options(self.eps, axes, round_to=0 if round_to is None else CODES[round_to])

    def normalize(self, x: Tensor, dtype: torch.dtype, memory_efficient: bool = False) -> Tensor:
        """The usual call, which autograd sees."""
        shape = as_size(self.shape)
        fusions: functional._Fusions = {"round_to": rounding(dtype), "dtype": dtype}
        fusions["memory_efficient"] = memory_efficient
        if layout_for(x) != torch.contiguous_format:  # apex's output is always contiguous
            x = x.contiguous()
        if self.norm == Norm.RMS:
            return functional.rms_norm(x, shape, self.weight, self.eps, **fusions)
        return functional.layer_norm(x, shape, self.weight, self.bias, self.eps, **fusions)


def measure(layer: Layer, x: Tensor) -> list[Tensor]:
    """The statistics by PyTorch's operations, shaped to broadcast against x."""
    axes = layer.axes(x)
    means = [x.mean(axes, keepdim=True)] if layer.norm == Norm.LAYER else []
    centred = x - means[0] if means else x
    return [*means, (centred.square().mean(axes, keepdim=True) + layer.eps).rsqrt()]


def forward(layer: Layer, x: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Returns [y, mean, rstd], or [y, rstd] for RMSNorm. Autograd does not see the call."""
    options, wide = layer.options(x, rounding(dtype)), wide_dtype(x.dtype, dtype)
    if not can_serve(x, layer.weight, layer.bias):
        with torch.no_grad():
            statistics = [each.flatten() for each in measure(layer, x.to(wide))]
            return [layer.normalize(x, dtype).contiguous(), *statistics]

    rows = math.prod(x.shape[: -options.axes.bit_count()])
    names = ("mean", "rstd") if layer.norm == Norm.LAYER else ("rstd",)
    outputs = {"y": x.new_empty(x.shape, dtype=dtype)}
    outputs |= {name: x.new_empty(rows, dtype=wide) for name in names}
    inputs = {"x": x, "weight": layer.weight, "bias": layer.bias}
    run(layer.norm, options, backward=False, **inputs, **outputs)
    return list(outputs.values())


def backward_by_formula(
    layer: Layer, dy: Tensor, kept: Tensor, output_rstd: Tensor | None, dtype: torch.dtype
) -> list[Tensor]:
    """`kept` is y if `output_rstd` is given. Otherwise it is x, and autograd can follow."""
    axes, wide = layer.axes(kept), wide_dtype(dy.dtype, dtype)
    shape, dy, kept = kept.shape[axes[0] :], dy.to(wide), kept.to(wide)
    weight = dy.new_ones(shape) if layer.weight is None else layer.weight.to(wide)
    if output_rstd is None:
        *means, rstd = measure(layer, kept)
        normal = (kept - means[0] if means else kept) * rstd
    else:
        rstd = output_rstd.reshape(*kept.shape[: axes[0]], *[1] * len(axes))
        scaled = kept if layer.bias is None else kept - layer.bias
        normal = torch.where(weight == 0, 0, scaled / weight)

    dnormal = dy * weight
    dx = dnormal - normal * (dnormal * normal).mean(axes, keepdim=True)
    if layer.norm == Norm.LAYER:
        dx = dx - dnormal.mean(axes, keepdim=True)
    terms = (layer.weight, dy * normal), (layer.bias, dy)
    sums = [term.sum_to_size(shape).to(p.dtype) for p, term in terms if p is not None]
    return [(dx * rstd).to(dtype).contiguous(), *sums]


def backward(
    layer: Layer,
    dy: Tensor,
    kept: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    from_output: bool,
    dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """Returns dx, by default in the type of `kept`, and a gradient for each parameter."""
    dtype, mean = dtype or kept.dtype, None if from_output else mean
    if layer.norm == Norm.LAYER and mean is None and not from_output:
        raise RuntimeError("mean is required, unless memory_efficient is set")
    if not can_serve(dy, kept, mean, rstd, layer.weight, layer.bias):
        with torch.no_grad():
            return backward_by_formula(layer, dy, kept, rstd if from_output else None, dtype)

    parameters = {"weight": layer.weight, "bias": layer.bias}
    inputs = {"y" if from_output else "x": kept, "dy": in_layout_of(kept, dy), **parameters}
    outputs = {"dx": kept.new_empty(kept.shape, dtype=dtype)}
    outputs |= {f"d{name}": p.new_empty(p.shape) for name, p in parameters.items() if p is not None}
    run(layer.norm, layer.options(kept), backward=True, **inputs, mean=mean, rstd=rstd, **outputs)
    return list(outputs.values())
