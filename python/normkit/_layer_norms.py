"""LayerNorm and RMSNorm."""

from collections.abc import Sequence
from typing import Any, Literal, cast, overload

from numpy.typing import ArrayLike

from ._call import Array, Call, Norm

Axes = int | Sequence[int]


class LayerCall(Call):
    def __init__(self, norm: Norm, x: ArrayLike, axis: Axes, eps: float) -> None:
        super().__init__(norm, x, eps)
        given = axis if isinstance(axis, Sequence) else (axis,)
        axes = {self.axis_index("axis", each) for each in given}
        if not axes or len(axes) < len(given):
            raise ValueError(f"axis is {axis}, but must name one or more axes, each once")
        self.axes = sum(1 << each for each in axes)
        self.parameter_shape = tuple(n for i, n in enumerate(self.x.shape) if i in axes)
        self.statistic_shape = tuple(n for i, n in enumerate(self.x.shape) if i not in axes)


@overload
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    axis: Axes = ...,
    eps: float = ...,
    out: Array | None = ...,
    return_stats: Literal[False] = ...,
) -> Array: ...
@overload
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    axis: Axes = ...,
    eps: float = ...,
    out: Array | None = ...,
    return_stats: Literal[True],
) -> tuple[Array, Array, Array]: ...
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
    out: Array | None = None,
    return_stats: bool = False,
) -> Any:
    """Returns (x - mean) / sqrt(variance + eps) * weight + bias, with statistics over `axis`.

    weight and bias have the shape of those axes, in x's order. With `return_stats` the result is
    (y, mean, rstd), where the statistics have the shape of the other axes.
    """
    call = LayerCall(Norm.LAYER, x, axis, eps)
    call.read(weight=weight, bias=bias)
    return call.forward(out, return_stats)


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
) -> tuple[Array, Array, Array]:
    """Returns (dx, dweight, dbias) for `layer_norm`, with or without its statistics."""
    call = LayerCall(Norm.LAYER, x, axis, eps)
    call.read(weight=weight, mean=mean, rstd=rstd)
    return cast(
        tuple[Array, Array, Array], call.backward(dy, out, accumulate, dweight=dweight, dbias=dbias)
    )


@overload
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    *,
    axis: Axes = ...,
    eps: float = ...,
    out: Array | None = ...,
    return_stats: Literal[False] = ...,
) -> Array: ...
@overload
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    *,
    axis: Axes = ...,
    eps: float = ...,
    out: Array | None = ...,
    return_stats: Literal[True],
) -> tuple[Array, Array]: ...
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-6,
    out: Array | None = None,
    return_stats: bool = False,
) -> Any:
    """Returns x / sqrt(mean(x ** 2) + eps) * weight, with the mean over `axis`.

    weight has the shape of those axes, in x's order. With `return_stats` the result is (y, rstd),
    where rstd has the shape of the other axes.
    """
    call = LayerCall(Norm.RMS, x, axis, eps)
    call.read(weight=weight)
    return call.forward(out, return_stats)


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
) -> tuple[Array, Array]:
    """Returns (dx, dweight) for `rms_norm`, with or without its rstd."""
    call = LayerCall(Norm.RMS, x, axis, eps)
    call.read(weight=weight, rstd=rstd)
    return cast(tuple[Array, Array], call.backward(dy, out, accumulate, dweight=dweight))
