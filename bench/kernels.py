"""Races normkit's unfused calls against its peers and a streaming pass."""

import ctypes
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from . import baseline, contestants, onnx_runtime, timing
from .contestants import Contestant
from .workloads import DTYPES, USUAL_DTYPES, Case, Workload

#: A peer is None for a case that it has no kernel for.
PEERS: dict[str, Callable[[Case, ctypes.CDLL], Contestant | None]] = {
    "PyTorch": lambda case, _: contestants.pytorch(case),
    "oneDNN": contestants.onednn,
    "ONNX-RT": lambda case, _: onnx_runtime.contestant(case),
    "compiled": lambda case, _: contestants.compiled(case),
}
USUAL_PEERS = ("PyTorch", "oneDNN")


@dataclass
class Result:
    workload: Workload
    dtype: str
    direction: str
    seconds: dict[str, float]

    @property
    def speedup(self) -> float:
        """Over the faster of the usual peers."""
        fastest = min(self.seconds[peer] for peer in USUAL_PEERS if peer in self.seconds)
        return fastest / self.seconds["normkit"]

    @property
    def over_stream(self) -> float:
        return self.seconds["normkit"] / self.seconds["stream"]

    def __str__(self) -> str:
        return f"{self.workload} {self.dtype} {self.direction}"


def make_field(case: Case, library: ctypes.CDLL, peers: Sequence[str]) -> dict[str, Contestant]:
    field = {peer: each for peer in peers if (each := PEERS[peer](case, library))}
    return {"normkit": contestants.normkit(case, library), **field}


def columns(old: ctypes.CDLL | None, peers: Sequence[str]) -> list[str]:
    return ["normkit", *["baseline"] * bool(old), *peers, "stream"]


def print_heading(table: str, old: ctypes.CDLL | None, peers: Sequence[str]) -> None:
    names = "".join(f"{name:>11}" for name in columns(old, peers))
    ratios = f"{'speedup':>9}{'/stream':>9}{baseline.HEADING if old else ''}"
    print(f"{table + ', microseconds':38}{names}{ratios}")


def measure(
    case: Case, library: ctypes.CDLL, old: ctypes.CDLL | None, peers: Sequence[str], rounds: int
) -> Result:
    field = make_field(case, library, peers)
    if old:
        field["baseline"] = contestants.normkit(case, old)
    note = contestants.check(case, field)
    runs = {name: contestant.run for name, contestant in field.items()}
    runs["stream"] = contestants.stream(case, library, past_cache=False)
    runs["stream past cache"] = contestants.stream(case, library, past_cache=True)
    seconds = timing.race(runs, rounds, {"ONNX-RT": onnx_runtime.alone})
    seconds["stream"] = min(seconds["stream"], seconds.pop("stream past cache"))

    *_, dtype, direction = str(case).split()
    result = Result(case.workload, dtype, direction, seconds)
    times = "".join(
        f"{seconds[name] * 1e6:11.2f}" if name in seconds else f"{'-':>11}"
        for name in columns(old, peers)
    )
    ratios = f"{result.speedup:9.2f}{result.over_stream:9.2f}{baseline.cell(seconds)}"
    print(f"{case!s:38}{times}{ratios}  {note}".rstrip(), flush=True)
    return result


def summarize(results: list[Result]) -> None:
    """Prints geometric means."""
    mean = statistics.geometric_mean
    if usual := [result for result in results if result.dtype in USUAL_DTYPES]:
        worst = min(usual, key=lambda result: result.speedup)
        print(
            f"speedup in f32 and bf16: {mean(result.speedup for result in usual):.2f} on "
            f"{len(usual)} cases; least {worst.speedup:.2f}, on {worst}"
        )
    for dtype in DTYPES:
        if not (own := [result for result in results if result.dtype == dtype]):
            continue
        cells = [f"{mean(result.over_stream for result in own):.2f} times the streaming pass"]
        for peer in PEERS:
            times = [result.seconds for result in own if peer in result.seconds]
            if ratios := [each[peer] / each["normkit"] for each in times]:
                cells.append(f"{mean(ratios):.2f} over {peer} (least {min(ratios):.2f})")
        print(f"{dtype}: {', '.join(cells)}")
    baseline.summarize({str(result): result.seconds for result in results})
