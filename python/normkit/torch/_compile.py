"""A call under `torch.compile`: it becomes our operator where that gains, and else PyTorch's."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor

from . import _private
from ._autograd import runner_of
from ._call import GROUP, Operands, Refusal, Results, Settings, wanted_of
from ._fallbacks import count_fallback, find_obstacle
from ._formula import fall_back
from ._passes import define
from ._plan import make_plan, require_servable, usual_output

#: Below this, calling an operator from a compiled graph costs more than it saves.
FEWEST_ELEMENTS = 1 << 18
WIDEST_SLOW_GROUP = 10  # in channels

Policy = Literal["auto", "always"]
compile_policy: Policy = "auto"


def set_compile_policy(policy: Policy) -> None:
    """Says when a graph from `torch.compile` calls our kernels instead of the compiler's own.

    "auto", the default, does so where that is known to be faster. "always" has our accuracy and
    reproducibility, but keeps the compiler from joining a norm to its neighbours.
    """
    global compile_policy  # noqa: PLW0603
    if policy not in get_args(Policy):
        raise ValueError(f"policy is {policy!r}, but must be one of {get_args(Policy)}")
    compile_policy = policy


@_private.untraced
def is_exporting() -> bool:
    """Traced by PyTorch 2.10, this would be true in any compilation."""
    return torch.compiler.is_exporting()


def may_gain(how: Settings, x: Tensor, is_padded: bool) -> bool:
    """The compiler is slow on narrow groups, but slower on a lone activation's backward.

    It joins the other norms to their neighbours, and is then about as fast as we are. The formulas
    for padding, dropout and quantizing take it several passes.
    """
    if how.quantize or how.dropout or is_padded:
        return True
    is_narrow = how.norm == GROUP and x.dim() > 1 and x.shape[1] <= WIDEST_SLOW_GROUP * how.groups
    return is_narrow and (how.activation is not None or not torch.is_grad_enabled())


def serve_compiled(how: Settings, given: Operands) -> Results | None:
    """If it leaves the call to PyTorch, it counts why."""
    reason: str | None
    always = compile_policy == "always"
    if _private.missing:
        reason = "version"
    elif is_exporting():
        reason = "export"
    elif _private.is_transformed():
        reason = "transform"
    else:
        is_padded = given.mask is not None or given.lengths is not None
        gains = (always or may_gain(how, given.x, is_padded)) and not how.return_statistics
        reason = find_obstacle(*given) or (None if gains else "compiler")
    if reason is not None:
        count_fallback(reason)
        return None
    results: Results = operator(always, *given, *how)
    return results


def expand(always: bool, *arguments: Any) -> list[Tensor]:
    """The compiler replaces the operator with what this does, once it knows the sizes."""
    count = len(Operands._fields)
    given = Operands(*arguments[:count])
    # A graph cannot look at the weights to choose what it keeps.
    how = Settings(*arguments[count:])._replace(memory_efficient=False)
    size = _private.hint_of(given.x.numel()) or 0
    results = None
    if always or (given.x.is_cpu and size >= FEWEST_ELEMENTS):
        results = by_our_operators(how, given)
    if results is None:
        count_fallback("compiler")
        results = fall_back(how, given)
    if how.quantize:  # a list cannot hold None, so given scales are returned too
        scales = results[1] if given.y_scales is None else given.y_scales.clone()
        return [results[0], scales, *[results[2]] * how.return_sum]
    return [results[0], results[1]] if how.return_sum else [results[0]]


def by_our_operators(how: Settings, given: Operands) -> Results | None:
    try:
        require_servable(how, given)
    except (RuntimeError, TypeError, ValueError):  # `fall_back` raises the error, if there is one
        return None
    if (y := usual_output(how, given)) is None:
        return None
    plan = make_plan(how, given, y, wanted_of(given), observed=True)
    plan.copies = {}  # the compiler has made every change in place a new tensor
    try:
        results: Results = runner_of(plan)(*given)
    except Refusal:
        return None
    return results


operator = define(
    "norm(bool always, Tensor x, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, "
    "Tensor(b!)? running_var, float momentum, Tensor? residual, Tensor? scale, Tensor? shift, "
    "Tensor? gate, Tensor? shortcut, Tensor? mask, Tensor? lengths, Tensor? seed, "
    "Tensor? y_scales, "
    "int norm, bool drop_in, float? eps, SymInt[] shape, int groups, bool training, "
    "str? activation, float negative_slope, ScalarType? dtype, ScalarType? round_to, "
    "bool memory_efficient, bool contiguous, bool return_statistics, bool zero_centered, "
    "bool return_sum, ScalarType? sum_dtype, bool over_channels, bool gate_first, "
    "str gate_activation, int? group_size, bool l2, bool eps_under_root, int length_dim, "
    "float dropout, str? quantize, int? block_size) -> Tensor[]",
    "CompositeImplicitAutograd",
    expand,
)
