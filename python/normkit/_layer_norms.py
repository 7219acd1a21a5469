"""LayerNorm and RMSNorm."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ._call import Array, Call, dtype_code
from ._options import ZERO_CENTERED, Norm

Axes = int | Sequence[int]


class LayerOptions(TypedDict, total=False):
    axis: Axes
    eps: float
    out: Array | None
    residual: ArrayLike | None
    sum_dtype: DTypeLike | None
    sum_out: Array | None
    scale: ArrayLike | None
    shift: ArrayLike | None
    zero_centered: bool
    round_to: DTypeLike | None


class LayerCall(Call):
    def __init__(self, norm: Norm, x: ArrayLike, axis: Axes, eps: float, x_name: str = "x") -> None:
        super().__init__(norm, x, eps, x_name)
        given = axis if isinstance(axis, Sequence) else (axis,)
        axes = {self.axis_index("axis", each) for each in given}
        if not axes or len(axes) < len(given):
            raise ValueError(f"axis is {axis}, but must name one or more axes, each once")
        self.axes = sum(1 << each for each in axes)
        self.parameter_shape = tuple(n for i, n in enumerate(self.x.shape) if i in axes)
        self.statistic_shape = tuple(n for i, n in enumerate(self.x.shape) if i not in axes)

    def fuse(self, zero_centered: bool, round_to: DTypeLike | None) -> None:
        self.flags |= ZERO_CENTERED if zero_centered else 0
        self.round_to = 0 if round_to is None else dtype_code("round_to", np.dtype(round_to))

    def add(
        self, residual: ArrayLike | None, returns: bool, dtype: DTypeLike | None, out: Array | None
    ) -> list[Array]:
        """Returns the sum, if the result has it."""
        wanted = returns or dtype is not None or out is not None
        if residual is None:
            if wanted:
                raise ValueError("residual is required with return_sum, sum_dtype or sum_out")
            return []
        types = {self.x.dtype, self.read_data("residual", residual).dtype}
        if out is not None:
            self.write("sum", "sum_out", out)
            if dtype is not None and out.dtype != dtype:
                raise ValueError(f"sum_out has dtype {out.dtype}, which is not sum_dtype")
        elif wanted:
            common = self.x.dtype if len(types) == 1 else self.arithmetic_dtype()
            out = np.empty_like(self.x, common if dtype is None else dtype)
            self.write("sum", "the sum", out)
        return [out] if returns and out is not None else []

    def pass_through_sum(self, dsum: ArrayLike | None, dresidual: Array | None) -> None:
        if dsum is not None:
            self.read_data("dsum", dsum)
            self.operands["dx_addend"], self.names["dx_addend"] = self.operands.pop("dsum"), "dsum"
        if dresidual is not None:
            self.write("dresidual", "dresidual", dresidual)

    def modulation_gradients(self, dscale: Array | None, dshift: Array | None) -> dict[str, Any]:
        given = {"dscale": dscale, "dshift": dshift}.items()
        return {name: out for name, out in given if out is not None or name[1:] in self.operands}


@overload
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: Literal[False] = ...,
    return_sum: Literal[False] = ...,
    **options: Unpack[LayerOptions],
) -> Array: ...
@overload
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: Literal[True],
    return_sum: Literal[False] = ...,
    **options: Unpack[LayerOptions],
) -> tuple[Array, Array, Array]: ...
@overload
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: bool = ...,
    return_sum: Literal[True],
    **options: Unpack[LayerOptions],
) -> tuple[Array, ...]: ...
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
    out: Array | None = None,
    return_stats: bool = False,
    residual: ArrayLike | None = None,
    return_sum: bool = False,
    sum_dtype: DTypeLike | None = None,
    sum_out: Array | None = None,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    zero_centered: bool = False,
    round_to: DTypeLike | None = None,
) -> Any:
    """Returns (x - mean) / sqrt(variance + eps) * weight + bias, with statistics over `axis`.

    weight and bias have the shape of those axes, in x's order. With `return_stats` the result is
    (y, mean, rstd), where the statistics have the shape of the other axes.

    These are done in the same pass:

    residual       is added to x first. The sum is rounded to `sum_dtype`, by default the type that
                   holds both. With `return_sum` it follows y in the result. `sum_out` takes it in
                   place, and may be the residual.
    scale, shift   make the result y * (1 + scale) + shift. They have an axis of samples, as x does,
                   and then weight's shape.
    zero_centered  multiplies by 1 + weight.
    round_to       is a type that the normalized value is rounded to before the weight.
    """
    call = LayerCall(Norm.LAYER, x, axis, eps)
    call.read(weight=weight, bias=bias, scale=scale, shift=shift)
    call.fuse(zero_centered, round_to)
    return call.forward(out, return_stats, *call.add(residual, return_sum, sum_dtype, sum_out))


def layer_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    mean: ArrayLike | None = None,
    rstd: ArrayLike | None = None,
    axis: Axes = -1,
    eps: float = 1e-5,
    out: Array | None = None,
    dweight: Array | None = None,
    dbias: Array | None = None,
    accumulate: bool = False,
    dsum: ArrayLike | None = None,
    dresidual: Array | None = None,
    bias: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    dscale: Array | None = None,
    dshift: Array | None = None,
    zero_centered: bool = False,
    round_to: DTypeLike | None = None,
    from_output: bool = False,
) -> tuple[Array, ...]:
    """Returns (dx, dweight, dbias) for `layer_norm`, with or without its statistics.

    dscale and dshift follow, for those that are given; they need forward's `bias`. After a
    residual, x is the sum, `dsum` is the sum's own gradient, and dx is that of both addends.
    `dresidual` takes a copy of dx in its own type.

    With `from_output`, x is forward's y, and `rstd` and `bias` are needed. The gradients are then
    only as accurate as (y - bias) / weight.
    """
    call = LayerCall(Norm.LAYER, x, axis, eps, "y" if from_output else "x")
    call.read(weight=weight, bias=bias, mean=mean, rstd=rstd, scale=scale, shift=shift)
    call.fuse(zero_centered, round_to)
    call.pass_through_sum(dsum, dresidual)
    gradients = call.modulation_gradients(dscale, dshift)
    return tuple(call.backward(dy, out, accumulate, dweight=dweight, dbias=dbias, **gradients))


@overload
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    *,
    return_stats: Literal[False] = ...,
    return_sum: Literal[False] = ...,
    **options: Unpack[LayerOptions],
) -> Array: ...
@overload
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    *,
    return_stats: Literal[True],
    return_sum: Literal[False] = ...,
    **options: Unpack[LayerOptions],
) -> tuple[Array, Array]: ...
@overload
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    *,
    return_stats: bool = ...,
    return_sum: Literal[True],
    **options: Unpack[LayerOptions],
) -> tuple[Array, ...]: ...
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-6,
    out: Array | None = None,
    return_stats: bool = False,
    residual: ArrayLike | None = None,
    return_sum: bool = False,
    sum_dtype: DTypeLike | None = None,
    sum_out: Array | None = None,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    zero_centered: bool = False,
    round_to: DTypeLike | None = None,
) -> Any:
    """Returns x / sqrt(mean(x ** 2) + eps) * weight, with the mean over `axis`.

    weight has the shape of those axes, in x's order. With `return_stats` the result is (y, rstd),
    where rstd has the shape of the other axes. The options after it are those of `layer_norm`.
    """
    call = LayerCall(Norm.RMS, x, axis, eps)
    call.read(weight=weight, scale=scale, shift=shift)
    call.fuse(zero_centered, round_to)
    return call.forward(out, return_stats, *call.add(residual, return_sum, sum_dtype, sum_out))


def rms_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    rstd: ArrayLike | None = None,
    axis: Axes = -1,
    eps: float = 1e-6,
    out: Array | None = None,
    dweight: Array | None = None,
    accumulate: bool = False,
    dsum: ArrayLike | None = None,
    dresidual: Array | None = None,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    dscale: Array | None = None,
    dshift: Array | None = None,
    zero_centered: bool = False,
    round_to: DTypeLike | None = None,
    from_output: bool = False,
) -> tuple[Array, ...]:
    """Returns (dx, dweight) for `rms_norm`. The options are those of `layer_norm_backward`."""
    call = LayerCall(Norm.RMS, x, axis, eps, "y" if from_output else "x")
    call.read(weight=weight, rstd=rstd, scale=scale, shift=shift)
    call.fuse(zero_centered, round_to)
    call.pass_through_sum(dsum, dresidual)
    gradients = call.modulation_gradients(dscale, dshift)
    return tuple(call.backward(dy, out, accumulate, dweight=dweight, **gradients))
