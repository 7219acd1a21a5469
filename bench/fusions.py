"""Fused calls, beside normkit's norm with a separate pass, and torch.compile of the whole."""

import dataclasses
from collections.abc import Callable, Sequence
from copy import copy

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor

from .contestants import Contestant, forward_function, repeat, verify
from .workloads import EPS, NEGATIVE_SLOPE, Case

aten = torch.ops.aten
PEERS = ("separate", "compiled")
#: Makes normkit's contestant for a case, on one back end.
Normkit = Callable[[Case], Contestant]


def norm_alone(case: Case, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    work = case.workload
    if work.has("l2"):
        unit = F.normalize(x.float() if x.itemsize == 2 else x, dim=work.axis, eps=EPS).to(x.dtype)
        return unit * weight.view(-1, *[1] * (x.dim() - work.axis - 1))
    if work.group_size:
        groups, size = x.unflatten(-1, (-1, work.group_size)), [work.group_size]
        if work.norm == "rms":
            return F.rms_norm(groups, size, eps=EPS).flatten(-2) * weight
        return F.layer_norm(groups, size, eps=EPS).flatten(-2) * weight + bias
    return forward_function(case, x, weight, bias)()


def activate(activation: str, z: Tensor) -> Tensor:
    slope = [NEGATIVE_SLOPE] * (activation == "leaky_relu")
    return getattr(F, activation)(z, *slope) if activation else z


def expression(case: Case, x: Tensor, weight: Tensor, bias: Tensor, *more: Tensor) -> list[Tensor]:
    work = case.workload
    if work.adds:
        total = x + more[0]
        parameters = weight.to(total.dtype), bias.to(total.dtype)
        return [forward_function(case, total, *parameters)().to(x.dtype), total]
    z = norm_alone(case, x * F.silu(more[0]) if work.has("gate-first") else x, weight, bias)
    z = z * (1 + more[0]) + more[1] if work.has("modulation") else z
    y = activate(work.activation, z + more[0] if work.has("shortcut") else z)
    return [y * F.silu(more[0]) if work.has("gate") else y]


def pytorch_function(
    case: Case, exact: bool = False, compiled: bool = False
) -> Callable[[], Sequence[Tensor]]:
    """It returns what normkit's contestant does; if `exact`, in f64."""
    names = [
        name for name in ("residual", "scale", "shift", "gate", "shortcut") if name in case.more
    ]
    tensors = [case.x, case.weight, case.bias, *(case.more[name] for name in names)]
    inputs = [(t.double() if exact else t).detach().requires_grad_(case.backward) for t in tensors]

    def function() -> list[Tensor]:
        return expression(case, *inputs)

    if compiled:
        torch._functorch.config.donated_buffer = False  # so that backward can run again
        function = torch.compile(function, dynamic=False, fullgraph=True)
    if not case.backward:
        return function
    outputs = function()
    given = zip(outputs, [case.dy, case.more.get("dsum", case.dy)], strict=False)
    gradients = [gradient.to(output.dtype) for output, gradient in given]
    unwanted = {"rms": [2]}.get(case.workload.norm, []) + [3] * (case.workload.fusion == "residual")
    wanted = [tensor for i, tensor in enumerate(inputs) if i not in unwanted]
    return lambda: torch.autograd.grad(outputs, wanted, gradients, retain_graph=True)


Step = Callable[[], object]


def residual_steps(case: Case, plain: Case, norm: Step) -> list[Step]:
    more, out = case.more, plain.out
    if case.backward:
        copies: list[Step] = [lambda: case.out.copy_(out)]
        return [norm, lambda: out.add_(more["dsum"]), *copies * (out is not case.out)]
    return [lambda: torch.add(case.x, more["residual"], out=plain.x), norm]


def forward_steps(case: Case, plain: Case, norm: Step) -> list[Step]:
    more, y, room = case.more, case.out, torch.empty_like(case.x)
    steps: dict[str, Step] = {
        "gate-first": lambda: aten.silu.out(more["gate"], out=plain.x).mul_(case.x),
        "norm": norm,
        "groups": lambda: torch.addcmul(plain.more["bias"], y, case.weight, out=y),
        "l2": lambda: y.mul_(case.workload.values_per_statistic**-0.5),
        "modulation": lambda: torch.addcmul(more["shift"], y, 1 + more["scale"], out=y),
        "shortcut": lambda: y.add_(more["shortcut"]),
        "relu": y.relu_,
        "leaky_relu": lambda: F.leaky_relu_(y, NEGATIVE_SLOPE),
        "silu": lambda: F.silu(y, inplace=True),
        "gelu": lambda: aten.gelu_(y),
        "gate": lambda: y.mul_(aten.silu.out(more["gate"], out=room)),
    }
    return [step for name, step in steps.items() if name == "norm" or case.workload.has(name)]


def backward_steps(case: Case, plain: Case, norm: Step) -> list[Step]:
    """They are given what forward would have kept."""
    work, more, dy, dz, dx = case.workload, case.more, case.dy, plain.dy, case.out
    room, normal = torch.empty_like(dy), torch.empty_like(dy)
    normal.copy_(norm_alone(case, plain.x, case.weight, case.bias))
    z = normal * (1 + more["scale"]) + more["shift"] if work.has("modulation") else normal
    z = z + more["shortcut"] if work.has("shortcut") else z
    gate = more.get("gate", dy)
    opened, given = F.silu(gate), dz if work.activation else dy
    others = [axis for axis in range(1, dy.dim()) if axis != work.axis]
    steps: dict[str, Step] = {
        "gate": lambda: (
            aten.silu_backward.grad_input(torch.mul(dy, z, out=room), gate, grad_input=room),
            torch.mul(dy, opened, out=dz),
        ),
        "relu": lambda: aten.threshold_backward.grad_input(dy, z, 0, grad_input=dz),
        "leaky_relu": lambda: aten.leaky_relu_backward.grad_input(
            dy, z, NEGATIVE_SLOPE, False, grad_input=dz
        ),
        "silu": lambda: aten.silu_backward.grad_input(dy, z, grad_input=dz),
        "gelu": lambda: aten.gelu_backward.grad_input(dy, z, grad_input=dz),
        "modulation": lambda: (
            given.sum(others),
            torch.mul(given, normal, out=room).sum(others),
            torch.mul(given, 1 + more["scale"], out=dz),
        ),
        "l2": lambda: torch.mul(given, work.values_per_statistic**-0.5, out=dz),
        "groups": lambda: (
            torch.mul(dy, normal, out=dz).sum(0),
            torch.mul(dy, case.weight, out=dz),
        ),
        "norm": norm,
        "gate-first": lambda: (
            aten.silu_backward.grad_input(torch.mul(dx, case.x, out=room), gate, grad_input=room),
            dx.mul_(opened),
        ),
    }
    return [step for name, step in steps.items() if name == "norm" or work.has(name)]


def separate(case: Case, normkit: Normkit) -> Step:
    """PyTorch makes the other passes, in place or into memory that it already has."""
    work, more = case.workload, case.more
    plain = copy(case)
    plain.workload, plain.more = dataclasses.replace(work, fusion="", group_size=0), {}
    if work.adds:
        plain.x = torch.add(case.x, more["residual"], out=more["sum"])
        plain.out = more["dresidual"] if case.backward and "dresidual" in more else case.out
    elif work.fusion != "gate-first":
        plain.dy = torch.empty_like(case.dy)
    if work.has("gate-first"):
        plain.x = case.x * F.silu(more["gate"])
    run = normkit(as_rows_of_groups(plain, work.group_size) if work.group_size else plain).run
    plain.more = {"bias": case.bias * (work.norm != "rms")}
    make_steps = residual_steps if work.adds else backward_steps if case.backward else forward_steps
    steps = make_steps(case, plain, lambda: run(1))
    return lambda: [step() for step in steps]


def as_rows_of_groups(case: Case, size: int) -> Case:
    rows = copy(case)
    rows.x, rows.dy, rows.out = (tensor.view(-1, size) for tensor in (case.x, case.dy, case.out))
    rows.workload = dataclasses.replace(case.workload, shape=tuple(rows.x.shape))
    rows.weight, rows.bias = case.weight.new_ones(size), case.bias.new_zeros(size)
    return rows


def make_field(case: Case, normkit: Normkit) -> dict[str, Contestant]:
    two_passes, compiled = separate(case, normkit), pytorch_function(case, compiled=True)

    def first_result() -> list[Tensor]:
        case.out.fill_(torch.nan)
        two_passes()
        return [case.out]

    return {
        "normkit": normkit(case),
        "separate": Contestant(repeat(two_passes), first_result),
        "compiled": Contestant(repeat(compiled), compiled),
    }


def check(case: Case, field: dict[str, Contestant]) -> str:
    """Returns a note on the peers whose output is inexact."""
    expected = pytorch_function(case, exact=True)()
    notes = [
        verify(case, name, contestant.results(), expected[:1] if name == "separate" else expected)
        for name, contestant in field.items()
    ]
    return "; ".join(filter(None, notes))
