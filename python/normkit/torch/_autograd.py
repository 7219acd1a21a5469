"""The library's forward and backward calls, as autograd Functions."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._options import INFERENCE, Norm, Options
from . import _formulas
from ._library import can_serve, in_layout_of, materialize, run

Gradients = tuple[Tensor | None, ...]


def new_like(like: Tensor | None, wanted: bool) -> Tensor | None:
    return like.new_empty(like.shape) if wanted and like is not None else None


class Trailing(NamedTuple):
    norm: Norm
    options: Options
    dtype: torch.dtype
    sum_dtype: torch.dtype | None  # None if the sum need not be stored
    memory_efficient: bool


def trailing_forward(
    how: Trailing, x: Tensor, mean: Tensor | None = None, rstd: Tensor | None = None, **inputs: Any
) -> tuple[Tensor, Tensor | None]:
    y = x.new_empty(x.shape, dtype=how.dtype)
    total = None if how.sum_dtype is None else x.new_empty(x.shape, dtype=how.sum_dtype)
    run(how.norm, how.options, x=x, **inputs, y=y, sum=total, mean=mean, rstd=rstd)
    return y, total


class TrailingNorm(torch.autograd.Function):
    """LayerNorm and RMSNorm."""

    @staticmethod
    def forward(
        ctx: Any, how: Trailing, x: Tensor, residual: Tensor | None, *parameters: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        ctx.how, ctx.dtypes = how, [None if t is None else t.dtype for t in (x, residual)]
        wide = _formulas.wide_dtype(*ctx.dtypes, how.dtype, how.sum_dtype or how.dtype)
        rstd = x.new_empty(x.shape[: -how.options.axes.bit_count()], dtype=wide)
        mean = new_like(rstd, how.norm == Norm.LAYER and not how.memory_efficient)
        named = dict(zip(("weight", "bias", "scale", "shift"), parameters, strict=True))
        y, total = trailing_forward(how, x, mean, rstd, residual=residual, **named)
        kept = y if how.memory_efficient else x if total is None else total
        ctx.save_for_backward(kept, mean, rstd, *parameters)
        ctx.set_materialize_grads(False)
        if total is not None and not any(ctx.needs_input_grad[1:3]):
            ctx.mark_non_differentiable(total)
        return y, total

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dsum: Tensor | None) -> Gradients:
        how, needed = ctx.how, ctx.needs_input_grad
        kept, mean, rstd, *parameters = ctx.saved_tensors
        if dy is None:
            return None, dsum if needed[1] else None, dsum if needed[2] else None, *[None] * 4
        dy, dsum = materialize(dy), None if dsum is None else materialize(dsum)
        if torch.is_grad_enabled() or not can_serve(dy, dsum):
            if how.memory_efficient:
                raise RuntimeError(
                    "normkit: a memory-efficient backward cannot be differentiated or traced"
                )
            formula = partial(_formulas.over_trailing_axes, how.norm, how.options, how.dtype)
            dx, *others = _formulas.differentiate(formula, [kept, *parameters], dy)
            dx = dx if dx is None or dsum is None else dx + dsum
            return None, dx if needed[1] else None, dx if needed[2] else None, *others

        # x and the residual share their gradient, unless their types differ.
        dtypes = [
            dtype if wanted else None for dtype, wanted in zip(ctx.dtypes, needed[1:3], strict=True)
        ]
        by_dtype = {
            dtype: dy.new_empty(dy.shape, dtype=dtype) for dtype in dict.fromkeys(dtypes) if dtype
        }
        gradients = [new_like(*pair) for pair in zip(parameters, needed[3:], strict=True)]
        tensors = {
            "y" if how.memory_efficient else "x": kept,
            "dy": in_layout_of(kept, dy),
            "dx_addend": dsum if by_dtype else None,
            **dict(zip(("dx", "dresidual"), by_dtype.values(), strict=False)),
            **dict(zip(("weight", "bias", "scale", "shift"), parameters, strict=True)),
            **dict(zip(("dweight", "dbias", "dscale", "dshift"), gradients, strict=True)),
        }
        run(how.norm, how.options, backward=True, **tensors, mean=mean, rstd=rstd)
        return None, *map(by_dtype.get, dtypes), *gradients


class Channels(NamedTuple):
    norm: Norm
    options: Options
    dtype: torch.dtype


def channel_forward(how: Channels, x: Tensor, **others: Any) -> Tensor:
    y = torch.empty_like(x, dtype=how.dtype)
    run(how.norm, how.options, x=x, y=y, **others)
    return y


class ChannelNorm(torch.autograd.Function):
    """GroupNorm, InstanceNorm and BatchNorm."""

    @staticmethod
    def forward(ctx: Any, how: Channels, x: Tensor, *vectors: Tensor | None) -> Tensor:
        named = dict(zip(("weight", "bias", "running_mean", "running_var"), vectors, strict=True))
        ctx.how, ctx.statistics = how, ("running_mean", "running_var")
        if not how.options.flags & INFERENCE:
            ctx.statistics = "mean", "rstd"
            per_sample = how.options.groups if how.norm == Norm.GROUP else x.shape[1]
            count = per_sample * (1 if how.norm == Norm.BATCH else x.shape[0])
            named |= {name: x.new_empty(count, dtype=torch.float64) for name in ctx.statistics}
        ctx.save_for_backward(x, *vectors[:2], *map(named.get, ctx.statistics))
        return channel_forward(how, x, **named)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        how, needed = ctx.how, ctx.needs_input_grad
        x, weight, bias, *saved = ctx.saved_tensors
        statistics = dict(zip(ctx.statistics, saved, strict=True))
        dy = materialize(dy)
        if torch.is_grad_enabled() or not can_serve(dy):
            running = map(statistics.get, ("running_mean", "running_var"))
            formula = partial(_formulas.over_channels, how.norm, how.options, how.dtype)
            return None, *_formulas.differentiate(formula, [x, weight, bias, *running], dy)

        dx = torch.empty_like(x) if needed[1] else None
        dweight, dbias = new_like(weight, needed[2]), new_like(bias, needed[3])
        inputs = {"x": x, "dy": in_layout_of(x, dy), "weight": weight, "bias": bias, **statistics}
        run(how.norm, how.options, backward=True, **inputs, dx=dx, dweight=dweight, dbias=dbias)
        return None, dx, dweight, dbias, None, None
