"""Changes the class of a model's norms in place, so that everything else about them stays."""

import functools
import types
from typing import Any, TypeVar, cast

from torch import nn
from torch.nn.utils import parametrize

from . import _modules, _other_libraries
from ._modules import original_of
from ._sync_batch_norm import SyncBatchNorm

Model = TypeVar("Model", bound=nn.Module)

PYTORCH: dict[type, type[nn.Module]] = {
    original_of(ours): ours
    for ours in (*vars(_modules).values(), SyncBatchNorm)
    if isinstance(ours, type) and original_of(ours) is not ours
}
#: What the known classes compute with, and what ours would hide.
METHODS = "forward", "_norm", "_apply_instance_norm", "_normalize", "_options"


def package_of(definition: object) -> str:
    return (getattr(definition, "__module__", None) or "").partition(".")[0]


def find_replacement(module: nn.Module) -> type | None:
    # A parametrized module has a class of its own, which PyTorch expects to find again.
    # timm's fast norms follow apex's rules for autocast.
    if parametrize.is_parametrized(module) or getattr(module, "_fast_norm", False):
        return None
    for known in type(module).__mro__:
        named = package_of(known), known.__name__
        if ours := PYTORCH.get(known) or _other_libraries.REPLACEMENTS.get(named):
            break
    else:
        return None
    for name in METHODS:
        method = getattr(known, name, None)
        overridden = name in vars(module) or getattr(type(module), name, None) is not method
        patched = method is not None and package_of(method) != package_of(known)
        if overridden or patched:
            return None
    return ours


@functools.cache
def combine(ours: type, original: type) -> type[nn.Module]:
    """A subclass of both. It has the original's name, by which some models initialize weights."""
    if original_of(ours) is original:
        return ours

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return new_combined, (ours, original), self.__getstate__()

    members = {"__module__": __name__, "__reduce_ex__": reduce}
    return types.new_class(
        original.__name__, (ours, original), {"replaces": original}, lambda c: c.update(members)
    )


def new_combined(ours: type, original: type) -> nn.Module:
    """For pickle, which could not find the class by its name."""
    return object.__new__(combine(ours, original))


def convert(model: Model) -> Model:
    """Makes the norms of `model`, or `model` itself, run normkit's kernels, and returns it.

    Each stays the same object, with its parameters, buffers, hooks and mode. A norm whose
    `forward` is not known is left as it is.
    """
    for module in model.modules():
        if ours := find_replacement(module):
            module.__class__ = combine(ours, cast(type, type(module)))
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, and returns `model`. Modules made as ours become PyTorch's too."""
    for module in model.modules():
        if (original := original_of(type(module))) is not type(module):
            module.__class__ = original
    return model
