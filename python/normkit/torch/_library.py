"""Calls the C library on tensors."""

import functools

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _core
from .._options import DTYPE_CODES, Norm, Options

MOST_AXES = 8
CODES: dict[torch.dtype, int] = {getattr(torch, name): code for name, code in DTYPE_CODES.items()}


@functools.cache
def has_cuda() -> bool:
    try:
        _core.check_cuda()
    except RuntimeError:
        return False
    return True


def is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and tensor.dtype in CODES
        and (tensor.is_cpu or (tensor.is_cuda and has_cuda()))
        and tensor.dim() <= MOST_AXES
        and not (tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor())
        and torch._C._has_storage(tensor)
    )


def can_serve(*tensors: Tensor | None) -> bool:
    """False if PyTorch must see the operations, or if the library cannot read a tensor."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or forward_ad._current_level >= 0
    ) and all(tensor is None or is_plain(tensor) for tensor in tensors)


def run(norm: Norm, options: Options, *, backward: bool = False, **tensors: Tensor | None) -> None:
    """The first tensor is the input, and must be given."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    device = next(iter(given.values())).device
    operands = {}
    for name, tensor in given.items():
        if tensor.device != device:
            raise RuntimeError(f"normkit: {name} is on {tensor.device}, but input is on {device}")
        operands[name] = tensor.data_ptr(), CODES[tensor.dtype], tensor.shape, tensor.stride()
    try:
        if device.type == "cpu":
            _core.run(norm, backward, None, operands, options)
            return
        stream = torch.cuda.current_stream(device).cuda_stream
        if size := _core.run(norm, backward, (stream, 0, 0), operands, options):
            # PyTorch keeps it from other streams until this one has passed the call.
            workspace = torch.empty(size, dtype=torch.uint8, device=device)
            _core.run(norm, backward, (stream, workspace.data_ptr(), size), operands, options)
    except ValueError as error:
        raise RuntimeError(f"normkit: {error}") from None


def materialize(gradient: Tensor) -> Tensor:
    """Autograd may pass a gradient that is negated lazily, or all zeros without memory."""
    if gradient._is_zerotensor():
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    return gradient.resolve_neg()


def in_layout_of(x: Tensor, dy: Tensor) -> Tensor:
    """A GPU gathers slowly, so there a gradient that lies otherwise than x is copied."""
    return (
        torch.empty_like(x, dtype=dy.dtype).copy_(dy)
        if dy.is_cuda and x.stride() != dy.stride()
        else dy
    )
