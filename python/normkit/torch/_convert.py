"""Gives a model's norms our `forward` on the instance, so that everything else about them stays.

Tools find a module by its exact class, so that must not change. The price is that a copy of the
instance's attributes is still bound to the original, so we also take over its two ways of copying.
"""

import copyreg
import inspect
from collections.abc import Collection
from types import MethodType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import _fallbacks, _forwards, _modules, _private
from ._forwards import Known, Method, disguise, home_of, unless_patched
from ._recognize import compiled, programs
from ._recognize.candidates import is_small, may_compute_norm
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
FUNCTIONS = {name: unless_patched(getattr(F, name), F.__name__) for _, name in PYTORCH.values()}
#: PyTorch's class for each of ours.
ORIGINALS: dict[type, type] = {
    ours: getattr(nn, name)
    for name, ours in (vars(_modules) | {"SyncBatchNorm": SyncBatchNorm}).items()
    if isinstance(ours, type) and ours.__module__.startswith("normkit") and hasattr(nn, name)
}


def make_stand_in(original: Any, known: Known) -> Method:
    """A tool may keep the stand-in after `revert`, and may patch the class after `convert`."""
    name, fallbacks, functional, tensor = original.__name__, _fallbacks, F, Tensor
    adapter, function_name = known
    function = FUNCTIONS[function_name]

    def stand_in(self: Any, input: Any) -> Any:
        method = getattr(type(self), name)
        # `install` gives the instance a `__reduce_ex__`, and `revert` takes that away. It does so
        # even where a tool's wrapper keeps this function, which must then call the original.
        if method is original and "__reduce_ex__" in self.__dict__ and isinstance(input, tensor):
            if getattr(functional, function_name) is not function:
                fallbacks.count_fallback("patch")
            elif input.is_cuda and not fallbacks.wants_cuda:  # quickly, since a GPU is waiting
                fallbacks.count_fallback("device")
            else:
                return adapter(self, input, True)
        return method(self, input)

    return disguise(stand_in, original)


def make_traced_stand_in(original: Any) -> Method:
    """For any other `forward`, of which only a trace can tell what it computes."""
    run_forward, run_compiled, private = programs.run_forward, compiled.run_forward, _private
    is_dynamo_compiling, module = torch.compiler.is_dynamo_compiling, nn.Module

    def stand_in(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = type(self).forward
        if method is original and "__reduce_ex__" in self.__dict__:
            if is_dynamo_compiling():
                return run_compiled(self, method, args, kwargs)
            if module.__getattr__ is private.PLAIN_GETATTR:  # fx is not tracing
                return run_forward(self, method, args, kwargs)
        return method(self, *args, **kwargs)

    twin = disguise(stand_in, original)
    twin.__name__ = "forward"  # a decorator may have given the original another
    return twin


#: One for each method that we have met, since a compiled graph is kept for each function.
stand_ins: dict[Any, Method] = {}


def pytorchs_method(cls: type) -> Any:
    """The method of one of PyTorch's norms that computes the class's `forward`, or None."""
    forward = inspect.getattr_static(cls, "forward")
    is_instance_norm = forward is nn.InstanceNorm1d.forward
    method = getattr(cls, _private.APPLY_INSTANCE_NORM, None) if is_instance_norm else forward
    # A method from elsewhere was patched in before we were imported.
    return method if home_of(method).startswith("torch.nn.") and method in PYTORCH else None


def find_stand_in(module: nn.Module) -> Method | None:
    cls: Any = type(module)
    if method := pytorchs_method(cls):
        return stand_ins.setdefault(method, make_stand_in(method, PYTORCH[method]))
    # One that is being unpickled has no attributes yet, and was small when it was converted.
    if (not vars(module) or is_small(module)) and may_compute_norm(cls):
        return stand_ins.setdefault(cls.forward, make_traced_stand_in(cls.forward))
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
    return places_of(module, [*stand_ins.values(), *HELPERS])


def is_converted(module: nn.Module) -> bool:
    return bool(own_places(module))


def is_reachable(module: nn.Module, method: Any) -> bool:
    """Whether the method is the module's own, or is kept by a hook where we can replace it."""
    name = "forward" if method is type(module).forward else method.__name__
    return name not in vars(module) or bool(places_of(module, [method, stand_ins.get(method)]))


def install(module: nn.Module) -> None:
    attributes, stand_in = vars(module), find_stand_in(module)
    if stand_in is None:
        return
    name = stand_in.__name__
    places = places_of(module, [getattr(type(module), name), stand_in])
    if name not in attributes:
        places.append((attributes, name))
    for holder, key in places:
        holder[key] = MethodType(stand_in, module)
    if places:
        attributes.update({method.__name__: MethodType(method, module) for method in HELPERS})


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
#: The methods that a converted module gets beside its stand-in.
HELPERS: list[Any] = [reduce, replicate, compiled.shelve_program]


# ---- Whole models ----


def models_of(model: object) -> dict[str, nn.Module]:
    """A pipeline is no module, but holds its models as attributes."""
    held = {"": model} if isinstance(model, nn.Module) else getattr(model, "__dict__", {})
    models = {name: each for name, each in held.items() if isinstance(each, nn.Module)}
    if not models:
        raise TypeError(
            f"model must be a torch.nn.Module or a pipeline of them, not {type(model).__name__}"
        )
    return models


def modules_of(model: object) -> list[nn.Module]:
    return [module for each in models_of(model).values() for module in each.modules()]


def convert(model: Model) -> Model:
    """Makes the norms of a module or a pipeline run normkit's kernels, and returns it.

    Each norm stays the same object of the same class. One that is written by hand is recognized
    by what it computes, when it is called. `report` tells what became of each.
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
