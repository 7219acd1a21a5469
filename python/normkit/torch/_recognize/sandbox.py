"""Runs Python code that can reach nothing but stand-ins, and writes down all that it reads.

The code gets a stand-in for each global, argument and attribute. Numbers and the like are handed
over as they are. Every read becomes a line of a *guard*: a function that repeats the reads, and
tells whether they give the same. While they do, the code would take the same path again. Whatever
could have an effect is refused, so running the code here changes nothing.
"""

import builtins
import contextlib
import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sized
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .. import _private
from .candidates import is_ours, variables_of
from .graph import HOMES

#: Takes a module, and the positional and keyword arguments of its `forward`. Gives the tensors
#: and the modules that the traced program takes, or None if a read has changed.
Guard = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], tuple[Any, Any] | None]

MOST_READS = 500
ABSENT = object()
CONSTANTS = (int, float, str, type(None), type(...), torch.dtype, torch.device, torch.Size)
CONSTANTS += (torch.memory_format, torch.layout)  # type: ignore[assignment]
#: Their results depend on their arguments alone.
PURE_BUILTINS = "abs all any bool dict divmod enumerate float getattr hasattr int len list map max"
PURE_BUILTINS += " min pow range reversed round set slice sorted str sum tuple zip"
PURE = [getattr(builtins, name) for name in PURE_BUILTINS.split()]
PURE += [*filter(callable, vars(math).values()), operator.index, contextlib.nullcontext]
PURE += [torch.finfo, torch.promote_types, torch.Size, torch.device, _private.assert_true]
PURE_IDS = set(map(id, PURE))
CACHED_FUNCTION = type(functools.cache(id))
#: All instances of a class see the same one of these, so a guard can ask for that very object.
SHARED = FunctionType, CACHED_FUNCTION, ModuleType, type


class Untraceable(BaseException):
    """It is no Exception, so that the traced code does not take it for an error of its own."""


def is_constant(value: object) -> bool:
    if type(value) is tuple:
        return all(map(is_constant, value))
    return isinstance(value, CONSTANTS)


def name_of(thing: object) -> str:
    return str(getattr(thing, "__name__", type(thing).__name__))


def is_pytorchs(function: Any) -> bool:
    """Whether it is one of PyTorch's operations or switches, and no patch of one."""
    if type(function) is FunctionType:
        home = function.__globals__.get("__name__")
        return home in HOMES - {"torch"} or function is torch.is_tensor
    return inspect.isbuiltin(function) and str(function.__module__).startswith("torch")


class Outside:
    """Stands for an object that the code may look at, and call if the sandbox can follow."""

    __slots__ = ("_normkit",)

    def __init__(self, sandbox: "Sandbox", variable: str, real: Any) -> None:
        object.__setattr__(self, "_normkit", (sandbox, variable, real))

    def __getattr__(self, name: str) -> Any:
        sandbox, variable, real = self._normkit
        found = None if isinstance(real, type) else inspect.getattr_static(type(real), name, None)
        if isinstance(found, property):  # as a parametrization makes
            return sandbox.read(f"getattr(type({variable}), {name!r}).fget")(self)
        quick = None if found else _private.quick_read(real, variable, name)
        value = sandbox.read(quick or attribute(variable, name))
        if value is ABSENT:
            raise AttributeError(name)
        return value

    def __setattr__(self, name: str, value: object) -> None:
        sandbox, variable, _ = self._normkit
        sandbox.forget(attribute(variable, name))
        sandbox.refuse(f"it sets the attribute {name}")

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._normkit[0].call(self, arguments, keywords)

    def __getitem__(self, key: Any) -> Any:
        return ask(self, "{}[{}]", key)

    def __contains__(self, key: Any) -> Any:
        return ask(self, "{1} in {0}", key)

    def __eq__(self, other: object) -> Any:
        return ask(self, "{} == {}", other)

    def __len__(self) -> Any:
        return ask(self, "len({})")

    def __bool__(self) -> Any:
        return ask(self, "bool({})")

    def __iter__(self) -> Iterator[Any]:
        sandbox, _, real = self._normkit
        if not isinstance(real, Sized):
            sandbox.refuse("it uses up an iterator")
        items: tuple[Any, ...] = ask(self, "tuple({})")
        return iter(items)

    __hash__ = object.__hash__


def attribute(variable: str, name: str) -> str:
    return f"getattr({variable}, {name!r}, ABSENT)"


def ask(outside: Outside, question: str, *others: Any) -> Any:
    sandbox = outside._normkit[0]
    return sandbox.read(question.format(*map(sandbox.spell, (outside, *others))))


class Globals(dict[str, Any]):
    """Python asks this for each global and builtin name. It stays empty unless the code writes."""

    def __init__(self, sandbox: "Sandbox", real: dict[str, Any]) -> None:
        # An import does not go by way of `__missing__`.
        super().__init__(__builtins__={"__import__": self.load})
        self.sandbox, self.real = sandbox, real

    def load(self, name: str, _: Any, __: Any, names: Any, level: int) -> Any:
        """The guard imports too, as the real function does at each call."""
        real = self.sandbox.keep(self.real)
        return self.sandbox.read(f"__import__({name!r}, {real}, None, {names!r}, {level})")

    def __missing__(self, name: str) -> Any:
        sandbox = self.sandbox
        value = sandbox.read(f"{sandbox.keep(self.real)}.get({name!r}, ABSENT)")
        if value is not ABSENT:
            return value
        own: dict[str, Any] = {
            "isinstance": sandbox.is_instance,
            "type": sandbox.type_of,
            "super": sandbox.super_of,
        }
        return own.get(name) or sandbox.read(sandbox.keep(vars(builtins).get(name)))


class Sandbox:
    """A subclass says what becomes of tensors, of PyTorch's functions and of calls of modules."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.constants: dict[str, Any] = {"ABSENT": ABSENT}
        self.variables: dict[str, Any] = {"module": module, "args": args, "kwargs": kwargs}
        #: For each expression that was read: the lines that check it, and what the code got.
        self.lines: dict[str, str] = {}
        self.values: dict[str, Any] = {}
        #: For each object with a stand-in, by its id: its first variable, and the stand-in.
        self.objects: dict[int, tuple[str, Any]] = {}
        #: Kept apart from the exception, which the code may swallow.
        self.refusal: str | None = None

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise Untraceable

    def take_tensor(self, variable: str, tensor: Tensor) -> Any:
        raise NotImplementedError

    def call_pytorch(self, function: Any, arguments: Any, keywords: Any) -> Any:
        raise NotImplementedError

    def call_module(self, module: Outside, arguments: Any, keywords: Any) -> Any:
        raise NotImplementedError

    def real(self, value: Any) -> Any:
        """What a stand-in stands for."""
        if type(value) is tuple:
            return tuple(map(self.real, value))
        return value._normkit[2] if type(value) is Outside else value

    # ---- Reading ----

    def keep(self, value: object) -> str:
        """A name by which the guard knows the object."""
        name = next((name for name, each in self.constants.items() if each is value), None)
        name = name or f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def spell(self, value: Any) -> str:
        if type(value) is Outside:
            return str(value._normkit[1])
        if not (is_constant(value) or id(value) in PURE_IDS):
            self.refuse(f"it hands a {name_of(type(self.real(value)))} to code that is not traced")
        return repr(value) if type(value) in (int, str) else self.keep(value)

    def read(self, expression: str) -> Any:
        if expression not in self.values:
            if len(self.variables) > MOST_READS:
                self.refuse("it is too long to be a norm")
            value = eval(expression, self.constants | self.variables)
            variable = f"v{len(self.variables)}"
            self.variables[variable] = value
            check = self.check_of(variable, value)
            self.lines[expression] = f"{variable} = {expression}\nif {check}: return None"
            self.values[expression] = self.stand_in(variable, value)
        return self.values[expression]

    def forget(self, expression: str) -> None:
        """A counter would otherwise fail its guard at every call, and be traced again."""
        if expression in self.values and is_constant(self.values[expression]):
            del self.lines[expression], self.values[expression]

    def check_of(self, variable: str, value: Any) -> str:
        """A condition that holds if the variable's value is no longer as good as this one."""
        if id(value) in self.objects:
            return f"{variable} is not {self.objects[id(value)][0]}"
        is_single = value is None or value is ABSENT or type(value) in (bool, torch.dtype)
        if is_single or inspect.isbuiltin(value) or isinstance(value, SHARED):
            return f"{variable} is not {self.keep(value)}"
        check = f"type({variable}) is not {self.keep(type(value))}"
        if is_constant(value):
            return f"{check} or {variable} != {self.keep(value)}"
        if type(value) is tuple:
            return f"{check} or len({variable}) != {len(value)}"
        # The code may ask whether two are the same, which no stand-in can notice.
        alike = [n for n, _ in self.objects.values() if type(self.variables[n]) is type(value)]
        return " or ".join([check, *(f"{variable} is {name}" for name in alike)])

    def stand_in(self, variable: str, value: Any) -> Any:
        is_error = isinstance(value, type) and issubclass(value, Exception)
        if value is ABSENT or is_constant(value) or id(value) in PURE_IDS or is_error:
            return value
        if type(value) is tuple:
            return tuple(self.read(f"{variable}[{place}]") for place in range(len(value)))
        if id(value) not in self.objects:
            take = (
                self.take_tensor if isinstance(value, Tensor) else functools.partial(Outside, self)
            )
            self.objects[id(value)] = variable, take(variable, value)
        return self.objects[id(value)][1]

    def guard(self, result: str) -> tuple[str, Guard]:
        """Its source, and the function. `result` is what it returns if nothing has changed."""
        body = "\n".join([*self.lines.values(), f"return {result}"]).replace("\n", "\n  ")
        source = (
            f"def guard(module, args, kwargs):\n try:\n  {body}\n except Exception: return None"
        )
        names = dict(self.constants)
        exec(source, names)
        return source, names["guard"]

    # ---- Calling ----

    def call(self, callee: Outside, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        real = self.real(callee)
        if isinstance(real, nn.Module):
            return self.call_module(callee, arguments, keywords)
        if type(real) is MethodType:
            return ask(callee, "{}.__func__")(ask(callee, "{}.__self__"), *arguments, **keywords)
        is_query = is_pytorchs(real) and real.__name__.lstrip("_").startswith(("is_", "get_"))
        if type(real) is CACHED_FUNCTION or (is_query and is_constant(arguments)):
            named = [f"{name}={self.spell(value)}" for name, value in keywords.items()]
            spelled = ", ".join([*map(self.spell, arguments), *named])
            return self.read(f"{self.spell(callee)}({spelled})")
        if is_pytorchs(real) or real is torch.autocast:
            return self.call_pytorch(real, arguments, keywords)
        if type(real) is not FunctionType or is_ours(real):
            self.refuse(f"it calls {name_of(real)}")
        return self.run(callee, arguments, keywords)

    def run(self, function: Outside, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Runs a copy of the function, which has stand-ins for all that the real one can see."""
        real, variable = self.real(function), self.spell(function)
        names, filled = real.__code__.co_freevars, variables_of(real)
        shared = [
            self.read(f"{variable}.__closure__[{place}].cell_contents") if name in filled else None
            for place, name in enumerate(names)
        ]
        cells, namespace = tuple(map(CellType, shared)), Globals(self, real.__globals__)
        defaults = self.read(f"{variable}.__defaults__") if real.__defaults__ else None
        copy = FunctionType(real.__code__, namespace, None, defaults, cells)
        copy.__kwdefaults__ = {
            name: self.read(f"{variable}.__kwdefaults__[{name!r}]")
            for name in real.__kwdefaults__ or ()
        }
        result = copy(*arguments, **keywords)
        pairs = zip(cells, shared, strict=True)
        if len(namespace) > 1 or any(cell.cell_contents is not value for cell, value in pairs):
            self.refuse("it sets a variable outside itself")
        return result

    # ---- The builtins that would see through a stand-in ----

    def is_instance(self, value: Any, classes: Any) -> bool:
        return isinstance(self.real(value), self.real(classes))

    def type_of(self, value: Any) -> Any:
        return self.read(self.keep(type(self.real(value))))

    def super_of(self, *arguments: Any) -> Any:
        if not arguments:
            caller = sys._getframe(1)
            arguments = caller.f_locals["__class__"], caller.f_locals[caller.f_code.co_varnames[0]]
        return self.read(f"super({', '.join(map(self.spell, arguments))})")
