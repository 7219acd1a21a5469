"""`memory_efficient`: finding the normalized value again from the output, where that is safe."""

import math

import torch
from torch import Tensor

from ._call import Operands, Settings, axes_of
from ._formula import affine_steps

#: The output's rounding error returns multiplied by |bias / weight|. Up to this ratio, the
#: gradients' errors stay within a few times those from the input.
LARGEST_RATIO = 4


@torch.no_grad()
def can_recover(how: Settings, given: Operands, dtype: torch.dtype) -> bool:
    """`dtype` is the output's. Of x, only the shape counts."""
    x = given.x
    if torch.compiler.is_compiling() or x.is_meta:
        return False
    if x.is_cuda and torch.cuda.is_current_stream_capturing():  # a replay may have other weights
        return False
    wide = x.new_ones((), dtype=torch.promote_types(dtype, torch.float32))
    factor, addend = wide, 0 * wide
    for times, plus in affine_steps(how, given._replace(x=wide.expand(x.shape))):
        if times is not None:
            factor, addend = factor * times.abs(), addend * times.abs()
        if plus is not None:
            addend = addend + plus.abs()
    # No normalized value is larger than the root of their number.
    largest = math.sqrt(math.prod(x.shape[axis] for axis in axes_of(how, x))) + LARGEST_RATIO
    limits = torch.finfo(dtype)
    lowest = (addend / LARGEST_RATIO).clamp(min=limits.tiny)
    return bool(((lowest <= factor) & (factor <= limits.max / largest)).all())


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
