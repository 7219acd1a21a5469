"""GroupNorm, InstanceNorm and BatchNorm, from checked arguments to the kernels and through autograd."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._options import INFERENCE, Norm, Options
from . import _formulas
from ._library import along, in_layout_of, layout_for, materialize, new_like
from ._operators import Recipe, define_entry, define_pass
from ._routes import PYTORCH, Route, can_serve_backward, choose_by_size

Tensors = tuple[Tensor | None, ...]
VECTORS = "Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, Tensor(b!)? running_var"


@define_pass("channel_forward", f"Tensor x, {VECTORS}", results=3)
def forward_pass(
    run: Callable[..., None], recipe: Recipe, x: Tensor, *vectors: Tensor | None
) -> Tensors:
    y = torch.empty_like(x, dtype=recipe.dtype, memory_format=layout_for(x))
    mean = rstd = None
    if recipe.saves_statistics:
        count = recipe.options.groups if recipe.norm == Norm.GROUP else x.shape[1]
        count *= 1 if recipe.norm == Norm.BATCH else x.shape[0]
        mean = x.new_empty(count, dtype=torch.float64)
        rstd = torch.empty_like(mean)
    weight, bias, running_mean, running_var = vectors
    run(
        recipe.norm, recipe.options, x=x, weight=weight, bias=bias, running_mean=running_mean,
        running_var=running_var, y=y, mean=mean, rstd=rstd,
    )  # fmt: skip
    return y, mean, rstd


@define_pass(
    "channel_backward",
    "Tensor dy, Tensor x, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? rstd, "
    "Tensor? running_mean, Tensor? running_var, bool[3] output_mask",
    results=3,
)
def backward_pass(
    run: Callable[..., None], recipe: Recipe, dy: Tensor, x: Tensor, *others: Any
) -> Tensors:
    weight, bias, mean, rstd, running_mean, running_var, mask = others
    dx = torch.empty_like(x, memory_format=layout_for(x)) if mask[0] else None
    dweight, dbias = new_like(weight, mask[1]), new_like(bias, mask[2])
    run(
        recipe.norm, recipe.options, backward=True, x=x, dy=in_layout_of(x, dy), weight=weight,
        bias=bias, mean=mean, rstd=rstd, running_mean=running_mean, running_var=running_var, dx=dx,
        dweight=dweight, dbias=dbias,
    )  # fmt: skip
    return dx, dweight, dbias


class ChannelNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, x: Tensor, *vectors: Tensor | None) -> Any:
        y, mean, rstd = forward_pass(recipe, x, *vectors)
        running = (None, None) if recipe.saves_statistics else vectors[2:]
        ctx.recipe = recipe
        ctx.save_for_backward(x, *vectors[:2], mean, rstd, *running)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensors:
        recipe, saved, dy = ctx.recipe, ctx.saved_tensors, materialize(dy)
        if can_serve_backward(recipe.route, dy):
            return None, *backward_pass(recipe, dy, *saved, ctx.needs_input_grad[1:4]), None, None
        formula = partial(_formulas.over_channels, recipe.norm, recipe.options, recipe.dtype)
        return None, *_formulas.differentiate(formula, [*saved[:3], *saved[5:]], dy)


def check_arguments(norm: Norm, options: Options, shape: torch.Size, *running: Any) -> None:
    """What the library would accept, or PyTorch refuses with a ValueError."""
    if len(shape) < 2:
        raise RuntimeError(f"input needs 2 or more dimensions, but has {len(shape)}")
    training = not options.flags & INFERENCE
    values = math.prod(shape[2:]) * (1 if norm == Norm.INSTANCE else shape[0])
    if training and values == 1 and (norm != Norm.GROUP or shape[1] == options.groups):
        raise ValueError(f"input of shape {list(shape)} has one value for each statistic")
    if norm == Norm.BATCH and (options.eps < 0 or (training and options.eps == 0)):
        raise ValueError(f"eps is {options.eps}, but must be positive, or 0 in inference")
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*running):
        raise RuntimeError("running_mean and running_var must not require gradients")


def normalize(
    route: Route, norm: Norm, options: Options, input: Tensor, *vectors: Tensor | None
) -> Tensor:
    """`vectors` are weight, bias, running_mean and running_var."""
    if route is PYTORCH and _formulas.pytorch_takes(norm, input, *vectors):
        return _formulas.activate(options, _formulas.by_pytorch(norm, options, input, *vectors))
    check_arguments(norm, options, input.shape, *vectors[2:])
    dtype = _formulas.autocast_dtype(norm, input)
    if route is PYTORCH:
        return _formulas.over_channels(norm, options, dtype, input, *vectors)

    records = torch.is_grad_enabled() and torch._C._any_requires_grad(input, *vectors)
    recipe = Recipe(route, norm, options, dtype, records and not options.flags & INFERENCE)
    input = along(layout_for(input), input)
    y: Tensor = (
        ChannelNorm.apply(recipe, input, *vectors)  # type: ignore[no-untyped-call]
        if records
        else forward_pass(recipe, input, *vectors)[0]
    )
    return y


@define_entry(
    f"channel_norm(int norm, Tensor input, {VECTORS}, float eps, int axes, int flags, int groups, "
    "float momentum, int round_to, int activation, float negative_slope) -> Tensor"
)
def normalize_compiled(norm: int, input: Tensor, *others: Any) -> Tensor:
    options = Options(*others[4:])
    # With running statistics it is elementwise, and the compiler makes it cost nothing.
    route = choose_by_size(input, gains=not options.flags & INFERENCE)
    return normalize(route, Norm(norm), options, input, *others[:4])
