"""GroupNorm, InstanceNorm and BatchNorm. Samples lie along axis 0.

Each can add a `shortcut` of x's shape to its result, and then apply an `activation`: "relu",
"leaky_relu", "silu", "gelu" or "sigmoid". Backward then needs the same, and forward's `bias` or
`bias=None`, and the statistics are float64. The shortcut's gradient comes last in its result.

Each leaves padding out of its statistics and gradients, and gives 0 there. `mask` is boolean,
broadcasts to x, and is True for valid values. Or `lengths` counts each sample's along
`length_axis`, by default the last that is not the channels'. Or x is a masked array, and then so is
the result.
"""

from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np

from ._arrays import Array, Input, Output, as_input
from ._backward import UNSTATED, Unstated, backward, wanted_gradients
from ._call import Call
from ._options import (
    BIASED_RUNNING_VAR,
    INFERENCE,
    Activation,
    Norm,
    as_index,
    as_real,
)


class ChannelOptions(TypedDict, total=False):
    channel_axis: int
    eps: float
    out: Output | None
    activation: Activation
    negative_slope: float
    shortcut: Input | None
    mask: Input | None
    lengths: Input | None
    length_axis: int | None


class GroupOptions(ChannelOptions, total=False):
    scale: Input | None
    shift: Input | None


class TrackingOptions(ChannelOptions, total=False):
    running_mean: Output | None
    running_var: Output | None
    training: bool
    momentum: float
    unbiased: bool


class ChannelCall(Call):
    def __init__(
        self, norm: Norm, x: Input, channel_axis: int, eps: float, groups: int = 0
    ) -> None:
        super().__init__(norm, x, eps)
        axis = self.axis_index("channel_axis", channel_axis)
        samples, channels = self.x.shape[0], self.x.shape[axis]
        self.axes, self.groups = 1 << axis, as_index("groups", groups)
        self.settings["channel_axis"] = axis
        self.parameter_shape = (channels,)
        # Clamped, so that the library gets to refuse a wrong number of groups.
        per_sample = min(max(groups, 0), channels or groups) if norm == Norm.GROUP else channels
        self.statistic_shape = (channels,) if norm == Norm.BATCH else (samples, per_sample)

    def finish(self, shortcut: Input | None, activation: Activation, negative_slope: float) -> None:
        if shortcut is not None:
            self.read_data("shortcut", shortcut)
        self.activate(activation, negative_slope)

    def use_padding(self, mask: Input | None, lengths: Input | None, axis: int | None) -> None:
        self.use_mask(mask)
        if lengths is None:
            return
        if self.masked is not None and self.masked.any():
            raise ValueError("lengths is given, but x has masked values, which take their place")
        array = as_input("lengths", lengths)
        if array.dtype.kind not in "iu" and array.size:
            raise TypeError(f"lengths has dtype {array.dtype}, but must hold integers")
        self.read_exactly("lengths", array.astype(np.int64))
        if axis is not None and self.axis_index("length_axis", axis) == 0:
            raise ValueError("length_axis is 0, which holds the samples")
        self.length_axis = 0 if axis is None else self.axis_index("length_axis", axis)

    def use_running(self, mean: Input | None, var: Input | None, training: bool) -> None:
        if not training:
            self.flags |= INFERENCE
            self.read(running_mean=mean, running_var=var)
        elif mean is not None or var is not None:
            raise ValueError(
                f"{'running_var' if mean is None else 'running_mean'} is given, but training is "
                "True: pass training=False if forward did, or else leave the running statistics out"
            )

    def track(
        self,
        mean: Output | None,
        var: Output | None,
        training: bool,
        momentum: float,
        unbiased: bool,
    ) -> None:
        if not training:
            self.use_running(mean, var, training)
        self.momentum = as_real("momentum", momentum)
        self.flags |= 0 if unbiased else BIASED_RUNNING_VAR
        for name, running in (("running_mean", mean), ("running_var", var)):
            if training and running is not None:
                self.write(name, name, running)


@overload
def group_norm(
    x: Input,
    groups: int,
    weight: Input | None = ...,
    bias: Input | None = ...,
    *,
    return_stats: Literal[False] = ...,
    **options: Unpack[GroupOptions],
) -> Array: ...
@overload
def group_norm(
    x: Input,
    groups: int,
    weight: Input | None = ...,
    bias: Input | None = ...,
    *,
    return_stats: Literal[True],
    **options: Unpack[GroupOptions],
) -> tuple[Array, Array, Array]: ...
def group_norm(
    x: Input,
    groups: int,
    weight: Input | None = None,
    bias: Input | None = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
    out: Output | None = None,
    return_stats: bool = False,
    activation: Activation = None,
    negative_slope: float = 0.01,
    shortcut: Input | None = None,
    mask: Input | None = None,
    lengths: Input | None = None,
    length_axis: int | None = None,
    scale: Input | None = None,
    shift: Input | None = None,
) -> Any:
    """Normalizes each sample over each of `groups` runs of neighbouring channels.

    weight and bias have an element for each channel. With `return_stats` the result is
    (y, mean, rstd), where the statistics have the shape (samples, groups).

    scale and shift are (samples, channels), and make the result y * (1 + scale) + shift, before any
    shortcut or activation.
    """
    call = ChannelCall(Norm.GROUP, x, channel_axis, eps, groups)
    call.read(weight=weight, bias=bias, scale=scale, shift=shift)
    call.finish(shortcut, activation, negative_slope)
    call.use_padding(mask, lengths, length_axis)
    return call.forward(out, return_stats)


def group_norm_backward(
    dy: Input,
    x: Input,
    groups: int,
    weight: Input | None = None,
    *,
    mean: Input | None = None,
    rstd: Input | None = None,
    channel_axis: int = 1,
    eps: float = 1e-5,
    out: Output | None = None,
    dweight: Output | None = None,
    dbias: Output | None = None,
    accumulate: bool = False,
    bias: Input | Unstated | None = UNSTATED,
    activation: Activation = None,
    negative_slope: float = 0.01,
    shortcut: Input | None = None,
    mask: Input | None = None,
    lengths: Input | None = None,
    length_axis: int | None = None,
    dshortcut: Output | None = None,
    scale: Input | None = None,
    shift: Input | Unstated | None = UNSTATED,
    dscale: Output | None = None,
    dshift: Output | None = None,
) -> tuple[Array, ...]:
    """Returns (dx, dweight, dbias) for `group_norm`, with or without its statistics.

    dscale, dshift and dshortcut follow, for those that are given.
    """
    call = ChannelCall(Norm.GROUP, x, channel_axis, eps, groups)
    call.read(weight=weight, mean=mean, rstd=rstd, scale=scale)
    call.finish(shortcut, activation, negative_slope)
    call.use_padding(mask, lengths, length_axis)
    gradients = {"dweight": dweight, "dbias": dbias}
    gradients |= wanted_gradients(
        dscale=(scale, dscale), dshift=(shift, dshift), dshortcut=(shortcut, dshortcut)
    )
    return backward(call, dy, out, accumulate, gradients, bias=bias, shift=shift)


@overload
def instance_norm(
    x: Input,
    weight: Input | None = ...,
    bias: Input | None = ...,
    *,
    return_stats: Literal[False] = ...,
    **options: Unpack[TrackingOptions],
) -> Array: ...
@overload
def instance_norm(
    x: Input,
    weight: Input | None = ...,
    bias: Input | None = ...,
    *,
    return_stats: Literal[True],
    **options: Unpack[TrackingOptions],
) -> tuple[Array, Array, Array]: ...
def instance_norm(
    x: Input,
    weight: Input | None = None,
    bias: Input | None = None,
    *,
    running_mean: Output | None = None,
    running_var: Output | None = None,
    training: bool = True,
    momentum: float = 0.1,
    unbiased: bool = True,
    channel_axis: int = 1,
    eps: float = 1e-5,
    out: Output | None = None,
    return_stats: bool = False,
    activation: Activation = None,
    negative_slope: float = 0.01,
    shortcut: Input | None = None,
    mask: Input | None = None,
    lengths: Input | None = None,
    length_axis: int | None = None,
) -> Any:
    """Normalizes each channel of each sample.

    Running statistics work as in `batch_norm`, and track the average over the samples. With
    `return_stats` the result is (y, mean, rstd), where the statistics have the shape
    (samples, channels).
    """
    call = ChannelCall(Norm.INSTANCE, x, channel_axis, eps)
    call.read(weight=weight, bias=bias)
    call.finish(shortcut, activation, negative_slope)
    call.use_padding(mask, lengths, length_axis)
    call.track(running_mean, running_var, training, momentum, unbiased)
    return call.forward(out, return_stats)


def instance_norm_backward(
    dy: Input,
    x: Input,
    weight: Input | None = None,
    *,
    mean: Input | None = None,
    rstd: Input | None = None,
    running_mean: Input | None = None,
    running_var: Input | None = None,
    training: bool = True,
    channel_axis: int = 1,
    eps: float = 1e-5,
    out: Output | None = None,
    dweight: Output | None = None,
    dbias: Output | None = None,
    accumulate: bool = False,
    bias: Input | Unstated | None = UNSTATED,
    activation: Activation = None,
    negative_slope: float = 0.01,
    shortcut: Input | None = None,
    mask: Input | None = None,
    lengths: Input | None = None,
    length_axis: int | None = None,
    dshortcut: Output | None = None,
) -> tuple[Array, ...]:
    """Returns (dx, dweight, dbias) for `instance_norm`.

    mean and rstd are optional in training. The running statistics go with `training=False`.
    """
    call = ChannelCall(Norm.INSTANCE, x, channel_axis, eps)
    call.read(weight=weight, mean=mean, rstd=rstd)
    call.finish(shortcut, activation, negative_slope)
    call.use_padding(mask, lengths, length_axis)
    call.use_running(running_mean, running_var, training)
    gradients = {"dweight": dweight, "dbias": dbias}
    gradients |= wanted_gradients(dshortcut=(shortcut, dshortcut))
    return backward(call, dy, out, accumulate, gradients, bias=bias)


@overload
def batch_norm(
    x: Input,
    weight: Input | None = ...,
    bias: Input | None = ...,
    *,
    return_stats: Literal[False] = ...,
    **options: Unpack[TrackingOptions],
) -> Array: ...
@overload
def batch_norm(
    x: Input,
    weight: Input | None = ...,
    bias: Input | None = ...,
    *,
    return_stats: Literal[True],
    **options: Unpack[TrackingOptions],
) -> tuple[Array, Array, Array]: ...
def batch_norm(
    x: Input,
    weight: Input | None = None,
    bias: Input | None = None,
    *,
    running_mean: Output | None = None,
    running_var: Output | None = None,
    training: bool = True,
    momentum: float = 0.1,
    unbiased: bool = True,
    channel_axis: int = 1,
    eps: float = 1e-5,
    out: Output | None = None,
    return_stats: bool = False,
    activation: Activation = None,
    negative_slope: float = 0.01,
    shortcut: Input | None = None,
    mask: Input | None = None,
    lengths: Input | None = None,
    length_axis: int | None = None,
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
    call.finish(shortcut, activation, negative_slope)
    call.use_padding(mask, lengths, length_axis)
    call.track(running_mean, running_var, training, momentum, unbiased)
    return call.forward(out, return_stats)


def batch_norm_backward(
    dy: Input,
    x: Input,
    weight: Input | None = None,
    *,
    mean: Input | None = None,
    rstd: Input | None = None,
    running_mean: Input | None = None,
    running_var: Input | None = None,
    training: bool = True,
    channel_axis: int = 1,
    eps: float = 1e-5,
    out: Output | None = None,
    dweight: Output | None = None,
    dbias: Output | None = None,
    accumulate: bool = False,
    bias: Input | Unstated | None = UNSTATED,
    activation: Activation = None,
    negative_slope: float = 0.01,
    shortcut: Input | None = None,
    mask: Input | None = None,
    lengths: Input | None = None,
    length_axis: int | None = None,
    dshortcut: Output | None = None,
) -> tuple[Array, ...]:
    """Returns (dx, dweight, dbias) for `batch_norm`.

    mean and rstd are optional in training. The running statistics go with `training=False`.
    """
    call = ChannelCall(Norm.BATCH, x, channel_axis, eps)
    call.read(weight=weight, mean=mean, rstd=rstd)
    call.finish(shortcut, activation, negative_slope)
    call.use_padding(mask, lengths, length_axis)
    call.use_running(running_mean, running_var, training)
    gradients = {"dweight": dweight, "dbias": dbias}
    gradients |= wanted_gradients(dshortcut=(shortcut, dshortcut))
    return backward(call, dy, out, accumulate, gradients, bias=bias)
