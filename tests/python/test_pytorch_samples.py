"""The samples and error inputs with which PyTorch tests its own norms, by each of our routes."""

import itertools
from unittest import mock

import pytest
import torch
from differential import DEVICE, DTYPES, compare, gradient_for, randomize
from torch.utils._pytree import tree_leaves, tree_map_only

import normkit.torch

# Otherwise the import would forbid every later test to set a flag of `torch.backends`.
with mock.patch("torch.backends.disable_global_flags"):
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

NORMS = "layer_norm", "rms_norm", "group_norm", "batch_norm", "instance_norm"
OPERATORS = [op for op in op_db if any(n in op.name for n in NORMS) and not op.variant_test_name]
MODULES = [info for info in module_db if info.module_cls.__name__ in normkit.torch.__all__]

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
in_train_and_eval = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])


def name_of(info):
    return info.name


def forward_and_backward(run, function, args, kwargs):
    names = (f"argument {index}" for index in itertools.count())
    args, kwargs = tree_map_only(torch.Tensor, lambda t: run.tensor(next(names), t), (args, kwargs))
    outputs = function(*args, **kwargs)
    yield "output", outputs
    y = tree_leaves(outputs)[0]
    if y.requires_grad:
        y.backward(gradient_for(y))


def compare_operator(op, sample):
    name = op.name.removeprefix("nn.functional.")

    def program(run):
        function = getattr(normkit.torch.functional, name) if run.route == "own" else op.op
        return forward_and_backward(run, function, (sample.input, *sample.args), sample.kwargs)

    routes = ["enable", "own"] if name in NORMS else ["enable"]
    # A lone value has no variance, so its rstd is that of the samples' eps.
    rstd = 1e-5**-0.5 if sample.input.numel() == 1 else 1
    return compare(program, routes, f"{op.name} of {sample.summary()}", rstd=rstd)


def compare_module(info, sample, dtype, training):
    made, called = sample.constructor_input, sample.forward_input

    def program(run):
        library = normkit.torch if run.route == "own" else torch.nn
        module = getattr(library, info.module_cls.__name__)(*made.args, **made.kwargs)
        module = run.module("module", randomize(module.to(DEVICE, dtype).train(training)))
        return forward_and_backward(run, run.convert(module), called.args, called.kwargs)

    shapes = [tuple(tensor.shape) for tensor in called.args]
    description = f"{info.name} with {made.args} and {made.kwargs}, of {shapes}"
    rstd = 1
    if info.module_cls is torch.nn.GroupNorm and shapes and all(shapes[0]):  # groups may be tiny
        groups = called.args[0].detach().double().reshape(len(called.args[0]), made.args[0], -1)
        rstd = groups.var(2, correction=0).add(1e-5).rsqrt().max().item()
    return compare(program, ["enable", "convert", "own"], description, rstd=rstd)


def assert_served(comparisons):
    """Leaving every call to PyTorch would pass any comparison."""
    for route in comparisons[0].keys() - {"reference", "pytorch"}:
        assert any(runs[route].calls for runs in comparisons), f"{route!r} never reached normkit"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_pytorch_still_has_samples_for_every_norm():
    assert {op.name for op in OPERATORS} > {f"nn.functional.{norm}" for norm in NORMS}
    assert len(MODULES) == 9


@each_dtype
@pytest.mark.parametrize("op", OPERATORS, ids=name_of)
def test_operator_samples(op, dtype):
    samples = op.reference_inputs(DEVICE, dtype, requires_grad=True)
    comparisons = [compare_operator(op, sample) for sample in samples]
    if op.name != "_batch_norm_with_update":  # it calls PyTorch's kernel without dispatching
        assert_served(comparisons)


@pytest.mark.parametrize("op", [op for op in OPERATORS if op.error_inputs_func], ids=name_of)
def test_operator_errors(op):
    for bad in op.error_inputs(DEVICE):
        assert isinstance(compare_operator(op, bad.sample_input)["enable"].error, bad.error_type)


@each_dtype
@in_train_and_eval
@pytest.mark.parametrize("info", MODULES, ids=name_of)
def test_module_samples(info, training, dtype):
    samples = info.module_inputs_func(info, DEVICE, dtype, requires_grad=True, training=training)
    assert_served([compare_module(info, sample, dtype, training) for sample in samples])


@in_train_and_eval
@pytest.mark.parametrize("info", [m for m in MODULES if m.module_error_inputs_func], ids=name_of)
def test_module_errors(info, training):
    """Some of these are errors only in training. In eval they must then give PyTorch's result."""
    for bad in info.module_error_inputs_func(info, DEVICE, torch.float32, True, training):
        runs = compare_module(info, bad.module_error_input, torch.float32, training)
        assert not training or isinstance(runs["enable"].error, bad.error_type)
