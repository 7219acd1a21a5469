"""Times normkit on a GPU, beside PyTorch eager, torch.compile and a device copy.

Each contestant is a CUDA graph, so that no host time counts. A graph goes through several copies of
the tensors, so that all but the smallest have left the L2 cache when they are next used.
"""

import argparse
import ctypes
import random
import re
import statistics
from functools import partial

import torch
import torch._functorch.config

from . import contestants, fusions, native
from .contestants import Contestant
from .workloads import FUSIONS, SUITES, Case, Workload, cases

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


def measure(case: Case, library: ctypes.CDLL, rounds: int) -> dict[str, float]:
    torch.compiler.reset()
    moved = case.x.nbytes * (3 if case.backward else 2)
    others = min(int(ROTATED_BYTES / moved), MOST_COPIES - 1)
    copies = [case, *(Case(case.workload, case.dtype, case.backward) for _ in range(others))]
    fields = [make_field(copy, library) for copy in copies]
    names = list(fields[0])
    check = fusions.check if case.workload.fusion else contestants.check
    note = check(case, {name: fields[0][name] for name in names if name != "copy"})
    fields *= -(-LEAST_CALLS // len(fields))
    graphs = {name: capture([field[name] for field in fields]) for name in names}
    samples: dict[str, list[float]] = {name: [] for name in names}
    for round_ in range(rounds):
        for name in random.Random(round_).sample(names, len(names)):
            samples[name].append(replay_seconds(graphs[name]) / len(fields))
    seconds = {name: statistics.median(samples[name]) for name in names}
    times = "".join(f"{seconds[name] * 1e6:11.2f}" for name in names)
    rate = moved / seconds["normkit"] / 1e12
    print(f"{case!s:38}{times}{rate:8.2f}  {note}".rstrip(), flush=True)
    return seconds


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
    options = parser.parse_args()

    library = native.load(options.library)
    torch.set_default_device("cuda")
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    torch._functorch.config.donated_buffer = False  # so that a compiled backward can run again
    print(f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}")
    everything: dict[str, dict[str, float]] = {}
    for table in options.tables:
        names = "".join(f"{name:>11}" for name in (FUSED_NAMES if table == "fusions" else NAMES))
        print(f"\n{table + ', microseconds':38}{names}{'TB/s':>8}")
        results = {
            str(case): measure(case, library, options.rounds)
            for case in cases(TABLES[table], options.only)
        }
        summarize(table, list(results.values()))
        everything |= {} if table == "fusions" else results
    summarize("all unfused cases", list(everything.values()))
    summarize(
        "channels-last GroupNorm",
        [seconds for case, seconds in everything.items() if re.match("group.*nhwc", case)],
    )


if __name__ == "__main__":
    main()
