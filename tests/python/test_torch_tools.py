"""To PyTorch's tools and those of other libraries, a converted module is what it was before.

Most tests do the same to a converted model and to a plain one, its peer, and compare the two.
"""

import copy
import gc
import inspect
import io
import pickle
import weakref
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from loopback import use_loopback
from test_torch_convert import from_transformers
from test_torch_modules import TRACKED, counting, randomize
from torch import fx, nn
from torch.ao.quantization import fuse_modules
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.fx.experimental.optimization import fuse
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

from normkit.torch import convert, revert, set_compile_policy

X = torch.randn(3, 4, 2, 4, generator=torch.Generator().manual_seed(0))
#: With a small eps, a chain of norms would magnify the rounding in a pruned, constant channel.
NORMS = {
    "layer": lambda: nn.LayerNorm(4, 0.1),
    "rms": lambda: nn.RMSNorm(4, 0.1),
    "group": lambda: nn.GroupNorm(2, 4, 0.1),
    "instance": lambda: nn.InstanceNorm2d(4, 0.1, **TRACKED),
    "batch": lambda: nn.BatchNorm2d(4, 0.1),
    "llama": lambda: from_transformers("llama", "LlamaRMSNorm")(4, 0.1),
    "gemma": lambda: from_transformers("gemma", "GemmaRMSNorm")(4, 0.1),
    "timm": lambda: pytest.importorskip("timm.layers").LayerNorm2d(4, 0.1),
}
FIVE = list(NORMS)[:5]
each_norm = pytest.mark.parametrize("name", NORMS)


def each(argument, table):
    return pytest.mark.parametrize(argument, table.values(), ids=list(table))


def make(*names):
    """A linear layer and these norms, with the same parameters at every call."""
    model = nn.Sequential()
    for name in names:
        model.add_module(f"{name}_norm", NORMS[name]())
    model.add_module("linear", nn.Linear(4, 4))
    torch.manual_seed(0)
    return randomize(model)


def norms_of(model):
    return {name: module for name, module in model.named_children() if name.endswith("_norm")}


def classes_of(model):
    """By name, since FSDP and parametrizations make a new class for each module."""
    return [(type(module).__module__, type(module).__name__) for module in model.modules()]


def train_once(model):
    """The output, the gradients and the buffers."""
    x = X.clone().requires_grad_()
    model.zero_grad()
    y = model(x)
    y.backward(X.cos())
    gradients = {
        name: p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad
        for name, p in model.named_parameters()
    }
    return {"output": y, "input": x.grad, **gradients, **dict(model.named_buffers())}


def forward_calls(served):
    return sum(count for name, count in served.items() if not name.endswith("_backward"))


def check(model, peer, calls):
    """The model trains as its peer does, and that many of its norms run on our kernels."""
    with counting() as (served, _):
        results = train_once(model)
    assert_close(results, train_once(peer), rtol=1e-4, atol=1e-4)
    assert forward_calls(served) == calls


# Tools that look for a module's exact class


def test_opacus_rejects_batch_norm_since_it_mixes_the_samples():
    validator = pytest.importorskip("opacus.validators").ModuleValidator
    model = convert(make("batch", "instance", "layer"))
    errors = [type(error).__name__ for error in validator.validate(model)]
    assert errors == ["ShouldReplaceModuleError", "IllegalModuleConfigurationError"]
    assert type(validator.fix(model).batch_norm) is nn.GroupNorm


@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize("name", ["layer", "rms", "group", "llama"])
def test_opacus_finds_each_samples_gradients(name, convert_first):
    wrap = pytest.importorskip("opacus").GradSampleModule
    model = wrap(convert(make(name))) if convert_first else convert(wrap(make(name)))
    peer = wrap(make(name))
    check(model, peer, calls=1)
    assert_close(*[[p.grad_sample for p in m.parameters()] for m in (model, peer)])


@each("fuser", {"fuse_modules": lambda model: fuse_modules(model, ["0", "1"]), "fx": fuse})
def test_batch_norm_is_folded_into_a_convolution(fuser):
    peer = randomize(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))).eval()
    fused = fuser(convert(copy.deepcopy(peer)))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fused.modules())
    assert_close(fused(X), peer(X))


def test_an_operation_counter_knows_each_class():
    def count(model):
        """As thop and ptflops do: a hook for each class in a table, and none for a subclass."""
        for module in model.modules():
            if type(module) in known:
                module.register_forward_hook(lambda m, _, y: elements.update({type(m): y.numel()}))
        model(X)

    known, elements = [type(new()) for new in NORMS.values()], Counter()
    count(convert(make(*NORMS)))
    assert elements == dict.fromkeys(known, X.numel())


# Tools that change a model. Each is a generator, which yields the model with its change made,
# and then with the change undone, if that can be done.


def accelerate_hooks(model):
    hooks = pytest.importorskip("accelerate.hooks")

    class Sine(hooks.ModelHook):
        def post_forward(self, module, output):
            return output.sin()

    for norm in norms_of(model).values():
        hooks.add_hook_to_module(norm, Sine())
    yield model
    yield hooks.remove_hook_from_module(model, recurse=True)


def accelerate_offloading(model):
    yield pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))
    yield pytest.importorskip("accelerate.hooks").remove_hook_from_module(model, recurse=True)


def diffusers_hooks(model):
    hooks = pytest.importorskip("diffusers.hooks")

    class Sine(hooks.ModelHook):
        def post_forward(self, module, output):
            return output.sin()

    registry_of = hooks.HookRegistry.check_if_exists_or_initialize
    for norm in norms_of(model).values():
        registry_of(norm).register_hook(Sine(), "sine")
    yield model
    registry_of(model).remove_hook("sine")
    yield model


def diffusers_offloading(model):
    hooks = pytest.importorskip("diffusers.hooks")
    hooks.apply_group_offloading(model, "cpu", offload_type="leaf_level")
    yield model
    hooks.HookRegistry.check_if_exists_or_initialize(model).remove_hook("group_offloading")
    yield model


def fsdp2(model):
    mesh = init_device_mesh("cpu", (1,))
    for module in (*norms_of(model).values(), model):
        fully_shard(module, mesh=mesh)
    yield model


def lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["linear"], modules_to_save=list(norms_of(model)))
    torch.manual_seed(0)
    yield (adapted := peft.get_peft_model(model, config))
    yield adapted.merge_and_unload()


def ln_tuning(model):
    peft = pytest.importorskip("peft")
    config = peft.LNTuningConfig(target_modules=list(norms_of(model)))
    yield (adapted := peft.get_peft_model(model, config))
    yield adapted.merge_and_unload()


def parametrizations(model):
    for norm in norms_of(model).values():
        parametrize.register_parametrization(norm, "weight", nn.Tanh())
    yield model
    for norm in norms_of(model).values():
        parametrize.remove_parametrizations(norm, "weight")
    yield model


def pruning(model):
    for norm in norms_of(model).values():
        prune.l1_unstructured(norm, "weight", 1)
    yield model
    for norm in norms_of(model).values():
        prune.remove(norm, "weight")
    yield model


def compilation(model):
    yield torch.compile(model, fullgraph=True, backend="eager")


REVERSIBLE = [
    accelerate_hooks,
    accelerate_offloading,
    diffusers_hooks,
    diffusers_offloading,
    lora,
    ln_tuning,
    parametrizations,
    pruning,
]
#: Every order of the steps. Each ends with a second conversion, of whatever they have left.
ORDERS = ["apply convert revert convert", "convert apply revert convert"]
ORDERS_WITH_UNDO = [
    "apply convert revert undo convert",
    "apply convert undo revert convert",
    "apply undo convert revert convert",
    "convert apply revert undo convert",
    "convert apply undo revert convert",
    "convert revert apply undo convert",
]


def check_each_step(tool, order):
    names = [*FIVE, "llama"]
    model, peer, calls = make(*names), make(*names), 0
    changes = zip(tool(model), tool(peer), strict=True)
    for step in order.split():
        if step == "convert":
            model, calls = convert(model), len(names)
        elif step == "revert":
            model, calls = revert(model), 0
        else:
            model, peer = next(changes)
        check(model, peer, calls)
        assert classes_of(model) == classes_of(peer)


@pytest.fixture
def _process_group(tmp_path):
    use_loopback()
    dist.init_process_group("gloo", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def _compiled_graphs_call_normkit():
    """By default they call it for few norms, and the counts would not show what is converted."""
    set_compile_policy("always")
    yield
    set_compile_policy("auto")
    torch.compiler.reset()


@pytest.mark.parametrize("order", ORDERS_WITH_UNDO)
@pytest.mark.parametrize("tool", REVERSIBLE)
def test_any_order_with(tool, order):
    check_each_step(tool, order)


@pytest.mark.usefixtures("_process_group")
@pytest.mark.parametrize("order", ORDERS)
def test_any_order_with_fsdp2(order):
    check_each_step(fsdp2, order)


@pytest.mark.usefixtures("_compiled_graphs_call_normkit")
@pytest.mark.parametrize("order", ORDERS)
def test_any_order_with_compilation(order):
    check_each_step(compilation, order)


@pytest.mark.usefixtures("_compiled_graphs_call_normkit")
def test_norms_compiled_one_by_one_use_their_own_parameters():
    """The second norm of a class reuses the graph that was compiled for the first."""
    peer = randomize(nn.Sequential(*[NORMS[name]() for name in ["layer", "llama"] * 2]))
    model = convert(copy.deepcopy(peer))
    compiled = [torch.compile(norm, fullgraph=True, backend="aot_eager") for norm in model]
    with counting() as (served, _):
        assert_close(nn.Sequential(*compiled)(X.clone().requires_grad_()), peer(X))
    assert forward_calls(served) == 4


@pytest.mark.parametrize("lazy", [nn.LazyBatchNorm2d, nn.LazyInstanceNorm2d])
def test_a_lazy_norm_can_be_converted_before_its_first_call(lazy):
    model, peer = convert(lazy()), lazy()
    for calls, change in ((1, lambda model: model), (0, revert), (1, convert)):
        check(change(model), peer, calls)
        assert type(model) is lazy.cls_to_become
    check(revert(convert(lazy())), lazy(), calls=0)


# Copies


def shallow_copy(module):
    twin = copy.copy(module)
    twin._parameters = copy.deepcopy(module._parameters)
    return twin


def save_and_load(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def replicate(module):
    """What DataParallel does for each GPU."""
    replica = module._replicate_for_data_parallel()
    for name, parameter in module.named_parameters():
        setattr(replica, name, parameter.clone())
    return replica


COPIES = {
    "copy": shallow_copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "torch.save": save_and_load,
    "DataParallel": replicate,
}


def check_output(norm, expected, calls):
    with counting() as (served, _):
        assert_close(norm(X), expected)
    assert served.total() == calls


@each_norm
@each("duplicate", COPIES)
def test_a_copy_is_converted_and_independent(name, duplicate):
    norm, expected = convert(make(name))[0], make(name)[0](X)
    twin = duplicate(norm)
    assert type(twin) is type(norm)
    nn.init.constant_(norm.weight, 7)
    of_original = norm(X)
    check_output(twin, expected, calls=1)
    check_output(duplicate(twin), expected, calls=1)
    check_output(revert(twin), expected, calls=0)
    check_output(norm, of_original, calls=1)


@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize("tool", [accelerate_hooks, parametrizations])
def test_a_deep_copy_keeps_a_tools_change_too(tool, convert_first):
    model = make(*NORMS)
    model = next(tool(convert(model))) if convert_first else convert(next(tool(model)))
    twin = copy.deepcopy(model)
    randomize(model)
    check(twin, next(tool(make(*NORMS))), calls=len(NORMS))


@each_norm
def test_nothing_keeps_a_dropped_norm_alive(name):
    norm = convert(NORMS[name]())
    norm(X).sum().backward()
    weight = weakref.ref(norm.weight)
    del norm
    gc.collect()
    assert weight() is None


# What a module shows of itself


@each_norm
def test_forward_has_the_same_signature(name):
    norm, peer = convert(make(name))[0], make(name)[0]
    signature = inspect.signature(peer.forward)
    assert inspect.signature(norm.forward) == signature
    by_keyword = dict.fromkeys(signature.parameters, X)
    with counting() as (served, _):
        assert_close(norm(**by_keyword), peer(**by_keyword))
    assert served.total() == 1


@each_norm
def test_hooks_from_before_and_after_run_once_each(name):
    def add_hooks(norm, log):
        norm.register_forward_pre_hook(lambda m, x: log.append((m is norm, x)) or x[0].sin())
        norm.register_forward_hook(lambda m, x, y: log.append((m is norm, y)) or y.cos())
        norm.register_full_backward_hook(lambda m, dx, dy: log.append((m is norm, dx, dy)))

    model, peer, log, peers_log = make(name), make(name), [], []
    for _ in range(2):
        add_hooks(model[0], log)
        add_hooks(peer[0], peers_log)
        convert(model)
    check(model, peer, calls=1)
    assert len(log) == 6
    assert_close(log, peers_log, rtol=1e-4, atol=1e-4)


def attributes_of(model):
    """A snapshot, which also shows a change inside one of a module's dictionaries."""
    return [
        (module, type(module), name, value, list(value) if isinstance(value, dict) else None)
        for module in model.modules()
        for name, value in vars(module).items()
        if name != "__overloads__"  # TorchScript adds this to any module
    ]


@each("prepare", {"plain": lambda m: m, "hooked": lambda m: next(accelerate_hooks(m))})
def test_revert_leaves_no_trace(prepare):
    model = prepare(make(*NORMS))
    before = attributes_of(model)
    check(convert(convert(model)), prepare(make(*NORMS)), calls=len(NORMS))
    assert attributes_of(revert(model)) == before


@each_norm
def test_fx_records_the_same_nodes(name):
    traced, peer = fx.symbolic_trace(convert(make(name))), fx.symbolic_trace(make(name))
    assert str(traced.graph) == str(peer.graph)
    # fx keeps PyTorch's own modules whole, and takes the others apart.
    check(traced, peer, calls=int(name in FIVE))


@each("prepare", {"model": lambda model: model, "fx trace": fx.symbolic_trace})
def test_scripting_leaves_the_model_as_it_is(prepare):
    model, peer = prepare(convert(make(*FIVE))), make(*FIVE)
    before = attributes_of(model)
    check(torch.jit.script(model), peer, calls=0)
    assert attributes_of(model) == before
    check(model, peer, calls=len(FIVE))


# Pipelines, which hold models but are none


def image_pipeline():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"block_out_channels": (4,), "norm_num_groups": 2, "layers_per_block": 1}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(4, **sizes, **blocks, attention_head_dim=2)
    pipeline = diffusers.LDMPipeline(diffusers.VQModel(**sizes), unet, diffusers.DDIMScheduler())
    return pipeline, lambda: pipeline(num_inference_steps=1, output_type="np").images


def text_pipeline():
    transformers, tokenizers = (
        pytest.importorskip("transformers"),
        pytest.importorskip("tokenizers"),
    )
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"harbour": 0}, "harbour"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=3, num_hidden_layers=1, **sizes)
    model = transformers.LlamaModel(config)
    pipeline = transformers.pipeline("feature-extraction", model, tokenizer=tokenizer, device="cpu")
    return pipeline, lambda: pipeline("harbour")


@pytest.mark.parametrize(("new", "norms"), [(image_pipeline, 22), (text_pipeline, 3)])
def test_a_pipelines_models_are_converted(new, norms):
    torch.manual_seed(0)
    pipeline, run = new()
    outputs = []
    for change, calls in ((convert, norms), (revert, 0)):
        assert change(pipeline) is pipeline
        torch.manual_seed(0)
        with counting() as (served, _):
            outputs.append(run())
        assert served.total() == calls
    assert_close(*outputs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("change", [convert, revert])
@each("given", {"name": "gpt2", "None": None, "state": {"weight": X}, "tensor": X})
def test_what_holds_no_model_is_refused_by_name(change, given):
    with pytest.raises(TypeError, match=type(given).__name__):
        change(given)
