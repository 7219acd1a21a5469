"""The ten functions of apex's extension of this name.

Forward returns [y, mean, invvar], or [y, invvar] for RMSNorm. `invvar` is 1 / sqrt(variance + eps);
the statistics are flat, and float32 unless the data is float64. With `memory_efficient`, backward
takes y in place of x and ignores `mean`, and refuses weights that have erased x from y. Autograd
sees none of these calls.
"""

import torch
from torch import Tensor

from .._call import LAYER, RMS
from ._backward import backward as _backward
from ._layer import Shape, with_statistics

__all__ = [
    "backward",
    "backward_affine",
    "forward",
    "forward_affine",
    "forward_affine_mixed_dtypes",
    "rms_backward",
    "rms_backward_affine",
    "rms_forward",
    "rms_forward_affine",
    "rms_forward_affine_mixed_dtypes",
]

_forward = torch.no_grad()(with_statistics)


def forward(x: Tensor, shape: Shape, eps: float) -> list[Tensor]:
    return _forward(LAYER, x, None, None, shape, eps)


def forward_affine(
    x: Tensor, shape: Shape, gamma: Tensor, beta: Tensor, eps: float
) -> list[Tensor]:
    return _forward(LAYER, x, gamma, beta, shape, eps)


def forward_affine_mixed_dtypes(
    x: Tensor, shape: Shape, gamma: Tensor, beta: Tensor, eps: float
) -> list[Tensor]:
    """y has gamma's type."""
    return _forward(LAYER, x, gamma, beta, shape, eps, mixed=True)


def backward(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    x_or_y: Tensor,
    shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    """Returns dx."""
    return _backward(LAYER, dy, mean, invvar, x_or_y, shape, None, None, eps, memory_efficient)[0]


def backward_affine(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    x_or_y: Tensor,
    shape: Shape,
    gamma: Tensor,
    beta: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    """Returns [dx, dgamma, dbeta]."""
    return _backward(LAYER, dy, mean, invvar, x_or_y, shape, gamma, beta, eps, memory_efficient)


def rms_forward(x: Tensor, shape: Shape, eps: float) -> list[Tensor]:
    return _forward(RMS, x, None, None, shape, eps)


def rms_forward_affine(x: Tensor, shape: Shape, gamma: Tensor, eps: float) -> list[Tensor]:
    return _forward(RMS, x, gamma, None, shape, eps)


def rms_forward_affine_mixed_dtypes(
    x: Tensor, shape: Shape, gamma: Tensor, eps: float
) -> list[Tensor]:
    """y has gamma's type."""
    return _forward(RMS, x, gamma, None, shape, eps, mixed=True)


def rms_backward(
    dy: Tensor,
    invvar: Tensor,
    x_or_y: Tensor,
    shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    """Returns dx."""
    return _backward(RMS, dy, None, invvar, x_or_y, shape, None, None, eps, memory_efficient)[0]


def rms_backward_affine(
    dy: Tensor,
    invvar: Tensor,
    x_or_y: Tensor,
    shape: Shape,
    gamma: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    """Returns [dx, dgamma]."""
    return _backward(RMS, dy, None, invvar, x_or_y, shape, gamma, None, eps, memory_efficient)
