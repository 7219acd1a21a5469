"""apex's arguments as calls of ours. Its statistics are flat, and its outputs contiguous."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._call import LAYER
from .._route import serve

Shape = int | Sequence[int]


def as_size(shape: Shape) -> torch.Size:
    return torch.Size(shape if isinstance(shape, tuple | list) else [shape])  # type: ignore[list-item]


def rounding(dtype: torch.dtype) -> torch.dtype | None:
    """apex rounds the normalized value to the output's type before it applies the weight."""
    return dtype if dtype.itemsize == 2 else None


def output_dtype(x: Tensor, weight: Tensor | None, mixed: bool) -> torch.dtype:
    return weight.dtype if mixed and weight is not None else x.dtype


def settings_of(
    norm: int, shape: Shape, eps: float, dtype: torch.dtype, memory_efficient: bool
) -> tuple[Any, ...]:
    """The fields of Settings up to `contiguous`."""
    shape = shape if isinstance(shape, tuple) else as_size(shape)
    return norm, False, eps, shape, 0, True, None, 0, dtype, rounding(dtype), memory_efficient, True


def normalize(
    norm: int,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Shape,
    eps: float,
    memory_efficient: bool,
    mixed: bool = False,
) -> Tensor:
    dtype = output_dtype(x, weight, mixed)
    return serve(settings_of(norm, shape, eps, dtype, memory_efficient), (x, weight, bias))[0]


def with_statistics(
    norm: int,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Shape,
    eps: float,
    memory_efficient: bool = False,
    mixed: bool = False,
) -> list[Tensor]:
    """Returns [y, mean, rstd], or [y, rstd] for RMSNorm. Autograd follows only y."""
    dtype = output_dtype(x, weight, mixed)
    settings, return_statistics = settings_of(norm, shape, eps, dtype, memory_efficient), True
    y, _, mean, rstd = serve((*settings, return_statistics), (x, weight, bias))
    return [y, mean.detach(), rstd.detach()] if norm == LAYER else [y, rstd.detach()]
