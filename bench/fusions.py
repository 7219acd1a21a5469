"""Fused calls, beside normkit's norm with a separate pass, and torch.compile of the whole."""

import dataclasses
from collections.abc import Callable, Sequence
from copy import copy

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor

from .contestants import Contestant, forward_function, repeat, verify
from .workloads import NEGATIVE_SLOPE, Case

aten = torch.ops.aten
PEERS = ("separate", "compiled")
#: Makes normkit's contestant for a case, on one back end.
Normkit = Callable[[Case], Contestant]


def expression(case: Case, x: Tensor, weight: Tensor, bias: Tensor, *more: Tensor) -> list[Tensor]:
    fusion = case.workload.fusion
    if case.workload.adds:
        total = x + more[0]
        parameters = weight.to(total.dtype), bias.to(total.dtype)
        return [forward_function(case, total, *parameters)().to(x.dtype), total]
    y = forward_function(case, x, weight, bias)()
    if fusion == "modulation":
        return [y * (1 + more[0]) + more[1]]
    return [F.leaky_relu(y, NEGATIVE_SLOPE) if fusion == "leaky_relu" else getattr(F, fusion)(y)]


def pytorch_function(
    case: Case, exact: bool = False, compiled: bool = False
) -> Callable[[], Sequence[Tensor]]:
    """It returns what normkit's contestant does; if `exact`, in f64."""
    names = [name for name in ("residual", "scale", "shift") if name in case.more]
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


def separate(case: Case, normkit: Normkit) -> Callable[[], object]:
    """PyTorch makes the other pass, in place or into memory that it already has."""
    work, more = case.workload, case.more
    plain = copy(case)
    plain.workload, plain.more = dataclasses.replace(work, fusion=""), {}
    if work.adds:
        plain.x = torch.add(case.x, more["residual"], out=more["sum"])
        plain.out = more["dresidual"] if case.backward and "dresidual" in more else case.out
    elif case.backward:
        plain.dy = torch.empty_like(case.dy)
    norm = normkit(plain).run
    out, dy, dz = plain.out, case.dy, plain.dy

    steps: list[Callable[[], object]]
    if work.adds and case.backward:
        steps = [lambda: norm(1), lambda: out.add_(more["dsum"])]
        steps += [lambda: case.out.copy_(out)] * (out is not case.out)
    elif work.adds:
        steps = [lambda: torch.add(case.x, more["residual"], out=plain.x), lambda: norm(1)]
    elif not case.backward:
        finish = {
            "modulation": lambda: torch.addcmul(more["shift"], out, 1 + more["scale"], out=out),
            "relu": out.relu_,
            "leaky_relu": lambda: F.leaky_relu_(out, NEGATIVE_SLOPE),
            "silu": lambda: F.silu(out, inplace=True),
        }
        steps = [lambda: norm(1), finish[work.fusion]]
    else:
        z = forward_function(case, case.x, case.weight, case.bias)().detach()
        z = torch.empty_like(dy).copy_(z)
        start = {
            "modulation": lambda: (
                dy.sum(1),
                torch.mul(dy, z, out=dz).sum(1),
                torch.mul(dy, 1 + more["scale"], out=dz),
            ),
            "relu": lambda: aten.threshold_backward.grad_input(dy, z, 0, grad_input=dz),
            "leaky_relu": lambda: aten.leaky_relu_backward.grad_input(
                dy, z, NEGATIVE_SLOPE, False, grad_input=dz
            ),
            "silu": lambda: aten.silu_backward.grad_input(dy, z, grad_input=dz),
        }
        steps = [start[work.fusion], lambda: norm(1)]
    return lambda: [step() for step in steps]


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
