"""The L2 norm, which the library serves as an RMSNorm with another divisor."""

from typing import Any, Literal, TypedDict, Unpack, overload

from ._arrays import Array, Input, Output
from ._backward import backward
from ._layer_norms import Axes, LayerCall
from ._options import L2, L2_EPS_UNDER_ROOT, Activation, Norm


class L2Options(TypedDict, total=False):
    eps_under_root: bool
    weight: Input | None
    out: Output | None
    activation: Activation
    negative_slope: float


def start(x: Input, axis: Axes, eps: float, eps_under_root: bool) -> LayerCall:
    call = LayerCall(Norm.RMS, x, axis, eps)
    call.flags |= L2_EPS_UNDER_ROOT if eps_under_root else L2
    call.settings |= {"function": "l2_norm", "eps_under_root": bool(eps_under_root)}
    return call


@overload
def l2_norm(
    x: Input,
    axis: Axes = ...,
    eps: float = ...,
    *,
    return_stats: Literal[False] = ...,
    **options: Unpack[L2Options],
) -> Array: ...
@overload
def l2_norm(
    x: Input,
    axis: Axes = ...,
    eps: float = ...,
    *,
    return_stats: Literal[True],
    **options: Unpack[L2Options],
) -> tuple[Array, Array]: ...
def l2_norm(
    x: Input,
    axis: Axes = -1,
    eps: float = 1e-12,
    *,
    eps_under_root: bool = False,
    weight: Input | None = None,
    out: Output | None = None,
    return_stats: bool = False,
    activation: Activation = None,
    negative_slope: float = 0.01,
) -> Any:
    """Returns x / max(sqrt(sum(x ** 2)), eps) * weight, with the sum over `axis`.

    With `eps_under_root` the divisor is sqrt(sum(x ** 2) + eps). With `return_stats` the result is
    (y, rstd), where rstd is 1 over the divisor. `activation` is as in `layer_norm`.
    """
    call = start(x, axis, eps, eps_under_root)
    call.read(weight=weight)
    call.activate(activation, negative_slope)
    return call.forward(out, return_stats)


def l2_norm_backward(
    dy: Input,
    x: Input,
    axis: Axes = -1,
    eps: float = 1e-12,
    *,
    eps_under_root: bool = False,
    weight: Input | None = None,
    rstd: Input | None = None,
    out: Output | None = None,
    dweight: Output | None = None,
    accumulate: bool = False,
    activation: Activation = None,
    negative_slope: float = 0.01,
) -> tuple[Array, ...]:
    """Returns (dx, dweight) for `l2_norm`, with or without its rstd."""
    call = start(x, axis, eps, eps_under_root)
    call.read(weight=weight, rstd=rstd)
    call.activate(activation, negative_slope)
    return backward(call, dy, out, accumulate, {"dweight": dweight})
