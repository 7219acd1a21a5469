"""Real models under enable() and convert() are as near to a float64 run as they are in PyTorch."""

import contextlib
import copy
from collections import Counter
from functools import partial
from statistics import median

import pytest
import torch
import torch.nn.functional as F
from test_fusions import on_each_device
from test_torch_modules import counting
from torch import nn
from torch.testing import assert_close

from normkit.torch import call_counts, convert, enable

SENTENCE = "The harbour was quiet before dawn, and the boats had gone out."
#: They compute from mean and rsqrt, in float32 whatever their input, and enable() misses them.
BY_HAND = ("LlamaRMSNorm", "T5LayerNorm")


@pytest.fixture(autouse=True)
def _seed_and_full_precision(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def modules_of(model, *class_names):
    return [module for module in model.modules() if type(module).__name__ in class_names]


def in_float64(model):
    exact = copy.deepcopy(model).double()
    for norm in modules_of(exact, *BY_HAND):
        norm.forward = partial(
            F.rms_norm,
            normalized_shape=norm.weight.shape,
            weight=norm.weight,
            eps=norm.variance_epsilon,
        )
    return exact


def results(model, inputs, relu_inputs):
    """The output, the gradients and the buffers, by name. The first run fills `relu_inputs`."""
    exact_inputs = list(relu_inputs)

    def before_relu(_, arguments):
        x = arguments[0].data
        if x.dtype == torch.float64:
            relu_inputs.append(x.clone())
        else:
            # Any rounding may carry a value across 0, and that would swamp the gradients' errors.
            exact = exact_inputs.pop(0).float()
            x.copy_(torch.where(((x > 0) != (exact > 0)) & ((x - exact).abs() < 1e-3), exact, x))

    for relu in modules_of(model, "ReLU"):
        relu.register_forward_pre_hook(before_relu)
    like = next(model.parameters())
    output = model(
        **{name: x.to(like if x.is_floating_point() else like.device) for name, x in inputs.items()}
    )
    output = output if torch.is_tensor(output) else output[0]
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(like))
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"output": output.detach(), **gradients, **dict(model.named_buffers())}


def check(model, device, calls, **inputs):
    """`calls` counts the model's norms, by kind."""
    model, relu_inputs = model.to(device), []
    exact = results(in_float64(model), inputs, relu_inputs)

    def errors(twin):
        found = results(twin, inputs, relu_inputs)
        assert found.keys() == exact.keys()
        return {name: (found[name] - exact[name]).double().norm() for name in exact}

    theirs = errors(copy.deepcopy(model))
    sizes = {name: tensor.double().norm() for name, tensor in exact.items()}
    # A small tensor's error may by chance be far below the model's usual one.
    usual = median(theirs[name] / sizes[name] for name in exact if theirs[name] > 0)
    for way in ("enable", "convert"):
        twin, before = copy.deepcopy(model), Counter(call_counts())
        with enable(cuda=device == "cuda") if way == "enable" else contextlib.nullcontext():
            ours = errors(twin if way == "enable" else convert(twin))
        missed = way == "enable" and modules_of(model, *BY_HAND)
        expected = {
            f"{kind}_norm{end}": n for kind, n in calls.items() for end in ("", "_backward")
        }
        assert Counter(call_counts()) - before == ({} if missed else expected), way
        # Most of either error comes from the other layers, and is by chance larger on one side.
        for name, error in ours.items():
            assert error <= 4 * max(theirs[name], usual * sizes[name]), (way, name)


def as_if_trained(model):
    """New norms have weights of 1 and biases of 0, which would hide a mistake."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            # Large biases of one sign make all tokens alike, and attention's gradients mere noise.
            centre = 0 if name.endswith("bias") else 1
            nn.init.uniform_(parameter, centre - 0.5, centre + 0.5)
    return model


@pytest.mark.download
@on_each_device
def test_distilgpt2(device):
    transformers, name = pytest.importorskip("transformers"), "distilbert/distilgpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        SENTENCE, return_tensors="pt"
    ).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    check(model, device, {"layer": 13}, input_ids=tokens)


@pytest.mark.download
@on_each_device
def test_t5_small(device):
    transformers, name = pytest.importorskip("transformers"), "google-t5/t5-small"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        SENTENCE, return_tensors="pt"
    ).input_ids
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    check(model, device, {"rms": 32}, input_ids=tokens, decoder_input_ids=tokens)


@pytest.mark.download
@on_each_device
@pytest.mark.parametrize("training", [False, True])
def test_resnet18(device, training):
    model = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True)
    check(model.train(training), device, {"batch": 20}, x=torch.randn(2, 3, 64, 64))


@pytest.mark.download
@pytest.mark.parametrize("way", ["enable", "convert"])
def test_resnet18_trains_as_in_pytorch(way):
    def train(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9), []
        for _ in range(steps):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(model(images), targets))
            losses[-1].backward()
            optimizer.step()
        return {"losses": torch.stack(losses), **dict(model.named_buffers())}

    peer = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True).train()
    model, steps = copy.deepcopy(peer), 3
    images, targets = torch.randn(4, 3, 64, 64), torch.randint(1000, (4,))
    with enable() if way == "enable" else contextlib.nullcontext(), counting() as counts:
        results = train(model if way == "enable" else convert(model))
    assert counts == ({"batch_norm": 20 * steps, "batch_norm_backward": 20 * steps}, {})
    assert_close(results, train(peer), rtol=1e-3, atol=1e-3)


@pytest.mark.download
def test_smollm2_with_layers_on_disk_generates_the_same_tokens(tmp_path):
    def generate():
        return model.generate(**prompt, do_sample=False, min_new_tokens=8, max_new_tokens=8)

    pytest.importorskip("accelerate")
    transformers, name = pytest.importorskip("transformers"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompt = transformers.AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt")
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "lm_head"], "cpu")
    places |= {f"model.layers.{i}": "cpu" if i % 5 else "disk" for i in range(30)}
    places |= {"model.norm": "disk"}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, device_map=places, offload_folder=tmp_path
    )
    expected = generate()
    convert(model)
    with counting() as counts:
        assert torch.equal(generate(), expected)
    assert counts == ({"rms_norm": 61 * 8}, {})
    assert model.model.norm.weight.is_meta  # so a hook loaded it for each call, and dropped it


@on_each_device
def test_llama(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model = as_if_trained(transformers.LlamaForCausalLM(config))
    check(model, device, {"rms": 5}, input_ids=torch.randint(100, (2, 12)))


@on_each_device
def test_convnext_of_transformers(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.ConvNextConfig(
        num_stages=2, hidden_sizes=[16, 24], depths=[1, 2], num_labels=10
    )
    model = as_if_trained(transformers.ConvNextForImageClassification(config))
    check(model, device, {"layer": 6}, pixel_values=torch.randn(2, 3, 32, 32))


@on_each_device
@pytest.mark.parametrize("channels_first", [False, True])
def test_convnext_of_timm(device, channels_first):
    sizes = {"depths": (1, 1, 1, 1), "dims": (16, 16, 24, 24), "num_classes": 10}
    model = pytest.importorskip("timm").models.ConvNeXt(**sizes, conv_mlp=channels_first)
    check(as_if_trained(model), device, {"layer": 9}, x=torch.randn(2, 3, 64, 64))


@on_each_device
def test_unet_of_diffusers(device):
    model = pytest.importorskip("diffusers").UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    inputs = {"sample": torch.randn(2, 4, 8, 8), "encoder_hidden_states": torch.randn(2, 5, 16)}
    calls = {"group": 21, "layer": 12}
    check(as_if_trained(model), device, calls, **inputs, timestep=torch.tensor([10, 500]))
