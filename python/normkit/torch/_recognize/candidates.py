"""Tells from a class's code whether its `forward` may compute a norm, without running it.

A wrong yes costs one trace. A wrong no leaves a norm to PyTorch. Neither can change a result.
"""

import dis
import functools
import inspect
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import fx, nn

from .._forwards import home_of
from .graph import WHOLE_NORMS

#: A module with more than this many inside it is a block or a model, whose `forward` we leave.
MOST_MODULES = 12
#: How many calls deep a norm may lie below `forward`.
DEEPEST = 4

#: Every norm takes a root, by one of these or as a power of a reduction.
ROOTS = {*WHOLE_NORMS, "rsqrt", "sqrt", "std", "std_mean", "norm", "vector_norm"}
POWERS = {"pow", "**"}
REDUCTIONS = {"mean", "sum", "var", "var_mean"}

OUR_FOLDER = f"{Path(__file__).parents[2]}{os.sep}"


def is_ours(function: object) -> bool:
    return type(function) is FunctionType and function.__code__.co_filename.startswith(OUR_FOLDER)


@functools.lru_cache(maxsize=4096)
def paths_in(code: CodeType) -> list[list[str]]:
    """Its dotted names. One that does not start at a variable, as in `f(x).mean`, starts at ""."""
    paths = [[""]]
    for instruction in dis.get_instructions(code):
        kind, name = instruction.opname, instruction.argval
        if kind in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            paths[-1].append(name)
        elif kind.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")):
            paths.append([name if isinstance(name, str) else name[-1]])  # one may load two
        elif kind == "BINARY_OP" and instruction.argrepr == "**":
            paths += [["", "**"], [""]]
        elif isinstance(name, CodeType):
            paths += [*paths_in(name), [""]]
        elif kind != "EXTENDED_ARG" and paths[-1] != [""]:
            paths.append([""])
    return [path for path in paths if path != [""]]


def variables_of(function: FunctionType) -> dict[str, Any]:
    """Those that it shares with an enclosing function, as a decorator's wrapper does."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != type(cell)()}


def methods_named(cls: type, name: str) -> list[Any]:
    """From the class's own to its furthest base's."""
    found = [vars(base)[name] for base in cls.__mro__ if name in vars(base)]
    return [each.__func__ if isinstance(each, staticmethod) else each for each in found]


def names_used(function: Any, cls: type, seen: set[Any], depth: int = 0) -> Iterator[str]:
    """The names of tensor operations in the function, and in the functions that it calls."""
    if inspect.isbuiltin(function) or home_of(function).startswith("torch.nn.functional"):
        if function.__module__ != math.__name__:
            yield function.__name__.removeprefix("linalg_")
        return
    if type(function) is not FunctionType or function in seen or depth > DEEPEST:
        return
    if is_ours(function):
        return
    seen.add(function)
    code, shared = function.__code__, variables_of(function)
    receiver = code.co_varnames[0] if code.co_argcount and depth == 0 else "self"
    for first, *rest in paths_in(code):
        if first == receiver and rest:  # a submodule may well be called `norm`
            called = methods_named(cls, rest[0])[:1]
            rest[:] = [name for name in rest[1:] if name != "norm"]
        elif first == "super":
            called = methods_named(cls, code.co_name)
        else:
            found = shared.get(first, function.__globals__.get(first))
            while rest and isinstance(found, ModuleType | type):
                found = inspect.getattr_static(found, rest.pop(0), None)
            called = [found]
        yield from (name for name in rest if name not in WHOLE_NORMS)  # tensors lack those
        for each in called:
            yield from names_used(each, cls, seen, depth + 1)


def may_compute_norm(cls: type) -> bool:
    if issubclass(cls, fx.GraphModule):  # its `forward` is generated anew when it is copied
        return False
    forward = methods_named(cls, "forward")[0]
    if type(forward) is not FunctionType:
        return False
    names = {name.removesuffix("_") for name in names_used(forward, cls, set())}
    return bool(names & ROOTS or (names & POWERS and names & REDUCTIONS))


def is_small(module: nn.Module) -> bool:
    return next(itertools.islice(module.modules(), MOST_MODULES + 1, None), None) is None
