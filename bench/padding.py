"""What padding and dropout cost, beside the same call without them."""

import ctypes
from collections.abc import Iterator
from typing import Any

import torch

from . import contestants, timing
from .native import NativeWorkload
from .workloads import Case, Workload, cases

PADDED = [
    Workload("batch", (32, 256, 400, 1)),  # a Conformer's convolutions
    Workload("batch", (32, 256, 400, 1), channels_last=True),
    Workload("group", (8, 512, 1600, 1), groups=512),  # wav2vec2's first layer
    Workload("group", (8, 256, 800, 1), channels_last=True, groups=32),
    Workload("layer", (2048, 768)),
]
DROPPED = [Workload("layer", (2048, 768), fusion="residual")]
KINDS = "lengths", "padded", "random", "by element", "dropout"


def options_of(case: Case) -> Iterator[tuple[str, dict[str, Any]]]:
    """About a quarter of the values are padding."""
    x = case.x
    if case.workload.adds:
        yield "dropout", {"dropout": 0.1, "seed": torch.tensor([1])}
        return
    shape = [len(x), 1, *x.shape[2:]] if x.dim() > 2 else [1, x.shape[1]]
    if x.dim() > 2:
        lengths = torch.linspace(x.shape[2], x.shape[2] // 2, len(x)).long()
        yield "lengths", {"lengths": lengths}
        yield "padded", {"mask": (torch.arange(x.shape[2]) < lengths[:, None]).view(shape)}
    yield "random", {"mask": torch.rand(shape) < 0.75}
    yield "by element", {"mask": torch.rand_like(x) < 0.75}


def contestant(case: Case, library: ctypes.CDLL, options: dict[str, Any]) -> contestants.Contestant:
    workload = NativeWorkload(case, case.dtype)
    for name, value in options.items():
        workload.set(name, value)
    if (mask := options.get("mask")) is not None:
        workload.mask_strides = (ctypes.c_int64 * 4)(*mask.expand_as(case.x).stride())
    if "dropout" in options and case.backward:
        workload.set("dresidual", torch.empty_like(case.x))
    return contestants.normkit(case, library, workload)


def compare(library: ctypes.CDLL, pattern: str, rounds: int) -> None:
    print(f"{'time over the call without':44}{''.join(f'{kind:>12}' for kind in KINDS)}")
    for case in cases(PADDED + DROPPED, pattern):
        options = {"plain": {}, **dict(options_of(case))}
        runs = {kind: contestant(case, library, each).run for kind, each in options.items()}
        seconds = timing.race(runs, rounds)
        cells = [
            f"{seconds[kind] / seconds['plain']:.2f}" if kind in runs else "" for kind in KINDS
        ]
        print(f"{case!s:44}{''.join(f'{cell:>12}' for cell in cells)}".rstrip(), flush=True)
