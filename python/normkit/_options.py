"""The C library's numbers for norms, types and options, and the checks of plain values."""

import enum
import numbers
import operator
from typing import Literal, NamedTuple

#: By name, so that neither ml_dtypes nor PyTorch need be imported.
DTYPE_CODES = {"float32": 1, "float16": 2, "bfloat16": 3, "float64": 4}
ACCUMULATE, INFERENCE, BIASED_RUNNING_VAR, ZERO_CENTERED = 1, 2, 4, 8
NO_BIAS, NO_SHIFT = 16, 32

Activation = Literal["relu", "leaky_relu", "silu"] | None
ACTIVATIONS: tuple[Activation, ...] = (None, "relu", "leaky_relu", "silu")


class Norm(enum.IntEnum):
    LAYER = 0
    RMS = 1
    GROUP = 2
    INSTANCE = 3
    BATCH = 4
    # The other steps of a BatchNorm across processes.
    OWN_PART = 5
    MERGE_PARTS = 6


class Options(NamedTuple):
    eps: float = 0.0
    axes: int = 0
    flags: int = 0
    groups: int = 0
    momentum: float = 0.0
    round_to: int = 0
    activation: int = 0
    negative_slope: float = 0.0


def as_index(name: str, value: int) -> int:
    try:
        index = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if index.bit_length() > 63:
        raise ValueError(f"{name} is {index}, but must fit in 64 bits")
    return index


def as_real(name: str, value: float) -> float:
    if not isinstance(value, float | numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def activation_options(activation: Activation, negative_slope: float) -> tuple[int, float]:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}, but must be one of {ACTIVATIONS}")
    return ACTIVATIONS.index(activation), negative_slope if activation == "leaky_relu" else 0.0
