"""The whole models that `bench.models` times. Their weights are random: nothing is downloaded."""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.patchgan import discriminator


class Network(NamedTuple):
    model: nn.Module
    inputs: dict[str, Tensor]


def convolve(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(
            *convolve(inputs, outputs, 3, stride),
            nn.ReLU(inplace=True),
            *convolve(outputs, outputs, 3),
        )
        self.shortcut = nn.Sequential(*convolve(inputs, outputs, 1, stride) if stride > 1 else [])

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.branch(x) + self.shortcut(x), inplace=True)


class DecoderBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.after = nn.Linear(width, width)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.before(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.after(heads.transpose(1, 2).flatten(2))
        y: Tensor = x + self.perceptron(x)
        return y


def resnet18(batch: int) -> Network:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = *convolve(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    model = nn.Sequential(*stem, *map(ResidualBlock, widths, widths[1:]), *head)
    return Network(model, {"input": torch.randn(4 * batch, 3, 224, 224)})


def patchgan(batch: int) -> Network:
    model = discriminator(nn.InstanceNorm2d).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Network(model, {"input": torch.randn(batch, 256, 256, 3).permute(0, 3, 1, 2)})


def gpt2(batch: int) -> Network:
    blocks = DecoderBlock(768), DecoderBlock(768)
    model = nn.Sequential(nn.Embedding(1000, 768), *blocks, nn.LayerNorm(768))
    return Network(model, {"input": torch.randint(1000, (batch, 256))})


def llama(batch: int) -> Network:
    transformers = import_module("transformers")
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(vocab_size=1000, use_cache=False, **sizes, **heads)
    return Network(
        transformers.LlamaModel(config), {"input_ids": torch.randint(1000, (batch, 256))}
    )


def convnext(batch: int) -> Network:
    model = import_module("timm").create_model("convnext_atto")
    return Network(model, {"x": torch.randn(2 * batch, 3, 224, 224)})


def unet(batch: int) -> Network:
    model = import_module("diffusers").UNet2DModel(
        down_block_types=["DownBlock2D"] * 2,
        up_block_types=["UpBlock2D"] * 2,
        block_out_channels=[64, 128],
        layers_per_block=1,
    )
    inputs = {"sample": torch.randn(2 * batch, 3, 32, 32), "timestep": torch.tensor([500])}
    return Network(model, inputs)


def mamba2(batch: int) -> Network:
    transformers = import_module("transformers")
    sizes = {"hidden_size": 512, "num_heads": 16, "state_size": 16, "chunk_size": 16}
    config = transformers.Mamba2Config(
        vocab_size=1000, num_hidden_layers=1, n_groups=1, use_cache=False, **sizes
    )
    inputs = {"input_ids": torch.randint(1000, (batch, 256))}
    return Network(transformers.Mamba2Model(config), inputs)


def qwen3_next(batch: int) -> Network:
    transformers = import_module("transformers")
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
    layers = {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
    config = transformers.Qwen3NextConfig(
        vocab_size=1000, use_cache=False, **sizes, **heads, **layers
    )
    inputs = {"input_ids": torch.randint(1000, (batch, 256))}
    return Network(transformers.Qwen3NextModel(config), inputs)


def video_autoencoder(batch: int) -> Network:
    sizes = {"base_dim": 24, "num_res_blocks": 1}
    model = import_module("diffusers").AutoencoderKLWan(**sizes)
    return Network(model, {"sample": torch.randn(2 * batch, 3, 5, 48, 48)})


def image_autoencoder(batch: int) -> Network:
    model = import_module("diffusers").AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=[32, 64, 64],
        mid_block_add_attention=False,
    )
    return Network(model, {"sample": torch.randn(batch, 3, 128, 128)})


def diffusion_transformer(batch: int) -> Network:
    sizes = {"joint_attention_dim": 256, "caption_projection_dim": 384, "num_attention_heads": 6}
    model = import_module("diffusers").SD3Transformer2DModel(
        num_layers=2, qk_norm="rms_norm", pooled_projection_dim=256, **sizes
    )
    inputs = {
        "hidden_states": torch.randn(2 * batch, 16, 32, 32),
        "encoder_hidden_states": torch.randn(2 * batch, 64, 256),
        "pooled_projections": torch.randn(2 * batch, 256),
        "timestep": torch.full([2 * batch], 500),
    }
    return Network(model, inputs)


def detr(batch: int) -> Network:
    transformers = import_module("transformers")
    backbone = transformers.ResNetConfig(depths=[2, 2, 2, 2], out_features=["stage4"])
    config = transformers.DetrConfig(
        backbone_config=backbone, encoder_layers=1, decoder_layers=1, dropout=0.0
    )
    inputs = {"pixel_values": torch.randn(batch, 3, 320, 320)}
    return Network(transformers.DetrModel(config), inputs)


def densenet(batch: int) -> Network:
    model = import_module("timm").create_model("densenet121")
    return Network(model, {"x": torch.randn(2 * batch, 3, 224, 224)})


#: Each takes a factor for its batch size. The first three need only PyTorch.
NETWORKS: dict[str, Callable[[int], Network]] = {
    "ResNet-18": resnet18,
    "PatchGAN, InstanceNorm, channels-last": patchgan,
    "GPT-2, two blocks": gpt2,
    "Llama, two blocks": llama,
    "ConvNeXt-Atto": convnext,
    "U-Net": unet,
    "Mamba-2, one block": mamba2,
    "Qwen3-Next, two blocks": qwen3_next,
    "Wan's video autoencoder": video_autoencoder,
    "Image autoencoder": image_autoencoder,
    "Diffusion transformer, two blocks": diffusion_transformer,
    "DETR": detr,
    "DenseNet-121": densenet,
}
