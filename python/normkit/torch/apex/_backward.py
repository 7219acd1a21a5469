"""apex's backward as a call of its own, from the tensors that its caller has kept."""

import math
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from ..._backward import largest_usable_ratio
from ..._core import torch_signature
from .._autograd import backward_by_kernels, differentiate
from .._call import LAYER, Operands, Settings, axes_of, wide_dtype
from .._fallbacks import count_fallback, find_obstacle
from .._formula import by_formula
from .._passes import check_storage
from .._plan import Plan, make_plan, own_output, require_servable
from .._recovery import by_row, least_size, recover_input
from .._route import remember, runners
from ._layer import Shape, settings_of


def check(how: Settings, given: Operands, dy: Tensor, mean: Tensor | None, rstd: Tensor) -> None:
    x = given.x
    require_servable(how, given)
    if dy.shape != x.shape:
        raise RuntimeError(f"dy has shape {list(dy.shape)}, but input has {list(x.shape)}")
    if how.norm == LAYER and mean is None and not how.memory_efficient:
        raise RuntimeError("mean is required, unless memory_efficient is set")
    rows = math.prod(x.shape[: -len(how.shape)])
    for name, statistic in (("mean", mean), ("rstd", rstd)):
        if statistic is not None and statistic.numel() != rows:
            raise RuntimeError(
                f"{name} has {statistic.numel()} elements, but input has {rows} rows"
            )


def is_recoverable(how: Settings, given: Operands) -> bool:
    """The input is gone, so a less accurate gradient is better than none."""
    dtype = given.x.dtype
    return least_size(how, given, dtype, largest_usable_ratio(torch.finfo(dtype).eps)) <= 1


def without_kernels(
    how: Settings, given: Operands, dy: Tensor, rstd: Tensor
) -> list[Tensor | None]:
    x = recover_input(how, given, rstd) if how.memory_efficient else given.x
    x = x.to(wide_dtype(x.dtype, rstd.dtype))
    # Not every caller gives eps again, but rstd holds it.
    axes = axes_of(how, x)
    centred = x - x.mean(axes, keepdim=True) if how.norm == LAYER else x
    eps = by_row(how, x, rstd) ** -2 - centred.square().mean(axes, keepdim=True)
    # With the statistics asked for, the formula takes a tensor for eps.
    formula = partial(by_formula, how._replace(eps=eps, return_statistics=True))  # type: ignore[arg-type]
    leaves = [None if t is None else t.detach().requires_grad_() for t in (x, *given[1:3])]
    dx, *gradients = differentiate(formula, Operands(*leaves), dy)  # type: ignore[arg-type]
    return [dx.to(given.x.dtype).contiguous(), *gradients]  # type: ignore[union-attr]


def plan_for(how: Settings, given: Operands, dy: Tensor, mean: Any, rstd: Tensor) -> Plan | None:
    """Checks the call. If the kernels cannot serve it, this counts why."""
    compiles = torch.compiler.is_compiling()
    key = None if compiles else (torch_signature((*given[:3], dy, mean, rstd)), how)
    if key and key[0] and (plan := runners.get(key)):  # another thread may clear them
        return cast(Plan, plan)
    check(how, given, dy, mean, rstd)
    if reason := "compiler" if compiles else find_obstacle(dy, mean, rstd, *given):
        count_fallback(reason)
        return None
    wanted = frozenset(["x", "weight", "bias"])
    return remember(key, make_plan(how, given, own_output(how, given.x), wanted, observed=False))


@torch.no_grad()
def backward(
    norm: int,
    dy: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    kept: Tensor,
    shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    from_output: bool,
) -> list[Tensor]:
    """Returns dx in the type of `kept`, and a gradient for each parameter."""
    how = Settings(*settings_of(norm, shape, eps, dy.dtype, from_output))
    given, mean = Operands(kept, weight, bias), None if from_output else mean
    plan = plan_for(how, given, dy, mean, rstd)
    if (from_output or plan is None) and not torch.compiler.is_compiling():
        check_storage(given)
        check_storage([rstd], ["rstd"])
    if from_output and not (kept.is_meta or is_recoverable(how, given)):
        raise RuntimeError(
            "memory_efficient: the output has lost the normalized value, since a weight is zero or "
            "far smaller than its bias; pass the input instead"
        )
    gradients = None
    if plan is not None:
        gradients = backward_by_kernels(plan, dy, None, plan.pick((kept, None, mean, rstd, *given)))
    return [each for each in gradients or without_kernels(how, given, dy, rstd) if each is not None]
