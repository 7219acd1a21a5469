"""The fused norms in PyTorch's own operations.

They serve where the library cannot: on other devices, under tracing and transforms, and where a
backward must itself be differentiated. Where derivatives may nest, the norms are written out from
means: PyTorch's own give wrong second derivatives through `jvp`, and on some layouts.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from .._options import ACTIVATIONS, INFERENCE, ZERO_CENTERED, Norm, Options
from ._library import CODES, can_serve, is_traced, is_transformed

#: The norms that autocast runs in float32, except on a CPU. Older releases leave RMSNorm out.
WIDENED = {Norm.LAYER, Norm.GROUP}
if torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA"):
    WIDENED.add(Norm.RMS)


def wide_dtype(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


def autocast_dtype(norm: int, x: Tensor) -> torch.dtype:
    widens = not (x.is_cpu or x.is_meta) and norm in WIDENED
    return wide_dtype(x.dtype) if widens and torch.is_autocast_enabled(x.device.type) else x.dtype


def pytorch_takes(norm: int, x: Tensor, *parameters: Tensor | None) -> bool:
    """False under transforms, and for mixes of types that only we accept on every device."""
    dtypes = {parameter.dtype for parameter in parameters if parameter is not None}
    takes_wide = norm in (Norm.BATCH, Norm.INSTANCE) and dtypes == {wide_dtype(x.dtype)}
    return x.dtype not in CODES or ((takes_wide or dtypes <= {x.dtype}) and not is_transformed())


def is_for_a_graph() -> bool:
    """Compilers and exporters do best with whole operators."""
    return (torch.compiler.is_compiling() or is_traced()) and not is_transformed()


def measure(x: Tensor, axes: list[int], eps: float, centres: bool) -> tuple[Tensor, Tensor]:
    """Returns the normalized value and rstd."""
    x = x - x.mean(axes, keepdim=True) if centres else x
    rstd = (x.pow(2).mean(axes, keepdim=True) + eps).rsqrt()
    return x * rstd, rstd


class Measure(torch.autograd.Function):
    """`measure`, whose derivatives of any order take fewer passes when written in its results."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axes: list[int], eps: float, centres: bool) -> Any:
        ctx.axes, ctx.centres = axes, centres
        ctx.save_for_backward(*(results := measure(x, axes, eps, centres)))
        return results

    @staticmethod
    def backward(ctx: Any, dnormal: Tensor, drstd: Tensor) -> tuple[Tensor, None, None, None]:
        normal, rstd = ctx.saved_tensors
        share = rstd / max(normal.numel() // max(rstd.numel(), 1), 1)
        slope = ((dnormal * normal).sum(ctx.axes, keepdim=True) + drstd * rstd) * share
        dx = dnormal * rstd + normal * -slope
        if ctx.centres:
            dx = dx + dnormal.sum(ctx.axes, keepdim=True) * -share
        return dx, None, None, None


def normalize(x: Tensor, axes: list[int], eps: float, centres: bool = True) -> Tensor:
    function: Any = Measure.apply if can_serve(x) else measure
    normal: Tensor = function(x, axes, eps, centres)[0]
    return normal


# ---- LayerNorm and RMSNorm ----


def count_axes(options: Options, x: Tensor) -> int:
    """Dynamo cannot trace `bit_count`."""
    return sum([options.axes >> axis & 1 for axis in range(x.dim())])


def is_over_channels(options: Options, x: Tensor) -> bool:
    """As in LayerNorm2d."""
    return not options.axes >> x.dim() - 1


def spread(options: Options, x: Tensor, *parameters: Tensor | None) -> list[Tensor | None]:
    """Returns the factor, addend, factor and addend that the parameters stand for, to suit x."""
    axes = count_axes(options, x)
    by_sample = [x.shape[0], *[1] * (x.dim() - axes - 1), *x.shape[-axes:]]
    weight, bias, scale, shift = [None if p is None else p.to(x.dtype) for p in parameters]
    return [
        1 + weight if weight is not None and options.flags & ZERO_CENTERED else weight,
        bias,
        None if scale is None else 1 + scale.reshape(by_sample),
        None if shift is None else shift.reshape(by_sample),
    ]


def over_trailing_axes(
    norm: int, options: Options, dtype: torch.dtype, x: Tensor, *parameters: Tensor | None
) -> Tensor:
    """`parameters` are weight, bias, scale and shift."""
    if is_over_channels(options, x):
        options = options._replace(axes=1 << x.dim() - 1)
        return over_trailing_axes(norm, options, dtype, x.movedim(1, -1), *parameters).movedim(
            -1, 1
        )
    x = x.to(wide_dtype(x.dtype, dtype))
    axes = list(range(-count_axes(options, x), 0))
    if norm == Norm.LAYER and is_for_a_graph():  # not every exporter knows rms_norm
        y = F.layer_norm(x, [int(x.shape[axis]) for axis in axes], eps=options.eps)
    else:
        y = normalize(x, axes, options.eps, centres=norm == Norm.LAYER)
    for narrow, code in CODES.items():
        if code == options.round_to and narrow.itemsize < y.dtype.itemsize:
            y = y + (y.to(narrow) - y).detach()
    for place, parameter in enumerate(spread(options, y, *parameters)):
        if parameter is not None:
            y = y + parameter if place % 2 else y * parameter
    return y.to(dtype)


def undo_parameters(options: Options, y: Tensor, *parameters: Tensor | None) -> Tensor:
    """Finds the normalized value from the output, or 0 where a zero factor has erased it."""
    for place, parameter in reversed(list(enumerate(spread(options, y, *parameters)))):
        if parameter is not None and place % 2:
            y = y - parameter
        elif parameter is not None:
            y = y / parameter.masked_fill(parameter == 0, torch.inf)
    return y


# ---- GroupNorm, InstanceNorm and BatchNorm ----


def by_pytorch(norm: int, options: Options, x: Tensor, *vectors: Tensor | None) -> Tensor:
    weight, bias, mean, var = vectors
    if norm == Norm.GROUP:
        return F.group_norm(x, options.groups, weight, bias, options.eps)
    function = F.batch_norm if norm == Norm.BATCH else F.instance_norm
    training = not options.flags & INFERENCE
    return function(x, mean, var, weight, bias, training, options.momentum, options.eps)


def written_out(norm: int, options: Options, x: Tensor, *vectors: Any) -> Tensor:
    by_channel = [x.shape[1], *[1] * (x.dim() - 2)]
    weight, bias, mean, var = [None if v is None else v.reshape(by_channel) for v in vectors]
    image = list(range(2, x.dim()))
    if options.flags & INFERENCE and mean is not None and var is not None:
        y = (x - mean) * (var + options.eps).rsqrt()
    elif norm == Norm.GROUP:
        groups = x.unflatten(1, (options.groups, x.shape[1] // options.groups))
        y = normalize(groups, [*image, x.dim()], options.eps).flatten(1, 2)
    else:
        y = normalize(x, [0, *image] if norm == Norm.BATCH else image, options.eps)
        if mean is not None:  # only to update them
            by_pytorch(norm, options, x.detach(), None, None, *vectors[2:])
    y = y if weight is None else y * weight
    return cast(Tensor, y if bias is None else y + bias)


def activate(options: Options, y: Tensor) -> Tensor:
    activation = ACTIVATIONS[options.activation]
    if activation == "leaky_relu":
        return F.leaky_relu(y, options.negative_slope)
    return y if activation is None else F.relu(y) if activation == "relu" else F.silu(y)


def over_channels(
    norm: int, options: Options, dtype: torch.dtype, x: Tensor, *vectors: Tensor | None
) -> Tensor:
    """`vectors` are weight, bias, running_mean and running_var."""
    x = x.to(wide_dtype(x.dtype))
    widened = [None if vector is None else vector.to(x.dtype).flatten() for vector in vectors]
    y = (by_pytorch if is_for_a_graph() else written_out)(norm, options, x, *widened)
    for running, updated in zip(vectors[2:], widened[2:], strict=True):
        if running is None or updated is None or options.flags & INFERENCE:
            continue
        if running.dtype != x.dtype:
            running.copy_(updated.view_as(running))
    return activate(options, y).to(dtype)


def differentiate(
    formula: Callable[..., Tensor], inputs: Sequence[Tensor | None], dy: Tensor
) -> list[Tensor | None]:
    """Returns a gradient for each input that requires one."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, or one input's gradient would include what reaches it through another.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        wanted = {i: t for i, t in enumerate(aliases) if t is not None and t.requires_grad}
        y = formula(*aliases)
    found = torch.autograd.grad(y, list(wanted.values()), dy, create_graph=create_graph)
    gradients = dict(zip(wanted, found, strict=True))
    return [gradients.get(i) for i in range(len(inputs))]
