"""The fused norms in PyTorch's own operations.

They serve where the library cannot: on other devices, under tracing and transforms, and where a
backward must itself be differentiated.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._options import ACTIVATIONS, INFERENCE, ZERO_CENTERED, Norm, Options
from ._library import CODES


def wide_dtype(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


def over_trailing_axes(
    norm: Norm,
    options: Options,
    dtype: torch.dtype,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
) -> Tensor:
    wide = wide_dtype(x.dtype, dtype)
    axes = bin(options.axes).count("1")
    shape = x.shape[-axes:]
    normalize = F.layer_norm if norm == Norm.LAYER else F.rms_norm
    y: Tensor = normalize(x.to(wide), shape, eps=options.eps)
    for narrow, code in CODES.items():
        if code == options.round_to:
            y = y + (y.to(narrow) - y).detach().to(wide)
    if weight is not None:
        weight = weight.to(wide).reshape(shape)
        y = y * (1 + weight if options.flags & ZERO_CENTERED else weight)
    if bias is not None:
        y = y + bias.reshape(shape)
    by_sample = (x.shape[0], *[1] * (x.dim() - axes - 1), *shape)
    if scale is not None:
        y = y * (1 + scale.to(wide).reshape(by_sample))
    if shift is not None:
        y = y + shift.reshape(by_sample)
    return y.to(dtype)


def over_channels(
    norm: Norm,
    options: Options,
    dtype: torch.dtype,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
) -> Tensor:
    training = not options.flags & INFERENCE
    x = x.to(wide_dtype(x.dtype))
    given = weight, bias, running_mean, running_var
    weight, bias, mean, var = (None if t is None else t.to(x.dtype).flatten() for t in given)
    if norm == Norm.GROUP:
        y = F.group_norm(x, options.groups, weight, bias, options.eps)
    else:
        normalize = F.batch_norm if norm == Norm.BATCH else F.instance_norm
        y = normalize(x, mean, var, weight, bias, training, options.momentum, options.eps)
    for running, updated in ((running_mean, mean), (running_var, var)):
        if training and running is not None and updated is not None and running.dtype != x.dtype:
            running.copy_(updated.view_as(running))
    activation = ACTIVATIONS[options.activation]
    if activation == "leaky_relu":
        y = F.leaky_relu(y, options.negative_slope)
    elif activation is not None:
        y = F.relu(y) if activation == "relu" else F.silu(y)
    return y.to(dtype)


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
