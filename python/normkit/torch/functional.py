"""The norms with the arguments of `torch.nn.functional`, and then their fusions by keyword.

They run normkit's kernels, with or without `enable`. What those cannot serve goes to PyTorch's own
operations, and `fallback_counts` says why.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from .._options import Activation, GateActivation, Quantize, as_index
from ._call import BATCH, GROUP, INSTANCE, LAYER, RMS, Operands, Settings, with_fusions
from ._dropout import draw_seed
from ._fx import add_function, tracer_of
from ._route import serve

__all__ = [
    "batch_norm",
    "group_norm",
    "instance_norm",
    "l2_norm",
    "layer_norm",
    "layer_norm_2d",
    "rms_norm",
]


class _Fusions(TypedDict, total=False):
    residual: Tensor | None
    sum_dtype: torch.dtype | None
    scale: Tensor | None
    shift: Tensor | None
    zero_centered: bool
    round_to: torch.dtype | None
    memory_efficient: bool
    dtype: torch.dtype | None
    activation: Activation
    negative_slope: float
    gate: Tensor | None
    gate_first: bool
    gate_activation: GateActivation
    group_size: int | None
    over_channels: bool
    mask: Tensor | None
    dropout: float


class _Quantizing(_Fusions, total=False):
    return_sum: bool
    block_size: int | None
    static_scale: Tensor | float | None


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
    activation: Activation = None,
    negative_slope: float = 0.01,
    gate: Tensor | None = None,
    gate_first: bool = False,
    gate_activation: GateActivation = "silu",
    group_size: int | None = None,
    over_channels: bool = False,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    quantize: Quantize | None = None,
    block_size: int | None = None,
    static_scale: Tensor | float | None = None,
    **unknown: Any,
) -> Any:
    if unknown:
        name = "layer_norm" if norm == LAYER else "rms_norm"
        raise TypeError(f"{name}() got an unexpected keyword argument {next(iter(unknown))!r}")
    can_undo = activation is None and gate is None and group_size is None and mask is None
    how = Settings(
        norm, False, eps, tuple(shape), dtype=dtype, round_to=round_to, zero_centered=zero_centered,
        memory_efficient=memory_efficient and can_undo and not over_channels, return_sum=return_sum,
        sum_dtype=sum_dtype, activation=activation, negative_slope=negative_slope,
        gate_first=gate_first, gate_activation=gate_activation, group_size=group_size,
        over_channels=over_channels, dropout=dropout, quantize=quantize, block_size=block_size,
    )  # fmt: skip
    seed = draw_seed(input.device) if dropout else None
    operands = (
        input,
        weight,
        bias,
        None,
        None,
        0.0,
        residual,
        scale,
        shift,
        gate,
        None,
        mask,
        None,
        seed,
    )
    if quantize is not None or static_scale is not None:
        return _quantized(how, Operands(*operands), static_scale)
    results = serve(how, operands)
    return (results[0], results[1]) if return_sum else results[0]


def _quantized(how: Settings, given: Operands, scales: Tensor | float | None) -> tuple[Tensor, ...]:
    addends = [each for each in (given.x, given.residual) if each is not None and how.return_sum]
    if torch.is_grad_enabled() and any(each.requires_grad for each in addends):
        raise RuntimeError("quantize has no backward, but the sum needs one: use torch.no_grad()")
    if scales is not None:
        scales = torch.as_tensor(scales, dtype=torch.float32, device=given.x.device)
    with torch.no_grad():
        results = serve(how, given._replace(y_scales=scales))
    codes, scales = results[0], results[1] if scales is None else scales
    return (codes, scales, results[2]) if how.return_sum else (codes, scales)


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
@overload
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    eps: float = ...,
    *,
    quantize: Quantize,
    **fusions: Unpack[_Quantizing],
) -> tuple[Tensor, ...]: ...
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
    activation        comes next: "relu", "leaky_relu" with `negative_slope`, "silu", "gelu" or
                      "sigmoid".
    gate              has input's shape. Its `gate_activation`, "silu" or "sigmoid", multiplies the
                      output; or with `gate_first`, the norm's input.
    group_size        gives each run of so many features a statistic of its own.
    over_channels     normalizes dimension 1 of an image or video, and not the last.
    mask              is boolean, broadcasts to input, and is True for the features that count. The
                      others give 0.
    dropout           is the probability of zeroing an element of input, before the residual.
    quantize          "int8", "e4m3" or "e5m2" makes the result (q, scales), and then any sum, with
                      the output near `q * scales`. They have no gradient. There is a scale for each
                      row, or for each `block_size` features; or `static_scale` gives them.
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
@overload
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = ...,
    eps: float | None = ...,
    *,
    quantize: Quantize,
    **fusions: Unpack[_Quantizing],
) -> tuple[Tensor, ...]: ...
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


def l2_norm(
    input: Tensor,
    dim: int = -1,
    eps: float = 1e-12,
    *,
    eps_under_root: bool = False,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
    round_to: torch.dtype | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.normalize` along one dimension: `input / max(length, eps)`.

    With `eps_under_root` the divisor is `sqrt(length ** 2 + eps)`. weight and bias span that
    dimension, and the other keywords are those of `layer_norm`.
    """
    fusions: dict[str, Any] = {
        "eps_under_root": eps_under_root,
        "round_to": round_to,
        "dtype": dtype,
    }
    fusions |= {"activation": activation, "negative_slope": negative_slope}
    if tracer := tracer_of(input, weight):
        return add_function(tracer, l2_norm, input, dim, eps, weight=weight, bias=bias, **fusions)
    dim = as_index("dim", dim)
    shape, dim = (input.size(dim),), dim % input.dim()
    is_last = dim == input.dim() - 1
    how = Settings(RMS, False, eps, shape, over_channels=not is_last, l2=True, **fusions)
    if is_last or dim == 1:
        return serve(how, (input, weight, bias))[0]
    samples = input.unsqueeze(0).flatten(0, dim)
    return serve(how, (samples, weight, bias))[0].reshape(input.shape)


class _Padding(TypedDict, total=False):
    mask: Tensor | None
    lengths: Tensor | Sequence[int] | None
    length_dim: int


class _ChannelFusions(_Padding, total=False):
    activation: Activation
    negative_slope: float
    shortcut: Tensor | None


class _GroupFusions(_ChannelFusions, total=False):
    scale: Tensor | None
    shift: Tensor | None


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **fusions: Unpack[_GroupFusions],
) -> Tensor:
    """`torch.nn.functional.group_norm`, and then in this order, each if asked:

    scale, shift  make the output `output * (1 + scale) + shift`. They are (samples, channels).
    shortcut      has input's shape, and is added.
    activation    is "relu", "leaky_relu" with `negative_slope`, "silu", "gelu" or "sigmoid".

    Padding enters no statistic and no gradient, and its output is 0. One of these says where it is:

    mask          is boolean, broadcasts to input, and is True for valid values.
    lengths       counts each sample's valid values along `length_dim`, by default the last.
    """
    if tracer := tracer_of(input, weight):
        return add_function(tracer, group_norm, input, num_groups, weight, bias, eps, **fusions)
    settings, operands = (GROUP, False, eps, (), num_groups), (input, weight, bias)
    if fusions:
        return serve(*with_fusions(settings, operands, **fusions))[0]
    return serve(settings, operands)[0]


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    **fusions: Unpack[_ChannelFusions],
) -> Tensor:
    """`torch.nn.functional.instance_norm`, with the keywords of `batch_norm`."""
    if tracer := tracer_of(input, weight):
        given = input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
        return add_function(tracer, instance_norm, *given, **fusions)
    settings = INSTANCE, False, eps, (), 0, use_input_stats
    operands = input, weight, bias, running_mean, running_var, momentum
    if fusions:
        return serve(*with_fusions(settings, operands, **fusions))[0]
    return serve(settings, operands)[0]


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    **fusions: Unpack[_ChannelFusions],
) -> Tensor:
    """`torch.nn.functional.batch_norm`, with `group_norm`'s shortcut, activations and padding."""
    if tracer := tracer_of(input, weight):
        given = input, running_mean, running_var, weight, bias, training, momentum, eps
        return add_function(tracer, batch_norm, *given, **fusions)
    settings = BATCH, False, eps, (), 0, training
    operands = input, weight, bias, running_mean, running_var, momentum
    if fusions:
        return serve(*with_fusions(settings, operands, **fusions))[0]
    return serve(settings, operands)[0]
