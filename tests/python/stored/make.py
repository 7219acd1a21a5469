"""Writes VERSION.pt: a model of each kind that the installed normkit can pickle, and its results.

Run it once, at a release. A file that was made again later would not show that the models which
users have stored still load.
"""

import copy
from pathlib import Path

import timm.layers
import torch
import torchvision.models.convnext
from timm.models.metaformer import LayerNorm2dNoBias
from torch import nn
from transformers.models.convnext.modeling_convnext import ConvNextLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.poolformer.modeling_poolformer import PoolFormerGroupNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import normkit
import normkit.torch as ours
from normkit.torch import apex, functional
from normkit.torch.flash_attn.ops import layer_norm, rms_norm
from normkit.torch.flash_attn.ops.triton import layer_norm as triton

#: By the number of dimensions. Each has 4 channels, and rows of 4.
SHAPES = {3: (2, 4, 4), 4: (1, 4, 2, 4), 5: (1, 4, 2, 1, 4)}
TRACKED = {"affine": True, "track_running_stats": True}
#: The classes that PyTorch and normkit both have: name, arguments and the input's dimensions.
COMMON = [
    ("LayerNorm", {"normalized_shape": 4}, 3),
    ("RMSNorm", {"normalized_shape": 4}, 3),
    ("GroupNorm", {"num_groups": 2, "num_channels": 4}, 3),
    ("SyncBatchNorm", {"num_features": 4}, 3),
    *[(f"BatchNorm{n}d", {"num_features": 4}, n + 2) for n in (1, 2, 3)],
    *[(f"InstanceNorm{n}d", {"num_features": 4, **TRACKED}, n + 2) for n in (1, 2, 3)],
]


class Functions(nn.Module):
    """Its trace holds a call of each function, by name, beside converted modules."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(4)), nn.Parameter(torch.zeros(4))
        self.norms = ours.convert(nn.Sequential(nn.LayerNorm(4), LlamaRMSNorm(4)))

    def forward(self, x):
        weight, bias = self.weight, self.bias
        y, total = functional.layer_norm(x, (4,), weight, bias, residual=x.cos(), return_sum=True)
        y = y + functional.rms_norm(total, (4,), weight, zero_centered=True)
        y = y + functional.layer_norm_2d(x, weight, bias)
        y = y + functional.group_norm(x, 2, weight, bias, activation="silu")
        y = y + functional.instance_norm(x, weight=weight, activation="leaky_relu")
        y = y + functional.batch_norm(x, None, None, weight, bias, True, activation="relu")
        return self.norms(y)


def models():
    """Yields a name, a model, its input's dimensions, and the class that `revert` must give it."""
    for name, arguments, dimensions in COMMON:
        original = getattr(nn, name)
        yield name, getattr(ours, name)(**arguments, eps=0.1), dimensions, original
        yield f"converted {name}", ours.convert(original(**arguments)), dimensions, original
    for module in (
        LlamaRMSNorm(4, 0.1),
        GemmaRMSNorm(4, 0.1),
        T5LayerNorm(4, 0.1),
        ConvNextLayerNorm(4, data_format="channels_first"),
        timm.layers.LayerNorm(4),
        timm.layers.LayerNorm2d(4),
        torchvision.models.convnext.LayerNorm2d(4),
        PoolFormerGroupNorm(4),  # a subclass of PyTorch's class
        LayerNorm2dNoBias(4),  # a subclass of timm's
    ):
        original = type(module)
        package = original.__module__.partition(".")[0]
        yield f"converted {package}.{original.__name__}", ours.convert(module), 4, original
    for module in (
        apex.FusedLayerNorm(4, 0.1),
        apex.FusedRMSNorm(4, 0.1, memory_efficient=True),
        apex.MixedFusedLayerNorm(4, 0.1),
        apex.MixedFusedRMSNorm(4, 0.1),
        apex.FastLayerNorm(4, 0.1),
        apex.GroupNorm(2, 4, 0.1, act="silu"),
    ):
        yield f"apex.{type(module).__name__}", module, 3, None
    yield "flash_attn.DropoutAddLayerNorm", layer_norm.DropoutAddLayerNorm(4, eps=0.1), 3, None
    yield "flash_attn.DropoutAddRMSNorm", rms_norm.DropoutAddRMSNorm(4, eps=0.1), 3, None
    yield "flash_attn.RMSNorm", rms_norm.RMSNorm(4, 0.1), 3, None
    yield "flash_attn.triton.RMSNorm", triton.RMSNorm(4, 0.1), 3, None
    yield "LayerNorm2d", ours.LayerNorm2d(4, 0.1), 4, None
    yield "traced", torch.fx.symbolic_trace(Functions()), 4, None


@torch.no_grad()
def record(model, x, original):
    for tensor in model.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 1)
    # Lists take less room than tensors, and cannot share memory with the model.
    return {
        "model": model.eval(),
        "state": {name: tensor.tolist() for name, tensor in model.state_dict().items()},
        "input": x,
        "output": model(x).flatten().tolist(),
        "output in training": copy.deepcopy(model).train()(x).flatten().tolist(),
        "original": original,
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    inputs = {dimensions: torch.randn(shape) for dimensions, shape in SHAPES.items()}
    records = {name: record(model, inputs[n], original) for name, model, n, original in models()}
    torch.save(records, Path(__file__).with_name(f"{normkit.__version__}.pt"))
