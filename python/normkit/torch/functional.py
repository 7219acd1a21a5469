"""The five norms with the arguments of `torch.nn.functional`, and then their fusions by keyword.

They run normkit's kernels on CPU and CUDA tensors, with or without `enable`. On other devices, on
tensor subclasses, and under `torch.compile` or `torch.func`, they run PyTorch's own operations.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from .._options import INFERENCE, ZERO_CENTERED, Activation, Norm, Options, activation_options
from . import _autograd, _formulas
from ._library import CODES, can_serve

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]


class _Fusions(TypedDict, total=False):
    residual: Tensor | None
    sum_dtype: torch.dtype | None
    scale: Tensor | None
    shift: Tensor | None
    zero_centered: bool
    round_to: torch.dtype | None
    memory_efficient: bool
    dtype: torch.dtype | None


def _records(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _autocast_dtype(input: Tensor) -> torch.dtype:
    """CUDA's autocast runs LayerNorm, RMSNorm and GroupNorm in float32."""
    widens = input.is_cuda and torch.is_autocast_enabled("cuda")
    return _formulas.wide_dtype(input.dtype) if widens else input.dtype


def _over_trailing_axes(
    norm: Norm,
    input: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *,
    residual: Tensor | None = None,
    return_sum: bool = False,
    sum_dtype: torch.dtype | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    zero_centered: bool = False,
    round_to: torch.dtype | None = None,
    memory_efficient: bool = False,
    dtype: torch.dtype | None = None,
) -> Any:
    if not shape or input.shape[-len(shape) :] != tuple(shape):
        raise RuntimeError(
            f"normalized_shape is {list(shape)}, but must be one or more last dimensions of "
            f"input, whose shape is {list(input.shape)}"
        )
    for name, given in (("sum_dtype", sum_dtype), ("round_to", round_to), ("dtype", dtype)):
        if given is not None and given not in CODES:
            raise TypeError(f"{name} is {given}, but must be float16, bfloat16, float32 or float64")
    if residual is None and (return_sum or sum_dtype is not None):
        raise ValueError("residual is required with return_sum or sum_dtype")
    axes = (1 << input.dim()) - (1 << input.dim() - len(shape))
    flags = ZERO_CENTERED if zero_centered else 0
    options = Options(eps, axes, flags, round_to=0 if round_to is None else CODES[round_to])
    dtype = dtype or _autocast_dtype(input)
    common = None if residual is None else torch.promote_types(input.dtype, residual.dtype)
    sum_dtype = sum_dtype or common
    parameters = weight, bias, scale, shift

    if not can_serve(input, residual, *parameters):
        total: Tensor | None = None
        if residual is not None and sum_dtype is not None:
            wide = _formulas.wide_dtype(input.dtype, residual.dtype, sum_dtype)
            input = total = (input.to(wide) + residual).to(sum_dtype)
        y = _formulas.over_trailing_axes(norm, options, dtype, input, *parameters)
    else:
        records = _records(input, residual, *parameters)
        stores = return_sum or sum_dtype != common or (records and not memory_efficient)
        how = _autograd.Trailing(
            norm, options, dtype, sum_dtype if stores else None, memory_efficient
        )
        if records:
            y, total = _autograd.TrailingNorm.apply(how, input, residual, *parameters)  # type: ignore[no-untyped-call]
        else:
            y, total = _autograd.trailing_forward(
                how, input, residual=residual, weight=weight, bias=bias, scale=scale, shift=shift
            )
    return (y, total) if return_sum else y


@overload
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    eps: float = ...,
    *,
    return_sum: Literal[False] = ...,
    **fusions: Unpack[_Fusions],
) -> Tensor: ...
@overload
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    eps: float = ...,
    *,
    return_sum: Literal[True],
    **fusions: Unpack[_Fusions],
) -> tuple[Tensor, Tensor]: ...
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **fusions: Any,
) -> Any:
    """`torch.nn.functional.layer_norm`, with these keywords for work in the same pass:

    residual          is added to input first.
    sum_dtype         is what that sum is rounded to; by default, as in `input + residual`.
    return_sum        makes the result (output, sum).
    scale, shift      make the output `output * (1 + scale) + shift`. They have a dimension of
                      samples, as input does, and then normalized_shape.
    zero_centered     multiplies by `1 + weight`.
    round_to          is a dtype that the normalized value is rounded to before the weight.
    memory_efficient  keeps the output for backward, in place of input. The gradients are then only
                      as accurate as `(output - bias) / weight`.
    dtype             is the output's; by default, input's.
    """
    return _over_trailing_axes(Norm.LAYER, input, normalized_shape, weight, bias, eps, **fusions)


@overload
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = ...,
    eps: float | None = ...,
    *,
    return_sum: Literal[False] = ...,
    **fusions: Unpack[_Fusions],
) -> Tensor: ...
@overload
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = ...,
    eps: float | None = ...,
    *,
    return_sum: Literal[True],
    **fusions: Unpack[_Fusions],
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    **fusions: Any,
) -> Any:
    """`torch.nn.functional.rms_norm`, with the keywords of `layer_norm`."""
    eps = torch.finfo(_formulas.wide_dtype(input.dtype)).eps if eps is None else eps
    return _over_trailing_axes(Norm.RMS, input, normalized_shape, weight, None, eps, **fusions)


def _over_channels(
    norm: Norm,
    input: Tensor,
    options: Options,
    activation: Activation,
    negative_slope: float,
    **vectors: Tensor | None,
) -> Tensor:
    if input.dim() < 2:
        raise RuntimeError(f"input needs 2 or more dimensions, but has {input.dim()}")
    if norm != Norm.GROUP and not options.flags & INFERENCE:
        values = math.prod(input.shape[2:]) * (input.shape[0] if norm == Norm.BATCH else 1)
        if values == 1:
            raise ValueError(f"input of shape {list(input.shape)} has one value for each statistic")
    code, slope = activation_options(activation, negative_slope)
    options = options._replace(activation=code, negative_slope=slope)
    dtype = _autocast_dtype(input) if norm == Norm.GROUP else input.dtype
    how = _autograd.Channels(norm, options, dtype)
    ordered = [vectors.get(name) for name in ("weight", "bias", "running_mean", "running_var")]
    if not can_serve(input, *ordered):
        return _formulas.over_channels(*how, input, *ordered)
    if _records(input, *ordered[:2]):
        y: Tensor = _autograd.ChannelNorm.apply(how, input, *ordered)  # type: ignore[no-untyped-call]
        return y
    return _autograd.channel_forward(how, input, **vectors)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """`torch.nn.functional.group_norm`, and then "relu", "leaky_relu" or "silu" if asked."""
    options = Options(eps, groups=num_groups)
    return _over_channels(
        Norm.GROUP, input, options, activation, negative_slope, weight=weight, bias=bias
    )


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """`torch.nn.functional.instance_norm`, with the activations of `group_norm`."""
    options = Options(eps, flags=0 if use_input_stats else INFERENCE, momentum=momentum)
    vectors = {"running_mean": running_mean, "running_var": running_var}
    vectors |= {"weight": weight, "bias": bias}
    return _over_channels(Norm.INSTANCE, input, options, activation, negative_slope, **vectors)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, with the activations of `group_norm`."""
    options = Options(eps, flags=0 if training else INFERENCE, momentum=momentum)
    vectors = {"running_mean": running_mean, "running_var": running_var}
    vectors |= {"weight": weight, "bias": bias}
    return _over_channels(Norm.BATCH, input, options, activation, negative_slope, **vectors)
