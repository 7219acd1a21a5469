"""Interleaved timing."""

import random
import resource
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

SAMPLE_SECONDS = 2e-3
#: A contestant that takes longer than this for a call is sampled in the first three rounds only.
SLOW_SECONDS = 0.1


def sample(run: Callable[[int], object], calls: int) -> float:
    """Seconds for a call. A sample that met page faults is taken again."""
    for _ in range(4):
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        start = time.perf_counter()
        run(calls)
        seconds = time.perf_counter() - start
        if resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 8:
            break
    return seconds / calls


def race(
    runs: Mapping[str, Callable[[int], object]],
    rounds: int,
    scopes: Mapping[str, Callable[[], AbstractContextManager[object]]] | None = None,
) -> dict[str, float]:
    """Each contestant's median seconds for a call, with the caches as its own last call left them.

    A contestant named in `scopes` runs inside that context, which is entered outside the timing.
    """
    estimates = {name: sample(run, 1) for name, run in runs.items()}
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for round_ in range(rounds):
        for name, run in random.Random(round_).sample(list(runs.items()), len(runs)):
            slow = estimates[name] > SLOW_SECONDS
            if slow and round_ >= 3:
                continue
            calls = max(1, int(SAMPLE_SECONDS / estimates[name]))
            with (scopes or {}).get(name, nullcontext)():
                run(0 if slow else max(2, calls))
                estimates[name] = sample(run, calls)
            samples[name].append(estimates[name])
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
