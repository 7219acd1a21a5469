"""The one formula behind all of flash-attn's norms, as calls of ours.

    sum = drop(x * rowscale * layerscale) + drop(x1) + residual
    y   = norm(sum) * weight + bias
    y1  = norm(sum) * weight1 + bias1

x's dropout, the residual and y take one call. The rarer parts are operations of their own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._call import LAYER, RMS, Operands, Settings, fits, wide_dtype
from .._dropout import draw_seed, gain_of
from .._route import serve


class Outputs(NamedTuple):
    y: Tensor
    y1: Tensor | None
    #: None unless it was asked for, or y1 needed it.
    sum: Tensor | None
    #: The seed of x's dropout, and where x1 was kept. None where nothing was dropped.
    seed: Tensor | None
    kept1: Tensor | None


def kept_by(seed: Tensor, x: Tensor, dropout: float) -> Tensor:
    """Where dropout keeps x. The kernels find that faster than PyTorch's operations could."""
    ones = torch.ones(x.shape, dtype=torch.bfloat16, device=x.device)
    how = Settings(RMS, False, 1.0, x.shape[-1:], return_sum=True, dropout=dropout)
    return serve(how, Operands(ones, residual=zeros_like(ones), seed=seed))[1].bool()


def zeros_like(x: Tensor) -> Tensor:
    """All rows share their memory."""
    return x.new_zeros(x.shape[-1:]).expand(x.shape)


def require_shape(name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
    if tensor is not None and not fits(tensor, shape):
        raise RuntimeError(f"{name} has shape {tuple(tensor.shape)}, but must be {tuple(shape)}")


def add_and_normalize(
    is_rms: bool,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    dropout: float = 0.0,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    *,
    rowscale: Tensor | None = None,
    layerscale: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    zero_centered: bool = False,
    dtype: torch.dtype | None = None,
) -> Outputs:
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout_p is {dropout}, but must lie between 0 and 1")
    if weight1 is None and bias1 is not None:
        raise ValueError("weight1 is required with bias1")
    for name, vector in (("weight1", weight1), ("bias1", bias1), ("layerscale", layerscale)):
        require_shape(name, vector, x.shape[-1:])
    norm, dtype = RMS if is_rms else LAYER, dtype or x.dtype
    how = Settings(
        norm, False, eps, x.shape[-1:], dtype=dtype, contiguous=True, zero_centered=zero_centered
    )
    sum_dtype = wide_dtype(x.dtype) if residual_in_fp32 else x.dtype
    sum_dtype = sum_dtype if residual is None else residual.dtype
    wide = wide_dtype(x.dtype, sum_dtype)

    seed, kept1 = draw_seed(x.device) if dropout else None, None
    if rowscale is not None:
        require_shape("rowscale", rowscale, x.shape[:-1])
        x = x * rowscale.detach().to(wide).reshape(*x.shape[:-1], 1)
    if layerscale is not None:
        x = x * layerscale.to(wide).flatten()
    if x1 is not None:
        for name, addend in (("x1", x1), ("residual", residual)):
            require_shape(name, addend, x.shape)
        x1 = x1.to(wide).reshape(x.shape)
        if dropout:
            kept1 = kept_by(draw_seed(x.device), x1, dropout)
            x1 = (x1 * gain_of(dropout)).where(kept1, 0)
        residual = x1 if residual is None else x1 + residual.reshape(x.shape)

    wants_sum = prenorm or weight1 is not None
    if residual is None and not dropout:
        total = x.to(sum_dtype) if wants_sum else None
        y = serve(how, (x, weight, bias))[0]
    else:
        residual = zeros_like(x) if residual is None else residual
        adding = how._replace(return_sum=wants_sum, sum_dtype=sum_dtype, dropout=dropout)
        results = serve(adding, Operands(x, weight, bias, residual=residual, seed=seed))
        y, total = results[0], results[1] if wants_sum else None
    y1 = None if weight1 is None else serve(how, (total, weight1, bias1))[0]
    return Outputs(y, y1, total, seed, kept1)


def as_result(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


class Norm(nn.Module):
    """The parameters of flash-attn's modules, which are no subclasses of PyTorch's norms."""

    weight: Tensor
    bias: Tensor | None
    _is_rms = True
    _first_weight = 1.0

    def make_parameters(self, hidden_size: int, device: Any, dtype: torch.dtype | None) -> None:
        for name, is_used in (("weight", True), ("bias", not self._is_rms)):
            vector = torch.empty(hidden_size, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(vector) if is_used else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, self._first_weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)
