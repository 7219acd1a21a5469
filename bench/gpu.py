"""Times normkit on a GPU, beside PyTorch eager, torch.compile and a device copy.

Each contestant is a CUDA graph, so that no host time counts. A graph goes through several copies of
the tensors, so that all but the smallest have left the L2 cache when they are next used.
"""

import argparse
import ctypes
import gc
import random
import re
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch
import torch._functorch.config
import torch._inductor.config

from . import contestants, fusions, native
from .contestants import Contestant
from .workloads import FUSIONS, SUITES, Case, Recipe, Workload, recipes

#: Tensors of 256 MB and more, even in 16 bits.
LARGE = [
    Workload("layer", (131072, 1024)),
    Workload("layer", (32768, 4096)),
    Workload("rms", (32768, 4096)),
    Workload("rms", (16384, 8192)),
    Workload("rms", (4096, 32768)),
    Workload("batch", (256, 256, 56, 56)),
    Workload("batch", (256, 256, 56, 56), channels_last=True),
    Workload("group", (4, 128, 512, 512), channels_last=True, groups=32),
]
TABLES = {**SUITES, "large": LARGE, "fusions": FUSIONS}
ROTATED_BYTES, MOST_COPIES, LEAST_CALLS = 200e6, 64, 8
MOST_LARGE_JOBS = 3  # each takes up to 20 GB
NAMES = ("normkit", "eager", "compiled", "copy")
FUSED_NAMES = ("normkit", *fusions.PEERS)


def normkit(case: Case, library: ctypes.CDLL) -> Contestant:
    workload, size = native.NativeWorkload(case, case.dtype), ctypes.c_size_t()

    def call(calls: int) -> bytes | None:
        stream = torch.cuda.current_stream().cuda_stream
        error: bytes | None = library.bench_normkit_cuda(workload, stream, None, size)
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


def make_field(case: Case, library: ctypes.CDLL) -> dict[str, Contestant]:
    if case.workload.fusion:
        return fusions.make_field(case, partial(normkit, library=library))

    def copy() -> list[torch.Tensor]:
        return [
            torch.add(case.x, case.dy, out=case.out) if case.backward else case.out.copy_(case.x)
        ]

    functions = {
        "eager": contestants.pytorch_function(case, case.dtype),
        "compiled": contestants.pytorch_function(case, case.dtype, compiled=True),
        "copy": copy,
    }
    peers = {name: Contestant(contestants.repeat(f), f) for name, f in functions.items()}
    return {"normkit": normkit(case, library), **peers}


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
    """One case's graphs, in a process of their own, so that several can compile at once."""

    library: ctypes.CDLL
    current: "Race | None" = None

    def __init__(self, case: Case) -> None:
        torch.compiler.reset()
        self.title, self.moved = str(case), case.x.nbytes * (3 if case.backward else 2)
        others = min(int(ROTATED_BYTES / self.moved), MOST_COPIES - 1)
        copies = [case, *(Case(case.workload, case.dtype, case.backward) for _ in range(others))]
        fields = [make_field(copy, self.library) for copy in copies]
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
        times = "".join(f"{time * 1e6:11.2f}" for time in seconds.values())
        rate = self.moved / seconds["normkit"] / 1e12
        print(f"{self.title:38}{times}{rate:8.2f}  {self.note}".rstrip(), flush=True)
        return seconds


def start_worker(library: str) -> None:
    Race.library = native.load(library)
    torch.set_default_device("cuda")
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    torch._functorch.config.donated_buffer = False  # so that a compiled backward can run again
    torch._inductor.config.compile_threads = 1


def prepare(recipe: Recipe) -> None:
    Race.current = Race(Case(*recipe))


def finish(rounds: int) -> tuple[str, dict[str, float]]:
    assert Race.current
    result = Race.current.title, Race.current.measure(rounds)
    Race.current = None
    gc.collect()
    torch.cuda.empty_cache()
    return result


def measure_all(
    waiting: list[Recipe], workers: list[ProcessPoolExecutor], rounds: int
) -> Iterator[tuple[str, dict[str, float]]]:
    """Workers prepare their cases together, and then each has the GPU to itself."""
    for first in range(0, len(waiting), len(workers)):
        batch = list(zip(workers, waiting[first:], strict=False))
        for prepared in [worker.submit(prepare, recipe) for worker, recipe in batch]:
            prepared.result()
        for worker, _ in batch:
            yield worker.submit(finish, rounds).result()


def summarize(title: str, results: list[dict[str, float]]) -> None:
    if results:
        speedups = (
            f"{statistics.geometric_mean(r[peer] / r['normkit'] for r in results):.2f} over {peer}"
            for peer in list(results[0])[1:]
        )
        print(f"speedup on {title} (geometric mean): {', '.join(speedups)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("library", help="the built libnormkit_bench.so")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--jobs", type=int, default=1, help="how many cases to compile at once")
    options = parser.parse_args()

    workers = [
        ProcessPoolExecutor(1, get_context("spawn"), start_worker, (options.library,))
        for _ in range(options.jobs)
    ]
    print(f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}")
    everything: dict[str, dict[str, float]] = {}
    for table in options.tables:
        names = "".join(f"{name:>11}" for name in (FUSED_NAMES if table == "fusions" else NAMES))
        print(f"\n{table + ', microseconds':38}{names}{'TB/s':>8}")
        waiting = list(recipes(TABLES[table], options.only))
        jobs = MOST_LARGE_JOBS if table == "large" else None
        results = dict(measure_all(waiting, workers[:jobs], options.rounds))
        summarize(table, list(results.values()))
        everything |= {} if table == "fusions" else results
    summarize("all unfused cases", list(everything.values()))
    summarize(
        "channels-last GroupNorm",
        [seconds for case, seconds in everything.items() if re.match("group.*nhwc", case)],
    )


if __name__ == "__main__":
    main()
