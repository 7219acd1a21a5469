"""Serves a call of a module's `forward` by a *program*: its trace, with our calls for its norms.

A trace holds while its guard passes and its tensors have the same types and layouts. So all the
layers of a model that have the same class and settings share one.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core import torch_signature
from .. import _fallbacks
from .._block import join_checkpoints
from .._call import Operands
from .._fallbacks import count_fallback, find_observer, find_obstacle
from .._private import has_saved_tensors_hooks
from .graph import disturbs, name_of
from .layouts import laid_out, strides_after
from .rewrite import formula_of, rewrite
from .sandbox import Guard
from .trace import Trace

#: Past these, the oldest are dropped.
MOST_CLASSES = 256
MOST_GUARDS = 32  # for each class
MOST_PROGRAMS = 256  # for each guard
#: A module whose settings have changed this often is not traced again.
MOST_CHANGES = 32


class Program(NamedTuple):
    #: None if the module's own `forward` must run.
    run: Callable[..., Any] | None
    #: The formulas that are served, or why none is.
    verdict: str
    #: Whether it is also right for other sizes of the arguments, if `pattern_of` stays the same.
    is_general: bool = False
    has_effects: bool = False


@dataclass
class Configuration:
    source: str
    guard: Guard
    #: How many of the guard's tensors are arguments.
    argument_count: int
    #: By the signature of the guard's tensors, and the general ones also by their pattern.
    programs: dict[object, Program] = field(default_factory=dict)


#: For each class, with the latest first.
configurations: dict[type, list[Configuration]] = {}
changes: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
#: For the report.
latest_programs: weakref.WeakKeyDictionary[nn.Module, Program] = weakref.WeakKeyDictionary()


def program_from(trace: Trace) -> Program:
    if trace.refusal is not None:
        return Program(None, trace.refusal)
    norms, faults = rewrite(trace.graph)
    nodes = list(trace.graph.nodes)
    if any(name_of(node).startswith("clamp") for node in nodes):
        return Program(None, "it clamps")
    if not norms:
        return Program(None, faults[0] if faults else "it computes none of normkit's formulas")
    code = trace.graph.python_code("")
    exec(code.src, code.globals)
    # Without a weight, nothing would hold the normalized axes to the sizes that the call has.
    weights = [norm.operands.get("weight") for norm in norms]
    is_sized = trace.is_sized or any(each is None or each in trace.varying for each in weights)
    is_sized = is_sized or any(node.target is laid_out for node in nodes)
    verdict, has_effects = ", ".join(map(formula_of, norms)), any(map(disturbs, nodes[:-1]))
    return Program(code.globals["forward"], verdict, not is_sized, has_effects)


def obstacle_among(tensors: tuple[Tensor, ...]) -> str | None:
    """Counters and indices never reach the kernels, so their type is none."""
    for tensor in tensors:
        obstacle = find_obstacle(tensor)
        if obstacle and (obstacle != "dtype" or tensor.dtype != torch.int64):
            return obstacle
    return None


def signature_of(tensors: tuple[Tensor, ...]) -> object:
    """None if the kernels cannot take one of them."""
    if len(tensors) <= len(Operands._fields) and (signature := torch_signature(tensors)):
        return signature
    if obstacle_among(tensors):
        return None
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return modes, *((t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors)


def pattern_of(tensors: tuple[Tensor, ...], argument_count: int) -> object:
    """The signature, without those sizes of the arguments that are over 1. So a text of a new
    length needs no new trace, which takes some milliseconds. None if an argument has gaps."""
    patterns = []
    for each in tensors[:argument_count]:
        strides = each.stride()
        order = tuple(sorted(range(each.dim()), key=strides.__getitem__, reverse=True))
        if strides != strides_after(each.shape, order):
            return None
        sizes = tuple(min(size, 2) for size in each.shape)
        patterns.append((sizes, order, each.dtype, each.device, each.requires_grad))
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return "pattern", modes, *patterns, signature_of(tensors[argument_count:])


def bounded(table: dict[Any, Any], most: int) -> dict[Any, Any]:
    """Makes room for one more."""
    for key in list(table)[: max(0, len(table) + 1 - most)]:
        table.pop(key, None)
    return table


def learn(module: nn.Module, args: Any, kwargs: Any) -> tuple[Program, Any]:
    """Traces a call, and returns its program and that one's inputs."""
    trace, cls = Trace(module, args, kwargs), type(module)
    names = trace.tensors, trace.modules
    inputs = trace.hand_over_inputs()
    tensors = inputs[: len(trace.tensors)]
    source, guard = trace.guard(", ".join(f"({''.join(f'{n},' for n in each)})" for each in names))
    known = configurations.get(cls, [])
    same = (each for each in known if each.source == source and each.guard(module, args, kwargs))
    if (configuration := next(same, None)) is None:
        configuration = Configuration(source, guard, trace.argument_count)
        changes[module] = changes.get(module, 0) + 1
        bounded(configurations, MOST_CLASSES)[cls] = [configuration, *known][:MOST_GUARDS]
    program = program_from(trace)
    if obstacle := obstacle_among(tensors):
        return passed_on(obstacle), ()
    bounded(configuration.programs, MOST_PROGRAMS)[signature_of(tensors)] = program
    if program.is_general and (pattern := pattern_of(tensors, trace.argument_count)):
        configuration.programs[pattern] = program
    return program, inputs


def passed_on(reason: str) -> Program:
    count_fallback(reason)
    return Program(None, f'its last call went to PyTorch, for the reason "{reason}"')


def find_program(module: nn.Module, args: Any, kwargs: Any) -> tuple[Program, Any]:
    if args and isinstance(args[0], Tensor) and args[0].is_cuda and not _fallbacks.wants_cuda:
        return passed_on("device"), ()  # quickly, since a GPU is waiting
    # As in `try_kernels`: a checkpoint's two forwards must save the same tensors.
    observer = find_observer()
    if observer == "padding":
        join_checkpoints()
    if observer and not (observer == "mode" and has_saved_tensors_hooks()):
        return passed_on("export" if torch.compiler.is_exporting() else observer), ()
    for configuration in configurations.get(type(module), ()):
        if inputs := configuration.guard(module, args, kwargs):
            tensors, modules = inputs
            signature = signature_of(tensors)
            if program := configuration.programs.get(signature):
                return program, tensors + modules
            if signature is None:
                return passed_on(obstacle_among(tensors) or "arguments"), ()
            programs = configuration.programs
            if program := programs.get(pattern_of(tensors, configuration.argument_count)):
                bounded(programs, MOST_PROGRAMS)[signature] = program
                return program, tensors + modules
    given = tuple(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
    if obstacle := obstacle_among(given):
        return passed_on(obstacle), ()
    if changes.get(module, 0) >= MOST_CHANGES:
        return Program(None, "its settings keep changing"), ()
    return learn(module, args, kwargs)


def run_forward(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    program, inputs = find_program(module, args, kwargs)
    latest_programs[module] = program
    # fx writes a method, whose `self` it has no use for here.
    return program.run(None, *inputs) if program.run else forward(module, *args, **kwargs)
