"""The one description of a call, whichever name it came in by, and its checks.

Building a NamedTuple takes as long as normalizing a row. So the common calls pass plain tuples of
the leading fields, which get their names only when the call is planned or passed on.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._options import (
    DTYPE_CODES,
    OTHER_CODES,
    Activation,
    GateActivation,
    Norm,
    Quantize,
    activation_options,
    as_index,
    count_groups,
    gate_code,
    quantized_type,
    shape_of_scales,
)
from . import _private

CODES: dict[torch.dtype, int] = {getattr(torch, name): code for name, code in DTYPE_CODES.items()}
ALL_CODES = CODES | {getattr(torch, name): code for name, code in OTHER_CODES.items()}
#: As plain numbers, which are quicker to hash.
LAYER, RMS, GROUP, INSTANCE, BATCH = (int(norm) for norm in Norm if norm <= Norm.BATCH)

#: y, the residual sum, mean and rstd. All but y may be None. A quantized call has the codes,
#: their scales and the sum.
Results = Sequence[Tensor]


class Refusal(RuntimeError):
    """Our kernels cannot serve a call, and have written nothing. PyTorch gets it next."""


class Settings(NamedTuple):
    """What stays the same from one call of a layer to the next. `functional` explains most."""

    norm: int
    #: The call stands in for one of PyTorch's, and must have its strides, types and errors.
    drop_in: bool
    eps: float | None
    shape: Sequence[int] = ()
    groups: int = 0
    training: bool = True
    activation: Activation = None
    negative_slope: float = 0.0
    dtype: torch.dtype | None = None
    round_to: torch.dtype | None = None
    memory_efficient: bool = False
    contiguous: bool = False  # the output, whatever the input's layout
    return_statistics: bool = False
    zero_centered: bool = False
    return_sum: bool = False
    sum_dtype: torch.dtype | None = None
    over_channels: bool = False  # as in LayerNorm2d
    gate_first: bool = False
    gate_activation: GateActivation = "silu"
    group_size: int | None = None
    l2: bool = False  # an RMSNorm that divides by the length
    eps_under_root: bool = False  # of an L2 norm, whose eps is otherwise its least divisor
    length_dim: int = -1
    dropout: float = 0.0
    quantize: Quantize | None = None
    block_size: int | None = None


class Operands(NamedTuple):
    """What may change from call to call. BatchNorm's cumulative average changes the momentum."""

    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    momentum: float = 0.0
    residual: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    gate: Tensor | None = None
    shortcut: Tensor | None = None
    mask: Tensor | None = None
    lengths: Tensor | None = None
    seed: Tensor | None = None  # of dropout
    y_scales: Tensor | None = None  # that a quantized call is given


#: The operands beside x that have its shape.
LIKE_X = "residual", "gate", "shortcut"
#: Those that hold no real numbers, with the types that they may have.
EXACT = {"mask": [torch.bool], "lengths": [torch.int64, torch.int32], "seed": [torch.int64]}


def with_fusions(
    settings: tuple[Any, ...],
    operands: tuple[Any, ...],
    /,
    activation: Activation = None,
    negative_slope: float = 0.01,
    shortcut: Tensor | None = None,
    mask: Tensor | None = None,
    lengths: Tensor | Sequence[int] | None = None,
    length_dim: int = -1,
    **others: Any,
) -> tuple[Settings, Operands]:
    """Adds the keywords of a norm over channels to the leading fields of its call."""
    if unknown := [
        name for name in others if settings[0] != GROUP or name not in ("scale", "shift")
    ]:
        function = f"{Norm(settings[0]).name.lower()}_norm"
        raise TypeError(f"{function}() got an unexpected keyword argument {unknown[0]!r}")
    if isinstance(lengths, Tensor):  # they often stay on the CPU
        lengths = lengths.to(operands[0].device)
    elif lengths is not None:  # a copy, since the caller may refill an array before backward
        lengths = torch.tensor(lengths, device=operands[0].device)
        lengths = lengths if lengths.numel() else lengths.long()
    how = Settings(
        *settings, activation=activation, negative_slope=negative_slope, length_dim=length_dim
    )  # type: ignore[misc]
    return how, Operands(*operands, shortcut=shortcut, mask=mask, lengths=lengths, **others)  # type: ignore[misc]


def tensors_of(given: Operands) -> dict[str, Tensor]:
    named = zip(Operands._fields, given, strict=True)
    return {name: t for name, t in named if t is not None and name != "momentum"}  # type: ignore[misc]


def wanted_of(given: Operands) -> frozenset[str]:
    """The operands that autograd will want a gradient for."""
    records = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    tensors = tensors_of(given) if records else {}
    return frozenset(name for name, tensor in tensors.items() if tensor.requires_grad)


def axes_of(how: Settings, x: Tensor) -> list[int]:
    """The axes that the weight spans."""
    if how.norm > RMS or how.over_channels:
        return [1]
    return list(range(x.dim() - len(how.shape), x.dim()))


def is_plain(how: Settings, given: Operands) -> bool:
    """Whether one of PyTorch's five functions computes the same."""
    if any(fused is not None for fused in given[6:]) or how.l2 or how.group_size is not None:
        return False
    if how.activation or how.zero_centered or how.over_channels or how.return_statistics:
        return False
    if how.return_sum or how.sum_dtype is not None or how.quantize:
        return False
    if how.norm == RMS and given.bias is not None:
        return False
    if how.dtype is None and how.round_to is None:
        return True
    dtype = wide_dtype(given.x.dtype) if is_widened_now(how, given.x) else given.x.dtype
    return how.dtype == given.x.dtype == dtype and how.round_to in (None, wide_dtype(dtype))


def has_epilogue(how: Settings, given: Operands) -> bool:
    """Whether anything acts after the weight and bias, so that backward must find their result."""
    gates_last = given.gate is not None and not how.gate_first
    return bool(how.activation) or gates_last or given.shortcut is not None


# ---- Types ----


def wide_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """The type of the arithmetic."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


def eps_of(how: Settings, x: Tensor) -> float:
    return torch.finfo(wide_dtype(x.dtype)).eps if how.eps is None else how.eps


@_private.untraced
def autocast_widens(norm: int) -> bool:
    """Whether a GPU's autocast runs this norm in float32. Older releases leave RMSNorm out."""
    if norm == RMS:
        return bool(_private.has_kernel("aten::rms_norm", "AutocastCUDA"))
    return norm in (LAYER, GROUP)


def is_widened_now(how: Settings, x: Tensor) -> bool:
    autocasts = not (x.is_cpu or x.is_meta) and torch.is_autocast_enabled(x.device.type)
    return autocasts and autocast_widens(how.norm)


def output_dtype(how: Settings, x: Tensor) -> torch.dtype:
    if how.dtype is not None:
        return how.dtype
    return wide_dtype(x.dtype) if is_widened_now(how, x) else x.dtype


def sum_dtype_of(how: Settings, given: Operands) -> torch.dtype | None:
    if given.residual is None:
        return None
    return how.sum_dtype or torch.promote_types(given.x.dtype, given.residual.dtype)


def pytorch_takes_types(how: Settings, given: Operands) -> bool:
    """Whether PyTorch's kernel for x's device takes this mix of types. Ours take any."""
    x, *parameters = tensors_of(given).values()
    dtypes = {parameter.dtype for parameter in parameters}
    takes_wide = how.norm in (INSTANCE, BATCH) or (how.norm != RMS and x.is_cpu)
    return dtypes <= {x.dtype} or (takes_wide and dtypes == {wide_dtype(x.dtype)})


# ---- Checks. They raise the types that PyTorch does. ----


def check_kinds(how: Settings, given: Operands) -> None:
    for name, tensor in (tensors_of(given) | {"x": given.x}).items():
        if not isinstance(tensor, Tensor):
            label = "input" if name == "x" else name
            raise TypeError(f"{label} must be a tensor, not {type(tensor).__name__}")
    if how.eps is None and how.norm != RMS:
        raise TypeError("eps must be a number, not None")
    for name in ("sum_dtype", "round_to", "dtype"):
        dtype = getattr(how, name)
        if dtype is not None and dtype not in CODES:
            raise TypeError(f"{name} is {dtype}, but must be float16, bfloat16, float32 or float64")
    if given.residual is None and (how.return_sum or how.sum_dtype is not None):
        raise ValueError("residual is required with return_sum or sum_dtype")
    activation_options(how.activation, how.negative_slope)
    gate_code(how.gate_activation)
    if how.group_size is not None:
        as_index("group_size", how.group_size)
    for name, dtypes in EXACT.items():
        if (tensor := getattr(given, name)) is not None and tensor.dtype not in dtypes:
            raise TypeError(f"{name} has dtype {tensor.dtype}, but must be {dtypes[0]}")
    if not 0 <= how.dropout <= 1:
        raise ValueError(f"dropout is {how.dropout}, but must lie between 0 and 1")
    if how.dropout and given.residual is None:
        raise ValueError("residual is required with dropout")
    if how.quantize is not None:
        quantized_type(how.quantize)
    elif how.block_size is not None or given.y_scales is not None:
        raise ValueError("quantize is required with block_size or static_scale")


def check_trailing(how: Settings, given: Operands) -> None:
    x, shape = given.x, tuple(how.shape)
    actual = x.shape[:2] if how.over_channels else x.shape
    if not shape or actual[-len(shape) :] != shape:
        error = ValueError if how.norm == RMS and len(actual) < len(shape) else RuntimeError
        part = "the channels" if how.over_channels else "one or more last dimensions"
        raise error(
            f"normalized_shape is {list(shape)}, but must be {part} of input, whose shape is "
            f"{list(x.shape)}"
        )
    for name, parameter in (("weight", given.weight), ("bias", given.bias)):
        if parameter is not None and parameter.shape != shape:
            raise RuntimeError(
                f"{name} has shape {list(parameter.shape)}, but normalized_shape is {list(shape)}"
            )
    count_groups(shape, how.group_size)
    check_fusions(given, shape)
    if how.quantize:
        blocks = shape_of_scales(x.shape, axes_of(how, x), how.block_size)
        if (
            given.y_scales is not None
            and given.y_scales.numel() != 1
            and not fits(given.y_scales, blocks)
        ):
            raise RuntimeError(
                f"static_scale has shape {tuple(given.y_scales.shape)}, but must be "
                f"{tuple(blocks)}, or have one element"
            )


def check_padding(how: Settings, given: Operands) -> None:
    x, mask, lengths = given.x, given.mask, given.lengths
    if mask is not None and lengths is not None:
        raise ValueError("mask and lengths are both given, but exclude each other")
    if mask is not None:
        pairs = zip(reversed(mask.shape), reversed(x.shape), strict=False)
        if mask.dim() > x.dim() or any(own not in (1, size) for own, size in pairs):
            raise RuntimeError(
                f"mask has shape {tuple(mask.shape)}, which does not broadcast to "
                f"input's {tuple(x.shape)}"
            )
    if lengths is None:
        return
    if (
        not -x.dim() <= as_index("length_dim", how.length_dim) < x.dim()
        or how.length_dim % x.dim() < 2
    ):
        raise ValueError(
            f"length_dim is {how.length_dim}, but must be a dimension after the channels of input, "
            f"whose shape is {tuple(x.shape)}"
        )
    if lengths.shape != x.shape[:1]:
        raise RuntimeError(
            f"lengths has shape {tuple(lengths.shape)}, but input has {x.shape[0]} samples"
        )


def check_fusions(given: Operands, shape: tuple[int, ...]) -> None:
    """`shape` is the weight's."""
    x = given.x
    for name in LIKE_X:
        other = getattr(given, name)
        if other is not None and other.shape != x.shape:
            raise RuntimeError(
                f"{name} has shape {tuple(other.shape)}, but input has {tuple(x.shape)}"
            )
    for name, rows in (("scale", given.scale), ("shift", given.shift)):
        if rows is not None and x.dim() == len(shape):
            raise RuntimeError(f"{name} needs a dimension of samples, but input has none")
        if rows is not None and not fits(rows, (x.shape[0], *shape)):
            raise RuntimeError(
                f"{name} has shape {tuple(rows.shape)}, but must hold {x.shape[0]} samples of "
                f"{shape}"
            )


def fits(tensor: Tensor, shape: Sequence[int]) -> bool:
    """It may be flat, and axes of size 1 do not count."""
    if tensor.dim() == 1:
        return bool(tensor.shape[0] == math.prod(shape))
    return [size for size in tensor.shape if size != 1] == [size for size in shape if size != 1]


def check_channels(how: Settings, given: Operands, is_part: bool) -> None:
    x, eps = given.x, eps_of(how, given.x)
    if x.dim() < 2:
        raise RuntimeError(f"input needs 2 or more dimensions, but has {x.dim()}")
    values = math.prod(x.shape[2:]) * (1 if how.norm == INSTANCE else x.shape[0])
    is_alone = values == 1 and not is_part and (how.norm != GROUP or x.shape[1] == how.groups)
    if how.training and is_alone:
        raise ValueError(f"input of shape {list(x.shape)} has one value for each statistic")
    if how.norm == BATCH and (eps < 0 or (how.training and eps == 0)):
        raise ValueError(f"eps is {eps}, but must be positive, or 0 in inference")
    if not how.training and (given.running_mean is None or given.running_var is None):
        raise RuntimeError("running_mean and running_var are required in inference")
    if (given.running_mean is None) != (given.running_var is None):
        raise ValueError("running_mean and running_var must be given together")
    if how.norm == GROUP and (how.groups < 1 or x.shape[1] % how.groups):
        raise RuntimeError(f"num_groups is {how.groups}, but must divide the {x.shape[1]} channels")
    check_fusions(given, (x.shape[1],))
    for name, vector in tensors_of(Operands(*given[:5])).items():
        if name != "x" and vector.numel() != x.shape[1]:
            raise RuntimeError(
                f"{name} has shape {list(vector.shape)}, but input has {x.shape[1]} channels"
            )


def check(how: Settings, given: Operands, is_part: bool = False) -> None:
    """`is_part` says that other processes hold the rest of the batch."""
    check_kinds(how, given)
    if not given.x.is_floating_point():
        raise RuntimeError(f"input must hold floating-point numbers, not {given.x.dtype}")
    if how.norm <= RMS:
        check_trailing(how, given)
    else:
        check_channels(how, given, is_part)
    check_padding(how, given)


def has_usual_numbers(how: Settings, given: Operands) -> bool:
    """PyTorch also takes a negative eps, and tensors for numbers."""
    eps, reals = eps_of(how, given.x), (numbers.Real, torch.SymFloat)
    return isinstance(eps, reals) and isinstance(given.momentum, reals) and bool(eps >= 0)
