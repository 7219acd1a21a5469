"""Saved statistics that remember their forward call, so that backward can be checked against it.

They reach the caller as plain arrays. What they remember hangs on their `base`, so that their views
keep it, and a copy or a pickle holds only the values.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ._arrays import Array

SAMPLE_SIZE = 64


class Forward(NamedTuple):
    """What backward must agree with."""

    eps: float
    shape: tuple[int, ...]
    #: The keywords that change the gradients, with their values.
    settings: dict[str, object]
    #: The names of the arrays that were given.
    operands: frozenset[str]
    #: A few elements of x, y, the residual and the sum, which tell them apart without keeping any.
    samples: dict[str, Array]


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


@functools.lru_cache
def sample_places(size: int) -> Array:
    """Steps of the golden ratio spread evenly over rows and columns, so padding hides few."""
    if size <= SAMPLE_SIZE:
        return np.arange(size)
    fractions: Array = np.arange(SAMPLE_SIZE) * (5**0.5 - 1) / 2 % 1
    return (fractions * size).astype(np.intp)


def sample_of(array: Array) -> Array:
    """It is the same for any layout and reshaping of the array."""
    return np.asarray(array).flat[sample_places(array.size)]
