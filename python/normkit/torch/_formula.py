"""A call in PyTorch's own operations: as one of its five functions, or by the one formula.

The formula serves where the library cannot: on other devices, under tracing and transforms, and
where a backward must itself be differentiated.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _call
from ._call import BATCH, GROUP, LAYER, RMS, Operands, Results, Settings, axes_of, eps_of
from ._dropout import drop
from ._private import is_tracing, is_transformed
from ._quantize import quantize


class ThreadState(threading.local):
    #: The call comes from us, so `enable` must not hand it back.
    wants_pytorch = False


thread = ThreadState()


@contextlib.contextmanager
def pytorch_only() -> Iterator[None]:
    before, thread.wants_pytorch = thread.wants_pytorch, True
    try:
        yield
    finally:
        thread.wants_pytorch = before


def by_pytorch(how: Settings, given: Operands) -> Results:
    """For a plain call. It passes the arguments as PyTorch's modules do, for tracers to see."""
    x, weight, bias, mean, var, momentum = given[:6]
    eps: Any = how.eps
    shape: Any = how.shape
    if how.norm == LAYER:
        y = F.layer_norm(x, shape, weight, bias, eps)
    elif how.norm == RMS:
        y = F.rms_norm(x, shape, weight, eps)
    elif how.norm == GROUP:
        y = F.group_norm(x, how.groups, weight, bias, eps)
    else:
        function = F.batch_norm if how.norm == BATCH else F.instance_norm
        y = function(x, mean, var, weight, bias, how.training, momentum, eps)
    return (y.contiguous() if how.contiguous else y,)


def by_pytorch_in(dtype: torch.dtype, how: Settings, given: Operands) -> Results:
    """Casts as autocast did in forward, for a backward that runs outside it."""
    cast: dict[str, Any] = {name: each.to(dtype) for name, each in _call.tensors_of(given).items()}
    return by_pytorch(how, given._replace(**cast))


def is_for_a_graph() -> bool:
    return torch.compiler.is_compiling() or is_tracing()


def fall_back(how: Settings, given: Operands) -> Results:
    """Under transforms our own names take the formula, since PyTorch's nested `jvp` is wrong."""
    if how.drop_in and how.dtype is None:
        return by_pytorch(how, given)
    _call.check_kinds(how, given)
    is_usual = _call.is_plain(how, given) and _call.pytorch_takes_types(how, given)
    if is_usual and not is_transformed():
        return by_pytorch(how, given)
    if torch.compiler.is_compiling() or not is_tracing():  # the tracer would warn of each test
        _call.check(how, given)
    return by_formula(how, given)


# ---- Normalizing ----


def check_range(lengths: Tensor, longest: int) -> None:
    for sample, length in enumerate(lengths.tolist()):
        if not 0 <= length <= longest:
            raise ValueError(f"lengths[{sample}] is {length}, but must lie between 0 and {longest}")


def check_lengths(how: Settings, given: Operands) -> None:
    """Only where reading them neither waits for a device nor breaks a graph."""
    lengths, longest = given.lengths, given.x.shape[how.length_dim]
    if lengths is None or not lengths.is_cpu or is_for_a_graph() or is_transformed():
        return
    check_range(lengths, longest)


def mask_of(how: Settings, given: Operands) -> Tensor | None:
    """It has x's shape."""
    x, lengths = given.x, given.lengths
    if lengths is None:
        return None if given.mask is None else given.mask.expand(x.shape)
    check_lengths(how, given)
    along = torch.arange(x.shape[how.length_dim], device=x.device)
    along = along.view(-1, *[1] * (x.dim() - 1 - how.length_dim % x.dim()))
    return (along < lengths.view(-1, *[1] * (x.dim() - 1))).expand(x.shape)


class Reduction:
    """Over the valid values of each statistic."""

    def __init__(self, axes: list[int], mask: Tensor | None = None) -> None:
        self.axes, self.mask = axes, mask

    def valid(self, x: Tensor, otherwise: Any = 0) -> Tensor:
        return x if self.mask is None else x.where(self.mask, otherwise)

    def total(self, x: Tensor) -> Tensor:
        return x.sum(self.axes, keepdim=True)

    @functools.cached_property
    def count(self) -> Tensor:
        assert self.mask is not None
        return self.total(self.mask)

    def mean(self, x: Tensor) -> Tensor:
        if self.mask is None:
            return x.mean(self.axes, keepdim=True)
        return self.total(self.valid(x)) / self.count.clamp(min=1)

    def unless_empty(self, statistic: Tensor, otherwise: float) -> Tensor:
        return statistic if self.mask is None else statistic.where(self.count > 0, otherwise)

    def own_extremes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.numel() == 0:
            zeros = x.sum(self.axes, keepdim=True)
            return zeros + torch.inf, zeros - torch.inf
        low = self.valid(x, torch.inf).amin(self.axes, keepdim=True)
        return low, self.valid(x, -torch.inf).amax(self.axes, keepdim=True)

    def extremes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Both are 0 for no values."""
        low, high = self.own_extremes(x)
        return self.unless_empty(low, 0), self.unless_empty(high, 0)


class Measured(NamedTuple):
    normal: Tensor
    mean: Tensor
    variance: Tensor
    rstd: Tensor


def measure(x: Tensor, over: Reduction, eps: Any, centres: bool) -> Measured:
    """Keeps the kernels' accuracy for any mean and scale.

    It first moves x close to mean 0 and size 1. The result does not depend on how far, so the shift
    and the scale are constants to autograd, and derivatives of every order stay right.
    """
    low, high = over.extremes(x.detach())
    x = over.valid(x, high)  # which overflows nothing
    fixed = x.detach()
    size = high / 2 - low / 2 if centres else torch.maximum(high, -low)
    size = size.clamp(min=abs(eps) ** 0.5).clamp(min=torch.finfo(x.dtype).tiny)
    if centres:
        middle = high / 2 + low / 2
        shift = middle + over.mean((fixed - middle) / size) * size
        half = 1 - (size > 1).to(x.dtype) / 2  # or the difference could overflow
        x = torch.addcmul(-shift * half, x, half) / (size * half)
        rest = over.mean(x)
        x, mean = x - rest, shift + rest * size
    else:
        x, mean = x / size, torch.zeros_like(size)
    variance = over.mean(x * x)
    rstd = over.unless_empty(variance + eps / size / size, 1).rsqrt()
    return Measured(x * rstd, mean, variance * size * size, rstd / size)


@torch.no_grad()
def update_running(given: Operands, found: Measured, count: Tensor) -> None:
    """An instance with too few values is left out."""
    unbiased = found.variance * count / (count - 1).clamp(min=1)
    for fewest, running, values in zip((1, 2), given[3:5], (found.mean, unbiased), strict=True):
        if running is not None:
            has_enough = count >= fewest
            instances = has_enough.sum(0).view_as(running)
            batch = values.where(has_enough, 0).sum(0).view_as(running) / instances.clamp(min=1)
            running.add_((batch - running) * (instances > 0) * given.momentum)


def normalize_by_pytorch(how: Settings, given: Operands) -> Tensor:
    """The normalized value from PyTorch's operator, which also updates the running statistics."""
    x, running = given.x, (given.running_mean, given.running_var)
    if how.over_channels:
        rows = given._replace(x=x.movedim(1, -1))
        return normalize_by_pytorch(how._replace(over_channels=False), rows).movedim(-1, 1)
    if how.norm == RMS and is_for_a_graph():  # not every exporter knows rms_norm
        return x * (x.pow(2).mean(axes_of(how, x), keepdim=True) + eps_of(how, x)).rsqrt()
    widened = [None if vector is None else vector.to(x.dtype).flatten() for vector in running]
    plain = how._replace(shape=[int(size) for size in how.shape], contiguous=False)
    (normal,) = by_pytorch(plain, Operands(x, None, None, widened[0], widened[1], given.momentum))
    for vector, updated in zip(running, widened, strict=True):
        if how.training and vector is not None and updated is not None and vector.dtype != x.dtype:
            vector.copy_(updated.view_as(vector))
    return normal


def normalize_groups(how: Settings, x: Tensor, mask: Tensor | None, size: int) -> Tensor:
    def in_groups(tensor: Tensor) -> Tensor:
        features = tensor.movedim(1, -1) if how.over_channels else tensor.flatten(-len(how.shape))
        return features.reshape(*features.shape[:-1], features.shape[-1] // size, size)

    alone = how._replace(shape=(size,), group_size=None, over_channels=False)
    groups = Operands(in_groups(x), mask=None if mask is None else in_groups(mask))
    normal = normalize(alone, groups)[0].flatten(-2)
    return normal.movedim(-1, 1) if how.over_channels else normal.reshape(x.shape)


def normalize_length(how: Settings, x: Tensor) -> Tensor:
    """As `measure` does, it first brings x near size 1."""
    axes, eps = axes_of(how, x), eps_of(how, x)
    if how.eps_under_root:
        count = max(math.prod(how.shape), 1)
        return measure(x, Reduction(axes), eps / count, centres=False).normal / math.sqrt(count)
    low, high = Reduction(axes).extremes(x.detach())
    size = torch.maximum(high, -low).clamp(min=max(eps, torch.finfo(x.dtype).tiny))
    x = x / size
    length: Tensor = torch.linalg.vector_norm(x, dim=axes, keepdim=True)
    return x / length.clamp(min=eps / size)


def normalize(how: Settings, given: Operands) -> tuple[Tensor, Any, Any]:
    """Returns the normalized value, and mean and rstd if they are asked for.

    A mask has x's shape, and x is 0 in the padding.
    """
    x, eps, mask = given.x, eps_of(how, given.x), given.mask
    if how.group_size is not None:
        return normalize_groups(how, x, mask, how.group_size), None, None
    if how.l2:
        return normalize_length(how, x), None, None
    # Compilers, exporters and other devices do far better with whole operators.
    prefers_operator = how.drop_in or is_for_a_graph() or not x.is_cpu
    if prefers_operator and mask is None and not (is_transformed() or how.return_statistics):
        return normalize_by_pytorch(how, given), None, None
    if not how.training:
        mean, var = (spread(how, x, vector) for vector in given[3:5])
        return (x - mean) * (var + eps).rsqrt(), None, None
    image = list(range(2, x.dim()))
    if how.norm == GROUP:
        groups = x.unflatten(1, (how.groups, x.shape[1] // how.groups))
        mask = None if mask is None else mask.unflatten(1, groups.shape[1:3])
        found = measure(groups, Reduction([*image, x.dim()], mask), eps, centres=True)
        return found.normal.flatten(1, 2), None, None
    axes = axes_of(how, x) if how.norm <= RMS else [0, *image] if how.norm == BATCH else image
    over = Reduction(axes, mask)
    found = measure(x, over, eps, centres=how.norm != RMS)
    if given.running_mean is not None and mask is not None:
        update_running(given, found, over.count)
    elif given.running_mean is not None:  # only this operator may update them under `torch.func`
        normalize_by_pytorch(how, given._replace(x=x.detach()))
    return found.normal, found.mean.flatten(), found.rstd.flatten()


# ---- The steps around it ----


def spread(how: Settings, x: Tensor, vector: Any) -> Tensor:
    """Shapes a parameter so that it broadcasts against x, and gives it x's type."""
    result: Tensor = vector.to(x.dtype)
    is_by_channel = how.norm > RMS or how.over_channels
    return result.reshape(-1, *[1] * (x.dim() - 2)) if is_by_channel else result


def spread_rows(how: Settings, x: Tensor, rows: Tensor) -> Tensor:
    """The same for one that has a row for each sample."""
    if how.norm > RMS or how.over_channels:
        return rows.to(x.dtype).reshape(*x.shape[:2], *[1] * (x.dim() - 2))
    count = len(how.shape)
    return rows.to(x.dtype).reshape(x.shape[0], *[1] * (x.dim() - count - 1), *x.shape[-count:])


def affine_steps(how: Settings, given: Operands) -> list[tuple[Tensor | None, Tensor | None]]:
    """Each step multiplies, and then adds."""
    x, (weight, bias), (scale, shift) = given.x, given[1:3], given[7:9]
    weight, bias = (None if p is None else spread(how, x, p) for p in (weight, bias))
    scale, shift = (None if p is None else spread_rows(how, x, p) for p in (scale, shift))
    weight = 1 + weight if how.zero_centered and weight is not None else weight
    return [(weight, bias), (None if scale is None else 1 + scale, shift)]


def gated(how: Settings, x: Tensor, gate: Tensor | None) -> Tensor:
    if gate is None:
        return x
    opened: Tensor = getattr(F, how.gate_activation)(gate.to(x.dtype))
    return x * opened


def finish(how: Settings, given: Operands) -> Tensor:
    """Takes the normalized value as x, and gives the output in that type."""
    y = given.x
    if how.round_to is not None and how.round_to.itemsize < y.dtype.itemsize:
        y = y + (y.to(how.round_to) - y).detach()
    for factor, addend in affine_steps(how, given):
        y = y if factor is None else y * factor
        y = y if addend is None else y + addend
    y = y if given.shortcut is None else y + given.shortcut
    if how.activation == "leaky_relu":
        y = F.leaky_relu(y, how.negative_slope)
    elif how.activation is not None:
        y = getattr(F, how.activation)(y)
    y = y if how.gate_first else gated(how, y, given.gate)
    return y if given.mask is None else y.where(given.mask, 0)


def without_padding(how: Settings, given: Operands) -> Operands:
    """Spells lengths as a mask, and clears what lies in the padding, since 0 times NaN is NaN."""
    if (mask := mask_of(how, given)) is None:
        return given
    names = [name for name in ("x", "gate", "shortcut") if getattr(given, name) is not None]
    cleared = {name: getattr(given, name).where(mask, 0) for name in names}
    return given._replace(mask=mask, lengths=None, **cleared)


def by_formula(how: Settings, given: Operands) -> Results:
    x, total = given.x, None
    dtype, sum_dtype = _call.output_dtype(how, x), _call.sum_dtype_of(how, given)
    how = how._replace(eps=eps_of(how, x))
    if given.residual is not None and sum_dtype is not None:
        wide = _call.wide_dtype(x.dtype, given.residual.dtype, sum_dtype)
        x = x.to(wide) if given.seed is None else drop(how, x.to(wide), given.seed)
        x = total = (x + given.residual).to(sum_dtype)
    sides = [side.dtype for side in (given.gate, given.shortcut) if side is not None]
    given = without_padding(how, given._replace(x=x.to(_call.wide_dtype(x.dtype, dtype, *sides))))
    x = gated(how, given.x, given.gate) if how.gate_first else given.x
    normal, mean, rstd = normalize(how, given._replace(x=x))
    y = finish(how, given._replace(x=normal))
    if how.quantize:
        return *quantize(how, y, given.y_scales), total  # type: ignore[return-value]
    y = y.to(dtype)
    return y.contiguous() if how.contiguous else y, total, mean, rstd  # type: ignore[return-value]
