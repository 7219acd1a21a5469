"""Our `forward` for the norm classes of transformers, timm and torchvision.

They are known by name, so that none of those libraries is imported.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import functional
from ._fx import add_module, tracer_of
from ._modules import LayerNorm, Replacement


class HandWritten(Replacement):
    """An RMSNorm that was written from `mean` and `rsqrt`."""

    weight: Tensor
    #: The keywords for `rms_norm`, given the types of input and weight.
    _options: Callable[[torch.dtype, torch.dtype], dict[str, Any]]

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        if tracer := tracer_of(hidden_states, weight):
            return add_module(tracer, self, hidden_states)
        options = self._options(hidden_states.dtype, weight.dtype)
        y: Tensor = functional.rms_norm(hidden_states, weight.shape, weight, **options)
        return y


class Llama(HandWritten):
    def _options(self, input: torch.dtype, weight: torch.dtype) -> dict[str, Any]:
        dtype = torch.promote_types(input, weight)
        return {"eps": self.variance_epsilon, "round_to": input, "dtype": dtype}


class Gemma(HandWritten):
    def _options(self, input: torch.dtype, weight: torch.dtype) -> dict[str, Any]:
        return {"eps": self.eps, "zero_centered": True, "dtype": input}


class T5(HandWritten):
    def _options(self, input: torch.dtype, weight: torch.dtype) -> dict[str, Any]:
        if weight.itemsize == 2:
            return {"eps": self.variance_epsilon, "round_to": weight, "dtype": weight}
        return {"eps": self.variance_epsilon, "dtype": torch.promote_types(input, weight)}


class ChannelsFirst(LayerNorm):
    """Its output is channels-last for any input, as the originals' is."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNext(LayerNorm):
    data_format: str

    def forward(self, features: Tensor) -> Tensor:
        if self.data_format != "channels_first":
            return super().forward(features)
        return super().forward(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


#: By package and class. Relatives such as Gemma3nRMSNorm compute something else.
REPLACEMENTS: dict[tuple[str, str], type[nn.Module]] = {
    (package, name): replacement
    for package, replacement, names in [
        ("transformers", Llama, "LlamaRMSNorm MistralRMSNorm MinistralRMSNorm MixtralRMSNorm"),
        ("transformers", Llama, "Qwen2RMSNorm Qwen2MoeRMSNorm Qwen3RMSNorm Qwen3MoeRMSNorm"),
        ("transformers", Gemma, "GemmaRMSNorm Gemma2RMSNorm Gemma3RMSNorm"),
        ("transformers", Gemma, "Qwen3NextRMSNorm Qwen3_5RMSNorm Qwen3_5MoeRMSNorm"),
        ("transformers", T5, "T5LayerNorm MT5LayerNorm UMT5LayerNorm LongT5LayerNorm"),
        ("transformers", ConvNext, "ConvNextLayerNorm ConvNextV2LayerNorm"),
        ("timm", LayerNorm, "LayerNorm"),
        ("timm", ChannelsFirst, "LayerNorm2d"),
        ("torchvision", ChannelsFirst, "LayerNorm2d"),
    ]
    for name in names.split()
}
