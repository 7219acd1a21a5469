"""Puts our kernels in the place of PyTorch's, and takes them out again.

LayerNorm, GroupNorm and BatchNorm have operators below autograd, which the extension replaces.
On a CPU, RMSNorm and InstanceNorm are made of other operators, so those two take the route of the
modules. On a GPU, where the host's time counts for more, every norm is replaced in C: RMSNorm has
its own operators there, and InstanceNorm ends in BatchNorm's.
"""

import contextlib
import functools
import threading
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import _core
from . import _fallbacks, _formula, _passes, _private, _route
from ._call import INSTANCE, RMS

#: Our kernels read their arguments by position, so a changed schema must stop them.
IN_C = {
    "native_layer_norm": "Tensor int[] Tensor? Tensor? float",
    "native_layer_norm_backward": "Tensor Tensor int[] Tensor Tensor Tensor? Tensor? bool[]",
    "native_group_norm": "Tensor Tensor? Tensor? int int int int float",
    "native_group_norm_backward": "Tensor Tensor Tensor Tensor Tensor? int int int int bool[]",
    "native_batch_norm": "Tensor Tensor? Tensor? Tensor? Tensor? bool float float",
    "native_batch_norm_backward": "Tensor Tensor" + " Tensor?" * 5 + " bool float bool[]",
}
ON_CUDA = {
    "cudnn_batch_norm": "Tensor Tensor Tensor? Tensor? Tensor? bool float float",
    "cudnn_batch_norm_backward": "Tensor Tensor Tensor" + " Tensor?" * 4 + " float Tensor",
    "_fused_rms_norm": "Tensor int[] Tensor? float?",
    "_fused_rms_norm_backward": "Tensor Tensor int[] Tensor Tensor? bool[]",
}
IN_PYTHON = {
    "rms_norm": "Tensor int[] Tensor? float?",
    "instance_norm": "Tensor" + " Tensor?" * 4 + " bool float float bool",
}

aten = torch.ops.aten
_lock = threading.RLock()
#: The overrides in Python, while they are in force.
_libraries: list[torch.library.Library] = []
#: For each device whose kernels are ours, the operators that are replaced in C.
_replaced: dict[str, list[str]] = {}
#: What they replace, by operator and device.
_pytorchs_kernels: dict[tuple[str, str], Any] = {}


def spell(kind: Any) -> str:
    suffix = {"OptionalType": "?", "ListType": "[]"}.get(kind.kind())
    return str(kind) if suffix is None else f"{kind.getElementType()}{suffix}"


def check_schemas(operators: dict[str, str]) -> None:
    for name, expected in operators.items():
        schema = _private.get_schema(f"aten::{name}", "")
        if [spell(argument.type) for argument in schema.arguments] != expected.split():
            raise RuntimeError(f"normkit does not know PyTorch {torch.__version__}'s {schema}")


# ---- The way back from C ----


_pending = threading.local()


class Raiser(Tensor):
    """Raises this thread's pending error at any operation. `throw_through`, in C, says why."""

    @classmethod
    def __torch_dispatch__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise vars(_pending).pop("error")


with _private.unseen():
    RAISER = torch.empty(0, device="cpu").as_subclass(Raiser)


def count_results(name: str) -> int:
    return len(_private.get_schema(f"aten::{name}", "").returns)


def call_pytorchs_kernel(name: str, *arguments: Any) -> Any:
    """For a call that the extension has refused. It throws an exception of PyTorch's on."""
    _fallbacks.count_fallback("arguments")
    on_cuda = name in ON_CUDA or any(getattr(each, "is_cuda", False) for each in arguments)
    device = "CUDA" if on_cuda else "CPU"
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, device))
    try:
        return _pytorchs_kernels[name, device].call_boxed(keys, *arguments)
    except Exception as error:
        _pending.error = error.with_traceback(None)
        _core.torch_report_error(str(error) or repr(error), getattr(RAISER, _private.ADDRESS))
        return (None,) * count_results(name)


@functools.cache
def define_fallback_operators() -> None:
    for name, kinds in (IN_C | ON_CUDA).items():
        arguments = ", ".join(f"{kind} argument{i}" for i, kind in enumerate(kinds.split()))
        results = ", ".join(["Tensor"] * count_results(name))
        kernel = functools.partial(call_pytorchs_kernel, name)
        schema = f"pytorchs_{name}({arguments}) -> ({results})"
        _passes.define(schema, "CompositeExplicitAutograd", kernel)
    for name in IN_PYTHON:
        _private.keep_decomposable(getattr(aten, name).default)


# ---- The overrides in Python ----


def try_kernels(settings: tuple[Any, ...], operands: tuple[Any, ...]) -> Tensor | None:
    if _formula.thread.wants_pytorch or torch.compiler.is_compiling():
        return None
    # A checkpoint's two forwards must save the same tensors, and one may come after `disable`.
    if torch.is_grad_enabled() and _private.has_saved_tensors_hooks():
        _passes.check_storage(operands)
        _fallbacks.count_fallback("checkpoint")
        return None
    results = _route.try_kernels(settings, operands)
    return None if results is None else results[0]


def rms_norm(x: Tensor, shape: list[int], weight: Any = None, eps: Any = None) -> Any:
    y = try_kernels((RMS, True, eps, tuple(shape)), (x, weight, None))
    return _private.decompose(aten.rms_norm.default, x, shape, weight, eps) if y is None else y


def instance_norm(*arguments: Any) -> Any:
    *tensors, training, momentum, eps, _cudnn_enabled = arguments
    y = try_kernels((INSTANCE, True, eps, (), 0, training), (*tensors, momentum))
    return _private.decompose(aten.instance_norm.default, *arguments) if y is None else y


# ---- Switching ----


def take_over(device: str) -> None:
    in_c = IN_C | ON_CUDA if device == "CUDA" else IN_C
    check_schemas(in_c | IN_PYTHON)
    _private.spend_override_warning()
    define_fallback_operators()
    kernels = {name: torch.library.get_kernel(f"aten::{name}", device) for name in in_c}
    _replaced[device] = [name for name in in_c if not _private.is_from_dsl(kernels[name])]
    for name in _replaced[device]:
        _pytorchs_kernels[name, device] = kernels[name]
        _core.torch_override(name, device == "CUDA", True)
    if device == "CPU":
        _libraries.append(library := torch.library.Library("aten", "IMPL"))
        for key in ("AutogradCPU", "CPU"):  # inference mode skips the first
            library.impl("rms_norm", rms_norm, key)
            library.impl("instance_norm", instance_norm, key)


def hand_back(device: str) -> None:
    for name in _replaced.pop(device):
        _core.torch_override(name, device == "CUDA", False)
    if device == "CPU":
        _private.destroy_library(_libraries.pop())


def switch(enabled: bool, cuda: bool) -> None:
    """The whole state: whether `enable` is in force, and whether CUDA tensors are ours."""
    with _lock:
        if cuda != _fallbacks.wants_cuda:
            _fallbacks.wants_cuda = cuda
            _route.runners.clear()
        for device, wanted in (("CPU", enabled), ("CUDA", enabled and _fallbacks.takes_cuda())):
            if wanted != (device in _replaced):
                (take_over if wanted else hand_back)(device)


def enable(*, cuda: bool = False) -> AbstractContextManager[object]:
    """Runs PyTorch's five norms on CPU tensors through normkit, in the whole process.

    `cuda=True` also calls `use_cuda_kernels()`. As `with enable():`, it restores the earlier state
    at the end. Do not switch while another thread is inside a norm: PyTorch does not guard its
    kernel table against that.
    """
    if cuda:
        _core.check_cuda()
    scope = contextlib.ExitStack()
    with _lock:
        scope.callback(switch, is_enabled(), _fallbacks.wants_cuda)
        switch(True, cuda or _fallbacks.wants_cuda)
    return scope


def disable() -> None:
    """Brings PyTorch's own kernels back. Graphs that were recorded meanwhile still work."""
    switch(False, _fallbacks.wants_cuda)


def is_enabled() -> bool:
    """Returns whether `enable` is in force."""
    return bool(_replaced)


def use_cuda_kernels(on: bool = True) -> None:
    """Says whether CUDA tensors reach normkit's kernels, by every route, or go to PyTorch's.

    By default they go to PyTorch's. Raises RuntimeError if there is no GPU for ours to use.
    """
    if on:
        _core.check_cuda()
    switch(is_enabled(), on)
