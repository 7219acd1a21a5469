"""Turns NumPy arguments into one call of the C library, which checks the shapes."""

import enum
import numbers
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _core, _runtime

Array = NDArray[Any]

#: By the name of the scalar type, so that ml_dtypes need not be imported.
DTYPE_CODES = {"float32": 1, "float16": 2, "bfloat16": 3, "float64": 4}
ACCUMULATE, INFERENCE, BIASED_RUNNING_VAR = 1, 2, 4


class Norm(enum.IntEnum):
    LAYER = 0
    RMS = 1
    GROUP = 2
    INSTANCE = 3
    BATCH = 4


def dtype_code(name: str, array: Array) -> int:
    if code := DTYPE_CODES.get(array.dtype.type.__name__):
        return code
    raise TypeError(
        f"{name} has dtype {array.dtype}, but must be float16, bfloat16, float32 or float64"
    )


def is_addressable(array: Array) -> bool:
    """False for byte-swapped arrays and for fields of packed records."""
    return array.dtype.isnative and not any(stride % array.itemsize for stride in array.strides)


def as_index(name: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def as_real(name: str, value: float) -> float:
    if not isinstance(value, float | numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


class Call:
    """Collects a call's operands. A subclass knows the shapes of parameters and statistics."""

    parameter_shape: tuple[int, ...]
    statistic_shape: tuple[int, ...]

    def __init__(self, norm: Norm, x: ArrayLike, eps: float) -> None:
        self.norm, self.eps = norm, as_real("eps", eps)
        self.axes = self.flags = self.groups = 0
        self.momentum = 0.0
        self.operands: dict[str, tuple[Any, int]] = {}
        self.x = self.read_data("x", x)

    def axis_index(self, name: str, axis: int) -> int:
        if not -self.x.ndim <= as_index(name, axis) < self.x.ndim:
            raise np.exceptions.AxisError(axis, self.x.ndim, name)
        return int(axis) % self.x.ndim

    def read_data(self, name: str, value: ArrayLike) -> Array:
        array = np.asarray(value)
        code = dtype_code(name, array)
        if not is_addressable(array):
            array = array.astype(array.dtype.newbyteorder("="))
        self.operands[name] = array, code
        return array

    def read(self, **values: ArrayLike | None) -> None:
        """Adds optional small inputs, which may also hold integers."""
        for name, value in values.items():
            if value is not None:
                array = np.asarray(value)
                self.read_data(name, array.astype(float) if array.dtype.kind in "biu" else array)

    def write(self, field: str, name: str, array: Array) -> Array:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"{name} is written in place, so it must be a NumPy array")
        self.operands[field] = array, dtype_code(name, array)
        if not array.flags.writeable:
            raise ValueError(f"{name} is read-only")
        if not is_addressable(array):
            raise ValueError(f"{name} must have native byte order and strides of whole elements")
        return array

    def create(self, field: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        # Zeros, because the call may add to it.
        return self.write(field, field, np.zeros(shape, dtype))

    def write_like_x(self, field: str, out: Array | None) -> Array:
        return self.write(field, "out", np.empty_like(self.x) if out is None else out)

    def wide_dtype(self, out: Array) -> DTypeLike:
        return np.float64 if np.float64 in (self.x.dtype, out.dtype) else np.float32

    def run(self, backward: bool) -> None:
        options = self.eps, self.axes, self.flags, self.groups, self.momentum
        try:
            _core.run(self.norm, backward, _runtime.pool, self.operands, *options)
        except ValueError as error:  # the library's y and dx are `out` here
            first, _, rest = str(error).partition(" ")
            raise ValueError(f"{'out' if first in ('y', 'dx') else first} {rest}") from None

    def forward(self, out: Array | None, return_stats: bool) -> Any:
        y = self.write_like_x("y", out)
        names = () if not return_stats else ("rstd",) if self.norm == Norm.RMS else ("mean", "rstd")
        statistics = [self.create(name, self.statistic_shape, self.wide_dtype(y)) for name in names]
        self.run(backward=False)
        return (y, *statistics) if return_stats else y

    def backward(
        self, dy: ArrayLike, out: Array | None, accumulate: bool, **gradients: Array | None
    ) -> Any:
        self.read_data("dy", dy)
        results = [self.write_like_x("dx", out)]
        weight = self.operands.get("weight")
        dtype = weight[0].dtype if weight else self.wide_dtype(results[0])
        for name, given in gradients.items():
            if given is None:
                results.append(self.create(name, self.parameter_shape, dtype))
            else:
                results.append(self.write(name, name, given))
        if accumulate:
            self.flags |= ACCUMULATE
        if accumulate and out is not None:
            self.operands["dx_addend"] = self.operands["dx"]
        self.run(backward=True)
        return tuple(results)
