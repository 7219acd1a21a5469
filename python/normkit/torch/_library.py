"""Calls the C library on tensors."""

from typing import Any

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils._device import DeviceContext

from .. import _core
from .._options import DTYPE_CODES

CODES: dict[torch.dtype, int] = {getattr(torch, name): code for name, code in DTYPE_CODES.items()}

_core.torch_bind(Tensor.__dlpack_c_exchange_api__, Tensor, torch.nn.Parameter, torch.empty_like)

#: Takes the tensors by their names in normkit.h. The first one's device is the call's.
run = _core.torch_run


def is_transformed() -> bool:
    """Under `torch.func`, or with dual tensors."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_traced() -> bool:
    return not is_compiling() and _is_tracing()


def find_observer() -> str | None:
    """Names what must see PyTorch's operations, and so would miss a call of the library."""
    if is_transformed():
        return "transform"
    if _is_tracing():
        return "tracing"
    if _len_torch_dispatch_stack():
        return "mode"
    if _is_torch_function_mode_enabled():
        modes = torch.overrides._get_current_function_mode_stack()
        # That one only sets the default device.
        return None if all(type(mode) is DeviceContext for mode in modes) else "mode"
    return None


def signature_of(tensors: tuple[Tensor | None, ...]) -> bytes | None:
    """Returns the tensors' devices, types, shapes and strides, if we can serve them."""
    return None if is_compiling() or find_observer() else _core.torch_signature(tensors)


def can_serve(*tensors: Tensor | None) -> bool:
    """False if PyTorch must see the operations, or if the library cannot read a tensor."""
    return signature_of(tensors) is not None


def try_layer_norm(x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    """A shortcut for inference on packed rows, where Python would take longer than the kernel.

    Returns None for any other call.
    """
    if is_compiling() or find_observer() or is_autocast_enabled():
        return None
    if is_grad_enabled() and _any_requires_grad(x, weight, bias):
        return None
    return _core.torch_layer_norm_rows(x, shape, weight, bias, eps)


def materialize(gradient: Tensor) -> Tensor:
    """Autograd may pass a gradient that is negated lazily, or all zeros without memory."""
    if gradient._is_zerotensor():
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    return gradient.resolve_neg() if gradient.is_neg() else gradient


def in_layout_of(x: Tensor, dy: Tensor) -> Tensor:
    """A GPU gathers slowly, so there a gradient that lies otherwise than x is copied."""
    return (
        torch.empty_like(x, dtype=dy.dtype).copy_(dy)
        if dy.is_cuda and x.stride() != dy.stride()
        else dy
    )


def along(layout: torch.memory_format, x: Tensor) -> Tensor:
    """Likewise for an input on a GPU that lies across the result's layout."""
    inner = -1 if layout == torch.contiguous_format else 1
    return x if x.stride(inner) == 1 else x.contiguous(memory_format=layout)


def layout_for(x: Tensor) -> torch.memory_format:
    """Results are channels-last if x is, and otherwise contiguous."""
    if x.dim() not in (4, 5) or x.stride(1) != 1 or x.is_contiguous():
        return torch.contiguous_format
    strides = [x.stride(axis) for axis in (0, *range(2, x.dim())) if x.shape[axis] != 1]
    for place in range(1, len(strides)):
        if strides[place - 1] < strides[place]:  # as after transpose(1, 3)
            return torch.contiguous_format
    return torch.channels_last if x.dim() == 4 else torch.channels_last_3d
