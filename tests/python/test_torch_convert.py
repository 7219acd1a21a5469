"""convert and revert, on PyTorch's classes and on those of other libraries."""

import copy
import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from formulas import assert_near
from test_torch_modules import counting, each_case, on_each_device, randomize, step
from torch import nn
from torch.testing import assert_close

import normkit.torch
from normkit.torch import _convert, convert, revert

#: The folder of each class in transformers.
RMS_NORMS = {
    "LlamaRMSNorm": "llama",
    "MistralRMSNorm": "mistral",
    "MinistralRMSNorm": "ministral",
    "MixtralRMSNorm": "mixtral",
    "Qwen2RMSNorm": "qwen2",
    "Qwen2MoeRMSNorm": "qwen2_moe",
    "Qwen3RMSNorm": "qwen3",
    "Qwen3MoeRMSNorm": "qwen3_moe",
    "Qwen3NextRMSNorm": "qwen3_next",
    "Qwen3_5RMSNorm": "qwen3_5",
    "Qwen3_5MoeRMSNorm": "qwen3_5_moe",
    "GemmaRMSNorm": "gemma",
    "Gemma2RMSNorm": "gemma2",
    "Gemma3RMSNorm": "gemma3",
    "T5LayerNorm": "t5",
    "MT5LayerNorm": "mt5",
    "UMT5LayerNorm": "umt5",
    "LongT5LayerNorm": "longt5",
}


def from_transformers(folder, name):
    return getattr(pytest.importorskip(f"transformers.models.{folder}.modeling_{folder}"), name)


LAYER_NORMS = {
    "ConvNextLayerNorm": lambda: from_transformers("convnext", "ConvNextLayerNorm")(6),
    "ConvNextV2LayerNorm": lambda: from_transformers("convnextv2", "ConvNextV2LayerNorm")(
        6, data_format="channels_first"
    ),
    "LayerNorm": lambda: pytest.importorskip("timm.layers").LayerNorm(6),
    "LayerNorm2d": lambda: pytest.importorskip("timm.layers").LayerNorm2d(6),
    "torchvision": lambda: pytest.importorskip("torchvision.models.convnext").LayerNorm2d(6),
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def calls_in(model, x):
    with counting() as (served, _):
        model(x)
    return served.total()


@each_case
def test_each_of_pytorchs_classes_goes_there_and_back(name, arguments, shape):
    cls = getattr(nn, name)
    model = nn.Sequential(nn.Sequential(norm := cls(**arguments)), nn.ReLU())
    for change, calls in ((convert, 1), (convert, 1), (revert, 0)):
        assert change(model) is model
        assert type(norm) is cls
        assert calls_in(model, torch.randn(shape)) == calls
    assert type(revert(getattr(normkit.torch, name)(**arguments))) is cls


def test_optimizers_ties_hooks_and_modes_survive():
    def make():
        torch.manual_seed(0)
        shared, tied = randomize(nn.LayerNorm(4)), nn.RMSNorm(4)
        tied.weight = shared.weight
        model = nn.Sequential(shared, nn.BatchNorm1d(4), tied, shared, nn.BatchNorm1d(4).eval())
        shared.register_forward_pre_hook(lambda module, inputs: inputs[0].sin())
        tied.register_forward_hook(lambda module, inputs, output: output + 1)
        return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    pairs = make(), make()
    model = pairs[0][0]
    tensors, modules = model.state_dict(keep_vars=True), list(model.modules())
    for change, calls in ((convert, 10), (revert, 0)):
        change(model)
        x = torch.randn(5, 4)
        with counting() as (served, _):
            for each, optimizer in pairs:
                each(x).square().mean().backward()
                optimizer.step()
        assert served.total() == calls
        assert_close(model.state_dict(), pairs[1][0].state_dict())
        assert all(t is tensors[name] for name, t in model.state_dict(keep_vars=True).items())
        assert list(model.modules()) == modules


class Small(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(4, eps=0.5)


class Doubled(nn.LayerNorm):
    def forward(self, x):
        return 2 * super().forward(x)


class Shifted(nn.InstanceNorm1d):
    def _apply_instance_norm(self, x):
        return super()._apply_instance_norm(x) + 1


class LlamaRMSNorm(nn.Identity):
    """A namesake."""


def test_a_forward_that_holds_no_norm_is_left_alone():
    wrapped = nn.LayerNorm(4)
    wrapped.forward = lambda x: x
    for module in (LlamaRMSNorm(), nn.Linear(4, 4), wrapped):
        before = dict(vars(module))
        assert vars(convert(module)) == before


@pytest.mark.parametrize("cls", [Doubled, Shifted])
def test_a_subclass_that_does_more_still_does(cls):
    peer, x = randomize(cls(4)), torch.randn(2, 4, 4)
    module = convert(copy.deepcopy(peer))
    assert calls_in(module, x) == 1
    assert_close(step(module, x), step(peer, x))


@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize(("owner", "name"), [(nn.GroupNorm, "forward"), (F, "group_norm")])
def test_a_patch_of_pytorch_is_still_called(owner, name, convert_first, monkeypatch):
    module = convert(nn.GroupNorm(2, 4)) if convert_first else nn.GroupNorm(2, 4)
    monkeypatch.setattr(owner, name, lambda *arguments: "patched")
    assert convert(module)(torch.randn(2, 4, 3)) == "patched"


@pytest.mark.parametrize(
    ("name", "owner", "attribute"),
    [
        *[(name, F, "layer_norm") for name in LAYER_NORMS],
        ("ConvNextLayerNorm", nn.LayerNorm, "forward"),
        ("GemmaRMSNorm", "class", "_norm"),
        ("GemmaRMSNorm", "instance", "_norm"),
    ],
)
def test_so_is_a_later_patch_under_another_librarys_norm(name, owner, attribute, monkeypatch):
    module = LAYER_NORMS[name]() if name in LAYER_NORMS else from_transformers("gemma", name)(6)
    x = torch.randn(2, 6, 3, 6)
    assert calls_in(convert(module), x) == 1
    owner = {"class": type(module), "instance": module}.get(owner, owner)
    monkeypatch.setattr(owner, attribute, lambda *arguments: torch.zeros_like(x))
    assert not module(x).any()


PATCHED_FIRST = """
import functools, torch, torch.nn.functional as F
F.layer_norm = functools.wraps(F.layer_norm)(lambda *arguments: "patched")
F.rms_norm = lambda *arguments: "patched"
from normkit.torch import convert
for cls in (torch.nn.LayerNorm, torch.nn.RMSNorm):
    assert convert(cls(4))(torch.ones(4)) == "patched"
"""


def test_so_is_a_patch_from_before_our_import():
    subprocess.run([sys.executable, "-c", PATCHED_FIRST], check=True)


@pytest.mark.parametrize("make", [Small, lambda: from_transformers("llama", "LlamaRMSNorm")(4)])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_another_class_keeps_its_name_and_can_be_copied(make, duplicate):
    original, x = randomize(make()), torch.randn(5, 4)
    module = duplicate(convert(duplicate(original)))
    assert isinstance(module, type(original))
    assert repr(module) == repr(original)
    with counting() as (served, _):
        assert_close(module(x), original(x))
    assert served.total() == 1
    assert type(revert(module)) is type(original)


@pytest.mark.parametrize("name", ["LlamaRMSNorm", "GemmaRMSNorm", "T5LayerNorm"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_random_parametrization_draws_what_it_did(name, dtype):
    peer, x = from_transformers(RMS_NORMS[name], name)(6), torch.randn(7, 5, 6).transpose(0, 1)
    nn.utils.parametrize.register_parametrization(peer.to(dtype), "weight", nn.Dropout())
    results = []
    for module in (peer, convert(copy.deepcopy(peer))):
        torch.manual_seed(0)
        results.append(
            [module(x), torch.func.grad(lambda x, m=module: m(x).sum())(x), torch.rand(1)]
        )
    assert_close(*results)


def test_a_passing_error_of_pytorchs_is_not_remembered():
    module, x = convert(nn.RMSNorm(3)), torch.randn(11, 2, 3).transpose(0, 1)
    failing = mock.patch.object(torch, "rms_norm", side_effect=torch.OutOfMemoryError)
    with failing, pytest.raises(torch.OutOfMemoryError):
        module(x)
    assert calls_in(module, x) == 1


def test_a_weights_only_load_needs_just_the_models_classes(tmp_path):
    torch.save(convert(nn.LayerNorm(4)), path := tmp_path / "model.pt")
    with pytest.raises(pickle.UnpicklingError, match="LayerNorm"):
        torch.load(path)
    with torch.serialization.safe_globals([nn.LayerNorm]):
        assert calls_in(torch.load(path), torch.randn(2, 4)) == 1
    with pytest.raises(TypeError, match="subclass of"):
        _convert.new_converted(dict)


@on_each_device
@pytest.mark.parametrize("name", RMS_NORMS)
def test_transformers_rms_norms_keep_their_rounding(name, device):
    peer = randomize(from_transformers(RMS_NORMS[name], name)(64, 0.01)).to(device)
    module, x = convert(copy.deepcopy(peer)), torch.randn(8, 16, 64, device=device)
    with counting() as (served, _):
        results = step(module, x)
    assert served == {"rms_norm": 1, "rms_norm_backward": 1}
    for actual, expected in zip(results, step(peer, x), strict=True):
        assert_near(actual, expected.detach().double(), 2e-6)
    for weight_dtype in (torch.float32, torch.bfloat16):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            actual, expected = (each.to(weight_dtype)(x.to(dtype)) for each in (module, peer))
            assert actual.dtype == expected.dtype
            # One rounding more or less changes a quarter of the values by far more than this.
            assert (~torch.isclose(actual, expected, 1e-6, 0)).float().mean() < 0.005


@on_each_device
@pytest.mark.parametrize("name", LAYER_NORMS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_layer_norms_of_vision_models(name, layout, device):
    peer = randomize(LAYER_NORMS[name]()).to(device)
    x = torch.randn(2, 6, 3, 6, device=device).to(memory_format=layout)
    with counting() as (served, _):
        results = step(convert(copy.deepcopy(peer)), x)
    assert served == {"layer_norm": 1, "layer_norm_backward": 1}
    assert_close(results, expected := step(peer, x))
    assert results[0].stride() == expected[0].stride()


@pytest.mark.parametrize(
    "record",
    [
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.compile(model, fullgraph=True, backend="eager"),
    ],
)
def test_converted_classes_can_be_traced(record):
    names = "LlamaRMSNorm", "GemmaRMSNorm"
    norms = [from_transformers(RMS_NORMS[name], name)(6) for name in names]
    peer = randomize(nn.Sequential(*norms, LAYER_NORMS["ConvNextV2LayerNorm"]())).bfloat16()
    x = torch.randn(2, 6, 3, 6).bfloat16()
    assert_close(record(convert(copy.deepcopy(peer)), x)(x), peer(x))


@pytest.mark.parametrize("name", ["LlamaRMSNorm", "T5LayerNorm"])
def test_export_records_what_it_did(name):
    peer = from_transformers(RMS_NORMS[name], name)(6)
    programs = [
        torch.export.export(m, (torch.randn(2, 6),)) for m in (peer, convert(copy.deepcopy(peer)))
    ]
    expected, actual = ([node.target for node in each.graph.nodes] for each in programs)
    assert actual == expected
