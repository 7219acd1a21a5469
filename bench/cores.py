"""Counts how evenly each workload divides among many threads. Nothing here is timed."""

import ctypes
import statistics
from collections.abc import Iterable
from pathlib import Path

from . import native
from .native import NativeWorkload
from .workloads import Case

THREADS = (16, 64, 192)
LEAST_BYTES = 1 << 20
#: normkit wakes a thread for no fewer.
ELEMENTS_PER_THREAD = 16384


class Division(ctypes.Structure):
    """`struct division` of cores_counter.c."""

    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("bytes", "busiest_bytes", "barriers", "scratch")
    )


def divide(counter: ctypes.CDLL, case: Case, threads: int) -> Division:
    workload, division = NativeWorkload(case, case.dtype), Division()
    for workload.backward in range(1 + case.backward):  # backward needs forward's statistics
        if error := counter.bench_divide(workload, threads, ctypes.byref(division)):
            raise RuntimeError(f"{case}: {error.decode()}")
    return division


def compare(library: str, cases: Iterable[Case]) -> None:
    counter = native.load(str(Path(library).with_name("libnormkit_cores.so")))
    print(
        "The busiest thread's share of the bytes, in percent and over an even share among as many"
    )
    print("threads as the size allows; the barriers; and the scratch memory in KiB.")
    print(" " * 38 + "".join(f"{f'{threads} threads':>26}" for threads in THREADS))
    excess: dict[int, dict[str, float]] = {threads: {} for threads in THREADS}
    for case in cases:
        if case.x.nbytes < LEAST_BYTES:
            continue
        cells = ""
        for threads in THREADS:
            division = divide(counter, case, threads)
            share = division.busiest_bytes / division.bytes
            ratio = share * min(threads, case.x.numel() // ELEMENTS_PER_THREAD)
            excess[threads][str(case)] = ratio
            cells += f"{share:9.2%}{ratio:6.2f}{division.barriers:3}{division.scratch >> 10:8}"
        print(f"{case!s:38}{cells}", flush=True)
    for threads, ratios in excess.items():
        if ratios:
            worst = max(ratios, key=ratios.__getitem__)
            print(
                f"{threads} threads: {statistics.geometric_mean(ratios.values()):.2f} times an "
                f"even share (geometric mean); most {ratios[worst]:.2f}, on {worst}"
            )
