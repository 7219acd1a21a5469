"""`apex.contrib.group_norm`, for any layout, groups and channels."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._options import Activation
from .._call import GROUP, Settings
from .._private import weight_and_bias
from .._route import serve

ACTIVATIONS: dict[str, Activation] = {"": None, "silu": "silu", "swish": "silu"}


def activation_of(act: str | None) -> Activation:
    if (name := (act or "").lower()) not in ACTIVATIONS:
        raise ValueError(f"act is {act!r}, but must be None or one of {list(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def group_norm(
    x: Tensor,
    G: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    act: str | None = None,
) -> Tensor:
    """The output has x's type and layout."""
    how = Settings(GROUP, False, eps, groups=G, activation=activation_of(act), dtype=x.dtype)
    return serve(how, (x, weight, bias))[0]


# In apex, each of these names a kernel.
cuda_group_norm_nhwc_one_pass = cuda_group_norm_nhwc_two_pass = cuda_group_norm_v2_nhwc = group_norm


class GroupNorm(nn.Module):
    """GroupNorm, and then SiLU if `act` is "silu" or "swish"."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        act: str | None = None,
    ) -> None:
        super().__init__()
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(
                f"num_groups is {num_groups}, but must divide the {num_channels} channels"
            )
        activation_of(act)
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine, self.act = eps, affine, act and act.lower()
        for name in ("weight", "bias"):
            vector = torch.empty(num_channels, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(vector) if affine else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.affine:
            weight, bias = weight_and_bias(self)
            nn.init.ones_(weight)
            nn.init.zeros_(bias)

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, *weight_and_bias(self), self.eps, self.act)

    def extra_repr(self) -> str:
        text = f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}"
        return f"{text}, act={self.act}" if self.act else text
