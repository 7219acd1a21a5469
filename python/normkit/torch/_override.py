"""Puts our kernels in the place of PyTorch's, and takes them out again.

LayerNorm, GroupNorm and BatchNorm have operators below autograd, which the extension replaces.
RMSNorm and InstanceNorm are made of other operators, so those two take the route of the modules.
"""

import contextlib
import functools
import threading
from contextlib import AbstractContextManager
from typing import Any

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
IN_PYTHON = {
    "rms_norm": "Tensor int[] Tensor? float?",
    "instance_norm": "Tensor" + " Tensor?" * 4 + " bool float float bool",
}

aten = torch.ops.aten
_lock = threading.RLock()
#: For each device whose kernels are ours, its overrides in Python.
_libraries: dict[str, torch.library.Library] = {}
#: What they replace, by operator and device.
_pytorchs_kernels: dict[tuple[str, str], Any] = {}


def spell(kind: Any) -> str:
    suffix = {"OptionalType": "?", "ListType": "[]"}.get(kind.kind())
    return str(kind) if suffix is None else f"{kind.getElementType()}{suffix}"


def check_schemas() -> None:
    for name, expected in (IN_C | IN_PYTHON).items():
        schema = _private.get_schema(f"aten::{name}", "")
        if [spell(argument.type) for argument in schema.arguments] != expected.split():
            raise RuntimeError(f"normkit does not know PyTorch {torch.__version__}'s {schema}")


# ---- The way back from C ----


def call_pytorchs_kernel(name: str, *arguments: Any) -> Any:
    """For a call that the extension has refused. It throws our exception on, as a RuntimeError."""
    _fallbacks.count_fallback("arguments")
    device = "CUDA" if any(getattr(each, "is_cuda", False) for each in arguments) else "CPU"
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, device))
    try:
        return _pytorchs_kernels[name, device].call_boxed(keys, *arguments)
    except Exception as error:
        _core.torch_report_error(str(error) or repr(error))
        return None, None, None


@functools.cache
def define_fallback_operators() -> None:
    for name, kinds in IN_C.items():
        arguments = ", ".join(f"{kind} argument{i}" for i, kind in enumerate(kinds.split()))
        schema = f"pytorchs_{name}({arguments}) -> (Tensor, Tensor, Tensor)"
        kernel = functools.partial(call_pytorchs_kernel, name)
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


def batch_norm_without_cudnn(*arguments: Any) -> Tensor:
    *same_as_native, _cudnn_enabled = arguments
    return torch.native_batch_norm(*same_as_native)[0]


# ---- Switching ----


def take_over(device: str) -> None:
    check_schemas()
    _private.spend_override_warning()
    define_fallback_operators()
    for name in IN_C:
        _pytorchs_kernels[name, device] = torch.library.get_kernel(f"aten::{name}", device)
        _core.torch_override(name, device == "CUDA", True)
    library = _libraries[device] = torch.library.Library("aten", "IMPL")
    # Inference mode skips the first key.
    for key in (f"Autograd{device}", device):
        library.impl("rms_norm", rms_norm, key)
        library.impl("instance_norm", instance_norm, key)
        if device == "CUDA":
            library.impl("batch_norm", batch_norm_without_cudnn, key)


def hand_back(device: str) -> None:
    for name in IN_C:
        _core.torch_override(name, device == "CUDA", False)
    _private.destroy_library(_libraries.pop(device))


def switch(enabled: bool, cuda: bool) -> None:
    """The whole state: whether `enable` is in force, and whether CUDA tensors are ours."""
    with _lock:
        if cuda != _fallbacks.wants_cuda:
            _fallbacks.wants_cuda = cuda
            _route.runners.clear()
        for device, wanted in (("CPU", enabled), ("CUDA", enabled and _fallbacks.takes_cuda())):
            if wanted != (device in _libraries):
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
    return bool(_libraries)


def use_cuda_kernels(on: bool = True) -> None:
    """Says whether CUDA tensors reach normkit's kernels, by every route, or go to PyTorch's.

    By default they go to PyTorch's. Raises RuntimeError if there is no GPU for ours to use.
    """
    if on:
        _core.check_cuda()
    switch(is_enabled(), on)
