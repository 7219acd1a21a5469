"""Models that a release pickled whole still load and work. stored/make.py made them."""

import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from normkit.torch import call_counts, revert

STORED = Path(__file__).with_name("stored")
COMMON = ["LayerNorm", "RMSNorm", "GroupNorm", "SyncBatchNorm"]
COMMON += [f"{kind}Norm{n}d" for kind in ("Batch", "Instance") for n in (1, 2, 3)]
REVERSIBLE = [
    *COMMON,
    *[f"converted {name}" for name in COMMON],
    "converted transformers.LlamaRMSNorm",
    "converted transformers.GemmaRMSNorm",
    "converted transformers.T5LayerNorm",
    "converted transformers.ConvNextLayerNorm",
    "converted transformers.PoolFormerGroupNorm",
    "converted timm.LayerNorm",
    "converted timm.LayerNorm2d",
    "converted timm.LayerNorm2dNoBias",
    "converted torchvision.LayerNorm2d",
]
OTHERS = [
    "LayerNorm2d",
    "apex.FusedLayerNorm",
    "apex.FusedRMSNorm",
    "apex.MixedFusedLayerNorm",
    "apex.MixedFusedRMSNorm",
    "apex.FastLayerNorm",
    "traced",
]
SINCE_0_2 = [
    "apex.GroupNorm",
    "flash_attn.DropoutAddLayerNorm",
    "flash_attn.DropoutAddRMSNorm",
    "flash_attn.RMSNorm",
    "flash_attn.triton.RMSNorm",
]
RELEASES = {"0.1.0": REVERSIBLE + OTHERS, "0.2.0": REVERSIBLE + OTHERS + SINCE_0_2}
each_model = pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release in RELEASES for name in RELEASES[release]]
)


def load(release):
    for package in ("timm", "torchvision", "transformers"):
        pytest.importorskip(package)
    return torch.load(STORED / f"{release}.pt", weights_only=False)


def check(model, record, calls):
    """The model has the stored state and outputs, and calls normkit that often in a pass."""
    state = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    assert state == record["state"]
    for output in ("output", "output in training"):
        before = sum(call_counts().values())
        assert_close(model(record["input"]).flatten(), torch.tensor(record[output]))
        assert sum(call_counts().values()) - before == calls
        model.train()


def norms_in(release, name):
    # From 0.2.0 on, a trace holds the original code of a hand-written norm.
    return 1 if name != "traced" else 8 if release == "0.1.0" else 7


@each_model
def test_it_computes_what_it_did_on_our_kernels(release, name):
    record = load(release)[name]
    check(record["model"], record, norms_in(release, name))


@each_model
def test_it_can_be_stored_again(release, name):
    record = load(release)[name]
    check(pickle.loads(pickle.dumps(record["model"])), record, norms_in(release, name))


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", REVERSIBLE)
def test_it_can_be_reverted(release, name):
    record = load(release)[name]
    model = revert(record["model"])
    assert type(model) is record["original"]
    assert b"normkit" not in pickle.dumps(model)
    check(model, record, calls=0)
