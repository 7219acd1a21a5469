"""Our `forward` for the norm classes of transformers, timm and torchvision.

They are known by name, so that none of those libraries is imported.
"""

import torch
from torch import Tensor, nn

from . import functional
from ._modules import LayerNorm, Replacement


class Llama(Replacement):
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, weight = hidden_states, self.weight
        dtype = torch.promote_types(x.dtype, weight.dtype)
        return functional.rms_norm(
            x, weight.shape, weight, self.variance_epsilon, round_to=x.dtype, dtype=dtype
        )


class Gemma(Replacement):
    weight: Tensor
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        return functional.rms_norm(
            x, weight.shape, weight, self.eps, zero_centered=True, dtype=x.dtype
        )


class T5(Replacement):
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, weight = hidden_states, self.weight
        dtype = weight.dtype
        if dtype.itemsize > 2:
            dtype = torch.promote_types(x.dtype, dtype)
        return functional.rms_norm(
            x, weight.shape, weight, self.variance_epsilon, round_to=dtype, dtype=dtype
        )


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
