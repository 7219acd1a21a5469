"""`flash_attn.ops.rms_norm`: dropout, a residual and RMSNorm, in one pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._dropout_add import DropoutAddNorm, parallel_residual, plain, subset
from .._layer import Norm, add_and_normalize

__all__ = [
    "DropoutAddRMSNorm",
    "RMSNorm",
    "dropout_add_rms_norm",
    "dropout_add_rms_norm_parallel_residual",
    "dropout_add_rms_norm_subset",
    "rms_norm",
]

dropout_add_rms_norm = partial(plain, True)
dropout_add_rms_norm_parallel_residual = partial(parallel_residual, True)
dropout_add_rms_norm_subset = partial(subset, True)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return add_and_normalize(True, x, weight, None, epsilon).y


class DropoutAddRMSNorm(DropoutAddNorm):
    """`dropout_add_rms_norm` with a weight of its own. `p` applies in training only."""


class RMSNorm(Norm):
    """`rms_norm` with a weight of its own."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps = eps
        self.make_parameters(hidden_size, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)
