"""`python -m normkit bench`: times whole calls as a user makes them, with and without normkit."""

import ctypes
import importlib
import statistics
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

import normkit

SECONDS_FOR_A_RACE = 0.5
SECONDS_FOR_A_SAMPLE = 0.004
FEWEST_ROUNDS = 3
GROUPS = 32
EPS = 1e-5


class Case(NamedTuple):
    """Every case has its weights along axis 1."""

    norm: str
    shape: tuple[int, ...]
    channels_last: bool = False

    def __str__(self) -> str:
        layout = " channels-last" if self.channels_last else ""
        return f"{self.norm} {'x'.join(map(str, self.shape))}{layout}"

    def random_array(self, seed: int) -> Any:
        x = np.random.default_rng(seed).standard_normal(self.shape, np.float32)
        return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if self.channels_last else x


CASES = (
    Case("layer_norm", (1, 768)),
    Case("layer_norm", (2048, 768)),
    Case("rms_norm", (512, 4096)),
    Case("batch_norm", (32, 64, 28, 28)),
    Case("batch_norm", (32, 64, 28, 28), channels_last=True),
    Case("group_norm", (2, 320, 64, 64)),
    Case("instance_norm", (1, 128, 128, 128)),
)


class Contestant(NamedTuple):
    call: Callable[[], object]
    scope: Callable[[], AbstractContextManager[object]] = nullcontext

    def sample(self) -> float:
        """Seconds for a call, with the caches as its own last call left them."""
        with self.scope():
            self.call()
            start, calls, seconds = perf_counter(), 0, 0.0
            while seconds < SECONDS_FOR_A_SAMPLE:
                self.call()
                calls, seconds = calls + 1, perf_counter() - start
        return seconds / calls


def speedup(theirs: Contestant, ours: Contestant) -> float:
    """A ratio of medians. The two take turns, so that a busy machine slows both."""
    rounds: list[tuple[float, float]] = []
    end = perf_counter() + SECONDS_FOR_A_RACE
    while len(rounds) < FEWEST_ROUNDS or perf_counter() < end:
        rounds.append((theirs.sample(), ours.sample()))
    their_seconds, our_seconds = map(statistics.median, zip(*rounds, strict=True))
    return float(their_seconds / our_seconds)


def by_numpy(norm: str, x: Any, weight: Any, bias: Any = None) -> Any:
    view = x.reshape(len(x), GROUPS, -1) if norm == "group_norm" else x
    axes = {"batch_norm": (0, 2, 3), "instance_norm": (2, 3)}.get(norm, -1)
    if norm != "rms_norm":
        view = view - view.mean(axes, keepdims=True)
    y = view / np.sqrt(np.square(view).mean(axes, keepdims=True) + EPS)
    y, by_channel = y.reshape(x.shape), (-1, *[1] * (x.ndim - 2))
    y *= weight.reshape(by_channel)
    if bias is not None:
        y += bias.reshape(by_channel)
    return y


def parameters_of(case: Case) -> dict[str, Any]:
    weight, bias = np.random.default_rng(0).random((2, case.shape[1]), np.float32)
    return {"weight": weight} if case.norm == "rms_norm" else {"weight": weight, "bias": bias}


def numpy_races(case: Case) -> dict[str, tuple[Contestant, Contestant]]:
    x, parameters = case.random_array(1), parameters_of(case)
    groups = [GROUPS] if case.norm == "group_norm" else []
    theirs = partial(by_numpy, case.norm, x, **parameters)
    ours = partial(getattr(normkit, case.norm), x, *groups, eps=EPS, **parameters)
    return {"f32 forward": (Contestant(theirs), Contestant(ours))}


def pytorch_races(case: Case) -> dict[str, tuple[Contestant, Contestant]]:
    import torch  # noqa: PLC0415

    from .torch import enable  # noqa: PLC0415

    settings: dict[str, Any] = {
        "batch_norm": {"running_mean": None, "running_var": None, "training": True},
        "group_norm": {"num_groups": GROUPS},
        "instance_norm": {},
    }
    norm = getattr(torch.nn.functional, case.norm)
    norm = partial(norm, eps=EPS, **settings.get(case.norm, {"normalized_shape": case.shape[1:]}))

    def train(inputs: dict[str, Any], dy: Any) -> object:
        return torch.autograd.grad(norm(**inputs), list(inputs.values()), dy)

    races = {}
    arrays = {"input": case.random_array(1), **parameters_of(case)}
    for name, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16)):
        inputs = {key: torch.tensor(array, dtype=dtype) for key, array in arrays.items()}
        trained = {key: tensor.detach().requires_grad_() for key, tensor in inputs.items()}
        forward = partial(norm, **inputs)
        both = partial(train, trained, torch.tensor(case.random_array(2), dtype=dtype))
        races[f"{name} forward"] = Contestant(forward), Contestant(forward, enable)
        races[f"{name} fwd+bwd"] = Contestant(both), Contestant(both, enable)
    return races


def keep_freed_memory() -> None:
    """Otherwise luck decides whose outputs glibc maps anew, and page faults outweigh the norms."""
    trim_threshold, mmap_max = -1, -4
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)


def report() -> None:
    keep_freed_memory()
    try:
        importlib.import_module("normkit.torch")  # which refuses an old PyTorch
        torch = importlib.import_module("torch")
    except ImportError as error:
        print(f"\nNot against PyTorch: {error}")
        print(f"Speed relative to the plain formulas in NumPy {np.__version__}, on its one thread:")
        races_of = numpy_races
    else:
        print(f"\nSpeed of PyTorch {torch.__version__} on the CPU with normkit.torch.enable(),")
        print(f"relative to without (threads: {torch.get_num_threads()}):")
        races_of = pytorch_races

    ratios: list[float] = []
    for case in CASES:
        races = races_of(case)
        if not ratios:
            print(" " * 38, *(f"{column:>13}" for column in races))
        row = [speedup(*race) for race in races.values()]
        print(f"{case!s:38}", *(f"{ratio:12.2f}x" for ratio in row), flush=True)
        ratios += row
    print(
        f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}x. Below 1, normkit is slower."
    )
    print("These are ratios of medians for whole calls from Python, with freed memory reused.")
    print("Norms are a small part of most models, so a whole model gains far less.")
