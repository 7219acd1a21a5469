"""LayerNorm and RMSNorm: their checks, their passes and their gradients."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, empty_like

from .._options import ZERO_CENTERED, Norm, Options
from . import _formulas
from ._family import Family
from ._formulas import autocast_dtype, wide_dtype
from ._library import CODES, along, in_layout_of, is_traced, layout_for, materialize
from ._passes import Recipe, Tensors, define_pass, new_output
from ._routes import can_serve_backward

PARAMETERS = "Tensor? weight, Tensor? bias, Tensor? scale, Tensor? shift"
TENSORS = f"Tensor x, Tensor? residual, {PARAMETERS}"
LAYER, RMS = int(Norm.LAYER), int(Norm.RMS)


class Settings(NamedTuple):
    norm: int
    shape: Sequence[int]
    eps: float | None
    over_channels: bool = False  # as in LayerNorm2d
    return_sum: bool = False
    sum_dtype: torch.dtype | None = None
    zero_centered: bool = False
    round_to: torch.dtype | None = None
    memory_efficient: bool = False
    dtype: torch.dtype | None = None


SETTINGS = (
    "int norm, SymInt[] shape, float? eps, bool over_channels=False, bool return_sum=False, "
    "ScalarType? sum_dtype=None, bool zero_centered=False, ScalarType? round_to=None, "
    "bool memory_efficient=False, ScalarType? dtype=None"
)


def forward(run: Callable[..., None], recipe: Recipe, tensors: Any) -> Tensors:
    x, residual, weight, bias, scale, shift = tensors
    x, y = new_output(recipe, x)
    total = mean = rstd = None
    if recipe.sum_dtype is not None:
        total = empty_like(y, dtype=recipe.sum_dtype)
    if recipe.statistics_dtype is not None:
        rstd = x.new_empty(recipe.statistics_shape, dtype=recipe.statistics_dtype)
        mean = empty_like(rstd) if recipe.norm == LAYER and not recipe.memory_efficient else None
    run(
        recipe.norm, recipe.options, x=x, residual=residual, weight=weight, bias=bias, scale=scale,
        shift=shift, y=y, sum=total, mean=mean, rstd=rstd,
    )  # fmt: skip
    return y, total, mean, rstd


def backward(run: Callable[..., None], recipe: Recipe, arguments: Any) -> Tensors:
    dy, dsum, kept, mean, rstd, weight, bias, scale, shift, dx_dtype, second_dtype, mask = arguments
    if kept.is_cuda:
        kept = along(recipe.layout, kept)
        dy = in_layout_of(kept, dy)
    dx = dx_dtype and empty_like(kept, dtype=dx_dtype, memory_format=recipe.layout)
    dresidual = second_dtype and empty_like(dx, dtype=second_dtype)
    dweight = empty_like(weight) if mask[0] else None
    dbias = empty_like(bias) if mask[1] else None
    dscale = empty_like(scale) if mask[2] else None
    dshift = empty_like(shift) if mask[3] else None
    x, y = (None, kept) if recipe.memory_efficient else (kept, None)
    run(
        recipe.norm, recipe.options, backward=True, x=x, y=y, dy=dy,
        dx_addend=None if dx is None else dsum, mean=mean, rstd=rstd, weight=weight, bias=bias,
        scale=scale, shift=shift, dx=dx, dresidual=dresidual, dweight=dweight, dbias=dbias,
        dscale=dscale, dshift=dshift,
    )  # fmt: skip
    return dx, dresidual, dweight, dbias, dscale, dshift


forward_pass = define_pass("trailing_forward", forward, TENSORS, results=4)
backward_pass = define_pass(
    "trailing_backward",
    backward,
    f"Tensor dy, Tensor? dsum, Tensor kept, Tensor? mean, Tensor rstd, {PARAMETERS}, "
    "ScalarType? dx_dtype, ScalarType? dresidual_dtype, bool[4] parameter_mask",
    results=6,
)


def backward_by_formula(
    recipe: Recipe, seeds: Tensors, kept: Tensor, rstd: Tensor, parameters: Sequence[Tensor | None]
) -> Tensors:
    """Returns the gradients of the sum and of the parameters."""
    dy, dsum, drstd = seeds
    x, dx = kept, None
    gradients: list[Tensor | None] = [None] * 4
    if recipe.memory_efficient:
        with torch.enable_grad():
            x = _formulas.undo_parameters(recipe.options, kept.to(rstd.dtype), *parameters) / rstd
    if dy is not None:
        formula = partial(_formulas.over_trailing_axes, recipe.norm, recipe.options, recipe.dtype)
        dx, *gradients = _formulas.differentiate(formula, [x, *parameters], dy)
    if drstd is not None:
        drstd = -drstd * rstd**3 * x / math.prod(x.shape[-recipe.options.axes.bit_count() :])
    terms = [term for term in (dx, dsum, drstd) if term is not None]
    return sum(terms[1:], terms[0]) if terms else None, *gradients


class TrailingNorm(torch.autograd.Function):
    """Returns y, the sum and rstd. Without x, a second derivative must go through rstd."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *tensors: Any) -> Tensors:
        x, residual, *parameters = tensors
        ctx.recipe, ctx.dtypes = recipe, (x.dtype, None if residual is None else residual.dtype)
        y, total, mean, rstd = forward_pass(recipe, tensors)
        kept = y if recipe.memory_efficient else x if total is None else total
        ctx.save_for_backward(kept, mean, rstd, *parameters)
        ctx.set_materialize_grads(False)
        if total is not None and not any(ctx.needs_input_grad[1:3]):
            ctx.mark_non_differentiable(total)
        return y, total, rstd if recipe.memory_efficient else None

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dsum: Tensor | None, drstd: Tensor | None) -> Tensors:
        recipe, (_, needs_dx, needs_dresidual, *mask) = ctx.recipe, ctx.needs_input_grad
        kept, _, rstd, *parameters = saved = ctx.saved_tensors
        dy = None if dy is None else materialize(dy)
        dsum = None if dsum is None else materialize(dsum)
        if dy is None or drstd is not None or not can_serve_backward(recipe.compiled, dy, dsum):
            dx, *gradients = backward_by_formula(recipe, (dy, dsum, drstd), kept, rstd, parameters)
            dresidual = None
        else:
            # x and the residual share their gradient, unless their types differ.
            x_dtype, residual_dtype = ctx.dtypes
            first = x_dtype if needs_dx else residual_dtype if needs_dresidual else None
            second = residual_dtype if needs_dresidual and residual_dtype != first else None
            dx, dresidual, *gradients = backward_pass(
                recipe, (dy, dsum, *saved, first, second, mask)
            )
        dresidual = dx if dresidual is None else dresidual
        return None, dx if needs_dx else None, dresidual if needs_dresidual else None, *gradients


def check_shapes(tensors: Any, how: Settings) -> None:
    x, _, weight, bias, *_ = tensors
    actual, shape = x.shape[:2] if how.over_channels else x.shape, tuple(how.shape)
    if not shape or actual[-len(shape) :] != shape:
        error = ValueError if how.norm == RMS and len(actual) < len(shape) else RuntimeError
        part = "the channels" if how.over_channels else "one or more last dimensions"
        raise error(
            f"normalized_shape is {list(shape)}, but must be {part} of input, whose shape is "
            f"{list(x.shape)}"
        )
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and parameter.shape != shape:
            raise RuntimeError(
                f"{name} has shape {list(parameter.shape)}, but normalized_shape is {list(shape)}"
            )


def resolve(tensors: Any, how: Settings) -> tuple[Options, torch.dtype, torch.dtype | None]:
    """Checks a call, and returns its options and the types of its output and sum."""
    x, residual = tensors[:2]
    if not is_traced():  # the tracer would warn of each comparison
        check_shapes(tensors, how)
    named = ("sum_dtype", how.sum_dtype), ("round_to", how.round_to), ("dtype", how.dtype)
    for name, given in named:
        if given is not None and given not in CODES:
            raise TypeError(f"{name} is {given}, but must be float16, bfloat16, float32 or float64")
    if residual is None and (how.return_sum or how.sum_dtype is not None):
        raise ValueError("residual is required with return_sum or sum_dtype")
    if not x.is_floating_point():
        raise RuntimeError(f"input must hold floating-point numbers, not {x.dtype}")
    if how.eps is None and how.norm == LAYER:
        raise TypeError("eps must be a number, not None")
    options = Options(
        eps=torch.finfo(wide_dtype(x.dtype)).eps if how.eps is None else how.eps,
        axes=1 << 1 if how.over_channels else (1 << x.dim()) - (1 << x.dim() - len(how.shape)),
        flags=ZERO_CENTERED if how.zero_centered else 0,
        round_to=0 if how.round_to is None else CODES[how.round_to],
    )
    common = None if residual is None else torch.promote_types(x.dtype, residual.dtype)
    return options, how.dtype or autocast_dtype(how.norm, x), how.sum_dtype or common


def plan(compiled: bool, records: bool, tensors: Any, settings: Any) -> Recipe:
    how, (x, residual) = Settings(*settings), tensors[:2]
    options, dtype, sum_dtype = resolve(tensors, how)
    wide = wide_dtype(
        x.dtype, dtype, sum_dtype or dtype, dtype if residual is None else residual.dtype
    )
    is_needed = how.return_sum or how.sum_dtype or (records and not how.memory_efficient)
    # Of PyTorch's norms, LayerNorm alone ignores a channels-last layout.
    ignores_layout = how.norm == LAYER and not how.over_channels
    layout = torch.contiguous_format if ignores_layout else layout_for(x)
    return Recipe(
        compiled,
        how.norm,
        options,
        dtype,
        layout,
        is_like_x=not compiled and dtype == x.dtype and x.is_contiguous(memory_format=layout),
        statistics_shape=[1 if options.axes >> axis & 1 else n for axis, n in enumerate(x.shape)],
        statistics_dtype=wide if records else None,
        sum_dtype=sum_dtype if is_needed else None,
        memory_efficient=how.memory_efficient,
    )


def by_pytorch(tensors: Any, settings: Any) -> Tensors:
    how, (x, residual, weight, bias, scale, shift) = Settings(*settings), tensors
    has_fusions = not (residual is None and scale is None and shift is None) or any(how[3:])
    if not has_fusions and _formulas.pytorch_takes(how.norm, x, weight, bias):
        if how.norm == RMS:
            return (F.rms_norm(x, list(how.shape), weight, how.eps),)
        return (F.layer_norm(x, how.shape, weight, bias, how.eps),)  # type: ignore[arg-type]
    options, dtype, sum_dtype = resolve(tensors, how)
    total = None
    if sum_dtype is not None:
        x = total = (x.to(wide_dtype(x.dtype, residual.dtype, sum_dtype)) + residual).to(sum_dtype)
    return _formulas.over_trailing_axes(how.norm, options, dtype, x, *tensors[2:]), total


def gains(x: Tensor, *settings: Any) -> bool:
    """The compiler joins these norms to the residual sum, and is then about as fast."""
    return False


TRAILING = Family(
    "trailing_norm", TENSORS, SETTINGS, plan, forward_pass, TrailingNorm, by_pytorch, gains
)
