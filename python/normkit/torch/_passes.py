"""A pass is one call of the library with its results. It runs directly, or as an operator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _core
from .._options import INFERENCE, Options
from . import _private
from ._call import ALL_CODES, Operands, Refusal
from ._layout import Strides, packed

Run = Callable[..., Any]
#: An operator that changes its arguments may not return a list, so it pads its results to these.
MOST_RESULTS = 7
DTYPES = {code: dtype for dtype, code in ALL_CODES.items()}
OPERAND_NAMES = "input", *Operands._fields[1:]

_core.torch_bind(
    Tensor.__dlpack_c_exchange_api__,
    Tensor,
    torch.nn.Parameter,
    _private.ADDRESS,
    Refusal,
    torch.is_inference_mode_enabled,
)
library = torch.library.Library("normkit", "FRAGMENT")


def check_storage(operands: Sequence[object], names: Sequence[str] = OPERAND_NAMES) -> None:
    """A pass does this itself. PyTorch's copies and formulas would crash on a freed storage."""
    for name, operand in zip(names, operands, strict=False):
        _core.torch_check_storage(name, operand)


class Result(NamedTuple):
    name: str  # as in normkit.h
    shape: tuple[int, ...]
    strides: Strides
    dtype: torch.dtype

    def allocator(self, device: torch.device) -> Callable[[], Tensor]:
        if device.type == "cpu" and _private.empty_strided_cpu:
            return functools.partial(_private.empty_strided_cpu, *self[1:])
        return functools.partial(torch.empty_strided, *self[1:3], dtype=self.dtype, device=device)


def dense(name: str, shape: Sequence[int], dtype: torch.dtype) -> Result:
    return Result(name, tuple(shape), packed(shape), dtype)


class Pass(NamedTuple):
    """It takes `inputs` by position, of which the last may be left out, and returns `results`.

    Inputs are tensors or None, except for "momentum". The first tensor's device is the call's.
    """

    function: int
    backward: bool
    options: Options
    inputs: tuple[str, ...]
    results: tuple[Result | None, ...]

    def prepare(self, device: torch.device) -> Run:
        """The function raises Refusal for tensors or options that the library cannot take.

        Its second run prepares the library's call. Later runs use that if they have the same
        layouts, momentum and thread count, and are otherwise checked and planned anew.
        """
        results = tuple(r and (r.name, r.allocator(device)) for r in self.results)
        return _core.torch_prepare(self.function, self.backward, self.options, self.inputs, results)

    def run_operator(self, *values: Any) -> tuple[Tensor | None, ...]:
        """The same, where a compiler or a dispatch mode must see it."""
        given = {n: v for n, v in zip(self.inputs, values, strict=False) if v is not None}
        options = self.options._replace(momentum=given.pop("momentum", 0.0))
        updates = not (self.backward or options.flags & INFERENCE)
        running = [given.pop(name) for name in RUNNING if updates and name in given]
        made = {place: result for place, result in enumerate(self.results) if result}
        tensors = operator(
            int(self.function), self.backward, *options, " ".join(given), list(given.values()),
            running, " ".join([r.name for r in made.values()]),
            [ALL_CODES[r.dtype] for r in made.values()], [len(r.shape) for r in made.values()],
            [number for r in made.values() for number in (*r.shape, *r.strides)],
        )  # fmt: skip
        by_place = dict(zip(made, tensors, strict=False))
        return tuple([by_place.get(place) for place in range(len(self.results))])


# ---- The operator ----

#: The operator takes both in a list, or an empty list. Optional arguments would not do, since
#: `allow_mutation_on_saved_tensors` fails on None for an argument that may change.
RUNNING = "running_mean", "running_var"
SCHEMA = (
    "run_pass(int function, bool backward, float eps, int axes, int flags, int groups, "
    "float momentum, int round_to, int activation, float negative_slope, int group_size, "
    "int gate_activation, int length_axis, int block_size, float dropout, "
    "str input_names, Tensor[] inputs, Tensor(a!)[] running, "
    "str result_names, int[] dtypes, int[] ranks, SymInt[] layouts) "
    f"-> ({', '.join(['Tensor'] * MOST_RESULTS)})"
)


def read_results(
    names: str, dtypes: list[int], ranks: list[int], layouts: list[int]
) -> tuple[Result | None, ...]:
    """`layouts` has each result's shape, and then its strides."""
    results, numbers = [], iter(layouts)
    for name, dtype, rank in zip(names.split(), dtypes, ranks, strict=True):
        shape, strides = (tuple(next(numbers) for _ in range(rank)) for _ in range(2))
        results.append(Result(name, shape, strides, DTYPES[dtype]))
    return *results, *[None] * (MOST_RESULTS - len(results))


def kernel(function: int, backward: bool, *arguments: Any) -> Any:
    count = len(Options._fields)
    options, (names, inputs, running, *results) = Options(*arguments[:count]), arguments[count:]
    names = *names.split(), *RUNNING[: len(running)]
    described = Pass(function, backward, options, names, read_results(*results))
    return described.prepare(inputs[0].device)(*inputs, *running)


def fake_kernel(*arguments: Any) -> tuple[Tensor | None, ...]:
    x: Tensor = arguments[-6][0]
    results = read_results(*arguments[-4:])
    return tuple(r and x.new_empty_strided(r.shape, r.strides, dtype=r.dtype) for r in results)


def define(schema: str, key: str, implementation: Run) -> Any:
    name = library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    library.impl(name, implementation, key)
    return getattr(torch.ops.normkit, name).default


operator = define(SCHEMA, "CompositeExplicitAutograd", kernel)
torch.library.register_fake(operator, fake_kernel, lib=library)
