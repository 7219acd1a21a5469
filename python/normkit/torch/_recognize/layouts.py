"""Gives a rewritten norm's result the strides that the original's has."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .._layout import CHANNELS_LAST, Strides, packed
from .graph import Facts

Order = tuple[int, ...]


def is_packed(tensor: Facts, order: Sequence[int] | None = None) -> bool:
    """Whether it has no gaps, with its axes in that order from outer to inner."""
    covered = 1
    for axis in reversed(order or range(len(tensor.shape))):
        if tensor.shape[axis] != 1 and tensor.strides[axis] != covered:
            return False
        covered *= tensor.shape[axis]
    return True


def is_dense_image(tensor: Facts) -> bool:
    """Whether it is exactly contiguous or channels-last, which a channel norm's result then is."""
    layout = CHANNELS_LAST.get(len(tensor.shape))
    is_last = layout is not None and tensor.strides == packed(tensor.shape, layout)
    return is_last or tensor.strides == packed(tensor.shape)


def order_of(tensor: Facts) -> Order:
    """Its axes from outer to inner."""
    axes = range(len(tensor.shape))
    if is_packed(tensor):
        return tuple(axes)
    # An axis of size 1 fits anywhere. In front, it parts no two others.
    return tuple(sorted(axes, key=lambda axis: (tensor.shape[axis] != 1, -tensor.strides[axis])))


def inverse_of(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


class Arrangement(NamedTuple):
    """How to present x to a LayerNorm or RMSNorm whose result is contiguous."""

    order: Order
    over_channels: bool


def arrange(result: Facts, axes: tuple[int, ...]) -> Arrangement:
    """Where possible, in such a way that the result needs no copy."""
    order = order_of(result)
    others = [axis for axis in order if axis not in axes]
    rows, channels = (*others, *axes), (*others[:1], *axes, *others[1:])
    if len(axes) == 1 and not is_packed(result, rows) and is_packed(result, channels):
        return Arrangement(channels, True)
    return Arrangement(rows, False)


def strides_after(shape: Sequence[int], order: Order) -> Strides:
    """Those of a result that was contiguous in that order."""
    strides = packed([shape[axis] for axis in order])
    return tuple(strides[place] for place in inverse_of(order))


def laid_out(y: Tensor, order: Order, inverse: Order, strides: Strides | None) -> Tensor:
    """`strides` is None where sizes vary. It matters only for axes of size 1."""
    y = y.permute(order).contiguous().permute(inverse)
    return y if strides is None or y.stride() == strides else y.as_strided(y.shape, strides)
