"""`memory_efficient`: finding the normalized value again from the output, where that is safe."""

import math

import torch
from torch import Tensor

from ._call import Operands, Settings, axes_of
from ._formula import affine_steps

#: The output's rounding error returns multiplied by |bias / weight|. Up to this ratio, the
#: gradients' errors stay within a few times those from the input.
LARGEST_RATIO = 4
#: rstd is too coarse to tell a smaller mean square of the normalized values from zero.
LEAST_MEAN_SQUARE = 1e-4


@torch.no_grad()
def least_size(how: Settings, given: Operands, dtype: torch.dtype, ratio: float) -> float:
    """How large normalized values must be to be found again in an output of this type.

    What is added to them may be `ratio` times as large as they become. They are at most 1 on
    average, so more than that, or NaN, means never. Of x, only the shape counts.
    """
    x = given.x
    if torch.compiler.is_compiling() or x.is_meta:
        return math.inf
    if x.is_cuda and torch.cuda.is_current_stream_capturing():  # a replay may have other weights
        return math.inf
    wide = x.new_ones((), dtype=torch.promote_types(dtype, torch.float32))
    factor, addend = wide, 0 * wide
    for times, plus in affine_steps(how, given._replace(x=wide.expand(x.shape))):
        if times is not None:
            factor, addend = factor * times.abs(), addend * times.abs()
        if plus is not None:
            addend = addend + plus.abs()
    # No normalized value is larger than the root of their number.
    largest = math.sqrt(math.prod(x.shape[axis] for axis in axes_of(how, x))) + ratio
    limits = torch.finfo(dtype)
    sizes = (addend / ratio).clamp(min=limits.tiny) / factor
    sizes = sizes.where(factor <= limits.max / largest, math.inf)
    return float(sizes.max()) if sizes.numel() else 0.0


@torch.no_grad()
def reaches_size(size: float, eps: float, rstd: Tensor) -> bool:
    """Whether the normalized values are about that large. A variance below eps shrinks them."""
    mean_square = 1 - eps * float(rstd.square().mean())
    return mean_square >= max(size**2 / 2, LEAST_MEAN_SQUARE)


def recover_input(how: Settings, given: Operands, rstd: Tensor) -> Tensor:
    """Takes the output as x. The result differs from the input by its mean, which is of no use."""
    y = given.x.to(rstd.dtype)
    for factor, addend in reversed(affine_steps(how, given._replace(x=y))):
        y = y if addend is None else y - addend
        y = y if factor is None else y / factor
    return y / by_row(how, y, rstd)


def by_row(how: Settings, x: Tensor, statistic: Tensor) -> Tensor:
    """Shapes a flat statistic so that it broadcasts against x."""
    axes = axes_of(how, x)
    return statistic.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])
