"""Times normkit on a GPU, beside PyTorch eager, torch.compile and a device copy.

Eager BatchNorm and InstanceNorm are cuDNN's. Each contestant is a CUDA graph, so that no host time
counts. A graph goes through several copies of the tensors, so that all but the smallest have left
the L2 cache when they are next used.
"""

import argparse
import ctypes
import gc
import math
import random
import statistics
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context

import torch
import torch._functorch.config
import torch._inductor.config

from . import contestants, fusions, native
from .contestants import Contestant
from .gpu_tables import NARROW_TABLES, SWEEPS, TABLES
from .workloads import USUAL_DTYPES, Case, Recipe, recipes

DEVICE = "cuda"
ROTATED_BYTES, MOST_COPIES, LEAST_CALLS = 200e6, 32, 4
#: Of GPU memory. Most of it is for the reference in f64.
BYTES_PER_VALUE, BYTES_PER_WORKER = 130, 3e9


@dataclass(frozen=True)
class Peers:
    """PyTorch; or if a tuning number is named, normkit with other values of it."""

    compiles: bool = False
    number: str = ""
    values: tuple[int, ...] = ()


def normkit(case: Case, library: ctypes.CDLL, number: str = "", value: int = 0) -> Contestant:
    workload, size = native.NativeWorkload(case, case.dtype), ctypes.c_size_t()

    def call(calls: int) -> bytes | None:
        stream = torch.cuda.current_stream().cuda_stream
        library.bench_gpu_tune(b"", 0)
        error: bytes | None = library.bench_gpu_tune(number.encode(), value)
        error = error or library.bench_normkit_cuda(workload, stream, None, size)
        workspace = torch.empty(size.value + 1, dtype=torch.uint8)
        for _ in range(calls):
            error = error or library.bench_normkit_cuda(
                workload, stream, workspace.data_ptr(), size
            )
        return error

    contestant = contestants.native_contestant(case, workload, call)
    contestant.run(1)  # saves the statistics
    workload.backward = case.backward
    return contestant


def make_field(case: Case, library: ctypes.CDLL, peers: Peers) -> dict[str, Contestant]:
    ours = partial(normkit, library=library)
    if peers.number:
        others = {f"{v}": ours(case, number=peers.number, value=v) for v in peers.values}
        return {"normkit": ours(case), **others}

    def copy() -> list[torch.Tensor]:
        return [
            torch.add(case.x, case.dy, out=case.out) if case.backward else case.out.copy_(case.x)
        ]

    function = partial(contestants.pytorch_function, case, case.dtype)
    if case.workload.fusion:
        function = partial(fusions.pytorch_function, case)
    functions = {"copy": copy, "eager": function()}
    if peers.compiles:
        functions["compiled"] = function(compiled=True)
    field = {name: Contestant(contestants.repeat(f), f) for name, f in functions.items()}
    return {"normkit": ours(case), **field}


def capture(calls: list[Contestant]) -> torch.cuda.CUDAGraph:
    for contestant in calls:
        contestant.run(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        # Kept until the end, or PyTorch would write every output to the same, cached, memory.
        outputs = [contestant.run(1) for contestant in calls]
    del outputs
    return graph


def replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the GPU busy while the host queues the rest
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


class Race:
    """One case's graphs, in a worker of their own, so that several can compile at once."""

    library: ctypes.CDLL
    current: "Race | None" = None

    def __init__(self, case: Case, peers: Peers) -> None:
        torch.compiler.reset()
        transfers = (3 if case.backward else 2) + case.workload.adds * (1 if case.backward else 2)
        transfers += len({"gate", "shortcut"} & set(case.more)) * (2 if case.backward else 1)
        self.title, self.moved = str(case), case.x.nbytes * transfers
        others = min(int(ROTATED_BYTES / self.moved), MOST_COPIES - 1)
        copies = [case, *(Case(case.workload, case.dtype, case.backward) for _ in range(others))]
        fields = [make_field(copy, self.library, peers) for copy in copies]
        names = list(fields[0])
        check = fusions.check if case.workload.fusion else contestants.check
        self.note = check(case, {name: fields[0][name] for name in names if name != "copy"})
        self.fields = fields * -(-LEAST_CALLS // len(fields))
        self.graphs = {name: capture([field[name] for field in self.fields]) for name in names}
        torch.cuda.synchronize()

    def measure(self, rounds: int) -> dict[str, float]:
        samples: dict[str, list[float]] = {name: [] for name in self.graphs}
        for round_ in range(rounds):
            for name in random.Random(round_).sample(list(samples), len(samples)):
                samples[name].append(replay_seconds(self.graphs[name]) / len(self.fields))
        seconds = {name: statistics.median(times) for name, times in samples.items()}
        times = "".join(f"{time * 1e6:10.2f}" for time in seconds.values())
        rate = self.moved / seconds["normkit"] / 1e12
        print(f"{self.title:44}{rate:6.2f}{times}  {self.note}".rstrip(), flush=True)
        return seconds


def start_worker(library: str) -> None:
    Race.library = native.load(library)
    torch.set_default_device(DEVICE)
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    torch._functorch.config.donated_buffer = False  # so that a compiled backward can run again
    torch._inductor.config.compile_threads = 1


def prepare(recipe: Recipe, peers: Peers) -> None:
    Race.current = Race(Case(*recipe), peers)


def finish(rounds: int) -> dict[str, float] | None:
    seconds = Race.current.measure(rounds) if Race.current else None
    Race.current = None
    gc.collect()
    torch.cuda.empty_cache()
    return seconds


def batches(waiting: list[Recipe], jobs: int) -> Iterator[list[Recipe]]:
    """As many cases at a time as there are workers, and memory for."""
    room = torch.cuda.get_device_properties(0).total_memory * 0.8
    while waiting:
        sizes = [BYTES_PER_VALUE * math.prod(w.shape) + BYTES_PER_WORKER for w, _, _ in waiting]
        count = max(n for n in range(1, jobs + 1) if n == 1 or sum(sizes[:n]) <= room)
        yield waiting[:count]
        waiting = waiting[count:]


def measure_all(
    waiting: list[Recipe], peers: Peers, workers: Sequence[Executor], rounds: int
) -> Iterator[dict[str, float] | None]:
    """Workers prepare their cases together, and then each has the GPU to itself."""
    for batch in batches(waiting, len(workers)):
        pairs = list(zip(workers, batch, strict=False))
        prepared = [worker.submit(prepare, recipe, peers) for worker, recipe in pairs]
        for recipe, future in zip(batch, prepared, strict=True):
            if error := future.exception():
                print(f"FAILED: {recipe[0]}, {recipe[1]}, backward={recipe[2]}: {error!r}")
        for worker, _ in pairs:
            yield worker.submit(finish, rounds).result()


def summarize(title: str, results: list[dict[str, float]]) -> None:
    for peer in list(results[0])[1:] if results else ():
        speedups = [seconds[peer] / seconds["normkit"] for seconds in results]
        mean = statistics.geometric_mean(speedups)
        print(f"{title}, speedup over {peer}: geometric mean {mean:.2f}, least {min(speedups):.2f}")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("library", help="the built libnormkit_bench.so")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES)[1:])
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--compile", action="store_true", help="add torch.compile, which is slow")
    parser.add_argument("--jobs", type=int, default=1, help="how many cases to prepare at once")
    parser.add_argument("--sweep", action="store_true", help="try other tuning numbers instead")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str]) -> bool:
    """Returns whether every case could be timed, and gave the right result."""
    options = parse(arguments)
    pool = partial(ProcessPoolExecutor, mp_context=get_context("spawn"))
    workers = [
        (pool if options.jobs > 1 else ThreadPoolExecutor)(
            1, initializer=start_worker, initargs=(options.library,)
        )
        for _ in range(options.jobs)
    ]
    tables = {name: (Peers(options.compile), TABLES[name]) for name in options.tables}
    if options.sweep:
        tables = {name: (Peers(False, name, v), shapes) for name, (v, shapes) in SWEEPS.items()}
    print(f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}")
    everything: list[dict[str, float] | None] = []
    for table, (peers, workloads) in tables.items():
        names = peers.values or ("copy", "eager", "compiled")[: 2 + peers.compiles]
        heads = "".join(f"{name:>10}" for name in ("normkit", *names))
        print(f"\n{table + ', microseconds':44}{'TB/s':>6}{heads}", flush=True)
        dtypes = ["bf16"] if options.sweep or table in NARROW_TABLES else USUAL_DTYPES
        waiting = list(recipes(workloads, options.only, dtypes))
        results = list(measure_all(waiting, peers, workers, options.rounds))
        summarize(table, list(filter(None, results)))
        everything += results
    if len(tables) > 1 and not options.sweep:
        summarize("all", list(filter(None, everything)))
    return all(everything)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
