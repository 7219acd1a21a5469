"""Threads, and what the library runs on."""

from typing import TypedDict

from . import _core
from ._options import as_index

pool, _threads = _core.make_pool(0)


class Info(TypedDict):
    """What `info` returns."""

    version: str
    isa: str
    threads: int


def set_num_threads(threads: int) -> None:
    """Sets how many threads the NumPy functions may use. Results do not depend on it.

    It starts as OMP_NUM_THREADS, or else as the number of CPUs that the process may use, within its
    container's quota. threadpoolctl can limit it. `normkit.torch` follows `torch.set_num_threads`.
    """
    global pool, _threads
    if as_index("threads", threads) < 1:
        raise ValueError(f"threads is {threads}, but must be at least 1")
    pool, _threads = _core.make_pool(threads)


def get_num_threads() -> int:
    """Returns how many threads the NumPy functions may use."""
    return _threads


def info() -> Info:
    """Returns the version, the instruction set in use and the number of threads.

    The environment variable NORMKIT_ISA (portable, avx2, avx512, neon) caps the instruction set.
    """
    return {"version": _core.version(), "isa": _core.isa(), "threads": _threads}
