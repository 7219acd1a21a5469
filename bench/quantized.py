"""A quantized output, beside the unquantized call, oneDNN's int8 and torch.compile of two steps."""

import ctypes
import sys
from typing import NamedTuple

import torch
from torch import Tensor

from . import contestants, timing
from .native import NativeWorkload
from .workloads import Case, Workload, cases

WORKLOADS = [
    Workload("layer", (2048, 768)),
    Workload("rms", (512, 4096)),
    Workload("rms", (4096, 4096)),
]
GIVEN_SCALES = 1 << 9
STATIC_SCALE = 1 / 16


class Kind(NamedTuple):
    dtype: torch.dtype
    code: int
    largest: int
    block_size: int = 0
    is_static: bool = False


KINDS = {
    "int8": Kind(torch.int8, 5, 127),
    "int8 static": Kind(torch.int8, 5, 127, is_static=True),
    "int8 by 32": Kind(torch.int8, 5, 127, 32),
    "e4m3": Kind(torch.float8_e4m3fn, 6, 448),
}
PEERS = "unquantized", "oneDNN", "compiled"


def two_steps(case: Case, kind: Kind) -> tuple[Tensor, Tensor]:
    y = contestants.forward_function(case, case.x, case.weight, case.bias)().float()
    blocks = y.view(-1, kind.block_size or y.shape[1])
    scales = (
        y.new_full([1], STATIC_SCALE) if kind.is_static else blocks.abs().amax(1) / kind.largest
    )
    values = (blocks / scales[:, None]).clamp(-kind.largest, kind.largest)
    return (values.round() if kind.dtype == torch.int8 else values).to(kind.dtype), scales


def described(
    case: Case, kind: Kind, parameter_dtype: torch.dtype, expected: tuple[Tensor, Tensor]
) -> NativeWorkload:
    workload = NativeWorkload(case, parameter_dtype)
    workload.set("out", torch.zeros_like(expected[0]))
    workload.set("y_scales", torch.full_like(expected[1], STATIC_SCALE))
    workload.codes, workload.block_size = kind.code, kind.block_size
    workload.scale_count, workload.flags = len(expected[1]), GIVEN_SCALES * kind.is_static
    return workload


def check(title: str, workload: NativeWorkload, expected: tuple[Tensor, Tensor]) -> None:
    """Most codes are the same, and the rest are neighbours."""
    results = workload.tensors["out"], workload.tensors["y_scales"]
    actual, exact = (codes.float() * scales[:, None] for codes, scales in (results, expected))
    if not (actual - exact).norm() < 0.03 * exact.norm():
        sys.exit(f"{title} gave wrong codes")


def measure(case: Case, kind: Kind, library: ctypes.CDLL, rounds: int) -> dict[str, float]:
    torch.compiler.reset()
    expected, compiled = two_steps(case, kind), torch.compile(two_steps, fullgraph=True)
    compiled(case, kind)
    ours, theirs = (described(case, kind, dtype, expected) for dtype in (case.dtype, torch.float32))
    runs = {
        "normkit": contestants.normkit(case, library, ours).run,
        "unquantized": contestants.normkit(case, library).run,
        "compiled": contestants.repeat(lambda: compiled(case, kind)),
    }
    check(f"{case}: normkit", ours, expected)
    has_onednn = kind.is_static and hasattr(library, "bench_onednn")  # which finds no scales
    if has_onednn and (onednn := contestants.onednn(case, library, theirs)):
        check(f"{case}: oneDNN", theirs, expected)
        runs["oneDNN"] = onednn.run
    return timing.race(runs, rounds)


def compare(library: ctypes.CDLL, pattern: str, rounds: int) -> None:
    names = "".join(f"{name:>12}" for name in ("normkit", *PEERS))
    print(f"{'quantized: microseconds, and speedups':44}{names}")
    for case in cases(WORKLOADS, pattern):
        for name, kind in KINDS.items() if not case.backward else ():
            seconds = measure(case, kind, library, rounds)
            own = seconds["normkit"]
            cells = [f"{seconds[peer] / own:.2f}" if peer in seconds else "" for peer in PEERS]
            print(
                f"{f'{case} {name}':44}{own * 1e6:12.2f}{''.join(f'{c:>12}' for c in cells)}",
                flush=True,
            )
