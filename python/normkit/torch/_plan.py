"""All that follows from a call's settings and from its tensors' types, shapes and strides."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from .._options import (
    GATE_FIRST,
    GIVEN_SCALES,
    INFERENCE,
    L2,
    L2_EPS_UNDER_ROOT,
    ZERO_CENTERED,
    Options,
    activation_options,
    count_groups,
    gate_code,
    quantized_type,
    shape_of_scales,
)
from . import _call, _formula, _layout, _private
from ._call import BATCH, CODES, GROUP, INSTANCE, RMS, Operands, Refusal, Results, Settings
from ._passes import Pass, Result, Run, check_storage, dense

#: A hand-written norm's own `forward`, bound to its module.
Original = Callable[[Tensor], Tensor]


@dataclass(slots=True)
class Plan:
    how: Settings
    #: Takes the operands, and returns RESULTS.
    forward: Run
    #: The operands to copy first, by position, with the copies' layouts.
    copies: dict[int, torch.memory_format] = field(default_factory=dict)
    #: Whether to update copies of the running statistics, and write those back afterwards.
    defers_statistics: bool = False
    #: The operands that need a gradient. If there are none, the rest is not used.
    wanted: frozenset[str] = frozenset()
    #: How many of RESULTS autograd sees.
    outputs: int = 1
    #: The tensors to save, by their names in backward, and what picks them from the results and
    #: operands.
    saved: tuple[str, ...] = ()
    pick: Run = tuple
    #: These two take dy, the sum's gradient and the saved tensors. They return a gradient for each
    #: argument of the autograd Function.
    backward: Run | None = None
    backward_operator: Run | None = None
    #: Forward in PyTorch's operations, given the sum as x.
    formula: Callable[[Operands], Results] | None = None
    #: A bias that backward has no use for is not saved, since PyTorch lets it change meanwhile.
    unsaved_bias: Result | None = None

    def save(self, sources: dict[str, str]) -> None:
        """Takes the result or operand to save under each name."""
        self.saved = tuple(sources)
        self.pick = itemgetter(*map((RESULTS + Operands._fields).index, sources.values()))


RESULTS = "y", "sum", "mean", "rstd"


def options_of(how: Settings, x: Tensor) -> Options:
    activation, negative_slope = activation_options(how.activation, how.negative_slope)
    flags = (0 if how.training else INFERENCE) | (ZERO_CENTERED if how.zero_centered else 0)
    flags |= GATE_FIRST if how.gate_first else 0
    if how.l2:
        flags |= L2_EPS_UNDER_ROOT if how.eps_under_root else L2
    return Options(
        eps=_call.eps_of(how, x),
        axes=sum(1 << axis for axis in _call.axes_of(how, x)),
        flags=flags,
        groups=how.groups,
        round_to=0 if how.round_to is None else CODES[how.round_to],
        activation=activation,
        negative_slope=negative_slope,
        group_size=how.group_size or 0,
        gate_activation=gate_code(how.gate_activation),
        length_axis=how.length_dim % x.dim() if how.norm > RMS else 0,
        block_size=how.block_size or 0,
        dropout=how.dropout,
    )


def own_output(how: Settings, x: Tensor) -> Result:
    return Result("y", tuple(x.shape), _layout.own_strides(how, x), _call.output_dtype(how, x))


def usual_output(how: Settings, given: Operands) -> Result | None:
    """None for a drop-in whose strides and type, or error, only PyTorch knows."""
    x = given.x
    if not how.drop_in:
        return own_output(how, x)
    if how.norm > RMS and any(vector is not None and vector.dim() != 1 for vector in given[1:5]):
        return None
    if how.dtype is None and not _call.pytorch_takes_types(how, given):
        return None
    strides = _layout.pytorchs_strides(how, x)
    return None if strides is None else own_output(how, x)._replace(strides=strides)


def ask_pytorch(how: Settings, given: Operands, original: Original | None) -> Result:
    with _private.unseen(), _formula.pytorch_only():
        mean, var = (None if vector is None else vector.clone() for vector in given[3:5])
        trial = given._replace(running_mean=mean, running_var=var)
        y = original(given.x) if original else _formula.by_pytorch(how, trial)[0]
    return Result("y", tuple(y.shape), y.stride(), y.dtype)


def quantizing_pass(how: Settings, given: Operands, y: Result, total: Result | None) -> Pass:
    assert how.quantize
    x, options, scales = given.x, options_of(how, given.x), None
    if given.y_scales is None:
        shape = shape_of_scales(x.shape, _call.axes_of(how, x), how.block_size)
        scales = dense("y_scales", shape, torch.float32)
    else:
        options = options._replace(flags=options.flags | GIVEN_SCALES)
    codes = y._replace(dtype=getattr(torch, quantized_type(how.quantize)))
    return Pass(how.norm, False, options, Operands._fields, (codes, scales, total))


def forward_pass(how: Settings, given: Operands, y: Result, records: bool) -> Pass:
    x, total, mean, rstd = given.x, None, None, None
    sum_dtype = _call.sum_dtype_of(how, given)
    if sum_dtype and (how.return_sum or how.sum_dtype or (records and not how.memory_efficient)):
        total = y._replace(name="sum", dtype=sum_dtype)
    if how.quantize:
        return quantizing_pass(how, given, y, total)
    if how.training and (records or how.return_statistics):
        if how.norm <= RMS:
            axes = _call.axes_of(how, x)
            count = math.prod(size for axis, size in enumerate(x.shape) if axis not in axes)
            count *= count_groups(how.shape, how.group_size)
            others = (t.dtype for t in (given.residual, given.gate) if t is not None)
            dtype = _call.wide_dtype(x.dtype, y.dtype, sum_dtype or x.dtype, *others)
            dtype = torch.float64 if _call.has_epilogue(how, given) else dtype
        else:
            count = (1 if how.norm == BATCH else x.shape[0]) * (how.groups or x.shape[1])
            # Backward finds an epilogue's input again to the bit, which takes float64.
            dtype = torch.float64
        rstd = dense("rstd", [count], dtype)
        if how.norm != RMS and (how.return_statistics or not how.memory_efficient):
            mean = dense("mean", [count], dtype)
    return Pass(how.norm, False, options_of(how, x), Operands._fields, (y, total, mean, rstd))


def needed_by_backward(how: Settings, given: Operands, forward: Pass) -> dict[str, str]:
    _, total, mean, rstd = forward.results
    names = ["weight", "scale", "shift", "gate", "shortcut", *_call.EXACT]
    if _call.has_epilogue(how, given) or how.memory_efficient or given.scale is not None:
        names.append("bias")
    names += ["running_mean", "running_var"] if not how.training else []
    names = [name for name in names if getattr(given, name) is not None]
    names += [each.name for each in (None if how.memory_efficient else mean, rstd) if each]
    data = {"y": "y"} if how.memory_efficient else {"x": "sum" if total else "x"}
    return data | {name: name for name in names}


def with_copied_statistics(pick: Run, values: Any) -> Any:
    """Training may change the running statistics before backward."""
    *others, mean, var = pick(values)
    return *others, mean.clone(), var.clone()


def backward_pass(plan: Plan, given: Operands, y: Result) -> Pass:
    gradients = {
        name: y._replace(name=f"d{name}", dtype=tensor.dtype)
        if name in _call.LIKE_X
        else dense(f"d{name}", tensor.shape, tensor.dtype)
        for name, tensor in _call.tensors_of(given).items()
        if name in plan.wanted - {"x", "residual"}
    }
    if plan.wanted & {"x", "residual"}:
        gradients["x"] = y._replace(name="dx", dtype=given.x.dtype)
    # x and the residual share their gradient, unless their types or dropout set them apart.
    residual: Any = given.residual
    if "residual" in plan.wanted and (residual.dtype != given.x.dtype or plan.how.dropout):
        gradients["residual"] = y._replace(name="dresidual", dtype=residual.dtype)
    inputs = "dy", "dx_addend", *plan.saved
    results = None, *(gradients.get(name) for name in Operands._fields)
    return Pass(plan.how.norm, True, options_of(plan.how, given.x), inputs, results)


def copies_for(
    how: Settings, given: Operands, y: Result, wanted: frozenset[str]
) -> dict[int, torch.memory_format]:
    x, layout = given.x, _layout.layout_of(y.shape, y.strides)
    copies = {}
    inner = -1 if layout == torch.contiguous_format else 1
    if x.is_cuda and x.stride(inner) != 1:  # a GPU gathers slowly
        copies[0] = layout
    # Where PyTorch saves a copy for backward, its users may change the original in place.
    if how.drop_in and wanted:
        if how.norm in (GROUP, INSTANCE) and not x.is_contiguous(memory_format=layout):
            copies[0] = layout
        # For the weight's gradient alone, PyTorch's RMSNorm saves just the normalized value.
        saves_neither = how.norm == RMS and "x" not in wanted
        if saves_neither or (
            how.norm == RMS and (x.dtype != torch.float32 or not x.is_contiguous())
        ):
            copies.setdefault(0, torch.preserve_format)
        if given.weight is not None and (
            saves_neither or how.norm == INSTANCE or how.zero_centered
        ):
            copies[1] = torch.preserve_format
    return copies


def in_layout_of(y: Result, backward: Run, dy: Tensor, *others: Any) -> Any:
    """A GPU gathers slowly, so there a gradient whose strides are not y's is copied first."""
    if dy.stride() != y.strides:
        check_storage([dy], ["dy"])
        dy = dy.new_empty_strided(y.shape, y.strides).copy_(dy)
    return backward(dy, *others)


def make_plan(
    how: Settings, given: Operands, y: Result, wanted: frozenset[str], observed: bool
) -> Plan:
    """For a checked call. If it is `observed`, its passes run as operators."""
    device, forward = given.x.device, forward_pass(how, given, y, bool(wanted))
    run = forward.run_operator if observed else forward.prepare(device)
    plan = Plan(how, run, copies_for(how, given, y, wanted), wanted=wanted)
    if how.norm == INSTANCE and how.training and given.running_mean is not None:
        plan.defers_statistics = how.drop_in or bool(wanted)
    if not wanted:
        return plan
    # Without x, a second derivative must go through rstd.
    shows_statistics = how.return_statistics or how.memory_efficient
    plan.outputs = len(RESULTS) if shows_statistics else 2 if forward.results[1] else 1
    plan.save(needed_by_backward(how, given, forward))
    if not how.training:
        plan.pick = partial(with_copied_statistics, plan.pick)
    backward = backward_pass(plan, given, y)
    plan.backward_operator = backward.run_operator
    plan.backward = backward.run_operator if observed else backward.prepare(device)
    if given.x.is_cuda:
        plan.backward = partial(in_layout_of, y, plan.backward)
    if how.drop_in and how.dtype is None:  # PyTorch's own higher derivatives are faster
        plan.formula = partial(_formula.by_pytorch, how)
        if _call.is_widened_now(how, given.x):
            plan.formula = partial(_formula.by_pytorch_in, y.dtype, how)
    else:
        eps = _call.eps_of(how, given.x)
        again = how._replace(eps=eps, dtype=y.dtype, return_statistics=False)
        plan.formula = partial(_formula.by_formula, again)
    if "bias" not in plan.saved:
        plan.unsaved_bias = backward.results[1 + Operands._fields.index("bias")]
    return plan


def require_servable(how: Settings, given: Operands) -> None:
    """Raises Refusal for what only PyTorch takes, and the usual errors for what nothing does."""
    _call.check_kinds(how, given)
    if not _call.has_usual_numbers(how, given) or (how.norm == BATCH and given.x.dim() < 2):
        raise Refusal
    _call.check(how, given)
    if any(
        t.dtype not in CODES
        for name, t in _call.tensors_of(given).items()
        if name not in _call.EXACT
    ):
        raise Refusal
    if _call.wanted_of(given) & {"running_mean", "running_var"}:
        raise Refusal
