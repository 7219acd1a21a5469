"""`flash_attn.ops.triton.layer_norm`: one function for both norms and all their fusions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...._stand_in import Function
from ..._layer import Norm, add_and_normalize, as_result, kept_by, require_shape

__all__ = [
    "LayerNormFn",
    "LayerNormLinearFn",
    "RMSNorm",
    "layer_norm_fn",
    "layer_norm_linear_fn",
    "rms_norm_fn",
]


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """Returns y; then y1, with `weight1`; then the sum, with `prenorm`; and then, with
    `return_dropout_mask`, where x and x1 were kept, or None for one that had no dropout."""
    require_shape("out", out, x.shape)
    require_shape("residual_out", residual_out, x.shape)
    wants_sum = prenorm or residual_out is not None
    y, y1, total, seed, kept1 = add_and_normalize(
        is_rms_norm, x, weight, bias, eps, residual, dropout_p, wants_sum, residual_in_fp32,
        rowscale=rowscale, x1=x1, weight1=weight1, bias1=bias1, zero_centered=zero_centered_weight,
        dtype=out_dtype if out is None else out.dtype,
    )  # fmt: skip
    total, y = written_to(residual_out, total), written_to(out, y)
    results = [y, *[y1] * (y1 is not None), *[total] * prenorm]
    if return_dropout_mask:
        results += [None if seed is None else kept_by(seed, x, dropout_p), kept1]
    return as_result(results)


def written_to(out: Tensor | None, result: Any) -> Any:
    return result if out is None else out.copy_(result.reshape(out.shape)).reshape(result.shape)


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """`layer_norm_fn` with `is_rms_norm`."""
    return layer_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm,
        residual_in_fp32, zero_centered_weight, True, return_dropout_mask, out_dtype, out,
        residual_out,
    )  # fmt: skip


def layer_norm_linear_fn(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:
    """A norm and then a linear layer, in x's type or autocast's. `prenorm` adds the sum."""
    found = add_and_normalize(
        is_rms_norm, x, norm_weight, norm_bias, eps, residual, 0.0, prenorm, residual_in_fp32
    )
    bias = None if linear_bias is None else linear_bias.to(x.dtype)
    return as_result([F.linear(found.y, linear_weight.to(x.dtype), bias), *[found.sum] * prenorm])


class LayerNormFn(Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        return layer_norm_fn(*arguments)


class LayerNormLinearFn(Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        return layer_norm_linear_fn(*arguments)


class RMSNorm(Norm):
    """`rms_norm_fn` with a weight of its own. `dropout_p` applies in training only."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        #: It is never called. Trainers find it by its class, to change its probability.
        self.drop = nn.Dropout(dropout_p) if dropout_p else None
        self._first_weight = 0.0 if zero_centered_weight else 1.0
        self.make_parameters(hidden_size, device, dtype)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        dropout_p = self.drop.p if self.training and self.drop is not None else 0.0
        return rms_norm_fn(
            x, self.weight, self.bias, residual, eps=self.eps, dropout_p=dropout_p, prenorm=prenorm,
            residual_in_fp32=residual_in_fp32, zero_centered_weight=self.zero_centered_weight,
        )  # fmt: skip
