"""Registers operators, through which a compiled graph reaches our kernels.

Each family of norms has three. Dynamo records the first, which has the function's arguments. The
compiler then replaces it with PyTorch's operations, or with the forward and the backward pass.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._options import Norm, Options
from ._library import run
from ._routes import OPERATORS, Route

_definitions = torch.library.Library("normkit", "FRAGMENT")


class Recipe(NamedTuple):
    """All but the tensors of a call."""

    route: Route
    norm: Norm
    options: Options
    dtype: torch.dtype
    saves_statistics: bool
    sum_dtype: torch.dtype | None = None  # None if the sum need not be stored
    memory_efficient: bool = False


RECIPE = (
    "int norm, float eps, int axes, int flags, int groups, float momentum, int round_to, "
    "int activation, float negative_slope, ScalarType dtype, bool saves_statistics, "
    "ScalarType? sum_dtype, bool memory_efficient"
)


def define_entry(schema: str) -> Callable[[Callable[..., Any]], Any]:
    def define(function: Callable[..., Any]) -> Any:
        name = _definitions.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        _definitions.impl(name, function, "CompositeImplicitAutograd")
        return getattr(torch.ops.normkit, name).default

    return define


def define_pass(name: str, arguments: str, results: int) -> Callable[[Callable[..., Any]], Any]:
    """For a function of (run, recipe, *arguments) that allocates its results, and has `run` fill
    them. It becomes one of (recipe, *arguments), which takes the recipe's route.
    """

    def define(function: Callable[..., Any]) -> Any:
        def unpack(run: Callable[..., None], norm: int, *fields: Any) -> Any:
            recipe = Recipe(OPERATORS, Norm(norm), Options(*fields[:8]), *fields[8:12])
            return function(run, recipe, *fields[12:])

        schema = f"{name}({RECIPE}, {arguments}) -> ({', '.join(['Tensor'] * results)})"
        _definitions.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        _definitions.impl(name, lambda *given: unpack(run, *given), "CPU")
        torch.library.register_fake(
            f"normkit::{name}", lambda *given: unpack(do_nothing, *given), lib=_definitions
        )
        operator = getattr(torch.ops.normkit, name).default

        def call(recipe: Recipe, *given: Any) -> Any:
            if recipe.route is OPERATORS:
                return operator(int(recipe.norm), *recipe.options, *recipe[3:], *given)
            return function(run, recipe, *given)

        return call

    return define


def do_nothing(*arguments: Any, **tensors: Any) -> None:
    """Fake tensors have no values to compute."""
