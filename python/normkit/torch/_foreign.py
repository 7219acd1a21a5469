"""What the norm classes of transformers, timm and torchvision do, as calls of ours.

They are known by name, so that none of those libraries is imported.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ._call import RMS, Settings, wide_dtype
from ._forwards import Adapter, Known, home_of, layer_norm, unless_patched
from ._route import serve

#: Takes the module and the types of its input and weight, and gives fields of Settings.
Rule = Callable[[Any, torch.dtype, torch.dtype], dict[str, Any]]


def has_computed_weight(module: Any) -> bool:
    """A parametrization makes the weight a property, which may give another value each time."""
    return hasattr(type(module), "weight")


class WithWeight:
    """Stands for a module whose weight has been read already."""

    def __init__(self, module: Any, weight: Any) -> None:
        self.module, self.weight = module, weight

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


def call_original(module: Any, weight: Any, x: Tensor) -> Tensor:
    """A parametrization would compute the weight once more, and might draw random numbers."""
    reader = WithWeight(module, weight) if has_computed_weight(module) else module
    y: Tensor = type(module).forward(reader, x)
    return y


def hand_written(rule: Rule, module: Any, x: Tensor, drop_in: bool) -> Tensor:
    """An RMSNorm that was written from `mean` and `rsqrt`, and so is over the last axis alone."""
    weight = module.weight
    original = partial(call_original, module, weight)
    if not isinstance(weight, Tensor):  # as under torch.fx
        return original(x)
    how = Settings(RMS, drop_in, shape=weight.shape[-1:], **rule(module, x.dtype, weight.dtype))
    return serve(how, (x, weight, None), original)[0]


def llama(module: Any, x: torch.dtype, weight: torch.dtype) -> dict[str, Any]:
    # `torch.export` would record a call of `torch.promote_types` in its graph.
    dtype = x if x == weight else wide_dtype(x, weight)
    return {"eps": module.variance_epsilon, "round_to": x, "dtype": dtype}


def gemma(module: Any, x: torch.dtype, weight: torch.dtype) -> dict[str, Any]:
    return {"eps": module.eps, "zero_centered": True, "dtype": x}


def t5(module: Any, x: torch.dtype, weight: torch.dtype) -> dict[str, Any]:
    if weight.itemsize == 2:
        return {"eps": module.variance_epsilon, "round_to": weight, "dtype": weight}
    return {"eps": module.variance_epsilon, "dtype": wide_dtype(x, weight)}


def t5_norm(module: Any, x: Tensor, drop_in: bool) -> Tensor:
    """T5 first reads its weight for the type, twice if that has 16 bits. So must we, or a random
    parametrization would draw other numbers."""
    weight = module.weight if has_computed_weight(module) else None
    if isinstance(weight, Tensor) and weight.dtype.itemsize == 2:
        _ = module.weight
    return hand_written(t5, module, x, drop_in)


def channels_first(module: Any, x: Tensor, drop_in: bool) -> Tensor:
    return layer_norm(module, x.permute(0, 2, 3, 1), drop_in).permute(0, 3, 1, 2)


def convnext(module: Any, x: Tensor, drop_in: bool) -> Tensor:
    adapter = channels_first if module.data_format == "channels_first" else layer_norm
    return adapter(module, x, drop_in)


LLAMA: Adapter = partial(hand_written, llama)
GEMMA: Adapter = partial(hand_written, gemma)
T5: Adapter = t5_norm
#: By package and class. Relatives such as Gemma3nRMSNorm compute something else.
ADAPTERS: dict[tuple[str, str], Adapter] = {
    (package, name): adapter
    for package, adapter, names in [
        ("transformers", LLAMA, "LlamaRMSNorm MistralRMSNorm MinistralRMSNorm MixtralRMSNorm"),
        ("transformers", LLAMA, "Qwen2RMSNorm Qwen2MoeRMSNorm Qwen3RMSNorm Qwen3MoeRMSNorm"),
        ("transformers", GEMMA, "GemmaRMSNorm Gemma2RMSNorm Gemma3RMSNorm"),
        ("transformers", GEMMA, "Qwen3NextRMSNorm Qwen3_5RMSNorm Qwen3_5MoeRMSNorm"),
        ("transformers", T5, "T5LayerNorm MT5LayerNorm UMT5LayerNorm LongT5LayerNorm"),
        ("transformers", convnext, "ConvNextLayerNorm ConvNextV2LayerNorm"),
        ("timm", layer_norm, "LayerNorm"),
        ("timm", channels_first, "LayerNorm2d"),
        ("torchvision", channels_first, "LayerNorm2d"),
    ]
    for name in names.split()
}


def find_adapter(cls: type) -> Adapter | None:
    """Only if the class computes with the known one's methods, neither overridden nor patched."""
    for known in cls.__mro__:
        if adapter := ADAPTERS.get((known.__module__.partition(".")[0], known.__name__)):
            methods = [getattr(cls, name) for name in ("forward", "_norm") if hasattr(known, name)]
            homes = {home_of(method) for method in methods}
            is_inherited = cls.forward is known.forward  # type: ignore[attr-defined]
            return adapter if is_inherited and homes == {known.__module__} else None
    return None


# ---- Patches of what `forward` calls, which may come after `convert` ----

LAYER_NORM_FORWARD = unless_patched(nn.LayerNorm.forward, nn.LayerNorm.__module__)


def has_other_layer_norm(module: Any) -> bool:
    """timm's fast norms follow apex's rules for autocast, and ConvNeXt calls its base class."""
    return bool(module.__dict__.get("_fast_norm")) or nn.LayerNorm.forward is not LAYER_NORM_FORWARD


def has_other_norm(own: Any, module: Any) -> bool:
    """Gemma computes in the method `_norm`."""
    return "_norm" in module.__dict__ or type(module)._norm is not own


def describe(cls: Any) -> Known | None:
    if (adapter := find_adapter(cls)) is None:
        return None
    if issubclass(cls, nn.LayerNorm):
        return Known(adapter, "layer_norm", has_other_layer_norm)
    return Known(adapter, None, partial(has_other_norm, cls._norm) if adapter is GEMMA else None)
