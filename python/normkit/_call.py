"""Turns NumPy arguments into one call of the C library, which checks the shapes."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from . import _core, _runtime, _statistics
from ._arrays import Array, Input, Output, as_input, as_output
from ._options import (
    DTYPE_CODES,
    GATE_FIRST,
    OTHER_CODES,
    Activation,
    Norm,
    Options,
    activation_options,
    as_index,
    as_real,
)

FUNCTIONS = {norm: f"{norm.name.lower()}_norm" for norm in Norm}


def dtype_code(name: str, dtype: np.dtype[Any]) -> int:
    if code := DTYPE_CODES.get(dtype.type.__name__):
        return code
    raise TypeError(f"{name} has dtype {dtype}, but must be float16, bfloat16, float32 or float64")


def is_addressable(array: Array) -> bool:
    """False for byte-swapped arrays and for fields of packed records."""
    return array.dtype.isnative and not any(stride % array.itemsize for stride in array.strides)


class Call:
    """Collects a call's operands. A subclass knows the shapes of parameters and statistics."""

    parameter_shape: tuple[int, ...]
    statistic_shape: tuple[int, ...]

    def __init__(self, norm: Norm, x: Input, eps: float, x_name: str = "x") -> None:
        self.norm, self.eps = norm, as_real("eps", eps)
        self.axes = self.flags = self.groups = self.round_to = self.activation = 0
        self.group_size = self.gate_activation = self.length_axis = self.block_size = 0
        self.momentum = self.negative_slope = self.dropout = 0.0
        # Forward and backward must agree on these.
        self.settings: dict[str, object] = {"function": FUNCTIONS[norm]}
        self.names: dict[str, str] = {}  # of the arguments that the library calls otherwise
        self.operands: dict[str, tuple[Array, int]] = {}
        #: If x is a masked array, where it is masked. So are then the results of its shape.
        self.masked: Array | None = None
        if type(x) is not np.ndarray and isinstance(x, np.ma.MaskedArray):
            x, self.masked = x.data, np.ma.getmaskarray(x)
        self.x = self.read_data(x_name, x)
        if self.masked is not None and self.masked.any():
            self.use_mask(~self.masked)

    def read_exactly(self, name: str, array: Array) -> None:
        self.operands[name] = array, OTHER_CODES[array.dtype.name]

    def use_mask(self, mask: Input | None) -> None:
        if mask is None:
            return
        array = as_input("mask", mask)
        if array.dtype != bool:
            raise TypeError(f"mask has dtype {array.dtype}, but must be bool, and True if valid")
        before = self.array("mask")
        self.read_exactly("mask", array if before is None else array & before)

    def with_mask(self, result: Array) -> Array:
        return result if self.masked is None else np.ma.MaskedArray(result, self.masked.copy())

    def axis_index(self, name: str, axis: int) -> int:
        if not -self.x.ndim <= as_index(name, axis) < self.x.ndim:
            raise np.exceptions.AxisError(axis, self.x.ndim, name)
        return int(axis) % self.x.ndim

    def array(self, field: str) -> Array | None:
        return self.operands[field][0] if field in self.operands else None

    def read_data(self, name: str, value: Input) -> Array:
        array = as_input(name, value)
        code = dtype_code(name, array.dtype)
        if not is_addressable(array):
            array = array.astype(array.dtype.newbyteorder("="))
        self.operands[name] = array, code
        return array

    def read(self, **values: Input | None) -> None:
        """Adds optional small inputs, which may also hold integers."""
        for name, value in values.items():
            if value is not None:
                array = as_input(name, value)
                self.read_data(name, array.astype(float) if array.dtype.kind in "biu" else array)

    def activate(self, activation: Activation, negative_slope: float) -> None:
        slope = as_real("negative_slope", negative_slope)
        self.activation, self.negative_slope = activation_options(activation, slope)
        self.settings |= {"activation": activation, "negative_slope": self.negative_slope}

    def name_epilogue(self) -> str | None:
        """The first keyword that acts after the weight and bias."""
        if self.activation:
            return "activation"
        if "gate" in self.operands and not self.flags & GATE_FIRST:
            return "gate"
        return "shortcut" if "shortcut" in self.operands else None

    def write(self, field: str, name: str, value: Output, code: int = 0) -> Array:
        array = as_output(name, value)
        self.names[field] = name
        self.operands[field] = array, code or dtype_code(name, array.dtype)
        if not array.flags.writeable:
            raise ValueError(f"{name} is read-only")
        if not is_addressable(array):
            raise ValueError(f"{name} must have native byte order and strides of whole elements")
        return array

    def write_like_x(self, field: str, out: Output | None) -> Array:
        if out is None:
            return self.with_mask(self.write(field, "out", np.empty_like(self.x)))
        if self.masked is not None and isinstance(out, np.ma.MaskedArray):
            if not np.array_equal(np.ma.getmaskarray(out), self.masked):
                raise ValueError("out is a masked array, but its mask is not x's")
            self.write(field, "out", out.data)
            return out
        return self.write(field, "out", out)

    def arithmetic_dtype(self) -> DTypeLike:
        like_x = self.operands.keys() & {"x", "y", "residual", "sum", "dx", "gate", "shortcut"}
        is_double = any(self.operands[field][0].dtype == np.float64 for field in like_x)
        return np.float64 if is_double else np.float32

    def run(self, backward: bool) -> None:
        fusions = self.round_to, self.activation, self.negative_slope
        options = Options(
            self.eps,
            self.axes,
            self.flags,
            self.groups,
            self.momentum,
            *fusions,
            self.group_size,
            self.gate_activation,
            self.length_axis,
            self.block_size,
            self.dropout,
        )
        try:
            _core.run(self.norm, backward, _runtime.pool, self.operands, options)
        except ValueError as error:
            first, _, rest = str(error).partition(" ")
            raise ValueError(f"{self.names.get(first, first)} {rest}") from None

    def forward(self, out: Output | None, return_stats: bool, *more: Array) -> Any:
        return self.run_forward(self.write_like_x("y", out), return_stats, *more)

    def run_forward(self, y: Array, return_stats: bool, *more: Array) -> Any:
        if return_stats:
            return y, *more, *self.run_with_statistics()
        self.run(backward=False)
        return (y, *more) if more else y

    def run_with_statistics(self) -> list[Array]:
        dtype = np.float64 if self.name_epilogue() else self.arithmetic_dtype()
        statistics = [
            self.write(name, name, _statistics.new_statistics(self.statistic_shape, dtype))
            for name in (("rstd",) if self.norm == Norm.RMS else ("mean", "rstd"))
        ]
        samples = self.sample("x", "residual")  # now, since a result may replace them
        self.run(backward=False)
        samples |= self.sample("y", "sum")
        forward = _statistics.Forward(
            self.eps, self.x.shape, self.settings, frozenset(self.operands), samples
        )
        for each in statistics:
            _statistics.remember(each, forward)
        return statistics

    def sample(self, *fields: str) -> dict[str, Array]:
        given = (field for field in fields if field in self.operands)
        return {field: _statistics.sample_of(self.operands[field][0]) for field in given}
