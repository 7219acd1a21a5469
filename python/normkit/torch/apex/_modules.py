"""apex's modules. As there, they are no subclasses of PyTorch's norms."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .._call import LAYER, RMS
from .._private import weight_and_bias
from ._functions import autocast
from ._layer import Shape, as_size


class FusedNorm(nn.Module):
    _parameter_names: tuple[str, ...]
    _mixed = False

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__()
        self.normalized_shape = shape = as_size(normalized_shape)
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.memory_efficient = memory_efficient
        for name in self._parameter_names:
            parameter = nn.Parameter(torch.empty(shape)) if elementwise_affine else None
            self.register_parameter(name, parameter)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            for name in self._parameter_names:
                nn.init.constant_(getattr(self, name), 1 if name == "weight" else 0)

    def extra_repr(self) -> str:
        affine = self.elementwise_affine
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={affine}"


class FusedLayerNorm(FusedNorm):
    """LayerNorm. With `memory_efficient`, backward works from the output if the weights allow."""

    _parameter_names = ("weight", "bias")
    weight: Tensor
    bias: Tensor

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return torch.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
        options = self.normalized_shape, self.eps, self.memory_efficient, self._mixed
        return autocast(LAYER, input, *weight_and_bias(self), *options)


class FusedRMSNorm(FusedNorm):
    """RMSNorm, with the arguments of `FusedLayerNorm`."""

    _parameter_names = ("weight",)
    weight: Tensor

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return torch.rms_norm(input, self.normalized_shape, self.weight, self.eps)
        options = self.normalized_shape, self.eps, self.memory_efficient, self._mixed
        return autocast(RMS, input, self.weight, None, *options)


class MixedFusedNorm(FusedNorm):
    _mixed = True

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        **kwargs: Any,
    ) -> None:
        if "elementwise_affine" in kwargs:
            complaint = (
                f"{type(self).__name__} always has a weight, and takes no elementwise_affine"
            )
            warnings.warn(complaint, stacklevel=2)
            if not kwargs["elementwise_affine"]:
                raise RuntimeError(complaint)
        super().__init__(normalized_shape, eps, True, memory_efficient)


class MixedFusedLayerNorm(MixedFusedNorm, FusedLayerNorm):
    """A `FusedLayerNorm` whose output has the weight's type."""


class MixedFusedRMSNorm(MixedFusedNorm, FusedRMSNorm):
    """A `FusedRMSNorm` whose output has the weight's type."""


class FastLayerNorm(nn.Module):
    """LayerNorm over a last dimension of any size. Its output has the weight's type."""

    def __init__(self, hidden_size: int, eps: float = 1e-5, memory_efficient: bool = False) -> None:
        super().__init__()
        self.epsilon = eps
        self.memory_efficient = memory_efficient
        self.weight = nn.Parameter(torch.empty(hidden_size))
        self.bias = nn.Parameter(torch.empty(hidden_size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        options = weight.shape, self.epsilon, self.memory_efficient, True
        return autocast(LAYER, x, weight, bias, *options)
