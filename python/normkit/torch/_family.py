"""The way from a function to the kernels: directly, through a compiled graph, or not at all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled
from torch._C import _any_requires_grad
from torch.compiler import is_compiling

from . import _routes
from ._library import signature_of
from ._passes import Recipe, Tensors, define

Settings = tuple[Any, ...]
MOST_RECIPES = 1024


@dataclass
class Family:
    """Norms whose calls have the same tensors, input first, and the same hashable settings."""

    name: str
    tensors_schema: str
    settings_schema: str
    #: Checks a call. It is told whether that is compiled, and whether autograd records it.
    plan: Callable[[bool, bool, Tensors, Settings], Recipe]
    forward: Callable[[Recipe, Tensors], Tensors]
    function: type[torch.autograd.Function]
    by_pytorch: Callable[[Tensors, Settings], Tensors]
    #: Whether our kernels beat a compiler's on large tensors, given the input and settings.
    gains: Callable[..., bool]

    def __post_init__(self) -> None:
        # To check and plan a small call takes longer than to run it.
        self.recipes: dict[object, Recipe] = {}
        # Without the wrapper for torch.func, which never gets this far.
        self.record = super(torch.autograd.Function, self.function).apply  # type: ignore[misc]
        schema = (
            f"{self.name}(bool always, {self.tensors_schema}, {self.settings_schema}) -> Tensor[]"
        )
        self.operator = define(schema, "CompositeImplicitAutograd", self.expand)

    def serve(self, tensors: Tensors, settings: Settings) -> Any:
        """Returns a sequence that starts with the output."""
        signature = signature_of(tensors)
        if signature is None:
            always = _routes.compile_policy == "always"
            may_gain = always or (is_compiling() and self.gains(tensors[0], *settings))
            if _routes.takes_operator(tensors, may_gain):
                return self.operator(always, *tensors, *settings)
            return self.by_pytorch(tensors, settings)
        records = is_grad_enabled() and _any_requires_grad(*tensors)
        key = signature, settings, records, is_autocast_enabled()
        recipe = self.recipes.get(key)
        if recipe is None:
            if len(self.recipes) >= MOST_RECIPES:
                self.recipes.clear()
            recipe = self.recipes[key] = self.plan(False, records, tensors, settings)
        return self.record(recipe, *tensors) if records else self.forward(recipe, tensors)

    def expand(self, always: bool, *arguments: Any) -> list[Tensor]:
        """The compiler replaces the operator with what this does, once it knows the sizes."""
        count = self.tensors_schema.count("Tensor")
        tensors, settings = arguments[:count], arguments[count:]
        if always or _routes.outruns_compiler(tensors[0]):
            records = is_grad_enabled() and _any_requires_grad(*tensors)
            recipe = self.plan(True, records, tensors, settings)
            results = self.record(recipe, *tensors) if records else self.forward(recipe, tensors)
        else:
            results = self.by_pytorch(tensors, settings)
        return [result for result in results[:2] if result is not None]
