"""Says what `convert` makes of each of a model's norms."""

import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ._convert import PYTORCH, is_converted, is_reachable, models_of, pytorchs_method
from ._recognize.candidates import is_ours, is_small, may_compute_norm
from ._recognize.programs import Program, latest_programs, program_from
from ._recognize.trace import Trace

HEADINGS = "Module", "Count", "Class", "Served", "Formula, or reason"
#: Any width will do for a norm that has neither parameters nor a size of its own.
SOME_WIDTH = 8


def guesses_for(module: nn.Module) -> Iterator[tuple[Tensor, ...]]:
    """Inputs that the module may take, from the sizes that it holds."""
    tensors = [*module.parameters(), *module.buffers()]
    dtype = next((each.dtype for each in tensors if each.is_floating_point()), torch.float32)
    numbers = [
        each
        for value in vars(module).values()
        for each in (value if type(value) in (tuple, torch.Size) else [value])
        if type(each) is int
    ]
    sizes = [size for each in tensors if not nn.parameter.is_lazy(each) for size in each.shape]
    halves = [size // 2 for size in sizes]  # a projection may give both a scale and a shift
    widths = [size for size in dict.fromkeys([*sizes, *numbers, *halves, SOME_WIDTH]) if size > 1][
        :6
    ]
    _, _, *parameters = inspect.signature(type(module).forward).parameters.values()
    others = [each for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    counts = {sum(each.default is each.empty for each in others), min(len(others), 1)}
    for width, count in itertools.product(widths, sorted(counts)):
        images = [(2, width, *[3] * rank) for rank in (2, 1, 3)]
        for shape in [(2, 3, width), *images, (2, 3, *sizes[:2])]:
            for other in [shape, *[(2, size) for size in widths]] if count else [shape]:
                yield tuple(torch.empty(each, dtype=dtype) for each in [shape, *[other] * count])


def foretold(module: nn.Module) -> Program:
    """For a module that has not been called yet."""
    programs = []
    for inputs in guesses_for(module):
        trace = Trace(module, inputs, {})
        programs.append((program := program_from(trace), trace.has_raised))
        if program.run:
            return program
    unknown = Program(None, "its input could not be guessed: run the model first")
    return next((program for program, has_raised in programs if not has_raised), unknown)


def verdict_on(module: nn.Module, foretellings: dict[Any, Program]) -> tuple[bool, str] | None:
    """Whether it is served, and as what or why not. None if it holds no norm of its own."""
    cls = type(module)
    if is_ours(inspect.getattr_static(cls, "forward")):
        return True, "normkit's own module"
    method = pytorchs_method(cls)
    if method is None and not may_compute_norm(cls):
        return None
    if method is None and not is_small(module):
        return False, 'it is a whole block: any norm written inline there needs backend="normkit"'
    if not is_reachable(module, method or cls.forward):
        return False, "its forward has been replaced on the instance"
    if method is not None:
        return True, PYTORCH[method].function_name
    if (program := latest_programs.get(module)) is None:
        settings = [item for item in vars(module).items() if isinstance(item[1], int | float | str)]
        key = cls, repr(module), *settings, *[(p.shape, p.dtype) for p in module.parameters()]
        program = foretellings[key] = foretellings.get(key) or foretold(module)
    return program.run is not None, program.verdict


def report(model: object) -> None:
    """Prints a table of the norms in a module or a pipeline: as which formula each is served, or
    why it is not. Of a model that is not converted, it tells what `convert` would do.

    A hand-written norm is reported as its latest call went. If it has had none, it is traced on an
    input that fits its parameters. The model is not run, and does not change.
    """
    groups: dict[tuple[str, str, bool, str], list[str]] = {}
    foretellings: dict[Any, Program] = {}
    models = models_of(model)
    for prefix, each in models.items():
        for name, module in each.named_modules(prefix=prefix):
            if verdict := verdict_on(module, foretellings):
                pattern = re.sub(r"(?<=\.)\d+\b", "*", name)
                groups.setdefault((pattern, type(module).__name__, *verdict), []).append(name)
    rows: list[tuple[str, ...]] = [HEADINGS]
    for (pattern, cls, is_served, text), names in groups.items():
        label = pattern if len(names) > 1 else names[0] or "(the model)"
        rows.append((label, str(len(names)), cls, "yes" if is_served else "no", text))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    served = sum(len(names) for key, names in groups.items() if key[2])
    is_done = any(is_converted(module) for each in models.values() for module in each.modules())
    verb = "are served" if is_done else "would be served after convert()"
    print(f"{served} of {sum(map(len, groups.values()))} {verb}.")
