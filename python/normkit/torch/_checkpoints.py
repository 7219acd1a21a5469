"""Makes a checkpoint's second forward, in backward, enter a function mode of its first."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode

from . import _private

MakeMode = Callable[[], TorchFunctionMode]


def running_functions() -> list[FunctionCtx]:
    """The nodes of the autograd Functions whose `forward` is on the call stack.

    A reentrant checkpoint is such a Function, whoever wrote it, and shows nowhere else.
    """
    frame: FrameType | None = sys._getframe()
    firsts = []
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            firsts.append(frame.f_locals.get(code.co_varnames[0]))
        frame = frame.f_back
    return [first for first in firsts if isinstance(first, FunctionCtx)]


def running_checkpoints() -> list[Any]:
    return [*running_functions(), *_private.open_checkpoints()]


def wrap_backward(make_mode: MakeMode, node: Any) -> None:
    """After an error the second hook is not called, but autograd restores the modes itself."""
    entered = []

    def enter(_: object) -> None:
        entered.append(make_mode().__enter__())

    node.register_prehook(enter)
    node.register_hook(lambda *_: entered.pop().__exit__(None, None, None))


def recompute_in(make_mode: MakeMode, checkpoint: Any) -> None:
    if isinstance(checkpoint, FunctionCtx):
        wrap_backward(make_mode, checkpoint)
        return
    recompute = getattr(checkpoint, _private.RECOMPUTE)

    def recompute_in_mode(*arguments: Any, **keywords: Any) -> Any:
        with make_mode():
            return recompute(*arguments, **keywords)

    setattr(checkpoint, _private.RECOMPUTE, recompute_in_mode)
