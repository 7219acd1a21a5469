"""The PyTorch examples do what they say, through our kernels."""

from statistics import mean

import pytest
import torch

from examples import int8_linear, lstm, patchgan
from normkit.torch import call_counts


def backward_calls():
    return sum(count for name, count in call_counts().items() if name.endswith("backward"))


def assert_learns(train, norms):
    before, losses = backward_calls(), train()
    assert mean(losses[-5:]) < mean(losses[:5]) / 3
    assert backward_calls() - before == norms * len(losses)


@pytest.mark.parametrize("norm", patchgan.NORM_LAYERS)
def test_patchgan(norm):
    assert_learns(lambda: patchgan.train(patchgan.NORM_LAYERS[norm]), norms=2)


def test_lstm():
    assert_learns(lstm.train, norms=3 * lstm.LENGTH)


def test_int8_linear():
    before = call_counts()["rms_norm"]
    # Each of the two roundings is off by 1 / sqrt(12) of a step, which is under 1% of the values.
    assert 0 < int8_linear.relative_error() < 0.015
    assert call_counts()["rms_norm"] == before + 1


@pytest.mark.download
def test_wav2vec2():
    pytest.importorskip("transformers")
    from examples import wav2vec2  # noqa: PLC0415 (it imports transformers)

    alone, counted, ignored = wav2vec2.three_runs(wav2vec2.load())
    assert alone.features.shape[-1] == 3199
    torch.testing.assert_close(ignored.features, alone.features)
    assert wav2vec2.distance(ignored.logits, alone.logits) < 1e-4
    assert wav2vec2.distance(counted.logits, alone.logits) > 1e-2
