"""The way of a call from a function to the kernels, directly or through a compiled graph.

A family is the norms over trailing axes, or those over channels. Its calls have tensors, of which
the first is the input, and hashable settings.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, empty_like, is_autocast_enabled, is_grad_enabled
from torch._C import _any_requires_grad

from .._options import Options
from . import _routes
from ._library import along, run, signature_of

Tensors = tuple[Tensor | None, ...]


class Recipe(NamedTuple):
    """What follows from a call's settings, and from the types, shapes and strides of its tensors."""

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


class Family(NamedTuple):
    #: (compiled, records, tensors, settings) -> Recipe. It checks the arguments.
    plan: Callable[..., Recipe]
    #: (recipe, *tensors) -> results, without autograd and with it.
    forward: Callable[..., Tensors]
    record: Callable[..., Tensors]
    #: (tensors, settings) -> results
    by_pytorch: Callable[..., Tensors]


MOST_RECIPES = 1024
#: To check and plan a small call takes longer than to run it.
_recipes: dict[object, Recipe] = {}


def serve(family: Family, entry: Any, tensors: Tensors, settings: tuple[Any, ...]) -> Any:
    """Returns a sequence that starts with the output. `entry` is from `define_entry`."""
    signature = signature_of(tensors)
    if signature is None:
        if _routes.may_compile(tensors):
            return entry(*tensors, *settings)
        return family.by_pytorch(tensors, settings)
    records = is_grad_enabled() and _any_requires_grad(*tensors)
    key = signature, settings, records, is_autocast_enabled()
    recipe = _recipes.get(key)
    if recipe is None:
        if len(_recipes) >= MOST_RECIPES:
            _recipes.clear()
        recipe = _recipes[key] = family.plan(False, records, tensors, settings)
    return (family.record if records else family.forward)(recipe, *tensors)


def new_output(recipe: Recipe, x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns x as the kernel should read it, and y."""
    if recipe.is_like_x:
        return x, empty_like(x)
    x = along(recipe.layout, x) if x.is_cuda else x
    return x, empty_like(x, dtype=recipe.dtype, memory_format=recipe.layout)


def recorder(function: type[torch.autograd.Function]) -> Any:
    """`apply` without its wrapper for torch.func, which never gets this far."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


# ---- Operators ----
#
# Dynamo records a family's entry. The compiler replaces that with PyTorch's operations or with our
# forward and backward passes, when it knows the sizes.

_definitions = torch.library.Library("normkit", "FRAGMENT")


def define(schema: str, key: str, kernel: Callable[..., Any]) -> Any:
    name = _definitions.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _definitions.impl(name, kernel, key)
    return getattr(torch.ops.normkit, name).default


def define_entry(
    name: str, family: Family, tensors: str, settings: str, gains: Callable[..., bool]
) -> Any:
    """`gains` says of the settings whether our kernels can beat the compiler's."""
    count = tensors.count("Tensor")

    def expand(*arguments: Any) -> list[Tensor]:
        tensors, settings = arguments[:count], arguments[count:]
        if _routes.outruns_compiler(tensors[0], gains(*settings)):
            records = is_grad_enabled() and _any_requires_grad(*tensors)
            recipe = family.plan(True, records, tensors, settings)
            results = (family.record if records else family.forward)(recipe, *tensors)
        else:
            results = family.by_pytorch(tensors, settings)
        return [result for result in results[:2] if result is not None]

    return define(f"{name}({tensors}, {settings}) -> Tensor[]", "CompositeImplicitAutograd", expand)


def define_pass(name: str, arguments: str, results: int) -> Callable[[Callable[..., Any]], Any]:
    """For a function of (run, recipe, *arguments) that allocates its results, and has `run` fill
    them. It becomes one of (recipe, *arguments), which is an operator if the recipe is compiled.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        def unpack(run: Callable[..., None], norm: int, *fields: Any) -> Any:
            recipe = Recipe(True, norm, Options(*fields[:8]), *fields[8:15])
            return function(run, recipe, *fields[15:])

        schema = f"{name}({RECIPE_SCHEMA}, {arguments}) -> ({', '.join(['Tensor'] * results)})"
        operator = define(schema, "CPU", lambda *given: unpack(run, *given))
        torch.library.register_fake(
            operator, lambda *given: unpack(do_nothing, *given), lib=_definitions
        )

        def call(recipe: Recipe, *given: Any) -> Any:
            if recipe.compiled:
                return operator(recipe.norm, *recipe.options, *recipe[3:], *given)
            return function(run, recipe, *given)

        return call

    return decorate


def do_nothing(*arguments: Any, **tensors: Any) -> None:
    """Fake tensors have no values to compute."""
