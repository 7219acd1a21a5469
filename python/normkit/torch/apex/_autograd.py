"""apex's autograd Functions, as names for our one. As there, they ignore autocast."""

from typing import Any

from torch import Tensor

from .._call import LAYER, RMS
from .._stand_in import Function
from ._layer import Shape, normalize


class FusedLayerNormFunction(Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return normalize(LAYER, input, None, None, normalized_shape, eps, memory_efficient)


class FusedLayerNormAffineFunction(Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return normalize(LAYER, input, weight, bias, normalized_shape, eps, memory_efficient)


class FusedLayerNormAffineMixedDtypesFunction(FusedLayerNormAffineFunction):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return normalize(LAYER, input, weight, bias, normalized_shape, eps, memory_efficient, True)


class FusedRMSNormFunction(Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return normalize(RMS, input, None, None, normalized_shape, eps, memory_efficient)


class FusedRMSNormAffineFunction(Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return normalize(RMS, input, weight, None, normalized_shape, eps, memory_efficient)


class FusedRMSNormAffineMixedDtypesFunction(FusedRMSNormAffineFunction):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return normalize(RMS, input, weight, None, normalized_shape, eps, memory_efficient, True)


class FastLayerNormFN(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gamma: Tensor,
        beta: Tensor,
        epsilon: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return normalize(LAYER, x, gamma, beta, gamma.shape, epsilon, memory_efficient, True)
