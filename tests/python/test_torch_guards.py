"""What keeps a call from the kernels when it would be unsafe, and what serves it then."""

import copy
import itertools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from formulas import normalize
from test_torch_convert import RMS_NORMS, from_transformers
from test_torch_modules import ONE_OF_EACH, TRACKED, counting, make_pair, needs_gpu
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import normkit.torch as ours
from normkit.torch import _call, _compile, _fallbacks, _passes, _plan, _route, apex, functional


@pytest.fixture(autouse=True)
def _start_afresh():
    torch.manual_seed(0)
    yield
    ours.disable()


def by_route(route, name, arguments):
    module, peer = make_pair(name, arguments)
    if route == "enable":
        ours.enable()
    return {"module": module, "enable": peer, "convert": ours.convert(copy.deepcopy(peer))}[route]


each_route = pytest.mark.parametrize("route", ["module", "enable", "convert"])
each_norm = pytest.mark.parametrize(("name", "arguments", "shape"), ONE_OF_EACH)


# Freed storage. FSDP leaves its parameters like this between passes.


def free(tensor):
    tensor.untyped_storage().resize_(0)


@each_route
@each_norm
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("planned", [True, False])
def test_forward_refuses_any_freed_tensor(route, name, arguments, shape, training, layout, planned):
    names = ["input", *(key for key in getattr(nn, name)(**arguments).state_dict())]
    for freed in (each for each in names if each != "num_batches_tracked"):
        module = by_route(route, name, arguments).train(training)
        x = torch.randn(shape).contiguous(memory_format=layout).requires_grad_()
        if planned:
            module(x)
        free(x if freed == "input" else getattr(module, freed))
        with pytest.raises(RuntimeError, match=f"{freed} needs .* freed"):
            module(x)


# Under `enable`, a backward that is to be differentiated may be wholly PyTorch's.
@each_norm
@pytest.mark.parametrize(
    ("route", "create_graph"),
    [("enable", False), *itertools.product(["module", "convert"], [False, True])],
)
def test_backward_refuses_a_freed_input(route, name, arguments, shape, create_graph):
    x = torch.randn(shape, requires_grad=True)
    y = by_route(route, name, arguments)(x)
    free(x)
    with pytest.raises(RuntimeError, match="freed"):
        torch.autograd.grad(y, x, torch.ones(shape), create_graph=create_graph)


@each_route
@each_norm
def test_a_checkpoint_refuses_a_freed_weight(route, name, arguments, shape):
    module = by_route(route, name, arguments)
    free(module.weight)
    with pytest.raises(RuntimeError, match="freed"):
        checkpoint(module, torch.randn(shape), use_reentrant=False)


@pytest.mark.parametrize("freed", [0, 1], ids=["dy", "dsum"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_refuses_a_freed_gradient(freed, create_graph):
    x, gradients = torch.randn(3, 8, requires_grad=True), [torch.ones(3, 8), torch.ones(3, 8)]
    outputs = functional.layer_norm(x, [8], residual=x, return_sum=True)
    free(gradients[freed])
    with pytest.raises(RuntimeError, match="freed"):
        torch.autograd.grad(outputs, x, gradients, create_graph=create_graph)


def test_so_does_the_copy_of_a_gradient_for_a_gpu():
    dy = torch.ones(8, 3).t()
    free(dy)
    with pytest.raises(RuntimeError, match="freed"):
        _plan.in_layout_of(_passes.dense("y", dy.shape, dy.dtype), print, dy)


@pytest.mark.parametrize("freed", [0, 1])
def test_memory_efficient_and_the_formula_refuse_it_too(freed):
    x, weight = torch.randn(3, 8, requires_grad=True), torch.ones(8)
    calls = [
        lambda: apex.fused_rms_norm_affine(x, weight, [8], memory_efficient=True),
        lambda: functional.rms_norm(x, [8], weight, eps=-1e-9, zero_centered=True),
        lambda: apex.fused_layer_norm_cuda.rms_backward_affine(
            torch.ones(3, 8), torch.ones(3), x, [8], weight, 1e-5, True
        ),
    ]
    for call in calls:
        call()
    free((x, weight)[freed])
    for call in calls:
        with pytest.raises(RuntimeError, match="freed"):
            call()


# Changes between forward and backward.


def outcome_of(module, leaf, changed, frozen):
    """Whether backward is still right after a tensor has changed in place, or refuses to run."""

    def run(module, changes):
        x = leaf.detach().requires_grad_(frozen != "input")
        tensors = {"input": x.clone(), **dict(module.named_parameters())}
        module.weight.requires_grad_(frozen != "weight")
        y = module(tensors["input"])
        if changes and changed in tensors:
            with torch.no_grad():
                tensors[changed].mul_(3)
        wanted = [each for each in (x, *module.parameters()) if each.requires_grad]
        return torch.autograd.grad(y, wanted, leaf.cos())

    expected = run(copy.deepcopy(module), changes=False)
    try:
        assert_close(run(copy.deepcopy(module), changes=True), expected)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)  # noqa: PT017
        return "refused"
    return "right"


CHANGED_AND_FROZEN = list(itertools.product(["input", "weight", "bias"], [None, "input", "weight"]))


@each_route
@each_norm
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_what_pytorch_lets_change_in_place_may(route, name, arguments, shape, layout):
    x, peer = torch.randn(shape).contiguous(memory_format=layout), getattr(nn, name)(**arguments)
    # PyTorch 2.13 crashes on the backward of this one, if the input needs no gradient.
    crashes = name == "GroupNorm" and layout == torch.channels_last
    cases = [case for case in CHANGED_AND_FROZEN if not (crashes and case[1] == "input")]
    pytorchs = {case: outcome_of(peer, x, *case) for case in cases}
    module = by_route(route, name, arguments)
    for case, expected in pytorchs.items():
        actual = outcome_of(module, x, *case)
        assert actual == "right" or expected == "refused" or route == "module", case


@pytest.mark.parametrize("name", ["LlamaRMSNorm", "GemmaRMSNorm", "T5LayerNorm"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_so_may_what_a_hand_written_norm_lets_change(name, dtype):
    peer, x = from_transformers(RMS_NORMS[name], name)(8).to(dtype), torch.randn(3, 8).to(dtype)
    module = ours.convert(copy.deepcopy(peer))
    for case in CHANGED_AND_FROZEN:
        assert outcome_of(module, x, *case) in ("right", outcome_of(peer, x, *case)), case


@pytest.mark.parametrize("route", ["enable", "convert"])
def test_rms_norm_learns_from_an_inference_tensor(route):
    with torch.inference_mode():
        x = torch.randn(3, 5)
    expected = F.rms_norm(x, [5]).sum(0)
    module = by_route(route, "RMSNorm", {"normalized_shape": 5})
    assert_close(torch.autograd.grad(module(x).sum(), module.weight)[0], expected)


@each_route
@each_norm
def test_saved_tensors_may_change_where_that_is_allowed(route, name, arguments, shape):
    module, leaf = by_route(route, name, arguments), torch.randn(shape, requires_grad=True)
    twin, dy = copy.deepcopy(module), torch.randn(shape)
    expected = torch.autograd.grad(twin(leaf), leaf, dy)
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        y = module(x := leaf.clone())
        x.mul_(3)
        assert_close(torch.autograd.grad(y, leaf, dy), expected)
    assert_close(module.state_dict(), twin.state_dict())


@pytest.mark.parametrize("route", ["module", "convert"])
def test_batch_norm_may_train_between_inference_and_its_backward(route):
    module, x = by_route(route, "BatchNorm1d", {"num_features": 6, **TRACKED}), torch.randn(5, 6)
    y = module.eval()(x.requires_grad_())
    expected = (module.weight / (module.running_var + module.eps).sqrt()).expand_as(x)
    module.train()(9 * x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], expected)


@pytest.mark.parametrize("route", ["enable", "convert"])
@pytest.mark.parametrize("records", [False, True])
def test_instance_norm_marks_its_statistics_as_changed(route, records):
    module = by_route(route, "InstanceNorm1d", {"num_features": 6, **TRACKED})
    before = module.running_var._version
    with torch.set_grad_enabled(records):
        module(torch.randn(2, 6, 5))
    assert module.running_var._version > before


def test_freezing_a_tensor_later_changes_which_gradients_are_made():
    module, x = ours.LayerNorm(5), torch.randn(3, 5)
    for wanted in ([x], [module.bias], [x, module.weight], [module.weight, module.bias]):
        for tensor in (x, *module.parameters()):
            tensor.requires_grad_(any(tensor is each for each in wanted))
        results = module(x), F.layer_norm(x, [5], module.weight, module.bias)
        assert_close(
            *(torch.autograd.grad(y.square().sum(), wanted) for y in results), atol=1e-5, rtol=0
        )


@each_route
@each_norm
def test_inference_mode_records_nothing_even_with_gradients_enabled(route, name, arguments, shape):
    module, x = by_route(route, name, arguments), torch.randn(shape)
    for infers in (False, True, False):
        with torch.inference_mode(infers), torch.enable_grad():
            assert module(x.clone()).requires_grad != infers


# What only PyTorch takes.


@each_route
@pytest.mark.parametrize(("name", "arguments", "shape"), ONE_OF_EACH[:3])
def test_a_negative_eps_has_pytorchs_result(route, name, arguments, shape):
    arguments, x = arguments | {"eps": -1e-3}, 10 * torch.randn(shape)
    module, peer = by_route(route, name, arguments), getattr(nn, name)(**arguments)
    peer.load_state_dict(module.state_dict())
    with counting() as (served, passed_on):
        y = module(x)
    assert not served
    assert set(passed_on) == {"arguments"}
    ours.disable()
    assert torch.equal(y, peer(x))


# Calls that list the fields of Settings and Operands by position.


def test_the_compiled_operator_takes_the_fields_in_order():
    names = [argument.name for argument in _compile.operator._schema.arguments]
    assert names == ["always", *_call.Operands._fields, *_call.Settings._fields]


def test_apex_gives_the_settings_in_order(monkeypatch):
    x, seen = torch.ones(2, 3).half(), []
    monkeypatch.setattr(apex._layer, "serve", lambda settings, _: seen.append(settings) or [x] * 4)
    apex._layer.with_statistics(_call.RMS, x, None, None, 3, 0.5, memory_efficient="efficient")
    assert _call.Settings(*seen[0]) == _call.Settings(
        _call.RMS, drop_in=False, eps=0.5, shape=(3,), dtype=x.dtype, round_to=x.dtype,
        memory_efficient="efficient", contiguous=True, return_statistics=True,
    )  # fmt: skip


# The formula.


@pytest.mark.parametrize(("mean", "scale"), [(1e6, 1), (0, 1e20), (1e36, 1e35), (0, 1e-30)])
@pytest.mark.parametrize("norm", ["layer", "rms", "group", "instance"])
def test_the_formula_keeps_the_accuracy_bound(norm, mean, scale):
    x, eps = torch.randn(2, 3, 4, 200) * scale + mean, 0.0
    arguments = {"layer": ([200],), "rms": ([200],), "group": (2,), "instance": ()}[norm]
    function, axes = getattr(functional, f"{norm}_norm"), [2 if norm in ("layer", "rms") else 1]
    with counting() as (_, passed_on):
        y = torch.func.vmap(lambda x: function(x, *arguments, eps=eps))(x)
    assert passed_on == {"transform": 1}
    exact = torch.stack(
        [normalize(norm, each.double(), axes=axes, groups=2, eps=eps) for each in x]
    )
    assert ((y - exact).abs() <= 16 * 2**-24 * exact.abs().clamp(min=1)).all()


# CUDA is for those who ask.


def test_cuda_tensors_go_to_pytorch_by_default():
    class OnGpu(torch.Tensor):
        is_cpu, is_cuda = False, True

    assert not _fallbacks.CUDA_BY_DEFAULT, "the kernels have not passed on a GPU"
    ours.use_cuda_kernels(False)
    module = ours.convert(nn.LayerNorm(5))
    with counting() as (served, passed_on):
        module(torch.randn(3, 5).as_subclass(OnGpu))
    assert (served, passed_on) == ({}, {"device": 1})


@needs_gpu
@each_route
@each_norm
def test_one_switch_sends_cuda_tensors_to_us(route, name, arguments, shape):
    module, x = by_route(route, name, arguments).cuda(), torch.randn(shape).cuda()
    for on in (False, True, False):
        ours.use_cuda_kernels(on)
        with counting() as (served, _):
            module(x)
        assert served.total() == on


@pytest.mark.parametrize(("name", "arguments", "shape"), [ONE_OF_EACH[0], ONE_OF_EACH[2]])
def test_double_backward_casts_as_a_gpus_autocast_did(name, arguments, shape, monkeypatch):
    monkeypatch.setattr(_route, "runners", {})
    monkeypatch.setattr(_call, "is_widened_now", lambda how, x: True)
    module = by_route("convert", name, arguments)
    x, dy = torch.randn(shape).half().requires_grad_(), torch.randn(shape)
    results = module(x), type(module).forward(module, x.float())
    found = [torch.autograd.grad(y, [x, module.weight], dy, create_graph=True) for y in results]
    assert_close(*found, atol=0, rtol=0)


# A release of PyTorch without one of the private names.

WITHOUT = """
import pkgutil, sys, torch
resolve = pkgutil.resolve_name
def without(name):
    if any(part in name for part in sys.argv[1:]):
        raise AttributeError(name)
    return resolve(name)
pkgutil.resolve_name = without
import normkit.torch as ours
x = torch.randn(3, 5, requires_grad=True)
results = [f(x, [5]) for f in (ours.functional.layer_norm, torch.nn.functional.layer_norm)]
torch.testing.assert_close(*([y, torch.autograd.grad(y[0, 0], x)] for y in results))
print(sum(ours.call_counts().values()), ours.fallback_counts())
try:
    ours.enable()
except RuntimeError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("_empty_strided_cpu _FunctionBase _is_tracing DeviceContext _check_input_dim", "2 {}\n"),
        (
            "_len_torch_dispatch_stack _get_schema",
            "0 {'version': 1}\nnormkit needs torch._C:_get_schema, which PyTorch "
            f"{torch.__version__} lacks\n",
        ),
    ],
    ids=["optional", "needed and required"],
)
def test_a_private_name_has_gone(names, expected):
    command = [sys.executable, "-c", WITHOUT, *names.split()]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == expected
