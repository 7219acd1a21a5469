"""Decides whether a call goes to our kernels or to PyTorch's, and counts both."""

import collections
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import Tensor

from .. import _core
from ._library import CODES, can_serve, find_observer, is_transformed

MOST_AXES = 8
#: Below this, calling an operator from a compiled graph costs more than it saves.
FEWEST_COMPILED_ELEMENTS = 1 << 18

Function = TypeVar("Function")
Policy = Literal["auto", "always"]
compile_policy: Policy = "auto"

_fallbacks: collections.Counter[str] = collections.Counter()


def untraced(function: Function) -> Function:
    """Dynamo runs it instead of tracing it. PyTorch's own decorator would import all of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@untraced
def count_fallback(reason: str) -> None:
    _fallbacks[reason] += 1


@untraced
def is_exporting() -> bool:
    """Traced by PyTorch 2.10, this would be true in any compilation."""
    return torch.compiler.is_exporting()


def find_obstacle(*tensors: Tensor | None) -> str | None:
    for tensor in tensors:
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"normkit: expected a tensor or None, not {type(tensor).__name__}")
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            return "tensor subclass"
        if not (tensor.is_cpu or tensor.is_cuda):
            return "device"
        if tensor.dtype not in CODES:
            return "dtype"
        if tensor.layout != torch.strided or tensor.is_nested or tensor.dim() > MOST_AXES:
            return "layout"
    return None


def explain_refusal(*tensors: Tensor | None) -> str:
    lacks_gpu = any(getattr(tensor, "is_cuda", False) for tensor in tensors) and not has_cuda()
    return find_observer() or find_obstacle(*tensors) or ("device" if lacks_gpu else "layout")


def has_cuda() -> bool:
    try:
        _core.check_cuda()
    except RuntimeError:
        return False
    return True


def set_compile_policy(policy: Policy) -> None:
    """Says when a graph from `torch.compile` calls our kernels instead of the compiler's own.

    "auto", the default, does so where that is known to be faster. "always" has our accuracy and
    reproducibility, but keeps the compiler from joining a norm to its neighbours.
    """
    global compile_policy  # noqa: PLW0603
    if policy not in get_args(Policy):
        raise ValueError(f"policy is {policy!r}, but must be one of {get_args(Policy)}")
    compile_policy = policy


def takes_operator(tensors: tuple[Any, ...], may_gain: bool) -> bool:
    """For a call that we cannot serve at once. If it is passed on, this counts why."""
    reason: str | None
    if not torch.compiler.is_compiling():
        reason = explain_refusal(*tensors)
    elif is_exporting():
        reason = "export"
    elif is_transformed():
        reason = "transform"
    else:
        reason = find_obstacle(*tensors) or (None if may_gain else "compiler")
    if reason is not None:
        count_fallback(reason)
    return reason is None


def outruns_compiler(x: Tensor) -> bool:
    """A dynamic size counts as the one being compiled for, and adds no guard."""
    size: int | torch.SymInt = x.numel()
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    if x.is_cpu and hint is not None and hint >= FEWEST_COMPILED_ELEMENTS:
        return True
    count_fallback("compiler")
    return False


def can_serve_backward(compiled: bool, *gradients: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        count_fallback("double backward")
        return False
    if compiled or can_serve(*gradients):
        return True
    count_fallback("compiler" if torch.compiler.is_compiling() else explain_refusal(*gradients))
    return False


def call_counts() -> dict[str, int]:
    """Returns how many calls have reached our kernels, as in {"layer_norm": 13, ...}.

    There is a key for each norm and for its backward. Under `enable`, PyTorch's InstanceNorm counts
    as group_norm, or as batch_norm on CUDA and when it uses running statistics.
    """
    return _core.torch_call_counts()


def fallback_counts() -> dict[str, int]:
    """Returns how many calls our modules and functions have passed on to PyTorch, by reason.

    A compiled or exported graph counts while it is made, not when it runs.
    """
    return dict(_fallbacks)
