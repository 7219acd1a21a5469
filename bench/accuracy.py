"""The largest error of each contestant's f32 forward, on easy and on hard input."""

import ctypes
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from . import kernels
from .workloads import EPS, Case, Workload

ROUNDING = 2.0**-24
WORKLOADS = (Workload("layer", (256, 4096)), Workload("batch", (32, 64, 56, 56), True))
#: Each is made from normally distributed values.
INPUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "normal": lambda x: x,
    "mean 1000": lambda x: x + 1e3,
    "mean 1e6": lambda x: x + 1e6,
    "scale 1e20": lambda x: x * 1e20,
}


def exact_normals(case: Case) -> Tensor:
    x = case.x.double()
    axes = [1] if case.workload.norm == "layer" else [0, 2, 3]
    centred = x - x.mean(axes, keepdim=True)
    return centred / (centred.square().mean(axes, keepdim=True) + EPS).sqrt()


def compare(library: ctypes.CDLL, peers: Sequence[str]) -> None:
    names = ("normkit", *peers)
    print(f"{'largest error, in roundings':38}{''.join(f'{name:>11}' for name in names)}")
    for workload in WORKLOADS:
        for title, make in INPUTS.items():
            case = Case(workload, torch.float32, backward=False)
            case.x.copy_(make(case.x))
            case.weight.fill_(1)
            case.bias.fill_(0)
            exact, cells = exact_normals(case), dict.fromkeys(names, "-")
            for name, contestant in kernels.make_field(case, library, peers).items():
                errors = (contestant.results()[0] - exact).abs() / exact.abs().clamp(min=1)
                cells[name] = f"{float(errors.max()) / ROUNDING:.3g}"
            print(f"{f'{workload}, {title}':38}{''.join(f'{cell:>11}' for cell in cells.values())}")
