"""The PyTorch examples learn, through our kernels."""

from statistics import mean

import pytest

from examples import lstm, patchgan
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
