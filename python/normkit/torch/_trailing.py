"""LayerNorm and RMSNorm, from checked arguments to the kernels and through autograd."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._options import ZERO_CENTERED, Norm, Options
from . import _formulas
from ._formulas import autocast_dtype, wide_dtype
from ._library import CODES, along, in_layout_of, layout_for, materialize, new_like
from ._operators import Recipe, define_entry, define_pass
from ._routes import PYTORCH, Route, can_serve_backward, choose_by_size

Tensors = tuple[Tensor | None, ...]
PARAMETERS = "Tensor? weight, Tensor? bias, Tensor? scale, Tensor? shift"


def layout_of_results(recipe: Recipe, x: Tensor) -> torch.memory_format:
    """As PyTorch's, whose LayerNorm alone ignores a channels-last layout."""
    is_usual = recipe.norm == Norm.LAYER and not _formulas.is_over_channels(recipe.options, x)
    return torch.contiguous_format if is_usual else layout_for(x)


def statistics_shape(options: Options, x: Tensor) -> list[int]:
    return [1 if options.axes >> axis & 1 else size for axis, size in enumerate(x.shape)]


@define_pass("trailing_forward", f"Tensor x, Tensor? residual, {PARAMETERS}", results=4)
def forward_pass(
    run: Callable[..., None],
    recipe: Recipe,
    x: Tensor,
    residual: Tensor | None,
    *parameters: Tensor | None,
) -> Tensors:
    layout = layout_of_results(recipe, x)
    y = torch.empty_like(x, dtype=recipe.dtype, memory_format=layout)
    total = None if recipe.sum_dtype is None else torch.empty_like(y, dtype=recipe.sum_dtype)
    mean = rstd = None
    if recipe.saves_statistics:
        wide = wide_dtype(*[t.dtype for t in (x, residual, y, total) if t is not None])
        rstd = x.new_empty(statistics_shape(recipe.options, x), dtype=wide)
        mean = new_like(rstd, recipe.norm == Norm.LAYER and not recipe.memory_efficient)
    weight, bias, scale, shift = parameters
    run(
        recipe.norm, recipe.options, x=x, residual=residual, weight=weight, bias=bias, scale=scale,
        shift=shift, y=y, sum=total, mean=mean, rstd=rstd,
    )  # fmt: skip
    return y, total, mean, rstd


@define_pass(
    "trailing_backward",
    f"Tensor dy, Tensor? dsum, Tensor kept, Tensor? mean, Tensor rstd, {PARAMETERS}, "
    "ScalarType? dx_dtype, ScalarType? dresidual_dtype, bool[4] parameter_mask",
    results=6,
)
def backward_pass(
    run: Callable[..., None],
    recipe: Recipe,
    dy: Tensor,
    dsum: Tensor | None,
    kept: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    *others: Any,
) -> Tensors:
    weight, bias, scale, shift, *dtypes, mask = others
    layout = layout_of_results(recipe, kept)
    dx, dresidual = [
        dtype and torch.empty_like(kept, dtype=dtype, memory_format=layout) for dtype in dtypes
    ]
    dweight, dbias, dscale, dshift = map(new_like, others, mask)
    x, y = (None, kept) if recipe.memory_efficient else (kept, None)
    run(
        recipe.norm, recipe.options, backward=True, x=x, y=y, dy=in_layout_of(kept, dy),
        dx_addend=None if dx is None else dsum, mean=mean, rstd=rstd, weight=weight, bias=bias,
        scale=scale, shift=shift, dx=dx, dresidual=dresidual, dweight=dweight, dbias=dbias,
        dscale=dscale, dshift=dshift,
    )  # fmt: skip
    return dx, dresidual, dweight, dbias, dscale, dshift


def backward_by_formula(
    recipe: Recipe, seeds: Tensors, kept: Tensor, rstd: Tensor, parameters: Sequence[Tensor | None]
) -> Tensors:
    """Returns the gradients of the sum and of the parameters."""
    dy, dsum, drstd = seeds
    x, dx, gradients = kept, None, [None] * 4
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
    def forward(
        ctx: Any, recipe: Recipe, x: Tensor, residual: Tensor | None, *parameters: Tensor | None
    ) -> Tensors:
        ctx.recipe, ctx.dtypes = recipe, (x.dtype, None if residual is None else residual.dtype)
        y, total, mean, rstd = forward_pass(recipe, x, residual, *parameters)
        kept = y if recipe.memory_efficient else x if total is None else total
        ctx.save_for_backward(kept, mean, rstd, *parameters)
        ctx.set_materialize_grads(False)
        if total is not None and not any(ctx.needs_input_grad[1:3]):
            ctx.mark_non_differentiable(total)
        return y, total, rstd if recipe.memory_efficient else None

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Tensors:
        recipe, (_, needs_dx, needs_dresidual, *mask) = ctx.recipe, ctx.needs_input_grad
        kept, mean, rstd, *parameters = ctx.saved_tensors
        dy, dsum, drstd = seeds = tuple([s if s is None else materialize(s) for s in seeds])
        if dy is None or drstd is not None or not can_serve_backward(recipe.route, dy, dsum):
            dx, *gradients = backward_by_formula(recipe, seeds, kept, rstd, parameters)
            dresidual = None
        else:
            # x and the residual share their gradient, unless their types differ.
            x_dtype, residual_dtype = ctx.dtypes
            first = x_dtype if needs_dx else residual_dtype if needs_dresidual else None
            second = residual_dtype if needs_dresidual and residual_dtype != first else None
            dx, dresidual, *gradients = backward_pass(
                recipe, dy, dsum, kept, mean, rstd, *parameters, first, second, mask
            )
        dresidual = dx if dresidual is None else dresidual
        return None, dx if needs_dx else None, dresidual if needs_dresidual else None, *gradients


def check_shapes(norm: Norm, actual: torch.Size, shape: Sequence[int], *parameters: Any) -> None:
    shape = tuple(shape)
    if not shape or actual[-len(shape) :] != shape:
        error = ValueError if norm == Norm.RMS and len(actual) < len(shape) else RuntimeError
        raise error(
            f"normalized_shape is {list(shape)}, but must be one or more last dimensions of "
            f"input, whose shape is {list(actual)}"
        )
    for name, parameter in zip(("weight", "bias"), parameters, strict=True):
        if parameter is not None and parameter.shape != shape:
            raise RuntimeError(
                f"{name} has shape {list(parameter.shape)}, but normalized_shape is {list(shape)}"
            )


def normalize(
    route: Route,
    norm: Norm,
    input: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    over_channels: bool,
    residual: Tensor | None,
    return_sum: bool,
    sum_dtype: torch.dtype | None,
    scale: Tensor | None,
    shift: Tensor | None,
    zero_centered: bool,
    round_to: torch.dtype | None,
    memory_efficient: bool,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor | None]:
    """Returns the output, and the sum if that was stored."""
    if residual is None and (return_sum or sum_dtype is not None):
        raise ValueError("residual is required with return_sum or sum_dtype")
    if route is PYTORCH and not (zero_centered or round_to or dtype or over_channels):
        unfused = residual is None and scale is None and shift is None
        if unfused and _formulas.pytorch_takes(norm, input, weight, bias):
            if norm == Norm.RMS:
                return F.rms_norm(input, list(shape), weight, eps), None
            return F.layer_norm(input, shape, weight, bias, eps), None

    if not torch.jit.is_tracing():  # which would warn of each comparison
        check_shapes(norm, input.shape[:2] if over_channels else input.shape, shape, weight, bias)
    for name, given in (("sum_dtype", sum_dtype), ("round_to", round_to), ("dtype", dtype)):
        if given is not None and given not in CODES:
            raise TypeError(f"{name} is {given}, but must be float16, bfloat16, float32 or float64")
    eps = torch.finfo(wide_dtype(input.dtype)).eps if eps is None else eps
    axes = 1 << 1 if over_channels else (1 << input.dim()) - (1 << input.dim() - len(shape))
    flags = ZERO_CENTERED if zero_centered else 0
    options = Options(eps, axes, flags, round_to=0 if round_to is None else CODES[round_to])
    dtype = dtype or autocast_dtype(norm, input)
    common = None if residual is None else torch.promote_types(input.dtype, residual.dtype)
    sum_dtype = sum_dtype or common
    parameters = weight, bias, scale, shift

    total: Tensor | None = None
    if route is PYTORCH:
        if residual is not None and sum_dtype is not None:
            wide = wide_dtype(input.dtype, residual.dtype, sum_dtype)
            input = total = (input.to(wide) + residual).to(sum_dtype)
        return _formulas.over_trailing_axes(norm, options, dtype, input, *parameters), total

    records = torch.is_grad_enabled() and torch._C._any_requires_grad(input, residual, *parameters)
    stores = return_sum or sum_dtype != common or (records and not memory_efficient)
    recipe = Recipe(
        route, norm, options, dtype, records, sum_dtype if stores else None, memory_efficient
    )
    input = along(layout_of_results(recipe, input), input)
    call = TrailingNorm.apply if records else forward_pass
    y, total, *_ = call(recipe, input, residual, *parameters)
    return y, total


@define_entry(
    "trailing_norm(int norm, Tensor input, SymInt[] shape, Tensor? weight, Tensor? bias, "
    "float? eps, bool over_channels, Tensor? residual, bool return_sum, ScalarType? sum_dtype, "
    "Tensor? scale, Tensor? shift, bool zero_centered, ScalarType? round_to, "
    "bool memory_efficient, ScalarType? dtype) -> Tensor[]"
)
def normalize_compiled(norm: int, input: Tensor, *others: Any) -> list[Tensor]:
    y, total = normalize(choose_by_size(input), Norm(norm), input, *others)
    return [y] if total is None else [y, total]
