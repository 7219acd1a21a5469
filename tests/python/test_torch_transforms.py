"""Our modules under the rest of PyTorch: autograd's modes, compilers, tracers and exporters."""

import copy
import io

import numpy as np
import onnx
import onnx.reference
import pytest
import torch
from test_torch_modules import (
    ONE_OF_EACH,
    counting,
    each_norm,
    key_of,
    make_pair,
    on_each_device,
    randomize,
    step,
)
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import normkit.torch as ours
from normkit.torch import functional
from normkit.torch._call import BATCH, LAYER, Operands, Settings

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def gradient_penalty(module, x):
    (dx,) = torch.autograd.grad(module(x.requires_grad_()).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), [x, *module.parameters()])


def batched_gradients(module, x):
    seeds = torch.stack([x.cos(), x.sin()])
    return torch.autograd.grad(module(x.requires_grad_()), x, seeds, is_grads_batched=True)


def dual_tensors(module, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(module(forward_ad.make_dual(x, x.cos()))))


def per_sample_gradients(module, x):
    def loss(parameters, sample):
        return torch.func.functional_call(module, parameters, sample[None]).sin().sum()

    return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(module.named_parameters()), x)


def with_activation(activation):
    return lambda module, x: step(nn.Sequential(module, activation), x)


def checkpointed(use_reentrant):
    def run(module, x):
        checkpoint(module, x.requires_grad_(), use_reentrant=use_reentrant).sin().sum().backward()
        return [tensor.grad for tensor in (x, *module.parameters())]

    return run


#: Each takes a module and its input.
SERVED = {
    "gradient penalty": gradient_penalty,
    "relu_": with_activation(nn.ReLU(inplace=True)),
    "leaky_relu_": with_activation(nn.LeakyReLU(0.2, inplace=True)),
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
    "inference_mode": lambda module, x: torch.inference_mode()(module)(x),
    "batched gradients": batched_gradients,
}
PASSED_ON = {
    "vmap": lambda module, x: torch.func.vmap(lambda x: module(x).sin())(torch.stack([x, x.cos()])),
    "grad": lambda module, x: torch.func.grad(lambda x: module(x).sin().sum())(x),
    "jvp": lambda module, x: torch.func.jvp(module, (x,), (x.cos(),)),
    "vmap of grad": per_sample_gradients,
    "dual tensors": dual_tensors,
}


@on_each_device
@each_norm
@pytest.mark.parametrize("use", SERVED | PASSED_ON)
@pytest.mark.parametrize("training", [True, False])
def test_autograd_gives_pytorchs_values(name, arguments, shape, use, training, device):
    if training and use in PASSED_ON and name.endswith("2d"):  # torch.func forbids the update
        arguments = arguments | {"track_running_stats": False}
    pair = [module.double().train(training) for module in make_pair(name, arguments, device)]
    x, run = torch.randn(shape, dtype=torch.float64, device=device), (SERVED | PASSED_ON)[use]
    with counting() as (served, passed_on):
        results = run(pair[0], x.clone())
    assert served[key_of(name)] if use in SERVED else (passed_on and not served)
    assert_close(results, run(pair[1], x.clone()))
    assert_close(pair[0].state_dict(), pair[1].state_dict())


@pytest.mark.parametrize("norm", ["group", "instance", "batch", "layer 2d"])
@pytest.mark.parametrize("has_weight", [True, False])
def test_derivatives_of_one_channels_last_image(norm, has_weight):
    """Some of PyTorch's own kernels go wrong here, so finite differences are the judge."""
    function = {
        "group": lambda x, b, w=None: functional.group_norm(x, 2, w, b),
        "instance": lambda x, b, w=None: functional.instance_norm(x, weight=w, bias=b),
        "batch": lambda x, b, w=None: functional.batch_norm(x, None, None, w, b, True),
        "layer 2d": lambda x, b, w=None: functional.layer_norm_2d(x, w, b),
    }[norm]
    x, dy = (torch.randn(1, 2, 2, 4).double().permute(0, 3, 1, 2) for _ in range(2))
    inputs = [t.requires_grad_() for t in (x, *torch.randn(1 + has_weight, 4).double())]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, [dy.requires_grad_()], fast_mode=True)
    expected = torch.autograd.grad(function(*inputs), inputs, dy)
    assert_close(torch.autograd.grad(function(*inputs), inputs, dy, create_graph=True), expected)
    assert_close(torch.func.vjp(function, *inputs)[1](dy), expected)


@each_norm
def test_nested_forward_derivatives(name, arguments, shape):
    """PyTorch's own LayerNorm and BatchNorm get these wrong."""
    arguments = arguments | ({"track_running_stats": False} if name.endswith("2d") else {})
    module, (x, v) = make_pair(name, arguments)[0].double(), torch.randn(2, *shape).double()

    def slope(x):
        return torch.func.jvp(module, (x,), (v,))[1]

    difference = (slope(x + 1e-6 * v) - slope(x - 1e-6 * v)) / 2e-6
    assert_close(torch.func.jvp(slope, (x,), (v,))[1], difference)


@pytest.mark.parametrize("norm", [functional.layer_norm, functional.rms_norm])
def test_a_memory_efficient_backward_can_be_differentiated(norm):
    def function(x, residual, weight, scale, shift):
        fusions = {"residual": residual, "scale": scale, "shift": shift, "return_sum": True}
        return norm(x, [4], weight, **fusions, zero_centered=True, memory_efficient=True)

    shapes = (2, 2, 4), (2, 2, 4), 4, (2, 4), (2, 4)
    inputs = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(function, inputs, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@on_each_device
@each_norm
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_autocast(name, arguments, shape, dtype, device):
    module, peer = make_pair(name, arguments, device)
    x = torch.randn(shape, device=device).to(dtype)
    with torch.autocast(device, torch.bfloat16), counting() as (served, _):
        actual, expected = module(x), peer(x)
        assert torch.no_grad()(module)(x).dtype == expected.dtype
    assert served == {key_of(name): 2}
    assert_close(actual, expected)


# ---- Compilers and exporters ----


def make_models(device="cpu"):
    """One with each of our norms, and its twin with PyTorch's."""
    pairs = [make_pair(name, arguments, device) for name, arguments, _ in ONE_OF_EACH]
    model, peer = (
        nn.Sequential(*(layer for norm in norms for layer in (norm, nn.Tanh())))
        for norms in zip(*pairs, strict=True)
    )
    return model, peer


def image(samples=3, device="cpu"):
    return torch.randn(samples, 6, 4, 5, device=device)


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.group, self.batch = ours.GroupNorm(2, 6), ours.BatchNorm2d(6)
        self.layer = ours.LayerNorm(5)

    def forward(self, x):
        batch, layer = self.batch, self.layer
        vectors = batch.running_mean, batch.running_var, batch.weight, batch.bias
        y = functional.batch_norm(self.group(x), *vectors, True, activation="silu")
        y, total = functional.layer_norm(
            y, [5], layer.weight, layer.bias, residual=x, return_sum=True
        )
        return y * total


@pytest.fixture
def _always():
    ours.set_compile_policy("always")
    yield
    ours.set_compile_policy("auto")


def check_compiled(model, backend, device="cpu"):
    """Compiles once for two batch sizes, and returns the last one's calls, compiled and eager."""
    torch.compiler.reset()
    peer, compiled = (
        copy.deepcopy(model.double()),
        torch.compile(model, fullgraph=True, backend=backend),
    )
    for samples, stance in ((3, "default"), (7, "fail_on_recompile")):
        x = (
            image(samples, device)
            .to(torch.float64, memory_format=torch.channels_last)
            .requires_grad_()
        )
        torch._dynamo.mark_dynamic(x, 0)
        results, counts = [], []
        for each in (compiled, peer):
            with torch.compiler.set_stance(stance), counting() as (served, _):
                y = each(x)
                results.append([y, torch.autograd.grad(y, [x, *each.parameters()], x.cos())])
            counts.append(served)
        assert_close(*results)
        assert_close(model.state_dict(), peer.state_dict())
    return counts


@on_each_device
def test_small_norms_are_left_to_the_compiler(device):
    model = make_models(device)[0].append(randomize(Fused()).to(device))
    with counting() as (_, passed_on):
        compiled, eager = check_compiled(model, "aot_eager", device)
    assert (compiled.total(), eager.total(), list(passed_on)) == (0, 16, ["compiler"])


@pytest.mark.parametrize(("side", "calls"), [(4, 0), (256, 1)])
def test_a_large_compiled_group_norm_reaches_our_kernels(side, calls):
    torch.compiler.reset()
    (module, peer), x = make_pair(*ONE_OF_EACH[2][:2]), torch.randn(2, 6, side, side)
    with torch.no_grad(), counting() as (served, _):
        y = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")(x)
    assert served.total() == calls
    assert_close(y, peer(x))


@on_each_device
@pytest.mark.usefixtures("_always")
@pytest.mark.parametrize("training", [True, False])
def test_on_request_every_compiled_norm_reaches_our_kernels(training, device):
    model = make_models(device)[0].append(randomize(ours.LayerNorm2d(6, device=device)))
    compiled, eager = check_compiled(model.train(training), "aot_eager", device)
    assert compiled == eager
    with pytest.raises(ValueError, match="policy is 'never'"):
        ours.set_compile_policy("never")


@on_each_device
@pytest.mark.usefixtures("_always")
def test_inductor_calls_our_operators(device):
    with torch.compiler.config.patch(force_disable_caches=True):
        compiled, eager = check_compiled(randomize(Fused()).to(device), "inductor", device)
    assert compiled == eager


@pytest.mark.usefixtures("_always")
def test_torch_func_inside_a_compiled_function():
    torch.compiler.reset()
    module, peer = make_pair(*ONE_OF_EACH[2][:2])
    for use in ("vmap", "grad", "jvp"):
        x = image()
        compiled = torch.compile(PASSED_ON[use], fullgraph=True, backend="aot_eager")
        assert_close(compiled(module, x), PASSED_ON[use](peer, x))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "normkit":
            self.calls.append((function, args))
        return function(*args, **kwargs or {})


def test_opcheck():
    x, weight = image().requires_grad_(), torch.randn(6, requires_grad=True)
    calls = []
    for how, given in [
        (
            Settings(LAYER, False, 1e-5, [5], return_sum=True),
            Operands(x, torch.randn(5), residual=x.cos().detach()),
        ),
        (
            Settings(BATCH, False, 1e-5, activation="relu"),
            Operands(x, weight, None, torch.zeros(6), torch.ones(6), 0.1),
        ),
    ]:
        calls.append((torch.ops.normkit.norm.default, (True, *given, *how)))
    with Recorder() as recorder:  # for the arguments of the passes
        for operator, arguments in calls:
            operator(*arguments)[0].sum().backward()
    assert len(recorder.calls) == 4
    calls += [(op, tree_map_only(torch.Tensor, torch.detach, args)) for op, args in recorder.calls]
    for operator, arguments in calls:
        assert set(torch.library.opcheck(operator, tuple(arguments)).values()) == {"SUCCESS"}


def operators_in(program):
    return [str(node.target) for node in program.graph.nodes if node.op == "call_function"]


@pytest.mark.usefixtures("_always")
@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_pytorchs_graph(strict):
    dynamic = [{0: torch.export.Dim("samples", min=2, max=99)}]
    models, x = [model.eval() for model in make_models()], image(7)
    program, expected = (
        torch.export.export(model, (image(),), dynamic_shapes=dynamic, strict=strict)
        for model in models
    )
    assert operators_in(program) == operators_in(expected)
    assert_close(program.module()(x), models[1](x))
    fused = randomize(Fused())
    program = torch.export.export(fused, (x,), strict=strict)
    assert not any("normkit" in operator for operator in operators_in(program))
    assert_close(program.module()(x), fused(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::UserWarning")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_has_standard_operators(dynamo):
    model = make_models()[0].append(randomize(ours.LayerNorm2d(6))).eval()
    if dynamo:
        exported = torch.onnx.export(model, (image(),), dynamo=True, verbose=False).model_proto
    else:
        del model[2]  # this exporter does not know PyTorch's RMSNorm either
        torch.onnx.export(model, (image(),), file := io.BytesIO(), dynamo=False)
        exported = onnx.load_from_string(file.getvalue())
    assert {node.domain for node in exported.graph.node} == {""}
    x = image()
    (y,) = onnx.reference.ReferenceEvaluator(exported).run(
        None, {exported.graph.input[0].name: np.asarray(x)}
    )
    assert_close(torch.from_numpy(y), model(x), atol=1e-4, rtol=1e-4)


def test_onnx_under_enable_is_as_without_it():
    def operators():
        program = torch.onnx.export(model, (image(),), dynamo=True, verbose=False)
        return [node.op_type for node in program.model_proto.graph.node]

    model = make_models()[1].eval()
    expected = operators()
    with ours.enable():
        assert operators() == expected


@pytest.mark.parametrize("hooked", [False, True])
def test_fx_keeps_the_kernels_the_mode_and_the_hooks(hooked):
    model, peer = (each.double() for each in make_models())
    for layer in (*model, *peer) if hooked else ():
        layer.register_forward_hook(lambda module, inputs, output: output * 2)
    traced = torch.fx.symbolic_trace(model)
    for training in (True, False):
        x = image().double()
        with counting() as (served, _):
            results = traced.train(training)(x)
        assert served.total() == len(ONE_OF_EACH)
        assert_close(results, torch.fx.symbolic_trace(peer).train(training)(x))
        assert_close(traced.state_dict(), peer.state_dict())


class OfAConstant(nn.Module):
    def __init__(self, norms):
        super().__init__()
        self.norms, self.constant = nn.ModuleList(norms), nn.Buffer(image())

    def forward(self, x):
        return sum(x * norm(self.constant) for norm in self.norms)


def test_fx_does_not_freeze_the_norm_of_a_constant():
    model, x = OfAConstant(make_models()[0][::2]), image()
    assert_close(step(torch.fx.symbolic_trace(model), x), step(model, x))


def test_fx_records_functions_with_their_fusions():
    model, x = randomize(Fused()), image()
    assert_close(torch.fx.symbolic_trace(copy.deepcopy(model))(x), model(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.parametrize("traces", [False, True])
def test_torchscript(traces):
    (model, peer), x = (each.eval() for each in make_models()), image()
    modules = list(model)
    recorded = torch.jit.trace(model, image()) if traces else torch.jit.script(model)
    assert_close(recorded(x), peer(x))
    assert list(model) == modules
    assert_close(torch.jit.script(torch.fx.symbolic_trace(model))(x), peer(x))
