"""Saved statistics that remember their forward call, so that backward can be checked against it.

They reach the caller as plain arrays. What they remember hangs on their `base`, so that their views
keep it, and a copy or a pickle holds only the values.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ._arrays import Array
from ._options import Norm


class Forward(NamedTuple):
    """What backward must agree with."""

    norm: Norm
    eps: float
    shape: tuple[int, ...]
    #: The keywords that change the gradients, with their values.
    settings: dict[str, object]
    #: The names of the arrays that were given.
    operands: frozenset[str]
    #: The first bytes of x and of y, which tell one from the other without keeping either.
    x_start: bytes
    y_start: bytes


class Statistics(np.ndarray[Any, Any]):
    """The owner of a statistic's memory."""

    forward: Forward | None = None


def new_statistics(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    return Statistics(shape, dtype).view(np.ndarray)


def remember(statistics: Array, forward: Forward) -> None:
    assert isinstance(statistics.base, Statistics)
    statistics.base.forward = forward


def recall(statistics: object) -> Forward | None:
    while type(statistics) is np.ndarray:
        statistics = statistics.base
    return statistics.forward if isinstance(statistics, Statistics) else None


def start_of(array: Array) -> bytes:
    return array[(0,) * (array.ndim - 1)][:8].tobytes() if array.size else b""
