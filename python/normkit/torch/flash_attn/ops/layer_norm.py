"""`flash_attn.ops.layer_norm`: dropout, a residual and LayerNorm, in one pass."""

from functools import partial
from typing import Any

from torch import Tensor

from ..._stand_in import Function
from .._dropout_add import DropoutAddNorm, parallel_residual, plain, subset
from .._layer import add_and_normalize

__all__ = [
    "DropoutAddLayerNorm",
    "DropoutAddLayerNormFn",
    "DropoutAddLayerNormParallelResidualFn",
    "DropoutAddLayerNormSubsetFn",
    "dropout_add_layer_norm",
    "dropout_add_layer_norm_parallel_residual",
    "dropout_add_layer_norm_subset",
    "layer_norm",
]

dropout_add_layer_norm = partial(plain, False)
dropout_add_layer_norm_parallel_residual = partial(parallel_residual, False)
dropout_add_layer_norm_subset = partial(subset, False)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return add_and_normalize(False, x, weight, bias, epsilon).y


class DropoutAddLayerNorm(DropoutAddNorm):
    """`dropout_add_layer_norm` with parameters of its own. `p` applies in training only."""

    _is_rms = False


def last_flags(
    residual_in_fp32: bool = False,
    prenorm: bool = False,
    is_rms_norm: bool = False,
    return_dmask: bool = False,
) -> tuple[bool, tuple[bool, bool, bool]]:
    """All three Functions end in these. Returns `is_rms`, and the rest as the functions do."""
    return is_rms_norm, (prenorm, residual_in_fp32, return_dmask)


class DropoutAddLayerNormFn(Function):
    @staticmethod
    def forward(
        ctx: Any, x0: Tensor, residual: Any, gamma: Tensor, beta: Any, rowscale: Any, colscale: Any,
        dropout_p: float, epsilon: float, *flags: bool,
    ) -> Any:  # fmt: skip
        is_rms, last = last_flags(*flags)
        given = x0, residual, gamma, beta, dropout_p, epsilon, rowscale, colscale
        return plain(is_rms, *given, *last)


class DropoutAddLayerNormSubsetFn(Function):
    @staticmethod
    def forward(
        ctx: Any, x0: Tensor, residual: Any, gamma: Tensor, beta: Any, colscale: Any,
        x0_subset: Any, out_subset: Any, dropout_p: float, epsilon: float, rowscale_const: float,
        out_numrows: int, *flags: bool,
    ) -> Any:  # fmt: skip
        is_rms, last = last_flags(*flags)
        given = x0, residual, gamma, beta, dropout_p, epsilon, colscale
        return subset(is_rms, *given, x0_subset, out_subset, rowscale_const, out_numrows, *last)


class DropoutAddLayerNormParallelResidualFn(Function):
    @staticmethod
    def forward(
        ctx: Any, x0: Tensor, x1: Any, residual: Any, gamma0: Tensor, beta0: Any, gamma1: Any,
        beta1: Any, dropout_p: float, epsilon: float, *flags: bool,
    ) -> Any:  # fmt: skip
        is_rms, last = last_flags(*flags)
        given = x0, x1, residual, gamma0, beta0, gamma1, beta1, dropout_p, epsilon
        return parallel_residual(is_rms, *given, *last)
