"""Records what a module's `forward` does to its tensors, as an fx graph.

Each operation also runs on zeros of the real tensors' types and layouts, which gives its result's.
Meta tensors would do too, but their first use imports the whole compiler.
"""

import contextlib
import operator
import weakref
from collections.abc import Callable
from functools import partialmethod
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from .. import _private
from .._call import Operands
from .._plan import require_servable, usual_output
from .graph import (
    CASTS,
    FRESH,
    RESHAPES,
    SIGNATURES,
    arguments_of,
    describe,
    facts,
    is_in_place,
    is_tensor,
    name_of,
    plain_name,
)
from .match import whole_norm
from .sandbox import CONSTANTS, Outside, Sandbox, Untraceable, ask

ELEMENTWISE = (
    "abs addcmul elu exp hardsigmoid hardswish hardtanh mish neg prelu relu6 softplus tanh"
)
VIEWS = "chunk detach expand getitem narrow split unbind"
#: Each axis of their result has the size of an operand's, or 1.
FOR_ANY_SIZE = {*SIGNATURES, *CASTS, *ELEMENTWISE.split()}
FOR_ANY_SIZE |= {"contiguous", "movedim", "permute", "transpose", "unsqueeze"}
#: What a trace may hold. None draws random numbers, or has a shape that depends on values.
OPERATIONS = {*FOR_ANY_SIZE, *FRESH, *RESHAPES, *VIEWS.split(), "embedding", "repeat_interleave"}
#: Elsewhere, an integer tensor could be taken for a size or an index, and zeros would mislead.
TAKE_INTEGERS = {"add", "sub", "mul", "div"}
#: What the code may ask of a tensor. The signature of a call holds the answers.
PROPERTIES = {"shape", "dtype", "ndim", "device", "is_cpu", "is_cuda", "is_meta", "is_nested"}
QUESTIONS = {"dim", "size", "numel", "stride", "is_contiguous", "is_floating_point", "is_tensor"}
AFTER_CALL = "it goes on after a submodule that has hooks or cannot be traced"


class Symbol:
    """Stands for a tensor."""

    __slots__ = ("example", "node", "trace")
    trace: "Trace"
    node: Node
    example: Any

    def __init__(self, *values: Any) -> None:
        for name, value in zip(("trace", "node", "example"), values, strict=True):
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name in PROPERTIES | QUESTIONS and self.example is not None:
            if name in ("shape", "size", "numel", "stride"):
                self.trace.note_sizes_of(self.node)
            return getattr(self.example, name)
        if plain_name(name) not in OPERATIONS:
            self.trace.refuse(f"it uses Tensor.{name}")
        return lambda *arguments, **keywords: self.trace.record(name, (self, *arguments), keywords)

    def apply(self, function: Callable[..., Any], *others: Any) -> Any:
        return self.trace.record(function, (self, *others), {})

    def apply_reflected(self, function: Callable[..., Any], other: Any) -> Any:
        return self.trace.record(function, (other, self), {})

    def refuse(self, reason: str, *_: object) -> NoReturn:
        self.trace.refuse(reason)

    def __len__(self) -> Any:
        return self.shape[0]

    __hash__ = object.__hash__


for name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(Symbol, f"__{name}__", partialmethod(Symbol.apply, getattr(operator, name)))
    setattr(Symbol, f"__i{name}__", partialmethod(Symbol.apply, getattr(operator, f"i{name}")))
    setattr(Symbol, f"__r{name}__", partialmethod(Symbol.apply_reflected, getattr(operator, name)))
for name in ("neg", "getitem"):
    setattr(Symbol, f"__{name}__", partialmethod(Symbol.apply, getattr(operator, name)))
for reason, names in {
    "it looks at a tensor's values": "bool float int index iter eq ne lt le gt ge",
    "it writes into a tensor": "setitem setattr",
    "it multiplies matrices": "matmul rmatmul",
}.items():
    for name in names.split():
        setattr(Symbol, f"__{name}__", partialmethod(Symbol.refuse, reason))


def plain_number(value: Any) -> Any:
    return float(value) if isinstance(value, float) else value


def zeros_like(tensor: Tensor) -> Tensor:
    """With its very strides, even if they overlap. A meta tensor gets an example on the CPU."""
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    extent = tensor.numel() and 1 + sum((size - 1) * stride for size, stride in sizes)
    device = "cpu" if tensor.is_meta else tensor.device
    storage = torch.zeros(extent, dtype=tensor.dtype, device=device)
    return storage.as_strided(tensor.shape, tensor.stride())


class Trace(Sandbox):
    """Unless `refusal` says why there is none, `graph` takes the tensors and then the modules."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(module, args, kwargs)
        self.graph = Graph()
        #: Each is freed with its symbol, so that a trace takes no more memory than a real call.
        self.examples: weakref.WeakValueDictionary[Node, Any] = weakref.WeakValueDictionary()
        #: The guard's variables for the tensors, and for the modules that stay calls.
        self.tensors: list[str] = []
        self.argument_count = 0  # of the tensors, which start with those
        self.modules: list[str] = []
        #: The nodes that come from the arguments, and whether the trace is tied to their sizes.
        self.varying: set[Node] = set()
        self.is_sized = False
        #: Whether the refusal is for an error, which another input might not meet.
        self.has_raised = False
        self.records = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        with _private.unwatched():
            try:
                self.graph.output(self.nodes_in(self.run_forward()))
            except Untraceable:
                pass
            except Exception as error:
                self.has_raised = self.refusal is None
                self.refusal = self.refusal or f"it raises {type(error).__name__} when traced"

    def hand_over_inputs(self) -> tuple[Any, ...]:
        """A trace lives until Python next collects cycles, and should not keep tensors so long."""
        inputs = tuple(self.variables[name] for name in (*self.tensors, *self.modules))
        for table in (self.values, self.objects, self.variables):
            table.clear()
        return inputs

    def run_forward(self) -> Any:
        module, args = self.read("module"), self.read("args")
        kwargs = {name: self.read(f"kwargs[{name!r}]") for name in self.read("tuple(kwargs)")}
        self.varying.update(self.examples)
        self.argument_count = len(self.tensors)
        # Autocast changes the types of some results.
        for device in {"cpu", *(each.device.type for each in self.examples.values())}:
            if self.read(f"{self.keep(torch.is_autocast_enabled)}({device!r})"):
                self.read(f"{self.keep(torch.get_autocast_dtype)}({device!r})")
        return self.read("type(module).forward")(module, *args, **kwargs)

    # ---- Inputs ----

    def add_input(self, variable: str, kind: list[str]) -> Node:
        node = self.graph.placeholder(f"input_{len(self.tensors) + len(self.modules)}")
        kind.append(variable)
        return node

    def take_tensor(self, variable: str, tensor: Tensor) -> Any:
        if self.modules:
            self.refuse(AFTER_CALL)
        node = self.add_input(variable, self.tensors)
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            self.refuse("it has a tensor of a special kind")
        example = zeros_like(tensor)
        example = nn.Parameter(example, False) if type(tensor) is nn.Parameter else example
        return self.symbol(node, example, self.records and tensor.requires_grad)

    def symbol(self, node: Node, example: Any, records: bool) -> Any:
        if isinstance(example, tuple | list):
            items = (
                self.graph.call_function(operator.getitem, (node, i)) for i in range(len(example))
            )
            return tuple(self.symbol(*pair, records) for pair in zip(items, example, strict=True))
        if not isinstance(example, Tensor):
            self.refuse(f"it asks for a tensor's {name_of(node)}")
        self.examples[node] = example
        describe(node, example, records)
        return Symbol(self, node, example)

    def real(self, value: Any) -> Any:
        return value.example if type(value) is Symbol else super().real(value)

    def read(self, expression: str) -> Any:
        value = super().read(expression)
        if self.modules and not isinstance(self.real(value), nn.Module):
            self.refuse(AFTER_CALL)
        return value

    def note_sizes_of(self, node: Node) -> None:
        self.is_sized |= node in self.varying

    # ---- Operations ----

    def nodes_in(self, value: Any) -> Any:
        def node_of(leaf: Any) -> Any:
            if type(leaf) is Outside and type(self.real(leaf)) is list:
                return self.nodes_in(list(leaf))
            # A program is source code, in which an enum or NumPy's float has no name.
            if type(leaf) not in (Symbol, bool, *CONSTANTS):
                self.refuse(f"it passes on a {type(self.real(leaf)).__name__}")
            return leaf.node if type(leaf) is Symbol else leaf

        return map_aggregate(value, node_of)

    def record(self, target: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if self.modules:
            self.refuse(AFTER_CALL)
        kind = "call_method" if isinstance(target, str) else "call_function"
        given = map_aggregate((arguments, keywords), plain_number)
        node = self.graph.create_node(kind, target, *self.nodes_in(given))
        sources = node.all_input_nodes
        floats = [each for each in sources if is_tensor(each)]
        if not all(map(is_tensor, sources[1:])) and name_of(node) not in TAKE_INTEGERS:
            self.refuse("it indexes with a tensor")
        example = self.example_of(node)
        if arguments and example is self.real(arguments[0]) and not is_in_place(node):
            self.graph.erase_node(node)  # as a cast to the type that it has
            return arguments[0]
        if self.varying.intersection(sources):
            self.varying.add(node)
            self.is_sized |= name_of(node) not in FOR_ANY_SIZE or not isinstance(example, Tensor)
        records = name_of(node) != "detach" and any(facts(each).requires_grad for each in floats)
        return self.symbol(node, example, records)

    def example_of(self, node: Node) -> Any:
        arguments, keywords = map_arg((node.args, node.kwargs), self.examples.__getitem__)
        if (example := self.example_of_norm(node)) is not None:
            return example
        function: Any = (
            getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
        )
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            self.has_raised = True
            self.refuse(f"it raises {type(error).__name__} for this input")

    def example_of_norm(self, node: Node) -> Tensor | None:
        """Without running it, which `enable` would count as a call."""
        named = arguments_of(node)
        norm = named and whole_norm(node, (name_of(node), node.args[0], *named.values()))
        if not norm:
            return None
        given = Operands(**map_arg(norm.operands, self.examples.__getitem__))
        try:
            require_servable(norm.how, given)
        except (RuntimeError, TypeError, ValueError):
            self.has_raised = True
            self.refuse("its norm has arguments that only PyTorch takes")
        y = usual_output(norm.how, given)
        return y and y.allocator(given.x.device)().zero_()

    def call_pytorch(self, function: Any, arguments: Any, keywords: Any) -> Any:
        name = function.__name__
        if function is torch.autocast:
            return self.switch_autocast(*arguments, **keywords)
        if name in QUESTIONS:
            self.is_sized |= name == "numel"
            return function(*self.real(arguments), **keywords)
        if name == "dropout" and is_idle_dropout(*arguments, **keywords):
            return arguments[0]
        if plain_name(name) not in OPERATIONS:
            self.refuse(f"it calls {name}")
        return self.record(function, arguments, keywords)

    def switch_autocast(self, device_type: str, dtype: Any = None, enabled: bool = True) -> Any:
        if enabled or self.read(f"{self.keep(torch.is_autocast_enabled)}({device_type!r})"):
            self.refuse("it switches autocast")
        return contextlib.nullcontext()

    # ---- Submodules ----

    def call_module(self, module: Outside, arguments: Any, keywords: Any) -> Any:
        """One that cannot be followed, or has hooks, stays a call. It may change anything, so only
        more such calls may come after it."""
        if not self.modules and ask(module, f"{self.keep(_private.just_calls_forward)}({{}})"):
            before, refusal = set(self.graph.nodes), self.refusal
            try:
                return module.forward(*arguments, **keywords)
            except (Untraceable, Exception):
                self.refusal = refusal
                for node in reversed(self.graph.nodes):
                    if node not in before and node.op != "placeholder":
                        self.graph.erase_node(node)
        arguments, keywords = self.nodes_in((arguments, keywords))
        callee = self.add_input(self.spell(module), self.modules)
        node = self.graph.call_function(operator.call, (callee, *arguments), keywords)
        return Symbol(self, node, None)


def is_idle_dropout(
    input: Any, p: float = 0.5, training: bool = True, inplace: Any = False
) -> bool:
    return 0 <= p <= 1 and (p == 0 or not training)
