"""Gives a model's norms our `forward` on the instance, so that everything else about them stays.

Tools find a module by its exact class, so that must not change. The price is that a copy of the
instance's attributes is still bound to the original, so we also take over its two ways of copying.
"""

import copyreg
from collections.abc import Collection
from types import MethodType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import _fallbacks, _foreign, _forwards, _modules, _private
from ._forwards import Known, Method, disguise, home_of, unless_patched
from ._sync_batch_norm import SyncBatchNorm, sync_batch_norm

Model = TypeVar("Model")

PYTORCH: dict[Any, Known] = {
    nn.LayerNorm.forward: Known(_forwards.layer_norm, "layer_norm"),
    nn.RMSNorm.forward: Known(_forwards.rms_norm, "rms_norm"),
    nn.GroupNorm.forward: Known(_forwards.group_norm, "group_norm"),
    nn.BatchNorm1d.forward: Known(_forwards.batch_norm, "batch_norm"),
    nn.SyncBatchNorm.forward: Known(sync_batch_norm, "batch_norm"),
}
if apply_instance_norm := getattr(nn.InstanceNorm1d, _private.APPLY_INSTANCE_NORM, None):
    PYTORCH[apply_instance_norm] = Known(_forwards.instance_norm, "instance_norm")
#: PyTorch's own functions by name, or None for one that was patched before we were imported.
FUNCTIONS = {
    name: unless_patched(getattr(F, name), F.__name__) for _, name, _ in PYTORCH.values() if name
}
#: PyTorch's class for each of ours.
ORIGINALS: dict[type, type] = {
    ours: getattr(nn, name)
    for name, ours in (vars(_modules) | {"SyncBatchNorm": SyncBatchNorm}).items()
    if isinstance(ours, type) and ours.__module__.startswith("normkit") and hasattr(nn, name)
}


def make_stand_in(original: Any, known: Known) -> Method:
    """A tool may keep the stand-in after `revert`, and may patch the class after `convert`."""
    name, fallbacks, functional, tensor = original.__name__, _fallbacks, F, Tensor
    adapter, function_name, is_patched = known
    function = FUNCTIONS[function_name] if function_name else None

    def stand_in(self: Any, input: Any) -> Any:
        method = getattr(type(self), name)
        # `install` gives the instance a `__reduce_ex__`, and `revert` takes that away. It does so
        # even where a tool's wrapper keeps this function, which must then call the original.
        if method is original and "__reduce_ex__" in self.__dict__ and isinstance(input, tensor):
            if (function_name and getattr(functional, function_name) is not function) or (
                is_patched is not None and is_patched(self)
            ):
                fallbacks.count_fallback("patch")
            elif input.is_cuda and not fallbacks.wants_cuda:  # quickly, since a GPU is waiting
                fallbacks.count_fallback("device")
            else:
                return adapter(self, input, True)
        return method(self, input)

    return disguise(stand_in, original)


#: One for each method that we have met, since a compiled graph is kept for each function.
stand_ins: dict[Any, Method] = {}


def find_stand_in(cls: Any) -> Method | None:
    if foreign := _foreign.describe(cls):
        known = {cls.forward: foreign}
    else:
        methods = [getattr(cls, name, None) for name in ("forward", _private.APPLY_INSTANCE_NORM)]
        # A method from elsewhere was patched in before we were imported.
        known = {
            m: PYTORCH[m] for m in methods if home_of(m).startswith("torch.nn.") and m in PYTORCH
        }
    for method, each in known.items():
        return stand_ins.setdefault(method, make_stand_in(method, each))
    return None


# ---- One module ----


def places_of(module: nn.Module, functions: Collection[Any]) -> list[tuple[dict[str, Any], str]]:
    """Where one of the functions is kept, bound to the module. The hooks of accelerate keep the
    `forward` that they wrap in an attribute, and those of diffusers in a record of their own."""
    records = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())
    return [
        (attributes, name)
        for attributes in map(vars, (module, *records))
        for name, value in attributes.items()
        if isinstance(value, MethodType)
        and value.__func__ in functions
        and value.__self__ is module
    ]


def own_places(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    return places_of(module, [*stand_ins.values(), *COPYING])


def install(module: nn.Module) -> None:
    attributes, stand_in = vars(module), find_stand_in(type(module))
    # timm's fast norms follow apex's rules for autocast, and Gemma computes in `_norm`.
    if stand_in is None or attributes.get("_fast_norm") or "_norm" in attributes:
        return
    name = stand_in.__name__
    places = places_of(module, [getattr(type(module), name), stand_in])
    if name not in attributes:
        places.append((attributes, name))
    for holder, key in places:
        holder[key] = MethodType(stand_in, module)
    if places:
        attributes.update({method.__name__: MethodType(method, module) for method in COPYING})


def uninstall(module: nn.Module) -> None:
    for holder, key in own_places(module):
        name = holder[key].__name__
        if holder is vars(module) and key == name:
            del holder[key]
        else:
            holder[key] = MethodType(getattr(type(module), name), module)


# ---- Copies ----


def without_ours(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    ours = [holder[key] for holder, key in own_places(module)]
    return {
        key: value
        for key, value in state.items()
        if not any(value is method and key == method.__name__ for method in ours)
    }


def new_converted(cls: type[nn.Module]) -> nn.Module:
    """For pickle and copy, which then add the state. Stored models call it by this name."""
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"cls must be a subclass of torch.nn.Module, not {cls!r}")
    module = cls.__new__(cls)
    install(module)
    return module


# A weights-only `torch.load` must still have been allowed the class that this is given.
torch.serialization.add_safe_globals([new_converted])


def reduce(module: nn.Module, protocol: int) -> Any:
    """What a hook has kept is pickled as the attribute of its name, and so finds the new one."""
    cls: Any = type(module)
    make, arguments, *rest = cls.__reduce_ex__(module, max(protocol, 2))
    if rest and isinstance(rest[0], dict):
        rest[0] = without_ours(module, rest[0])
    # A class that makes its copies in its own way gets plain ones.
    is_usual = make is vars(copyreg)["__newobj__"] and len(arguments) == 1
    return new_converted if is_usual else make, arguments, *rest


def replicate(module: nn.Module) -> nn.Module:
    replica: nn.Module = getattr(type(module), _private.REPLICATE)(module)
    replica.__dict__ = without_ours(module, vars(replica))
    install(replica)
    return replica


reduce.__name__, replicate.__name__ = "__reduce_ex__", _private.REPLICATE
COPYING: list[Any] = [reduce, replicate]


# ---- Whole models ----


def modules_of(model: object) -> list[nn.Module]:
    """A pipeline is no module, but holds its models as attributes."""
    held = [model] if isinstance(model, nn.Module) else getattr(model, "__dict__", {}).values()
    models = [each for each in held if isinstance(each, nn.Module)]
    if not models:
        raise TypeError(
            f"model must be a torch.nn.Module or a pipeline of them, not {type(model).__name__}"
        )
    return [module for each in models for module in each.modules()]


def convert(model: Model) -> Model:
    """Makes the norms of a module or a pipeline run normkit's kernels, and returns it.

    Each norm stays the same object of the same class. One whose `forward` is not known is left as
    it is.
    """
    for module in modules_of(model):
        install(module)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, and returns `model`. Modules made as ours become PyTorch's too."""
    for module in modules_of(model):
        uninstall(module)
        if original := ORIGINALS.get(type(module)):
            module.__class__ = original
    return model
