"""PyTorch's norm modules, with another `forward`. Arguments and state are inherited."""

import copy
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from . import functional
from ._fx import add_module, tracer_of

PLAIN_GETATTR = nn.Module.__getattr__


class Replacement(nn.Module):
    #: The class that this one stands in for. It is read from a class's own attributes only, since
    #: a user's subclass may do anything.
    _original: type[nn.Module]
    _has_properties = False

    def __init_subclass__(cls, replaces: type[nn.Module] | None = None, **others: Any) -> None:
        super().__init_subclass__(**others)
        cls._has_properties = hasattr(cls, "weight") or hasattr(cls, "bias")
        if replaces is not None:
            cls._original = replaces

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript cannot call the extension, so it gets the original, with the same tensors."""
        twin: nn.Module = copy.copy(self)
        twin.__class__ = original_of(type(self))
        return twin


def original_of(cls: type[nn.Module]) -> type[nn.Module]:
    return vars(cls).get("_original", cls) if issubclass(cls, Replacement) else cls


def weight_and_bias(module: Replacement) -> tuple[Any, Any]:
    """Through `Module.__getattr__`, finding them takes as long as a row's arithmetic.

    But `torch.fx` replaces that method, pruning takes a parameter out of the dictionary, and a
    property or a plain attribute hides one.
    """
    if not (is_compiling() or module._has_properties) and type(module).__getattr__ is PLAIN_GETATTR:
        found, own = module._parameters, module.__dict__
        if "weight" in found and "bias" in found and "weight" not in own and "bias" not in own:
            return found["weight"], found["bias"]
    return module.weight, module.bias


class LayerNorm(Replacement, nn.LayerNorm, replaces=nn.LayerNorm):
    """`torch.nn.LayerNorm` on normkit's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        return functional.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


class LayerNorm2d(Replacement, nn.LayerNorm):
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
        return functional.layer_norm_2d(input, *weight_and_bias(self), self.eps)


class RMSNorm(Replacement, nn.RMSNorm, replaces=nn.RMSNorm):
    """`torch.nn.RMSNorm` on normkit's kernels."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Replacement, nn.GroupNorm, replaces=nn.GroupNorm):
    """`torch.nn.GroupNorm` on normkit's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.group_norm(input, self.num_groups, *weight_and_bias(self), self.eps)


class BatchNorm(Replacement, _BatchNorm):
    def _normalize(
        self, input: Tensor, mean: Tensor | None, var: Tensor | None, momentum: float
    ) -> Tensor:
        training = self.training or (mean is None and var is None)
        return functional.batch_norm(
            input, mean, var, *weight_and_bias(self), training, momentum, self.eps
        )

    def forward(self, input: Tensor) -> Tensor:
        if tracer := tracer_of(input, weight_and_bias(self)[0]):
            return add_module(tracer, self, input)
        self._check_input_dim(input)  # type: ignore[no-untyped-call]
        counter = self.num_batches_tracked if self.training and self.track_running_stats else None
        momentum = self.momentum or 0.0
        if self.momentum is None and counter is not None:
            momentum = 1 / (float(counter) + 1)
        uses_running = self.track_running_stats or not self.training
        mean, var = (self.running_mean, self.running_var) if uses_running else (None, None)
        y = self._normalize(input, mean, var, momentum)
        if counter is not None:  # last, so that a refused batch is not counted
            counter.add_(1)
        return y


class BatchNorm1d(BatchNorm, nn.BatchNorm1d, replaces=nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on normkit's kernels."""


class BatchNorm2d(BatchNorm, nn.BatchNorm2d, replaces=nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on normkit's kernels."""


class BatchNorm3d(BatchNorm, nn.BatchNorm3d, replaces=nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on normkit's kernels."""


class InstanceNorm(Replacement, _InstanceNorm):
    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        vectors = self.running_mean, self.running_var, *weight_and_bias(self)
        use_input_stats = self.training or not self.track_running_stats
        return functional.instance_norm(
            input, *vectors, use_input_stats, self.momentum or 0.0, self.eps
        )

    def forward(self, input: Tensor) -> Tensor:
        if tracer := tracer_of(input, weight_and_bias(self)[0]):
            return add_module(tracer, self, input)
        return super().forward(input)


class InstanceNorm1d(InstanceNorm, nn.InstanceNorm1d, replaces=nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` on normkit's kernels."""


class InstanceNorm2d(InstanceNorm, nn.InstanceNorm2d, replaces=nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` on normkit's kernels."""


class InstanceNorm3d(InstanceNorm, nn.InstanceNorm3d, replaces=nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` on normkit's kernels."""
