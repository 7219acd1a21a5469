"""Times whole models in PyTorch, under enable() and after convert(), and prints a table.

A training step is forward, backward and SGD. Times are medians over interleaved rounds, in ms. In
brackets is the median speed-up within a round, and half its interquartile range. The time in the
norms is taken in steps of its own, by hooks; a compiled model has no such boundaries.

With --backends, it sets torch.compile's back ends "normkit" and Inductor beside enable() plus
convert() instead.
"""

import argparse
import contextlib
import copy
import random
import re
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import normkit.torch
from normkit._bench import keep_freed_memory

from .networks import NETWORKS, Network

WAYS = ("PyTorch", "enable()", "convert()")
BOTH = "enable() and convert()"
BACKENDS = {'backend="normkit"': "normkit", "Inductor": "inductor"}
#: Compiling takes most of a run, so by default only these are compiled.
COMPILED = "ResNet|PatchGAN|GPT"


class Stopwatch:
    """Adds up the time between starts and stops, on a GPU without waiting for it."""

    def __init__(self, cuda: bool) -> None:
        self.cuda = cuda
        self.marks: list[Any] = []

    def mark(self, *_: object) -> None:
        if self.cuda:
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()
        else:
            self.marks.append(time.perf_counter())

    def milliseconds(self) -> float:
        spans = zip(self.marks[::2], self.marks[1::2], strict=True)
        if not self.cuda:
            return float(sum(1e3 * (stop - start) for start, stop in spans))
        torch.cuda.synchronize()
        return float(sum(start.elapsed_time(stop) for start, stop in spans))


@contextlib.contextmanager
def watching_norms(model: nn.Module, watch: Stopwatch) -> Iterator[None]:
    def enter(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x = arguments[0].view_as(arguments[0])  # so that backward has a node just past the norm
        if x.grad_fn is not None:
            x.grad_fn.register_prehook(watch.mark)
        watch.mark()
        return x, *arguments[1:]

    def leave(_: nn.Module, __: object, y: Tensor) -> None:
        watch.mark()
        # An activation in place takes a view's node out of the graph, but not its base's.
        node = (y if y._base is None else y._base).grad_fn
        if node is not None:
            node.register_prehook(watch.mark)

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if re.search(r"(Norm|_norm)(Gated|Act)?(\dd)?$", type(module).__name__):
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
        yield


class Contestant:
    def __init__(
        self, network: Network, way: str, training: bool, compiled: bool, cuda: bool
    ) -> None:
        self.inputs, self.way, self.cuda = network.inputs, way, cuda
        self.model = copy.deepcopy(network.model).train(training)
        if way in ("convert()", BOTH):
            normkit.torch.convert(self.model)
        backend = BACKENDS.get(way, "inductor" if compiled else None)
        self.call: Callable[..., Any] = (
            torch.compile(self.model, backend=backend, dynamic=False) if backend else self.model
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-6)

    def step(self) -> None:
        with torch.set_grad_enabled(self.model.training):
            output = self.call(**self.inputs)
        if self.model.training:
            output = output if isinstance(output, Tensor) else output[0]
            output.square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def milliseconds(self, norms_only: bool) -> float:
        watch = Stopwatch(self.cuda)
        with contextlib.ExitStack() as scope:
            if self.way in ("enable()", BOTH):
                scope.enter_context(normkit.torch.enable())
            if norms_only:
                scope.enter_context(watching_norms(self.model, watch))
            else:
                watch.mark()
                scope.callback(watch.mark)
            self.step()
        return watch.milliseconds()


def compare(field: dict[str, Contestant], norms_only: bool, seconds: float) -> dict[str, str]:
    """Returns a cell for each contestant."""
    for contestant in field.values():
        contestant.milliseconds(norms_only)
    times: dict[str, list[float]] = {way: [] for way in field}
    deadline = time.perf_counter() + seconds
    while len(times["PyTorch"]) < 2 or time.perf_counter() < deadline:
        for way in random.sample(list(field), len(field)):
            times[way].append(field[way].milliseconds(norms_only))

    cells = {way: f"{statistics.median(times[way]):.2f}" for way in field}
    for way in field.keys() - {"PyTorch"}:
        gains = [before / after for before, after in zip(times["PyTorch"], times[way], strict=True)]
        low, middle, high = statistics.quantiles(gains, method="inclusive")
        cells[way] += f" ({middle:.2f} ± {(high - low) / 2:.2f})"
    return cells


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_model(name: str, network: Network, compiled: bool, seconds: float, cuda: bool) -> None:
    ways = [way for way in WAYS if not (compiled and way == "enable()")]
    for step in ("inference", "training"):
        torch.compiler.reset()
        field = {way: Contestant(network, way, step == "training", compiled, cuda) for way in ways}
        share = seconds * (1.4 if step == "training" else 0.6)
        totals = compare(field, False, share)
        norms = {} if compiled else compare(field, True, share / 3)
        cells = [part.get(way, "") for part in (norms, totals) for way in WAYS]
        print_row(name, step + ", compiled" * compiled, *cells)


def print_backends(
    name: str, network: Network, ways: list[str], steps: list[str], seconds: float, cuda: bool
) -> None:
    for step in steps:
        torch.compiler.reset()
        field = {way: Contestant(network, way, step == "training", False, cuda) for way in ways}
        print_row(name, step, *compare(field, False, seconds).values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.models", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--only", default="", help="a regular expression for the models to time")
    parser.add_argument(
        "--compile",
        default=COMPILED,
        help="one for those to time compiled too; 'none' matches none",
    )
    parser.add_argument(
        "--backends",
        nargs="+",
        choices=["inference", "training"],
        help="compares the back ends instead, in these steps",
    )
    parser.add_argument(
        "--batch",
        type=int,
        help="a factor for the batch sizes; by default 1 on a CPU, and 16 on CUDA",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=4,
        help="for each row's totals, on average; 0 takes two rounds",
    )
    options = parser.parse_args()
    cuda, dtype = options.device == "cuda", getattr(torch, options.dtype)
    normkit.torch.use_cuda_kernels(cuda)
    keep_freed_memory()
    torch.manual_seed(0)

    where = torch.cuda.get_device_name() if cuda else f"{torch.get_num_threads()} CPU threads"
    print(f"PyTorch {torch.__version__}, {options.dtype}, {where}; ms, and (speed-up ± spread)\n")
    columns = [f"{part}: {way}" for part in ("Norms", "Total") for way in WAYS]
    columns = ["PyTorch", BOTH, *BACKENDS] if options.backends else columns
    print_row("Model", "Step", *columns)
    print_row(*["---"] * (2 + len(columns)))
    missing = []
    for name, build in NETWORKS.items():
        if not re.search(options.only, name):
            continue
        try:
            model, inputs = build(options.batch or (16 if cuda else 1))
        except ModuleNotFoundError as error:
            missing.append(f"\n{name} is left out: it needs {error.name}.")
            continue
        inputs = {
            key: x.to(options.device, dtype if x.is_floating_point() else None)
            for key, x in inputs.items()
        }
        network = Network(model.to(options.device, dtype), inputs)
        label = f"{name}, {list(next(iter(inputs.values())).shape)}"
        compiles = re.search(options.compile, name)
        if options.backends:
            ways = columns if compiles else columns[:-1]
            print_backends(label, network, ways, options.backends, options.seconds, cuda)
            continue
        for compiled in (False, True) if compiles else (False,):
            print_model(label, network, compiled, options.seconds, cuda)
    print(*missing, sep="", end="\n" * bool(missing))


if __name__ == "__main__":
    main()
