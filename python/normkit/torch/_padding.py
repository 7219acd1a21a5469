"""Gives the padding to the norms of a model that cannot pass a mask down."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._options import as_index
from . import _frames, functional
from ._block import Block, eagerly, our_call
from ._call import BATCH, GROUP, INSTANCE, RMS, Operands, Settings
from ._formula import check_range
from ._layout import layout_of
from ._timeline import Timeline, storages_in

#: PyTorch's functions that are served, with their norm and our function of the same arguments.
SERVED: dict[Any, tuple[int, Callable[..., Tensor]]] = {
    F.group_norm: (GROUP, functional.group_norm),
    F.instance_norm: (INSTANCE, functional.instance_norm),
    F.batch_norm: (BATCH, functional.batch_norm),
}
#: The operators below them, which exported graphs and PyTorch's SyncBatchNorm call.
REFUSED = {
    function: name
    for name in (
        *("group_norm", "instance_norm", "batch_norm"),
        *("native_group_norm", "native_batch_norm", "batch_norm_stats"),
    )
    for operator in [getattr(torch.ops.aten, name)]
    for function in (getattr(torch, name), operator, operator.default)
}
WATCHED = {our_call, *SERVED, *REFUSED, *_frames.RULES}
#: Weight standardization reshapes a convolution's weight, and gives it to `batch_norm`.
RESHAPES = {torch.reshape, Tensor.reshape, Tensor.view}


class Padding:
    """What each norm in a block is told of the batch's padding."""

    def __init__(self, mask: Tensor, length_dim: int, strict: bool) -> None:
        self.batch, self.length_dim, self.strict = len(mask), length_dim, strict
        self.given = mask
        self.timeline = Timeline(mask)
        #: The storages of reshaped parameters, which have no padding whatever their shape.
        self.weights: weakref.WeakSet[Any] = weakref.WeakSet()
        #: Then the norms can take lengths, and skip the padding unread.
        self.is_at_end = bool((mask[:, 1:] <= mask[:, :-1]).all())
        self.is_used = False

    def time_dim(self, x: Tensor) -> int | None:
        """Counted from the end. None if x has no such dimension after its channels."""
        dim = self.length_dim - x.dim() if self.length_dim > 0 else self.length_dim
        return dim if 2 - x.dim() <= dim < 0 else None

    def follow(self, x: Tensor, y: Tensor, rule: Callable[[_frames.Axis], _frames.Span]) -> None:
        if (dim := self.time_dim(x)) and x.shape[0] == self.batch and y.numel():
            self.timeline.follow(x, y, dim, rule)

    def is_weight(self, x: Tensor) -> bool:
        is_reshaped = any(storage in self.weights for _, storage in storages_in([x]))
        return is_reshaped or isinstance(x, nn.Parameter)

    def keywords_for(self, x: Tensor) -> dict[str, Any]:
        """Those of a norm over the channels of x. It gets none if x has no time left."""
        dim = self.time_dim(x)
        if x.dim() < 3 or not x.numel() or (dim and x.shape[dim] == 1) or self.is_weight(x):
            return {}
        if dim is None or x.shape[0] != self.batch:
            self.refuse(x, f"{self.batch} samples and a dimension {self.length_dim} after channels")
            return {}
        if (mask := self.timeline.mask_of(x, dim)) is None:
            known = self.timeline.masks
            self.refuse(x, f"one of the lengths {list(known)} in dimension {self.length_dim}")
            mask = _frames.mask_after(self.given, x.shape[dim], dim, _frames.in_proportion)
            known[x.shape[dim]] = mask
        self.is_used = True
        if self.is_at_end:
            return {"lengths": mask.sum(1).to(x.device), "length_dim": dim}
        shape = self.batch, *[1] * (x.dim() + dim - 1), -1, *[1] * (-dim - 1)
        return {"mask": mask.to(x.device).view(shape)}

    def refuse(self, x: Tensor, needs: str) -> None:
        if self.strict:
            raise RuntimeError(
                f"ignore_padding cannot tell where a norm's input of shape {tuple(x.shape)} is "
                f"padded: it needs {needs}. Call that layer under ignore_padding(None) or a "
                "padding of its own, or pass strict=False"
            )


def is_contiguous_in_pytorch(norm: int, x: Tensor) -> bool:
    """Of the norm's output, which the model may go on to view."""
    return norm == INSTANCE or layout_of(x.shape, x.stride()) == torch.contiguous_format


def reshapes_weight(function: Any, args: Any) -> bool:
    return function in RESHAPES and bool(args) and isinstance(args[0], nn.Parameter)


class PaddingBlock(Block):
    padding: Padding | None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        has_marks = self.padding is not None and self.padding.timeline.has_marks
        if has_marks or func in WATCHED or reshapes_weight(func, args):
            return eagerly(self.run)(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.holds():
            return function(*args, **kwargs)
        self.join_checkpoints()
        if self.padding is None:
            return function(*args, **kwargs)
        if rule := _frames.RULES.get(function):
            result = function(*args, **kwargs)
            x = args[0] if args else kwargs["input"]
            y = result if isinstance(result, Tensor) else result[0]
            self.padding.follow(x, y, lambda axis: rule(axis, *args, **kwargs))
            return result
        if function is our_call:
            result = run_ours(self.padding, *args)
        elif function in WATCHED:
            result = run_pytorchs(self.padding, function, args, kwargs)
        else:
            result = function(*args, **kwargs)
        if reshapes_weight(function, args):
            self.padding.weights.update(storage for _, storage in storages_in([result]))
        elif self.padding.timeline.has_marks:
            self.padding.timeline.pass_on([*args, *kwargs.values()], result)
        return result


def run_ours(padding: Padding, serve: Any, settings: Any, operands: Any) -> Any:
    how, given = Settings(*settings), Operands(*operands)
    has_own = given.mask is not None or given.lengths is not None
    is_over_channels = how.norm > RMS and isinstance(given.x, Tensor)
    if has_own or not is_over_channels or not (keywords := padding.keywords_for(given.x)):
        return serve(settings, operands)
    if how.drop_in:  # PyTorch's functions, which a drop-in falls back on, take no padding
        how = how._replace(drop_in=False, contiguous=is_contiguous_in_pytorch(how.norm, given.x))
    how = how._replace(length_dim=keywords.pop("length_dim", -1))
    return serve(how, given._replace(**keywords))


def run_pytorchs(padding: Padding, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x = args[0] if args else kwargs["input"]
    if not (keywords := padding.keywords_for(x)):
        return function(*args, **kwargs)
    if function in REFUSED:
        raise RuntimeError(
            f"ignore_padding cannot give the padding to the operator {REFUSED[function]}. It takes "
            "the norms of torch.nn and torch.nn.functional, and SyncBatchNorm after convert()"
        )
    norm, ours = SERVED[function]
    y = ours(*args, **kwargs, **keywords)
    return y.contiguous() if is_contiguous_in_pytorch(norm, x) else y


def mask_from(mask: Any, lengths: Any, padded_length: Any) -> Tensor | None:
    """A copy, since a checkpoint needs it after the caller may have refilled its own."""
    if mask is not None and lengths is not None:
        raise ValueError("mask and lengths are both given, but exclude each other")
    if (lengths is None) != (padded_length is None):
        raise ValueError("lengths and padded_length must be given together")
    if mask is None and lengths is None:
        return None
    name, rank, axes = ("lengths", 1, "batch") if mask is None else ("mask", 2, "batch, time")
    given = torch.as_tensor(lengths if mask is None else mask, device="cpu")
    if given.is_floating_point() or (mask is None and given.dtype == torch.bool):
        kinds = "integers" if mask is None else "booleans or integers, with 0 for padding"
        raise TypeError(f"{name} has dtype {given.dtype}, but must hold {kinds}")
    if given.dim() != rank:
        raise ValueError(f"{name} has shape {tuple(given.shape)}, but must be ({axes})")
    if mask is not None:
        return given != 0
    longest = as_index("padded_length", padded_length)
    check_range(given, longest)
    return torch.arange(longest, device=given.device) < given[:, None]


@contextlib.contextmanager
def ignore_padding(
    mask: Tensor | None = None,
    *,
    lengths: Tensor | Sequence[int] | None = None,
    padded_length: int | None = None,
    length_dim: int = -1,
    strict: bool = True,
) -> Iterator[None]:
    """In this block and thread, GroupNorm, InstanceNorm and BatchNorm leave out a batch's padding.

    mask        is (batch, time), and is 0 or False in the padding, as an attention mask is.
    lengths     with `padded_length` say the same. With neither, an outer block is suspended.
    length_dim  is the time axis of the norms' inputs.
    strict      refuses a norm whose batch size or length is not known. Without it, the first is
                left alone, and the second gets the padding in proportion.

    The block follows the time axis through convolutions, pooling, `pad` and `interpolate`. A
    checkpoint that starts in it has the same padding in backward.
    """
    if as_index("length_dim", length_dim) in (0, 1):
        raise ValueError(f"length_dim is {length_dim}, but must be a dimension after the channels")
    valid = mask_from(mask, lengths, padded_length)
    padding = None if valid is None else Padding(valid, length_dim, strict)
    with PaddingBlock(padding):
        yield
    if padding is not None and not padding.is_used:
        warnings.warn(
            "ignore_padding met no GroupNorm, InstanceNorm or BatchNorm with a time axis. It does "
            "not reach into TorchScript, other threads, or norms written from mean and var",
            stacklevel=3,
        )
