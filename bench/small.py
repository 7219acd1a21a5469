"""Races calls so small that checking and planning them can outweigh their arithmetic."""

import ctypes
import sys
from functools import partial

from . import baseline, contestants, timing
from .native import NativeWorkload
from .workloads import SMALL, cases

OWN = ("prepared", "unprepared")


def compare(library: ctypes.CDLL, old: ctypes.CDLL | None, pattern: str, rounds: int) -> None:
    loops = {"prepared": library.bench_prepared, "unprepared": library.bench_unprepared}
    loops |= {"baseline": old.bench_unprepared} if old else {}
    loops["plain C"] = library.bench_plain
    names = "".join(f"{name:>11}" for name in loops)
    ratios = f"{'prep/plain':>13}{'unprep/plain':>13}{baseline.HEADING if old else ''}"
    print(f"{'small, nanoseconds':26}{names}{ratios}")
    times = {}
    for case in cases(SMALL, pattern, ["f32"]):
        if case.backward:
            continue
        workload = NativeWorkload(case, case.dtype)
        field = {
            name: contestants.native_contestant(case, workload, partial(loop, workload))
            for name, loop in loops.items()
        }
        if note := contestants.check(case, field):
            sys.exit(f"{case}: {note}")
        seconds = timing.race({name: each.run for name, each in field.items()}, rounds)
        times[str(case)] = seconds
        cells = "".join(f"{time * 1e9:11.0f}" for time in seconds.values())
        cells += "".join(f"{seconds[name] / seconds['plain C']:13.2f}" for name in OWN)
        print(f"{case!s:26}{cells}{baseline.cell(seconds, 'unprepared')}", flush=True)
    baseline.summarize(times, "unprepared")
