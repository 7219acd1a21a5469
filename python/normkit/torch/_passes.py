"""A pass is one call of the library with its results. In a compiled graph it is an operator."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, empty_like

from .._options import Options
from ._library import along, run

Tensors = tuple[Tensor | None, ...]


class Recipe(NamedTuple):
    """What follows from a call's settings and from its tensors' types, shapes and strides."""

    compiled: bool
    norm: int
    options: Options
    dtype: torch.dtype
    layout: torch.memory_format
    is_like_x: bool  # the output has x's type and strides
    statistics_shape: Sequence[int]
    statistics_dtype: torch.dtype | None  # None if they need not be saved
    sum_dtype: torch.dtype | None = None  # None if the sum need not be stored
    memory_efficient: bool = False


RECIPE_SCHEMA = (
    "int norm, float eps, int axes, int flags, int groups, float momentum, int round_to, "
    "int activation, float negative_slope, ScalarType dtype, MemoryFormat layout, bool is_like_x, "
    "SymInt[] statistics_shape, ScalarType? statistics_dtype, ScalarType? sum_dtype, "
    "bool memory_efficient"
)


_definitions = torch.library.Library("normkit", "FRAGMENT")


def define(schema: str, key: str, kernel: Callable[..., Any]) -> Any:
    name = _definitions.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _definitions.impl(name, kernel, key)
    return getattr(torch.ops.normkit, name).default


def define_pass(name: str, function: Callable[..., Tensors], arguments: str, results: int) -> Any:
    """`function(run, recipe, arguments)` allocates its results, and has `run` fill them.

    Returns it as a function of (recipe, arguments), which is an operator for a compiled recipe.
    """

    def unpack(run: Callable[..., None], norm: int, *fields: Any) -> Tensors:
        return function(run, Recipe(True, norm, Options(*fields[:8]), *fields[8:15]), fields[15:])

    schema = f"{name}({RECIPE_SCHEMA}, {arguments}) -> ({', '.join(['Tensor'] * results)})"
    operator = define(schema, "CompositeExplicitAutograd", partial(unpack, run))
    torch.library.register_fake(operator, partial(unpack, do_nothing), lib=_definitions)

    def call(recipe: Recipe, arguments: tuple[Any, ...]) -> Any:
        if recipe.compiled:
            return operator(recipe.norm, *recipe.options, *recipe[3:], *arguments)
        return function(run, recipe, arguments)

    return call


def do_nothing(*arguments: Any, **tensors: Any) -> None:
    """Fake tensors have no values to compute."""


def new_output(recipe: Recipe, x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns x as the kernel should read it, and y."""
    if recipe.is_like_x:
        return x, empty_like(x)
    x = along(recipe.layout, x) if x.is_cuda else x
    return x, empty_like(x, dtype=recipe.dtype, memory_format=recipe.layout)
