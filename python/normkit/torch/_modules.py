"""PyTorch's norm modules, with another `forward`. Arguments and state are inherited.

`forward` also takes the padding keywords of its function in `functional`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from . import _forwards, _private, functional
from ._call import RMS, Results, with_fusions
from ._forwards import Adapter, Serve, disguise
from ._fx import add_module, tracer_for
from ._route import serve


def serve_padded(
    padding: dict[str, Any], settings: Any, operands: Any, by: Serve = serve
) -> Results:
    known = ["mask"] if settings[0] <= RMS else ["mask", "lengths", "length_dim"]
    if unknown := [name for name in padding if name not in known]:
        raise TypeError(f"forward() got an unexpected keyword argument {unknown[0]!r}")
    return by(*with_fusions(settings, operands, **padding))


def replace(original: Any, adapter: Adapter) -> Callable[..., Tensor]:
    """TorchScript cannot call the extension, and compiles the original in its place."""
    find_tracer, add, bind, padded = tracer_for, add_module, partial, serve_padded

    def forward(self: Any, input: Any, **padding: Any) -> Any:
        if tracer := find_tracer(self, input):
            return add(tracer, self, input, **padding)
        if padding:
            return adapter(self, input, False, bind(padded, padding))
        return adapter(self, input, False)

    return disguise(forward, original)


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` on normkit's kernels."""

    forward = replace(nn.LayerNorm.forward, _forwards.layer_norm)


class LayerNorm2d(nn.LayerNorm):
    """LayerNorm over the channels of (N, C, H, W), at each pixel. It keeps input's layout."""

    def __init__(
        self,
        num_channels: int,
        eps: float = 1e-6,
        affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(num_channels, eps, affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return functional.layer_norm_2d(input, self.weight, self.bias, self.eps)


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm` on normkit's kernels."""

    forward = replace(nn.RMSNorm.forward, _forwards.rms_norm)


class GroupNorm(nn.GroupNorm):
    """`torch.nn.GroupNorm` on normkit's kernels."""

    forward = replace(nn.GroupNorm.forward, _forwards.group_norm)


class BatchNorm(nn.Module):
    forward = replace(nn.BatchNorm1d.forward, _forwards.batch_norm)


class BatchNorm1d(BatchNorm, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on normkit's kernels."""


class BatchNorm2d(BatchNorm, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on normkit's kernels."""


class BatchNorm3d(BatchNorm, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on normkit's kernels."""


def instance_norm(module: Any, x: Tensor, drop_in: bool, padded: Serve | None = None) -> Tensor:
    """PyTorch's `forward` checks and batches the input, then calls the method that we replace."""
    if padded is None:
        return nn.InstanceNorm1d.forward(module, x)
    if x.dim() != module._batch_dims:
        raise ValueError(
            f"input has {x.dim()} dimensions, but with a mask or lengths it must be a batch, "
            f"of {module._batch_dims}"
        )
    return _forwards.instance_norm(module, x, drop_in, padded)


class InstanceNorm(nn.Module):
    forward = replace(nn.InstanceNorm1d.forward, instance_norm)


if apply := getattr(nn.InstanceNorm1d, _private.APPLY_INSTANCE_NORM, None):
    setattr(InstanceNorm, apply.__name__, replace(apply, _forwards.instance_norm))


class InstanceNorm1d(InstanceNorm, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` on normkit's kernels."""

    _batch_dims = 3


class InstanceNorm2d(InstanceNorm, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` on normkit's kernels."""

    _batch_dims = 4


class InstanceNorm3d(InstanceNorm, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` on normkit's kernels."""

    _batch_dims = 5
