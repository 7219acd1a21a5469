"""The strides of a call's output."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._call import BATCH, GROUP, LAYER, RMS, Settings

Strides = tuple[int, ...]
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def packed(shape: Sequence[int], layout: torch.memory_format = torch.contiguous_format) -> Strides:
    order = list(range(len(shape)))
    if layout != torch.contiguous_format:
        order.append(order.pop(1))
    strides, covered = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = covered
        covered *= torch.sym_max(shape[axis], 1)
    return tuple(strides)


def layout_of(shape: Sequence[int], strides: Strides) -> torch.memory_format:
    """Channels-last if the strides fall in that order, gaps or not, and otherwise contiguous."""
    if len(shape) not in CHANNELS_LAST or strides[1] != 1 or shape[1] == 1:
        return torch.contiguous_format
    image = [strides[axis] for axis in range(2, len(shape)) if shape[axis] != 1]
    outer = image if shape[0] == 1 else [strides[0], *image]
    in_order = all(outer[place - 1] >= outer[place] for place in range(1, len(outer)))
    return CHANNELS_LAST[len(shape)] if image and in_order else torch.contiguous_format


def own_strides(how: Settings, x: Tensor) -> Strides:
    """Results are channels-last if x is. Of PyTorch's norms, LayerNorm alone ignores that."""
    if how.contiguous or (how.norm == LAYER and not how.over_channels):
        return packed(x.shape)
    layout = layout_of(x.shape, x.stride())
    # An image of one pixel fits both layouts. Convolutions choose by the strides of its axes of
    # size 1, so those are kept.
    if x.dim() in CHANNELS_LAST and x.stride() == packed(x.shape, CHANNELS_LAST[x.dim()]):
        return x.stride()
    return packed(x.shape, layout)


def pytorchs_strides(how: Settings, x: Tensor) -> Strides | None:
    """What PyTorch's output has, in the usual cases. The others take asking PyTorch."""
    contiguous = packed(x.shape)
    if how.norm == LAYER or x.stride() == contiguous:
        return contiguous
    if x.numel() == 0:
        return None
    if x.dim() not in CHANNELS_LAST:
        return None if how.norm == RMS or not x.is_cpu else contiguous
    if x.stride() != packed(x.shape, CHANNELS_LAST[x.dim()]) or x.is_contiguous():
        return None
    if how.norm == GROUP and not x.is_cpu:  # that differs between releases
        return None
    return x.stride() if how.norm in (RMS, GROUP, BATCH) else contiguous
