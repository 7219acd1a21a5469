"""How a call of ours finds the `ignore_padding` block that it is in.

A block is a function mode. So PyTorch keeps it for each thread, guards compiled graphs on it, and
shows it every operation of its own. Our calls are no such operations, and hand themselves over.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode, handle_torch_function

from . import _private
from ._call import Results
from ._checkpoints import recompute_in, running_checkpoints


class Block(TorchFunctionMode):
    def __init__(self, padding: Any) -> None:
        self.padding = padding
        self.backward = _private.current_backward()
        #: Whether another block is open inside this one.
        self.is_hidden = False
        self.outer = [block for block in open_blocks() if block.holds()]
        #: One that is running already will open this block again by itself.
        self.known_checkpoints = weakref.WeakSet(running_checkpoints())

    def __enter__(self) -> Any:
        for block in self.outer:
            block.is_hidden = True
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        for block in self.outer:
            block.is_hidden = False

    def holds(self) -> bool:
        """A backward that starts in the block also runs operations that belong outside it."""
        return not self.is_hidden and self.backward == _private.current_backward()

    def join_checkpoints(self) -> None:
        """Those that are running will open a block with the same padding when they recompute."""
        for checkpoint in running_checkpoints():
            if checkpoint not in self.known_checkpoints:
                self.known_checkpoints.add(checkpoint)
                recompute_in(partial(type(self), self.padding), checkpoint)


def open_blocks() -> list[Block]:
    modes = _private.list_function_modes() if _private.has_function_modes() else ()
    return [mode for mode in modes if isinstance(mode, Block)]


def is_in_block() -> bool:
    """A compiled graph cannot tell whether the block holds, and leaves that to eager code."""
    return any([is_dynamo_compiling() or block.holds() for block in open_blocks()])  # noqa: C419


def join_checkpoints() -> None:
    """For code that takes another way in a block, and so must find one in its second forward."""
    for block in open_blocks():
        if block.holds():
            block.join_checkpoints()


def eagerly(function: Callable[..., Any]) -> Any:
    """The compiler ends its graph here, and compiles nothing that the function calls."""
    return torch.compiler.disable(function) if is_dynamo_compiling() else function


def our_call(serve: Callable[..., Results], settings: Any, operands: Any) -> Results:
    """What a block sees of a call of ours. While it looks, PyTorch takes it off the stack."""
    return serve(settings, operands)


def hand_over(serve: Callable[..., Results], settings: Any, operands: Any) -> Results:
    results: Results = eagerly(handle_torch_function)(our_call, (), serve, settings, operands)
    return results
