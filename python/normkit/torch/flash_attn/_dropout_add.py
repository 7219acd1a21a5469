"""The three forms that `flash_attn.ops.layer_norm` and `flash_attn.ops.rms_norm` both have.

Each takes `is_rms`, and then flash-attn's arguments. The result is the output; then the sum, with
`prenorm`; and then, with `return_dropout_mask`, a uint8 mask for each input that is 1 where kept.
"""

from typing import Any

import torch
from torch import Tensor

from ._layer import Norm, Outputs, add_and_normalize, as_result, kept_by, require_shape


def as_bytes(kept: Tensor | None, x: Tensor) -> Tensor:
    return x.new_ones(x.shape, dtype=torch.uint8) if kept is None else kept.to(torch.uint8)


def mask_of(found: Outputs, dropout: float) -> Tensor:
    return as_bytes(None if found.seed is None else kept_by(found.seed, found.y, dropout), found.y)


def plain(
    is_rms: bool,
    /,
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale: Tensor | None = None,
    layerscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    common = weight, bias, epsilon, residual, dropout_p, prenorm, residual_in_fp32
    found = add_and_normalize(is_rms, x0, *common, rowscale=rowscale, layerscale=layerscale)
    masks = [mask_of(found, dropout_p)] if return_dropout_mask else []
    return as_result([found.y, *[found.sum] * prenorm, *masks])


def parallel_residual(
    is_rms: bool,
    /,
    x0: Tensor,
    x1: Tensor | None,
    residual: Tensor | None,
    weight0: Tensor,
    bias0: Tensor | None,
    weight1: Tensor | None,
    bias1: Tensor | None,
    dropout_p: float,
    epsilon: float,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """It has two outputs, of which the second is None without `weight1`."""
    common = weight0, bias0, epsilon, residual, dropout_p, prenorm, residual_in_fp32
    found = add_and_normalize(is_rms, x0, *common, x1=x1, weight1=weight1, bias1=bias1)
    masks = [mask_of(found, dropout_p), as_bytes(found.kept1, x0)] if return_dropout_mask else []
    return found.y, found.y1, *[found.sum] * prenorm, *masks


def row_numbers(name: str, numbers: Tensor, most: int) -> Tensor:
    if numbers.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {numbers.dtype}, but must be torch.int32 or torch.int64")
    can_look = numbers.is_cpu and not torch.compiler.is_compiling()
    if can_look and ((numbers < 0) | (numbers > most)).any():
        raise ValueError(f"{name} must hold row numbers from 1 to {most}, or 0 for no row")
    return numbers.flatten().long()


def scatter(rows: Tensor, numbers: Tensor, count: int) -> Tensor:
    return rows.new_zeros(1 + count, rows.shape[1]).index_copy_(0, numbers, rows)[1:]


def subset(
    is_rms: bool,
    /,
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    layerscale: Tensor | None = None,
    x0_subset: Tensor | None = None,
    out_subset: Tensor | None = None,
    rowscale_const: float = 1.0,
    out_numrows: int = 0,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """For stochastic depth. For each row of the sum, the subsets give the row of x0 that is added
    to it and the row of the output that it becomes. They count from 1, and 0 means none."""
    if x0_subset is None and out_subset is None:
        whole = x0, residual, weight, bias, dropout_p, epsilon, None, layerscale
        return plain(is_rms, *whole, prenorm, residual_in_fp32, return_dropout_mask)
    if x0_subset is None or out_subset is None:
        raise ValueError("x0_subset and out_subset must be given together")
    rows, shape = x0.flatten(0, -2), (-1, *x0.shape[1:])
    sources = row_numbers("x0_subset", x0_subset, len(rows))
    targets = row_numbers("out_subset", out_subset, out_numrows)
    require_shape("out_subset", targets, sources.shape)
    x = torch.nn.functional.pad(rows, (0, 0, 1, 0)).index_select(0, sources)
    residual = None if residual is None else residual.flatten(0, -2)
    rowscale = torch.full(sources.shape, rowscale_const, dtype=torch.float64, device=x.device)
    given = x, residual, weight, bias, dropout_p, epsilon, rowscale, layerscale
    results = plain(is_rms, *given, prenorm, residual_in_fp32, return_dropout_mask)
    y, *others = results if isinstance(results, tuple) else [results]
    if return_dropout_mask:
        others[-1] = scatter(others[-1], sources, len(rows))
    return as_result([each.view(shape) for each in (scatter(y, targets, out_numrows), *others)])


class DropoutAddNorm(Norm):
    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.prenorm, self.p, self.eps, self.residual_in_fp32 = prenorm, p, eps, residual_in_fp32
        self.make_parameters(hidden_size, device, dtype)

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Any:
        given = x0, residual, self.weight, self.bias, self.p if self.training else 0.0, self.eps
        return plain(self._is_rms, *given, None, None, self.prenorm, self.residual_in_fp32)
