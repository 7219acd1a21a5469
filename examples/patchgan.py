"""Trains a PatchGAN discriminator to spot upsampled images, with each of three norms."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import normkit.torch

NormLayer = Callable[[int], nn.Module]
NORM_LAYERS: dict[str, NormLayer] = {
    "BatchNorm": normkit.torch.BatchNorm2d,
    "InstanceNorm": normkit.torch.InstanceNorm2d,
    "GroupNorm": partial(normkit.torch.GroupNorm, 4),
}


def discriminator(norm_layer: NormLayer, width: int = 64, halvings: int = 3) -> nn.Sequential:
    """Gives a logit for each patch of an RGB image; by default, the patches are 70 pixels wide."""
    layers = [nn.Conv2d(3, width, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True)]
    for stride in [2] * (halvings - 1) + [1]:
        convolution = nn.Conv2d(width, 2 * width, 4, stride, 1, bias=False)
        width *= 2
        layers += [convolution, norm_layer(width), nn.LeakyReLU(0.2, inplace=True)]
    return nn.Sequential(*layers, nn.Conv2d(width, 1, 4, 1, 1))


def make_images(count: int, mode: str) -> Tensor:
    """Blobs of colour: smooth if `mode` is "bicubic", and blocky if it is "nearest"."""
    images: Tensor = F.interpolate(torch.randn(count, 3, 8, 8), size=32, mode=mode)
    return images.contiguous(memory_format=torch.channels_last)


def train(norm_layer: NormLayer, steps: int = 40, count: int = 4) -> list[float]:
    """Returns the loss at each step."""
    torch.manual_seed(0)
    model = discriminator(norm_layer, width=8, halvings=2)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, betas=(0.5, 0.999))
    is_real = torch.tensor([1.0] * count + [0.0] * count).view(-1, 1, 1, 1)
    losses = []
    for _ in range(steps):
        logits = model(torch.cat([make_images(count, "bicubic"), make_images(count, "nearest")]))
        loss = F.binary_cross_entropy_with_logits(logits, is_real.expand_as(logits))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    for name, layer in NORM_LAYERS.items():
        first, *_, last = train(layer)
        print(f"{name}: the loss goes from {first:.3f} to {last:.3f}")
