"""Turns NumPy arguments into one call of the C library, which checks the shapes."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _core, _runtime
from ._options import ACCUMULATE, DTYPE_CODES, Norm, Options, as_index, as_real

Array = NDArray[Any]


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

    def __init__(self, norm: Norm, x: ArrayLike, eps: float, x_name: str = "x") -> None:
        self.norm, self.eps = norm, as_real("eps", eps)
        self.axes = self.flags = self.groups = self.round_to = self.activation = 0
        self.momentum = self.negative_slope = 0.0
        self.names: dict[str, str] = {}  # of the arguments that the library calls otherwise
        self.operands: dict[str, tuple[Any, int]] = {}
        self.x = self.read_data(x_name, x)

    def axis_index(self, name: str, axis: int) -> int:
        if not -self.x.ndim <= as_index(name, axis) < self.x.ndim:
            raise np.exceptions.AxisError(axis, self.x.ndim, name)
        return int(axis) % self.x.ndim

    def read_data(self, name: str, value: ArrayLike) -> Array:
        array = np.asarray(value)
        code = dtype_code(name, array.dtype)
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
        self.names[field] = name
        self.operands[field] = array, dtype_code(name, array.dtype)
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

    def arithmetic_dtype(self) -> DTypeLike:
        like_x = self.operands.keys() & {"x", "y", "residual", "sum", "dx"}
        is_double = any(self.operands[field][0].dtype == np.float64 for field in like_x)
        return np.float64 if is_double else np.float32

    def run(self, backward: bool) -> None:
        fusions = self.round_to, self.activation, self.negative_slope
        options = Options(self.eps, self.axes, self.flags, self.groups, self.momentum, *fusions)
        try:
            _core.run(self.norm, backward, _runtime.pool, self.operands, options)
        except ValueError as error:
            first, _, rest = str(error).partition(" ")
            raise ValueError(f"{self.names.get(first, first)} {rest}") from None

    def forward(self, out: Array | None, return_stats: bool, *more: Array) -> Any:
        results = [self.write_like_x("y", out), *more]
        names = () if not return_stats else ("rstd",) if self.norm == Norm.RMS else ("mean", "rstd")
        dtype = np.float64 if self.activation else self.arithmetic_dtype()
        results += [self.create(name, self.statistic_shape, dtype) for name in names]
        self.run(backward=False)
        return tuple(results) if len(results) > 1 else results[0]

    def backward(
        self, dy: ArrayLike, out: Array | None, accumulate: bool, **gradients: Array | None
    ) -> Any:
        self.read_data("dy", dy)
        results = [self.write_like_x("dx", out)]
        for name, given in gradients.items():
            if given is not None:
                results.append(self.write(name, name, given))
            elif name in ("dscale", "dshift"):
                like = self.operands[name[1:]][0]
                results.append(self.create(name, like.shape, like.dtype))
            else:
                weight = self.operands.get("weight")
                dtype = weight[0].dtype if weight else self.arithmetic_dtype()
                results.append(self.create(name, self.parameter_shape, dtype))
        if accumulate:
            self.flags |= ACCUMULATE
        if accumulate and out is not None:
            if "dx_addend" in self.operands:
                raise ValueError("dsum is given, but dx already adds to out")
            self.operands["dx_addend"] = self.operands["dx"]
        self.run(backward=True)
        return tuple(results)
