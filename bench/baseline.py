"""Races normkit against its own library as it was at another commit."""

import ctypes
import statistics
from collections.abc import Iterable, Mapping

import torch

from . import contestants, timing
from .contestants import Contestant
from .workloads import Case

HEADING = f"{'vs baseline':>13}"


def speedup(seconds: Mapping[str, float], own: str = "normkit") -> float:
    return seconds["baseline"] / seconds[own]


def cell(seconds: Mapping[str, float], own: str = "normkit") -> str:
    return f"{speedup(seconds, own):13.2f}" if "baseline" in seconds else ""


def summarize(times: Mapping[str, Mapping[str, float]], own: str = "normkit") -> None:
    """`times` has each case's seconds, by contestant."""
    ratios = {case: speedup(each, own) for case, each in times.items() if "baseline" in each}
    if ratios:
        worst = min(ratios, key=ratios.__getitem__)
        print(
            f"{own} over the baseline: geometric mean "
            f"{statistics.geometric_mean(ratios.values()):.3f} on {len(ratios)} cases; "
            f"least {ratios[worst]:.2f}, on {worst}"
        )


def check(case: Case, new: Contestant, old: Contestant) -> None:
    outputs = old.results()
    expected = [output.to(torch.float32, copy=True) for output in outputs]
    for output in outputs:  # the two share some, so normkit could pass without writing them
        output.fill_(torch.nan)
    contestants.verify(case, "normkit", new.results(), expected)


def compare(
    table: str, cases: Iterable[Case], library: ctypes.CDLL, baseline: ctypes.CDLL, rounds: int
) -> None:
    """Leaves out the peers and the f64 results, which take most of a full run's time."""
    print(f"{table + ', microseconds':48}{'normkit':>11}{'baseline':>11}{HEADING}")
    times = {}
    for case in cases:
        new, old = contestants.normkit(case, library), contestants.normkit(case, baseline)
        check(case, new, old)
        seconds = times[str(case)] = timing.race({"normkit": new.run, "baseline": old.run}, rounds)
        cells = "".join(f"{time * 1e6:11.2f}" for time in seconds.values())
        print(f"{case!s:48}{cells}{cell(seconds)}", flush=True)
    summarize(times)
