"""The ten functions of apex's extension of this name.

Forward returns [y, mean, invvar], or [y, invvar] for RMSNorm. `invvar` is 1 / sqrt(variance + eps);
the statistics are flat, and float32 unless the data is float64. With `memory_efficient`, backward
takes y in place of x, and ignores `mean`. Autograd sees none of these calls.
"""

from torch import Tensor

from ..._options import Norm
from . import _passes
from ._passes import Layer, Shape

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


def forward(x: Tensor, shape: Shape, eps: float) -> list[Tensor]:
    return _passes.forward(Layer(Norm.LAYER, shape, eps), x, x.dtype)


def forward_affine(
    x: Tensor, shape: Shape, gamma: Tensor, beta: Tensor, eps: float
) -> list[Tensor]:
    return _passes.forward(Layer(Norm.LAYER, shape, eps, gamma, beta), x, x.dtype)


def forward_affine_mixed_dtypes(
    x: Tensor, shape: Shape, gamma: Tensor, beta: Tensor, eps: float
) -> list[Tensor]:
    """y has gamma's type."""
    return _passes.forward(Layer(Norm.LAYER, shape, eps, gamma, beta), x, gamma.dtype)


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
    layer = Layer(Norm.LAYER, shape, eps)
    return _passes.backward(layer, dy, x_or_y, mean, invvar, memory_efficient)[0]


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
    layer = Layer(Norm.LAYER, shape, eps, gamma, beta)
    return _passes.backward(layer, dy, x_or_y, mean, invvar, memory_efficient)


def rms_forward(x: Tensor, shape: Shape, eps: float) -> list[Tensor]:
    return _passes.forward(Layer(Norm.RMS, shape, eps), x, x.dtype)


def rms_forward_affine(x: Tensor, shape: Shape, gamma: Tensor, eps: float) -> list[Tensor]:
    return _passes.forward(Layer(Norm.RMS, shape, eps, gamma), x, x.dtype)


def rms_forward_affine_mixed_dtypes(
    x: Tensor, shape: Shape, gamma: Tensor, eps: float
) -> list[Tensor]:
    """y has gamma's type."""
    return _passes.forward(Layer(Norm.RMS, shape, eps, gamma), x, gamma.dtype)


def rms_backward(
    dy: Tensor,
    invvar: Tensor,
    x_or_y: Tensor,
    shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    """Returns dx."""
    layer = Layer(Norm.RMS, shape, eps)
    return _passes.backward(layer, dy, x_or_y, None, invvar, memory_efficient)[0]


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
    layer = Layer(Norm.RMS, shape, eps, gamma)
    return _passes.backward(layer, dy, x_or_y, None, invvar, memory_efficient)
