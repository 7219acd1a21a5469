"""Says why a call must go to PyTorch's operations instead of our kernels, and counts those."""

import collections

import torch
from torch import Tensor

from .. import _core
from . import _private
from ._block import Block, is_in_block
from ._call import ALL_CODES, CODES
from ._private import count_dispatch_modes, has_function_modes, is_tracing, is_transformed, missing

#: Whether CUDA tensors reach our kernels unasked. False until they have passed on a real GPU.
CUDA_BY_DEFAULT = False
MOST_AXES = 8

wants_cuda = CUDA_BY_DEFAULT
_counts: collections.Counter[str] = collections.Counter()


@_private.untraced
def has_cuda() -> bool:
    try:
        _core.check_cuda()
    except RuntimeError:
        return False
    return True


def takes_cuda() -> bool:
    return wants_cuda and has_cuda()


def find_observer() -> str | None:
    """Names what must see PyTorch's operations, and so would miss a call of the library."""
    has_modes = has_function_modes()
    if has_modes and is_in_block():
        return "padding"
    if missing:
        return "version"
    if is_transformed():
        return "transform"
    if is_tracing():
        return "tracing"
    if count_dispatch_modes():
        return "mode"
    if has_modes:
        # One only sets the default device, and a block that does not hold here does nothing.
        modes = _private.list_function_modes()
        idle = (type(mode) is _private.DeviceContext or isinstance(mode, Block) for mode in modes)
        return None if all(idle) else "mode"
    return None


def find_obstacle(*operands: object) -> str | None:
    """Names what keeps the library from reading one of the tensors."""
    for tensor in operands:
        if not isinstance(tensor, Tensor):
            continue
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            return "tensor subclass"
        if not (tensor.is_cpu or (tensor.is_cuda and takes_cuda())):
            return "device"
        if tensor.dtype not in (CODES if tensor is operands[0] else ALL_CODES):
            return "dtype"
        if tensor.layout != torch.strided or tensor.is_nested or tensor.dim() > MOST_AXES:
            return "layout"
        if not torch.compiler.is_compiling() and tensor.is_neg():
            return "layout"
    return None


@_private.untraced
def count_fallback(reason: str) -> None:
    _counts[reason] += 1


def call_counts() -> dict[str, int]:
    """Returns how many calls have reached our kernels, as in {"layer_norm": 13, ...}.

    There is a key for each norm and for its backward.
    """
    return _core.torch_call_counts()


def fallback_counts() -> dict[str, int]:
    """Returns how many calls normkit has passed on to PyTorch, by reason.

    A compiled or exported graph counts while it is made, not when it runs.
    """
    return dict(_counts)
