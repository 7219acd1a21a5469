"""torch.compile(backend="normkit") joins norms with their neighbours, and changes no result."""

import copy
import pkgutil
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from architectures import ARCHITECTURES
from differential import gradient_for
from test_architectures import distance, results_of
from test_torch_modules import counting, randomize
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from written_norms import LOOK_ALIKES, NORMS, SHAPE, WIDTH, Written, rms

from normkit.torch import convert, functional
from normkit.torch._recognize.graph import name_of

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
backend = pkgutil.resolve_name(PROJECT["entry-points"]["torch_dynamo_backends"]["normkit"])


@pytest.fixture(autouse=True)
def _start_afresh():
    torch.manual_seed(0)
    torch.compiler.reset()


class Block(Written):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.layer, self.group = nn.LayerNorm(WIDTH), nn.GroupNorm(2, WIDTH)
        self.batch, self.other = nn.BatchNorm1d(WIDTH), nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return self.function(self, x)


def train_once(model, call, x):
    x = x.detach().requires_grad_()
    torch.manual_seed(1)
    y = call(x)
    gradients = torch.autograd.grad(y, [x, *model.parameters()], gradient_for(y), allow_unused=True)
    return y, y.stride(), gradients, model.state_dict()


def check(function, *inputs, prepare=lambda model: model, **options):
    """Returns the names of the operations that are left, and how many calls reached normkit."""

    def spy(module, examples):
        run = backend(module, examples)
        left.extend(filter(None, map(name_of, module.graph.nodes)))
        return run

    peer, left = randomize(Block(function)), []
    model = prepare(copy.deepcopy(peer))
    compiled = torch.compile(model, backend=spy, **options)
    with counting() as (served, _):
        for x in inputs or [torch.randn(SHAPE)]:
            results = train_once(model, compiled, x)
            assert_close(results, train_once(peer, peer, x), rtol=5e-5, atol=5e-5)
    return set(left), sum(n for name, n in served.items() if not name.endswith("backward"))


def residual(m, x):
    stream = x + x.sin()
    return m.layer(stream).cos() * stream


def modulated(m, x):
    scale, shift = m.project(x[:, 0]).chunk(2, 1)
    return m.layer(x) * (1 + scale[:, None]) + shift[:, None]


def shortcut(m, x):
    y = m.batch(x)
    y += x.sin()
    return F.relu(y, inplace=True)


#: With the operations that must be gone.
NEIGHBOURS = {
    "residual": (residual, {"add", "layer_norm"}),
    "residual, inline": (lambda m, x: m.w * rms(x + x.sin()), {"add", "rsqrt", "mul"}),
    "modulation": (modulated, {"add", "mul", "layer_norm"}),
    "relu": (lambda m, x: F.relu(m.batch(x), inplace=True), {"relu", "batch_norm"}),
    "silu": (lambda m, x: F.silu(m.group(x)), {"silu", "group_norm"}),
    "shortcut": (shortcut, {"relu", "batch_norm"}),
    "gelu": (lambda m, x: F.gelu(m.layer(x)), {"gelu", "layer_norm"}),
    "gate": (lambda m, x: m.layer(x) * F.silu(x.sin()), {"silu", "mul", "layer_norm"}),
    "leaky_relu": (lambda m, x: F.leaky_relu(F.instance_norm(x), 0.2), {"leaky_relu"}),
}


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_a_neighbour_is_joined(name):
    function, gone = NEIGHBOURS[name]
    left, calls = check(function, fullgraph=True)
    assert calls == 1
    assert not left & gone


def test_so_it_is_in_a_checkpoint_which_runs_it_twice():
    _, calls = check(lambda m, x: checkpoint(residual, m, x, use_reentrant=False), fullgraph=True)
    assert calls == 2


@pytest.mark.parametrize("name", ["residual", "modulation", "relu"])
def test_so_it_is_in_a_converted_model_with_sizes_that_vary(name):
    function, gone = NEIGHBOURS[name]
    inputs = torch.randn(3, WIDTH, WIDTH), torch.randn(5, WIDTH, WIDTH)
    left, calls = check(function, *inputs, prepare=convert, dynamic=True, fullgraph=True)
    assert calls == 2
    assert not left & gone


def test_a_group_norm_that_other_back_ends_get_as_our_operator():
    def function(m, x):
        return F.silu(m.group(x)) + functional.group_norm(x, 2, activation="relu")

    model, x = convert(randomize(Block(function))), torch.randn(SHAPE)
    with torch.no_grad():
        expected = model(x)
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        with counting() as (served, _):
            assert_close(compiled(x), expected)
        with torch.profiler.profile() as profile:
            compiled(x)
    assert served == {"group_norm": 2}
    assert not {"aten::silu", "normkit::norm"} & {event.name for event in profile.events()}


@pytest.mark.parametrize("name", list(NORMS)[::3])
def test_an_inline_norm_is_found(name):
    assert check(NORMS[name][0], torch.randn(SHAPE).mT, fullgraph=True)[1] == 1


@pytest.mark.parametrize("name", ["eps outside", "without gradient", "changed meanwhile"])
def test_a_look_alike_is_not(name):
    assert check(LOOK_ALIKES[name][0])[1] == 0


def used_twice(m, x):
    y = m.batch(x)
    return y.relu() + y


def input_changed(m, x):
    x = x.sin()
    y = F.layer_norm(x.double(), [WIDTH])
    x.mul_(2)
    return y.float() * x


def shortcut_changed(m, x):
    other = x.sin()
    y = F.relu(m.batch(x) + other)
    other.mul_(2)
    return y * other


def sum_is_the_gate(m, x):
    stream = x + x.sin()
    return m.layer(stream) * F.silu(stream)


def sum_read_first(m, x):
    stream = x + x.sin()
    return stream.cos() * m.layer(stream)


def statistics_read_first(m, x):
    y = m.batch(x)
    return m.batch.running_mean.clone() * y.relu()


def addend_changed(m, x):
    branch = x.sin()
    stream = x + branch
    branch.mul_(2)
    return m.layer(stream) * branch


def changed_through_a_view(m, x):
    y = m.group(x)
    y[0] = 1
    return F.silu(y)


@pytest.mark.parametrize(
    "function",
    [
        used_twice,
        input_changed,
        shortcut_changed,
        sum_is_the_gate,
        sum_read_first,
        statistics_read_first,
        addend_changed,
        changed_through_a_view,
    ],
)
def test_what_is_read_or_written_meanwhile_stays_right(function):
    assert check(function, fullgraph=True)[1] == 1


def test_a_length_that_varies_is_compiled_once():
    def function(x):
        return rms(x, dim=1) + F.layer_norm(x, x.shape[1:])

    spy = mock.Mock(wraps=backend)
    compiled = torch.compile(function, backend=lambda *arguments: spy(*arguments), dynamic=True)  # noqa: PLW0108
    for x in (torch.randn(2, length, 3) for length in (5, 6, 7)):
        assert_close(compiled(x), function(x))
    assert spy.call_count == 1


def test_a_new_eps_is_used():
    model, x = (
        Block(lambda m, x: rms(x, m.eps) + F.layer_norm(x, [WIDTH], eps=m.eps)),
        torch.randn(SHAPE),
    )
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for model.eps in (0.1, 1.0, 3.0):
        with counting() as (served, _):
            assert_close(compiled(x), model(x))
        assert served.total() == 2


@pytest.mark.parametrize("name", ["llama", "test_resnet", "DiTTransformer2DModel"])
def test_a_whole_model(name):
    model, inputs = ARCHITECTURES[name]()
    compiled = torch.compile(copy.deepcopy(model.eval()), backend=backend)
    with counting() as (served, _):
        results = results_of(compiled, inputs, torch.float32)
    with counting() as (expected, _):
        results_of(convert(copy.deepcopy(model)), inputs, torch.float32)
    assert served == expected
    for ours, theirs in zip(results, results_of(model, inputs, torch.float32), strict=True):
        assert distance(ours, theirs) < 1e-5
