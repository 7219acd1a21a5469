"""GroupNorm, InstanceNorm and BatchNorm: their checks, their passes and their gradients."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, empty_like

from .._options import INFERENCE, Norm, Options, activation_options
from . import _formulas
from ._family import Family
from ._library import along, in_layout_of, is_traced, layout_for, materialize
from ._passes import Recipe, Tensors, define_pass, new_output
from ._routes import can_serve_backward

TENSORS = (
    "Tensor x, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, Tensor(b!)? running_var"
)
SETTINGS = (
    "int norm, float eps, int groups, bool training, float momentum, str? activation, "
    "float negative_slope"
)
GROUP, INSTANCE, BATCH = int(Norm.GROUP), int(Norm.INSTANCE), int(Norm.BATCH)
WIDEST_SLOW_GROUP = 10  # in channels


def forward(run: Callable[..., None], recipe: Recipe, tensors: Any) -> Tensors:
    x, weight, bias, running_mean, running_var = tensors
    x, y = new_output(recipe, x)
    mean = rstd = None
    if recipe.statistics_dtype is not None:
        mean = x.new_empty(recipe.statistics_shape, dtype=recipe.statistics_dtype)
        rstd = empty_like(mean)
    run(
        recipe.norm, recipe.options, x=x, weight=weight, bias=bias, running_mean=running_mean,
        running_var=running_var, y=y, mean=mean, rstd=rstd,
    )  # fmt: skip
    return y, mean, rstd


def backward(run: Callable[..., None], recipe: Recipe, arguments: Any) -> Tensors:
    dy, x, weight, bias, mean, rstd, running_mean, running_var, mask = arguments
    if x.is_cuda:
        x = along(recipe.layout, x)
        dy = in_layout_of(x, dy)
    dx = empty_like(x, memory_format=recipe.layout) if mask[0] else None
    dweight = empty_like(weight) if mask[1] else None
    dbias = empty_like(bias) if mask[2] else None
    run(
        recipe.norm, recipe.options, backward=True, x=x, dy=dy, weight=weight,
        bias=bias, mean=mean, rstd=rstd, running_mean=running_mean, running_var=running_var, dx=dx,
        dweight=dweight, dbias=dbias,
    )  # fmt: skip
    return dx, dweight, dbias


forward_pass = define_pass("channel_forward", forward, TENSORS, results=3)
backward_pass = define_pass(
    "channel_backward",
    backward,
    "Tensor dy, Tensor x, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? rstd, "
    "Tensor? running_mean, Tensor? running_var, bool[3] output_mask",
    results=3,
)


class ChannelNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *tensors: Tensor | None) -> Tensors:
        if any(ctx.needs_input_grad[4:]):
            raise RuntimeError("running_mean and running_var must not require gradients")
        y, mean, rstd = forward_pass(recipe, tensors)
        running = tensors[3:] if mean is None else (None, None)
        if mean is None and recipe.norm == INSTANCE:  # as in PyTorch, training may change them
            running = tuple(vector.clone() for vector in running if vector is not None)
        ctx.recipe = recipe
        ctx.save_for_backward(*tensors[:3], mean, rstd, *running)
        return (y,)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensors:
        recipe, saved, dy = ctx.recipe, ctx.saved_tensors, materialize(dy)
        if can_serve_backward(recipe.compiled, dy):
            return None, *backward_pass(recipe, (dy, *saved, ctx.needs_input_grad[1:4])), None, None
        formula = partial(_formulas.over_channels, recipe.norm, recipe.options, recipe.dtype)
        return None, *_formulas.differentiate(formula, [*saved[:3], *saved[5:]], dy)


def options_of(settings: Any) -> Options:
    _, eps, groups, training, momentum, *activation = settings
    flags = 0 if training else INFERENCE
    return Options(eps, 0, flags, groups, momentum, 0, *activation_options(*activation))


def check(tensors: Any, norm: int, eps: float, groups: int, training: bool) -> None:
    """Raises what PyTorch does. The library checks the rest."""
    x, _, _, running_mean, running_var = tensors
    if x.dim() < 2:
        raise RuntimeError(f"input needs 2 or more dimensions, but has {x.dim()}")
    values = math.prod(x.shape[2:]) * (1 if norm == INSTANCE else x.shape[0])
    if training and values == 1 and (norm != GROUP or x.shape[1] == groups):
        raise ValueError(f"input of shape {list(x.shape)} has one value for each statistic")
    if norm == BATCH and (eps < 0 or (training and eps == 0)):
        raise ValueError(f"eps is {eps}, but must be positive, or 0 in inference")
    if not training and (running_mean is None or running_var is None):
        raise RuntimeError("running_mean and running_var are required in inference")
    if (running_mean is None) != (running_var is None):
        raise ValueError("running_mean and running_var must be given together")
    if norm == GROUP and (groups < 1 or x.shape[1] % groups):
        raise RuntimeError(f"num_groups is {groups}, but must divide the {x.shape[1]} channels")


def plan(compiled: bool, records: bool, tensors: Any, settings: Any) -> Recipe:
    x, (norm, _, groups, training, *_) = tensors[0], settings
    check(tensors, *settings[:4])
    dtype, layout = _formulas.autocast_dtype(norm, x), layout_for(x)
    return Recipe(
        compiled,
        norm,
        options_of(settings),
        dtype,
        layout,
        is_like_x=not compiled and dtype == x.dtype and x.is_contiguous(memory_format=layout),
        statistics_shape=[1 if norm == BATCH else x.shape[0], groups or x.shape[1]],
        statistics_dtype=torch.float64 if records and training else None,
    )


def by_pytorch(tensors: Any, settings: Any) -> Tensors:
    x, norm, options = tensors[0], settings[0], options_of(settings)
    if _formulas.pytorch_takes(norm, *tensors):
        return (_formulas.activate(options, _formulas.by_pytorch(norm, options, *tensors)),)
    if not is_traced():  # the tracer would warn of each comparison
        check(tensors, *settings[:4])
    return (_formulas.over_channels(norm, options, _formulas.autocast_dtype(norm, x), *tensors),)


def gains(x: Tensor, norm: int, eps: float, groups: int, *others: Any) -> bool:
    """The compiler is slow on narrow groups, but slower on a lone activation's backward."""
    _, _, activation, _ = others
    is_narrow = norm == GROUP and x.dim() > 1 and x.shape[1] <= WIDEST_SLOW_GROUP * groups
    return is_narrow and (activation is not None or not torch.is_grad_enabled())


CHANNELS = Family(
    "channel_norm", TENSORS, SETTINGS, plan, forward_pass, ChannelNorm, by_pytorch, gains
)
