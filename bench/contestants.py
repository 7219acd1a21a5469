"""Each contestant as a function that makes some number of calls, and a check of its output."""

import ctypes
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor

from .native import NativeWorkload
from .workloads import EPS, Case

aten = torch.ops.aten
#: Of the relative error in norm. normkit must meet it; a peer that does not is reported.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}


@dataclass
class Contestant:
    run: Callable[[int], object]
    #: Makes one call and returns y, or dx and the parameter gradients.
    results: Callable[[], Sequence[Tensor]]


def forward_function(case: Case, x: Tensor, weight: Tensor, bias: Tensor) -> Callable[[], Tensor]:
    work = case.workload
    width = (work.shape[work.axis],)
    mean, var = (statistic.to(weight.dtype) for statistic in case.running_statistics())
    if work.over_channels and work.norm == "layer":  # as timm does it
        return lambda: F.layer_norm(x.permute(0, 2, 3, 1), width, weight, bias, EPS).permute(
            0, 3, 1, 2
        )
    return {
        "layer": lambda: torch.layer_norm(x, width, weight, bias, EPS),
        "rms": lambda: torch.rms_norm(x, width, weight, EPS),
        "group": lambda: torch.group_norm(x, work.groups, weight, bias, EPS),
        "instance": lambda: F.instance_norm(x, None, None, weight, bias, eps=EPS),
        "batch": lambda: F.batch_norm(x, mean, var, weight, bias, not work.inference, eps=EPS),
    }[work.norm]


def pytorch_function(
    case: Case, dtype: torch.dtype, compiled: bool = False
) -> Callable[[], Sequence[Tensor]]:
    parameters = (case.weight.to(dtype), case.bias.to(dtype))
    if case.x.is_cuda and case.workload.norm == "batch" and dtype.itemsize == 2:
        parameters = (case.weight.float(), case.bias.float())  # or cuDNN is not used
    inputs = [
        tensor.detach().requires_grad_(case.backward) for tensor in (case.x.to(dtype), *parameters)
    ]
    forward = forward_function(case, *inputs)
    if compiled:
        forward = torch.compile(forward, dynamic=False, fullgraph=True)
    if not case.backward:
        return lambda: [forward()]
    y, dy = forward(), case.dy.to(dtype)
    wanted = inputs[:2] if case.workload.norm == "rms" else inputs
    return lambda: torch.autograd.grad(y, wanted, dy, retain_graph=True)


def backward_function(case: Case) -> Callable[[], Sequence[Tensor]]:
    """Calls PyTorch's backward kernel directly where it has one, to spare it autograd's time."""
    work, x, dy, weight, bias = case.workload, case.x, case.dy, case.weight, case.bias
    samples, width = work.shape[:2]
    wanted = [True] * 3
    if work.norm == "layer" and not work.over_channels:
        _, mean, rstd = torch.native_layer_norm(x, [width], weight, bias, EPS)
        layer = aten.native_layer_norm_backward.default
        return lambda: layer(dy, x, [width], mean, rstd, weight, bias, wanted)
    if work.norm == "group":
        sizes = (samples, width, x[0, 0].numel(), work.groups)
        _, mean, rstd = torch.native_group_norm(x, weight, bias, *sizes, EPS)
        group = aten.native_group_norm_backward.default
        return lambda: group(dy, x, mean, rstd, weight, *sizes, wanted)
    if work.norm == "batch":
        _, mean, rstd = torch.native_batch_norm(x, weight, bias, None, None, True, 0.1, EPS)
        batch = aten.native_batch_norm_backward.default
        return lambda: batch(dy, x, weight, None, None, mean, rstd, True, EPS, wanted)
    return pytorch_function(case, case.dtype)


def repeat(call: Callable[[], object]) -> Callable[[int], object]:
    def run(calls: int) -> object:
        for _ in range(calls - 1):
            call()
        return call() if calls else None

    return run


def pytorch(case: Case) -> Contestant:
    if case.backward:
        backward = backward_function(case)
        return Contestant(repeat(backward), backward)
    forward = forward_function(case, case.x, case.weight, case.bias)
    return Contestant(repeat(forward), lambda: [forward()])


def compiled(case: Case) -> Contestant:
    torch.compiler.reset()
    torch._functorch.config.donated_buffer = False  # so that its backward can run again
    function = pytorch_function(case, case.dtype, compiled=True)
    return Contestant(repeat(function), function)


def native_contestant(
    case: Case, workload: NativeWorkload, call: Callable[[int], bytes | None]
) -> Contestant:
    def run(calls: int) -> None:
        if error := call(calls):
            raise RuntimeError(error.decode())

    def results() -> list[Tensor]:
        case.out.fill_(torch.nan)
        run(1)
        names = ["out", "sum"]
        if case.backward:
            names = [
                "out",
                "dweight",
                "dbias",
                "dresidual",
                "dscale",
                "dshift",
                "dgate",
                "dshortcut",
            ]
        return [workload.tensors[name] for name in names if name in workload.tensors]

    return Contestant(run, results)


def normkit(case: Case, library: ctypes.CDLL) -> Contestant:
    workload = NativeWorkload(case, case.dtype)
    library.bench_normkit(workload, 1)  # saves the statistics
    workload.backward = case.backward
    return native_contestant(case, workload, lambda calls: library.bench_normkit(workload, calls))


def onednn(case: Case, library: ctypes.CDLL) -> Contestant | None:
    workload = NativeWorkload(case, torch.float32)
    for workload.backward in range(1 + case.backward):  # forward saves the statistics
        prepared = library.bench_onednn_prepare(workload)
        if not prepared:
            return None
        weakref.finalize(workload, library.bench_onednn_release, prepared)
        library.bench_onednn(prepared, 1)
    return native_contestant(case, workload, lambda calls: library.bench_onednn(prepared, calls))


def stream(case: Case, library: ctypes.CDLL, past_cache: bool) -> Callable[[int], object]:
    workload = NativeWorkload(case, case.dtype)
    workload.backward = case.backward
    return lambda calls: library.bench_stream(workload, calls, past_cache)


def verify(case: Case, name: str, results: Sequence[Tensor], expected: Sequence[Tensor]) -> str:
    """Returns a note if a peer's output is inexact."""
    pairs = zip(results, expected, strict=True)
    # The gradients of a statistic of one or two values cancel to nothing.
    floor = float(case.dy.double().norm()) if case.workload.values_per_statistic <= 2 else 0
    errors = [(actual - exact).norm() / exact.norm().clamp(min=floor) for actual, exact in pairs]
    error = float(torch.stack(errors).max())
    # A few of many millions of values lie on a ReLU's corner, and take the other side in f64.
    corners = 2e-3 if case.backward and case.workload.fusion.endswith("relu") else 0
    tolerance = max(TOLERANCES[case.dtype], corners)
    if not error < (tolerance if name == "normkit" else 1):
        sys.exit(f"{case}: {name} gave a wrong result, off by {error:.1e}")
    return f"{name} is off by {error:.0e}" if error >= tolerance else ""


def check(case: Case, field: dict[str, Contestant]) -> str:
    """Returns a note on the peers whose output is inexact."""
    expected = pytorch_function(case, torch.float64)()
    notes = [verify(case, name, each.results(), expected) for name, each in field.items()]
    return "; ".join(filter(None, notes))
