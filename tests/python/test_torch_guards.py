"""What keeps a call from the kernels when it would be unsafe, and what serves it then."""

import copy
import itertools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from formulas import normalize
from test_torch_modules import ONE_OF_EACH, TRACKED, counting, make_pair, needs_gpu
from torch import nn
from torch.testing import assert_close

import normkit.torch as ours
from normkit.torch import _fallbacks, apex, functional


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


@each_route
@each_norm
@pytest.mark.parametrize("changed", ["input", "weight", "bias"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_what_pytorch_lets_change_in_place_may(route, name, arguments, shape, changed, layout):
    leaf, dy = torch.randn(shape, requires_grad=True), torch.randn(shape)

    def run(module, changes):
        x = leaf.clone(memory_format=layout)
        y = module(x)
        tensor = x if changed == "input" else getattr(module, changed, None)
        if changes and tensor is not None:
            with torch.no_grad():
                tensor.mul_(3)
        return torch.autograd.grad(y, leaf, dy)

    def outcome(module):
        expected = run(copy.deepcopy(module), changes=False)
        try:
            assert_close(run(module, changes=True), expected)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)  # noqa: PT017
            return "refused"
        return "right"

    pytorchs = outcome(getattr(nn, name)(**arguments))
    actual = outcome(by_route(route, name, arguments))
    assert actual == "right" or pytorchs == "refused" or route == "module"


@pytest.mark.parametrize("route", ["module", "convert"])
def test_batch_norm_may_train_between_inference_and_its_backward(route):
    module, x = by_route(route, "BatchNorm1d", {"num_features": 6, **TRACKED}), torch.randn(5, 6)
    y = module.eval()(x.requires_grad_())
    expected = (module.weight / (module.running_var + module.eps).sqrt()).expand_as(x)
    module.train()(9 * x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], expected)


def test_freezing_a_tensor_later_changes_which_gradients_are_made():
    module, x = ours.LayerNorm(5), torch.randn(3, 5)
    for wanted in ([x], [module.bias], [x, module.weight], [module.weight, module.bias]):
        for tensor in (x, *module.parameters()):
            tensor.requires_grad_(any(tensor is each for each in wanted))
        results = module(x), F.layer_norm(x, [5], module.weight, module.bias)
        assert_close(
            *(torch.autograd.grad(y.square().sum(), wanted) for y in results), atol=1e-5, rtol=0
        )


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
