"""Which frames are valid after an operation that changes the length of the time axis.

A frame is valid if the sample alone, without padding, would have it. Each rule below takes an
operation's arguments, and gives the `Span` of its input that each frame of its result needs.
The rules cannot be worked out from the two lengths: a stride of 5 turns 32000 frames into 6399
with a kernel of 6 or of 10, but 16003 into 3200 with the first and 3199 with the second.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Axis(NamedTuple):
    #: Counted from the end, so that it also picks from an argument with a value for each axis.
    dim: int
    #: The input's length.
    length: int
    #: The numbers of the result's frames.
    frames: Tensor

    def pick(self, values: Any) -> Any:
        if isinstance(values, str):  # only "valid" changes the length
            return 0
        is_shared = not isinstance(values, Sequence)
        return values if is_shared else values[0 if len(values) == 1 else self.dim]


class Span(NamedTuple):
    """A sample has a frame of the result if it has begun by `first`, and lasts until `last`."""

    first: Tensor
    last: Tensor


def reach(axis: Axis, size: Any, padding: Any, dilation: Any) -> int:
    return int(axis.pick(dilation) * (axis.pick(size) - 1) - 2 * axis.pick(padding))


def window(axis: Axis, size: Any, stride: Any, padding: Any, dilation: Any) -> Span:
    first = axis.frames * int(axis.pick(stride))
    return Span(first, first + reach(axis, size, padding, dilation))


def convolution(
    axis: Axis, input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1,
    padding: Any = 0, dilation: Any = 1, groups: int = 1,
) -> Span:  # fmt: skip
    return window(axis, weight.shape, stride, padding, dilation)


def transposed_convolution(
    axis: Axis, input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1,
    padding: Any = 0, output_padding: Any = 0, groups: int = 1, dilation: Any = 1,
) -> Span:  # fmt: skip
    added = reach(axis, weight.shape, padding, dilation) + int(axis.pick(output_padding))
    step = int(axis.pick(stride))
    return Span(axis.frames // step, -((added - axis.frames) // step))


def max_pool(
    axis: Axis, input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0,
    dilation: Any = 1, ceil_mode: bool = False, return_indices: bool = False,
) -> Span:  # fmt: skip
    step: int = axis.pick(stride or kernel_size)
    first, last = window(axis, kernel_size, step, padding, dilation)
    if ceil_mode:  # a window may then hang over the end, but must start before it
        last = torch.maximum(last - (step - 1), first - axis.pick(padding))
    return Span(first, last)


def average_pool(
    axis: Axis, input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0,
    ceil_mode: bool = False, *others: Any, **named: Any,
) -> Span:  # fmt: skip
    return max_pool(axis, input, kernel_size, stride, padding, 1, ceil_mode)


def pad(axis: Axis, input: Tensor, pad: Sequence[int], *others: Any, **named: Any) -> Span:
    return Span(axis.frames, axis.frames - sum(pad[-2 * axis.dim - 2 : -2 * axis.dim]))


def in_proportion(axis: Axis) -> Span:
    """A frame is valid if it starts in a valid one, which rounds the lengths up."""
    source = axis.frames * axis.length // len(axis.frames)
    return Span(source, source)


def interpolation(
    axis: Axis, input: Tensor, size: Any = None, scale_factor: Any = None, *others: Any,
    **named: Any,
) -> Span:  # fmt: skip
    if scale_factor is None:
        return in_proportion(axis)
    lengths = torch.arange(1, axis.length + 1, dtype=torch.float64, device=axis.frames.device)
    sizes = (lengths * axis.pick(scale_factor)).long()
    return Span(in_proportion(axis).first, torch.searchsorted(sizes, axis.frames, right=True))


FOR_EACH_RANK: dict[str, Callable[..., Span]] = {
    "conv{}d": convolution,
    "conv_transpose{}d": transposed_convolution,
    "max_pool{}d": max_pool,
    "max_pool{}d_with_indices": max_pool,
    "avg_pool{}d": average_pool,
}
RULES: dict[Any, Callable[..., Span]] = {F.pad: pad, F.interpolate: interpolation}
RULES |= {
    getattr(F, name.format(rank)): rule
    for rank in (1, 2, 3)
    for name, rule in FOR_EACH_RANK.items()
}


def mask_after(mask: Tensor, length: int, dim: int, rule: Callable[[Axis], Span]) -> Tensor:
    """Takes and gives a mask of (batch, time), on the CPU."""
    axis = Axis(dim, mask.shape[1], torch.arange(length, device="cpu"))
    first, last = (frames.clamp(0, axis.length - 1) for frames in rule(axis))
    has_begun = mask.cummax(1).values
    # An operation that pads by itself can put `last` before `first`.
    return has_begun[:, first] & (mask | ~has_begun)[:, last]
