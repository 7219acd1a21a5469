"""The C library's numbers for norms, types and options, and the checks of plain values."""

import enum
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Literal, NamedTuple

#: By name, so that neither ml_dtypes nor PyTorch need be imported.
DTYPE_CODES = {"float32": 1, "float16": 2, "bfloat16": 3, "float64": 4}
#: The types of a quantized output, and of masks, lengths and seeds.
OTHER_CODES = {"int8": 5, "float8_e4m3fn": 6, "float8_e5m2": 7, "bool": 8, "int32": 9, "int64": 10}
ACCUMULATE, INFERENCE, BIASED_RUNNING_VAR, ZERO_CENTERED = 1, 2, 4, 8
NO_BIAS, NO_SHIFT, GATE_FIRST, L2, L2_EPS_UNDER_ROOT, GIVEN_SCALES = 16, 32, 64, 128, 256, 512

Activation = Literal["relu", "leaky_relu", "silu", "gelu", "sigmoid"] | None
ACTIVATIONS: tuple[Activation, ...] = (None, "relu", "leaky_relu", "silu", "gelu", "sigmoid")
GateActivation = Literal["silu", "sigmoid"]
Quantize = Literal["int8", "e4m3", "e5m2"]
QUANTIZED_TYPES = {"int8": "int8", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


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
    group_size: int = 0
    gate_activation: int = 0
    length_axis: int = 0
    block_size: int = 0
    dropout: float = 0.0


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


def gate_code(gate_activation: GateActivation) -> int:
    if gate_activation not in ("silu", "sigmoid"):
        raise ValueError(f"gate_activation is {gate_activation!r}, but must be 'silu' or 'sigmoid'")
    return ACTIVATIONS.index(gate_activation)


def count_groups(shape: Sequence[int], group_size: int | None) -> int:
    """`shape` is that of the normalized axes."""
    if group_size is None:
        return 1
    if group_size < 1 or (shape[-1] % group_size and group_size != math.prod(shape)):
        raise ValueError(
            f"group_size is {group_size}, but must be a positive divisor of the last normalized "
            f"axis, whose extent is {shape[-1]}"
        )
    return math.prod(shape) // group_size


def quantized_type(quantize: Quantize) -> str:
    if quantize not in tuple(QUANTIZED_TYPES):
        raise ValueError(f"quantize is {quantize!r}, but must be one of {tuple(QUANTIZED_TYPES)}")
    return QUANTIZED_TYPES[quantize]


def shape_of_scales(shape: Sequence[int], axes: Sequence[int], block_size: int | None) -> list[int]:
    """A row's one scale broadcasts against it. Its blocks' scales lie along a last axis."""
    features = math.prod(shape[axis] for axis in axes)
    if block_size is None:
        return [min(size, 1) if axis in axes else size for axis, size in enumerate(shape)]
    if as_index("block_size", block_size) < 1 or features % block_size:
        raise ValueError(
            f"block_size is {block_size}, but must be a positive divisor of a row's {features} "
            "features"
        )
    return [*(size for axis, size in enumerate(shape) if axis not in axes), features // block_size]
