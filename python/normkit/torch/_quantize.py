"""A quantized output in PyTorch's operations. src/math/quantize.h has the rules."""

import torch
from torch import Tensor

from .._options import quantized_type, shape_of_scales
from ._call import Settings, axes_of


def quantize(how: Settings, y: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    assert how.quantize
    dtype = getattr(torch, quantized_type(how.quantize))
    limits = torch.iinfo(dtype) if dtype == torch.int8 else torch.finfo(dtype)
    shape = shape_of_scales(y.shape, axes_of(how, y), how.block_size)
    if y.numel() == 0:
        return y.to(dtype), y.new_empty(shape, dtype=torch.float32)
    rows = y.movedim(1, -1) if how.over_channels else y
    size = how.block_size or rows.shape[rows.dim() - len(how.shape) :].numel()
    blocks = rows.float().reshape(-1, size)
    least = torch.finfo(torch.float32).tiny
    if scales is None:
        largest = blocks.abs().amax(1)
        scales = (largest / limits.max).clamp(min=least).where(largest != 0, 0).view(shape)
    divisors = scales.float().reshape(-1, 1)
    multipliers = (1 / divisors).clamp(-1 / least, 1 / least).where(divisors != 0, 0)
    values = (blocks * multipliers).clamp(limits.min, limits.max)
    codes = (
        (values.nan_to_num(0).round() if dtype == torch.int8 else values).to(dtype).view(rows.shape)
    )
    return codes.movedim(-1, 1) if how.over_channels else codes, scales
