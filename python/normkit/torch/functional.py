"""The five norms with the arguments of `torch.nn.functional`, and then their fusions by keyword.

They run normkit's kernels, with or without `enable`. What those cannot serve goes to PyTorch's own
operations, and `fallback_counts` says why.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from .._options import Activation
from ._call import BATCH, GROUP, INSTANCE, LAYER, RMS, Settings
from ._fx import add_function, tracer_of
from ._route import serve

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "layer_norm_2d", "rms_norm"]


class _Fusions(TypedDict, total=False):
    residual: Tensor | None
    sum_dtype: torch.dtype | None
    scale: Tensor | None
    shift: Tensor | None
    zero_centered: bool
    round_to: torch.dtype | None
    memory_efficient: bool
    dtype: torch.dtype | None


def _fused(
    norm: int,
    input: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    /,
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
    **unknown: Any,
) -> Any:
    if unknown:
        name = "layer_norm" if norm == LAYER else "rms_norm"
        raise TypeError(f"{name}() got an unexpected keyword argument {next(iter(unknown))!r}")
    how = Settings(
        norm, False, eps, tuple(shape), dtype=dtype, round_to=round_to, zero_centered=zero_centered,
        memory_efficient=memory_efficient, return_sum=return_sum, sum_dtype=sum_dtype,
    )  # fmt: skip
    results = serve(how, (input, weight, bias, None, None, 0.0, residual, scale, shift))
    return (results[0], results[1]) if return_sum else results[0]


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
    memory_efficient  keeps the output for backward, in place of input, if the weight and bias
                      let the normalized value be found again from it.
    dtype             is the output's; by default, input's.
    """
    if tracer := tracer_of(input, weight):
        return add_function(
            tracer, layer_norm, input, normalized_shape, weight, bias, eps, **fusions
        )
    if fusions:
        return _fused(LAYER, input, normalized_shape, weight, bias, eps, **fusions)
    return serve((LAYER, False, eps, tuple(normalized_shape)), (input, weight, bias))[0]


def layer_norm_2d(
    input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-6
) -> Tensor:
    """LayerNorm over the channels of (N, C, H, W), at each pixel."""
    if tracer := tracer_of(input, weight):
        return add_function(tracer, layer_norm_2d, input, weight, bias, eps)
    if input.dim() != 4:
        raise RuntimeError(f"input needs 4 dimensions, but has {input.dim()}")
    shape = input.shape[1:2] if weight is None else weight.shape
    return serve(Settings(LAYER, False, eps, shape, over_channels=True), (input, weight, bias))[0]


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
    if tracer := tracer_of(input, weight):
        return add_function(tracer, rms_norm, input, normalized_shape, weight, eps, **fusions)
    if fusions:
        return _fused(RMS, input, normalized_shape, weight, None, eps, **fusions)
    return serve((RMS, False, eps, tuple(normalized_shape)), (input, weight, None))[0]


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
    if tracer := tracer_of(input, weight):
        given = input, num_groups, weight, bias, eps
        named = {"activation": activation, "negative_slope": negative_slope}
        return add_function(tracer, group_norm, *given, **named)
    settings = GROUP, False, eps, (), num_groups, True, activation, negative_slope
    return serve(settings, (input, weight, bias))[0]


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
    if tracer := tracer_of(input, weight):
        given = input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
        named = {"activation": activation, "negative_slope": negative_slope}
        return add_function(tracer, instance_norm, *given, **named)
    settings = INSTANCE, False, eps, (), 0, use_input_stats, activation, negative_slope
    return serve(settings, (input, weight, bias, running_mean, running_var, momentum))[0]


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
    if tracer := tracer_of(input, weight):
        given = input, running_mean, running_var, weight, bias, training, momentum, eps
        named = {"activation": activation, "negative_slope": negative_slope}
        return add_function(tracer, batch_norm, *given, **named)
    settings = BATCH, False, eps, (), 0, training, activation, negative_slope
    return serve(settings, (input, weight, bias, running_mean, running_var, momentum))[0]
