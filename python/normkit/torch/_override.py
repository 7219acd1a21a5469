"""Puts our kernels in the place of PyTorch's, and takes them out again."""

import contextlib
import threading
import warnings
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from .. import _core
from ._instance_norm import instance_norm

#: The C kernels read their arguments by position, so a changed schema must stop them.
ARGUMENTS = {
    "native_layer_norm": "Tensor List[int] Tensor? Tensor? float",
    "native_layer_norm_backward": (
        "Tensor Tensor List[int] Tensor Tensor Tensor? Tensor? List[bool]"
    ),
    "_fused_rms_norm": "Tensor List[int] Tensor? float?",
    "_fused_rms_norm_backward": "Tensor Tensor List[int] Tensor Tensor? List[bool]",
    "native_group_norm": "Tensor Tensor? Tensor? int int int int float",
    "native_group_norm_backward": "Tensor Tensor Tensor Tensor Tensor? int int int int List[bool]",
    "native_batch_norm": "Tensor Tensor? Tensor? Tensor? Tensor? bool float float",
    "native_batch_norm_backward": "Tensor Tensor" + " Tensor?" * 5 + " bool float List[bool]",
}
#: PyTorch has no CPU kernel for it, and a graph recorded before `disable` may still need one.
PERMANENT = "_fused_rms_norm_backward"

_lock = threading.Lock()
#: For each device whose kernels are ours, its overrides in Python.
_libraries: dict[str, torch.library.Library] = {}


def check_schemas() -> None:
    for name, expected in ARGUMENTS.items():
        schema = getattr(torch.ops.aten, name).default._schema
        types = [argument.type for argument in schema.arguments]
        names = [f"{t.getElementType()}?" if t.kind() == "OptionalType" else str(t) for t in types]
        if names != expected.split():
            raise RuntimeError(f"normkit does not know PyTorch {torch.__version__}'s {schema}")


def spend_override_warning() -> None:
    """PyTorch warns once of any override. From C the warning goes past Python's filters."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library = torch.library.Library("aten", "IMPL")
        # An operator that nothing uses, since other threads may be running.
        library.impl("_test_optional_intlist", lambda *args: None, "CPU")
        library._destroy()


def batch_norm_without_cudnn(*arguments: Any) -> Tensor:
    *same_as_native, _cudnn_enabled = arguments
    return torch.native_batch_norm(*same_as_native)[0]


def take_over(device: str) -> None:
    check_schemas()
    spend_override_warning()
    for name in ARGUMENTS:
        _core.torch_override(name, device == "CUDA", True)
    library = _libraries[device] = torch.library.Library("aten", "IMPL")
    # These are made of other operators, so autograd must see through them.
    for key in (f"Autograd{device}", device):
        library.impl("instance_norm", instance_norm, key)
        if device == "CUDA":
            library.impl("batch_norm", batch_norm_without_cudnn, key)


def hand_back(device: str) -> None:
    with _lock:
        if device in _libraries:
            for name in ARGUMENTS:
                _core.torch_override(name, device == "CUDA", (name, device) == (PERMANENT, "CPU"))
            _libraries.pop(device)._destroy()


def enable(*, cuda: bool = False) -> AbstractContextManager[object]:
    """Runs PyTorch's five norms on CPU tensors through normkit, in the whole process.

    `cuda=True` takes over CUDA tensors too, and raises RuntimeError if there is no GPU to use.
    As `with enable():`, it restores the earlier state at the end. Do not switch while another
    thread is inside a norm: PyTorch does not guard its kernel table against that.
    """
    if cuda:
        _core.check_cuda()
    scope = contextlib.ExitStack()
    with _lock:
        for device in ("CUDA", "CPU") if cuda else ("CPU",):
            if device not in _libraries:
                take_over(device)
                scope.callback(hand_back, device)
    return scope


def disable() -> None:
    """Brings PyTorch's own kernels back. Graphs that were recorded meanwhile still work."""
    for device in list(_libraries):
        hand_back(device)


def is_enabled() -> bool:
    """Returns whether `enable` is in force."""
    return bool(_libraries)
