"""Runs wav2vec2 on a clip alone, and in a padded batch with and without `ignore_padding`.

Its first layer is a GroupNorm over time, which the model's attention mask does not reach.
"""

import sys
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Wav2Vec2ForCTC

import normkit.torch

MODEL = "facebook/wav2vec2-base-960h"
RATE = 16000  # samples in a second


class Run(NamedTuple):
    """Of a batch's first clip."""

    features: Tensor  # the first layer's, as (channels, frames)
    logits: Tensor  # (frames, letters)


def load() -> Wav2Vec2ForCTC:
    model: Wav2Vec2ForCTC = Wav2Vec2ForCTC.from_pretrained(MODEL).eval()
    return normkit.torch.convert(model)


def hum(seconds: int) -> Tensor:
    """A voice-like sound whose pitch and loudness waver, at the size that the model expects."""
    time = torch.arange(seconds * RATE) / RATE
    phase = 2 * torch.pi * (140 * time + 5 * torch.sin(4 * time))
    overtones = torch.arange(1, 20)[:, None]
    sound = (torch.sin(overtones * phase) / overtones).sum(0) * torch.sin(9 * time).abs()
    return (sound - sound.mean()) / sound.std()


@torch.inference_mode()
def run(model: Wav2Vec2ForCTC, audio: Tensor, mask: Tensor | None = None) -> Run:
    features = model.wav2vec2.feature_extractor.conv_layers[0](audio[:, None])
    return Run(features[0], model(audio, attention_mask=mask).logits[0])


def three_runs(model: Wav2Vec2ForCTC) -> list[Run]:
    """A clip of one second: alone, and twice beside one of three. All are cut to its frames."""
    short, long = hum(1), hum(3)
    batch = torch.stack([F.pad(short, (0, len(long) - len(short))), long])
    mask = torch.arange(len(long)) < torch.tensor([[len(short)], [len(long)]])
    runs = [alone := run(model, short[None]), run(model, batch, mask)]
    with normkit.torch.ignore_padding(mask):
        runs.append(run(model, batch, mask))
    frames, steps = alone.features.shape[1], len(alone.logits)
    return [Run(each.features[:, :frames], each.logits[:steps]) for each in runs]


def distance(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def main() -> None:
    alone, counted, ignored = three_runs(load())
    print(f"{MODEL}: a clip of 1 s padded to 3 s, by its relative distance from the clip alone")
    print(f"{'':24}{'first layer':>12}{'logits':>10}")
    for name, each in (("attention mask only", counted), ("and ignore_padding", ignored)):
        features, logits = map(distance, each, alone)
        print(f"{name:24}{features:12.2g}{logits:10.2g}")
    if not distance(ignored.features, alone.features) < 1e-6:
        sys.exit("the padding changed the first layer's features")


if __name__ == "__main__":
    main()
