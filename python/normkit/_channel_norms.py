"""GroupNorm, InstanceNorm and BatchNorm. Samples lie along axis 0.

Each can apply an `activation` to its result: "relu", "leaky_relu" or "silu". Backward then needs
the same activation and forward's `bias` too, and the statistics are float64.
"""

from typing import Any, Literal, TypedDict, Unpack, cast, overload

from numpy.typing import ArrayLike

from ._call import Array, Call
from ._options import (
    BIASED_RUNNING_VAR,
    INFERENCE,
    Activation,
    Norm,
    activation_options,
    as_index,
    as_real,
)


class GroupOptions(TypedDict, total=False):
    channel_axis: int
    eps: float
    out: Array | None
    activation: Activation
    negative_slope: float


class TrackingOptions(GroupOptions, total=False):
    running_mean: Array | None
    running_var: Array | None
    training: bool
    momentum: float
    unbiased: bool


class ChannelCall(Call):
    def __init__(
        self, norm: Norm, x: ArrayLike, channel_axis: int, eps: float, groups: int = 0
    ) -> None:
        super().__init__(norm, x, eps)
        axis = self.axis_index("channel_axis", channel_axis)
        samples, channels = self.x.shape[0], self.x.shape[axis]
        self.axes, self.groups = 1 << axis, as_index("groups", groups)
        self.parameter_shape = (channels,)
        # Clamped, so that the library gets to refuse a wrong number of groups.
        per_sample = min(max(groups, 0), channels or groups) if norm == Norm.GROUP else channels
        self.statistic_shape = (channels,) if norm == Norm.BATCH else (samples, per_sample)

    def activate(self, activation: Activation, negative_slope: float) -> None:
        slope = as_real("negative_slope", negative_slope)
        self.activation, self.negative_slope = activation_options(activation, slope)

    def use_running(self, mean: ArrayLike | None, var: ArrayLike | None, training: bool) -> None:
        if not training:
            self.flags |= INFERENCE
            self.read(running_mean=mean, running_var=var)

    def track(
        self, mean: Array | None, var: Array | None, training: bool, momentum: float, unbiased: bool
    ) -> None:
        self.use_running(mean, var, training)
        self.momentum = as_real("momentum", momentum)
        self.flags |= 0 if unbiased else BIASED_RUNNING_VAR
        for name, running in (("running_mean", mean), ("running_var", var)):
            if training and running is not None:
                self.write(name, name, running)


@overload
def group_norm(
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: Literal[False] = ...,
    **options: Unpack[GroupOptions],
) -> Array: ...
@overload
def group_norm(
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: Literal[True],
    **options: Unpack[GroupOptions],
) -> tuple[Array, Array, Array]: ...
def group_norm(
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
    out: Array | None = None,
    return_stats: bool = False,
    activation: Activation = None,
    negative_slope: float = 0.01,
) -> Any:
    """Normalizes each sample over each of `groups` runs of neighbouring channels.

    weight and bias have an element for each channel. With `return_stats` the result is
    (y, mean, rstd), where the statistics have the shape (samples, groups).
    """
    call = ChannelCall(Norm.GROUP, x, channel_axis, eps, groups)
    call.read(weight=weight, bias=bias)
    call.activate(activation, negative_slope)
    return call.forward(out, return_stats)


def group_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None = None,
    *,
    mean: ArrayLike | None = None,
    rstd: ArrayLike | None = None,
    channel_axis: int = 1,
    eps: float = 1e-5,
    out: Array | None = None,
    dweight: Array | None = None,
    dbias: Array | None = None,
    accumulate: bool = False,
    bias: ArrayLike | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
) -> tuple[Array, Array, Array]:
    """Returns (dx, dweight, dbias) for `group_norm`, with or without its statistics."""
    call = ChannelCall(Norm.GROUP, x, channel_axis, eps, groups)
    call.read(weight=weight, bias=bias, mean=mean, rstd=rstd)
    call.activate(activation, negative_slope)
    return cast(
        tuple[Array, Array, Array], call.backward(dy, out, accumulate, dweight=dweight, dbias=dbias)
    )


@overload
def instance_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: Literal[False] = ...,
    **options: Unpack[TrackingOptions],
) -> Array: ...
@overload
def instance_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: Literal[True],
    **options: Unpack[TrackingOptions],
) -> tuple[Array, Array, Array]: ...
def instance_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    training: bool = True,
    momentum: float = 0.1,
    unbiased: bool = True,
    channel_axis: int = 1,
    eps: float = 1e-5,
    out: Array | None = None,
    return_stats: bool = False,
    activation: Activation = None,
    negative_slope: float = 0.01,
) -> Any:
    """Normalizes each channel of each sample.

    Running statistics work as in `batch_norm`, and track the average over the samples. With
    `return_stats` the result is (y, mean, rstd), where the statistics have the shape
    (samples, channels).
    """
    call = ChannelCall(Norm.INSTANCE, x, channel_axis, eps)
    call.read(weight=weight, bias=bias)
    call.activate(activation, negative_slope)
    call.track(running_mean, running_var, training, momentum, unbiased)
    return call.forward(out, return_stats)


def instance_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    mean: ArrayLike | None = None,
    rstd: ArrayLike | None = None,
    running_mean: ArrayLike | None = None,
    running_var: ArrayLike | None = None,
    training: bool = True,
    channel_axis: int = 1,
    eps: float = 1e-5,
    out: Array | None = None,
    dweight: Array | None = None,
    dbias: Array | None = None,
    accumulate: bool = False,
    bias: ArrayLike | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
) -> tuple[Array, Array, Array]:
    """Returns (dx, dweight, dbias) for `instance_norm`.

    mean and rstd are optional in training. The running statistics are used only outside it.
    """
    call = ChannelCall(Norm.INSTANCE, x, channel_axis, eps)
    call.read(weight=weight, bias=bias, mean=mean, rstd=rstd)
    call.activate(activation, negative_slope)
    call.use_running(running_mean, running_var, training)
    return cast(
        tuple[Array, Array, Array], call.backward(dy, out, accumulate, dweight=dweight, dbias=dbias)
    )


@overload
def batch_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: Literal[False] = ...,
    **options: Unpack[TrackingOptions],
) -> Array: ...
@overload
def batch_norm(
    x: ArrayLike,
    weight: ArrayLike | None = ...,
    bias: ArrayLike | None = ...,
    *,
    return_stats: Literal[True],
    **options: Unpack[TrackingOptions],
) -> tuple[Array, Array, Array]: ...
def batch_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    training: bool = True,
    momentum: float = 0.1,
    unbiased: bool = True,
    channel_axis: int = 1,
    eps: float = 1e-5,
    out: Array | None = None,
    return_stats: bool = False,
    activation: Activation = None,
    negative_slope: float = 0.01,
) -> Any:
    """Normalizes each channel over all samples.

    In training, the running statistics that are given become
    (1 - momentum) * running + momentum * batch, in place. The variance that they track is unbiased,
    as in PyTorch; for ONNX, pass `unbiased=False` and one minus its momentum. With
    `training=False` they are required, and take the place of the batch's statistics.

    With `return_stats`, in training, the result is (y, mean, rstd), with an element for each
    channel.
    """
    call = ChannelCall(Norm.BATCH, x, channel_axis, eps)
    call.read(weight=weight, bias=bias)
    call.activate(activation, negative_slope)
    call.track(running_mean, running_var, training, momentum, unbiased)
    return call.forward(out, return_stats)


def batch_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    mean: ArrayLike | None = None,
    rstd: ArrayLike | None = None,
    running_mean: ArrayLike | None = None,
    running_var: ArrayLike | None = None,
    training: bool = True,
    channel_axis: int = 1,
    eps: float = 1e-5,
    out: Array | None = None,
    dweight: Array | None = None,
    dbias: Array | None = None,
    accumulate: bool = False,
    bias: ArrayLike | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
) -> tuple[Array, Array, Array]:
    """Returns (dx, dweight, dbias) for `batch_norm`.

    mean and rstd are optional in training. The running statistics are used only outside it.
    """
    call = ChannelCall(Norm.BATCH, x, channel_axis, eps)
    call.read(weight=weight, bias=bias, mean=mean, rstd=rstd)
    call.activate(activation, negative_slope)
    call.use_running(running_mean, running_var, training)
    return cast(
        tuple[Array, Array, Array], call.backward(dy, out, accumulate, dweight=dweight, dbias=dbias)
    )
