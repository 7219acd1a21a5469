"""convert knows a hand-written norm by what it computes, and changes nothing else."""

import copy
import enum
import gc
import pickle
import time
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from differential import compare, gradient_for
from test_differential import LAYOUTS
from test_torch_convert import calls_in, from_transformers
from test_torch_modules import counting, randomize
from torch import nn
from torch.testing import assert_close
from written_norms import LOOK_ALIKES, NORMS, SHAPE, WIDTH, module_of, rms, squares

from normkit.torch import convert, report
from normkit.torch._recognize import programs


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def results_of(module, x, *others):
    """The output, then the gradients of the input and of the parameters that are used."""
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    y = module(x, *others)
    inputs = [x, *module.parameters()]
    return [y, *torch.autograd.grad(y, inputs, gradient_for(y), allow_unused=True)]


def pair_of(forward):
    peer = module_of(forward)
    return convert(copy.deepcopy(peer)), peer


def check_same(module, peer, x, *others, calls):
    with counting() as (served, _):
        results = results_of(module, x, *others)
    assert_close(results, results_of(peer, x, *others), rtol=2e-5, atol=2e-5)
    assert sum(n for name, n in served.items() if not name.endswith("backward")) == calls


def reported(model, capsys):
    report(model)
    return capsys.readouterr().out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_served_with_the_same_results_and_strides(name, dtype):
    cls = type(module_of(NORMS[name][0]))
    shapes = {"contiguous": SHAPE, "transposed": SHAPE, "batch last": (1, WIDTH, WIDTH)}
    shapes |= {"second half of each row": SHAPE, "channels last": (1, WIDTH, WIDTH)}
    for layout, shape in shapes.items():

        def program(run, layout=layout, shape=shape):
            x = LAYOUTS[layout](torch.randn(shape).add(0.5).to(dtype))
            module = run.convert(run.module("module", cls().to(dtype)))
            yield "y", (y := module(run.tensor("x", x.requires_grad_())))
            y.backward(gradient_for(y))

        runs = compare(program, ["convert"], layout, rounds_to=(torch.float32, dtype))
        assert runs["pytorch"].error is None
        assert runs["convert"].calls, layout


@pytest.mark.parametrize("name", NORMS)
def test_the_report_names_its_formula(name, capsys):
    forward, formula = NORMS[name]
    module, _ = pair_of(forward)
    module(torch.randn(SHAPE))
    assert f"yes     {formula}" in reported(module, capsys)


@pytest.mark.parametrize("name", NORMS)
def test_its_input_may_still_change_before_backward(name):
    def outcome(module):
        x = leaf.clone()
        y = module(x)
        x.detach().mul_(3)
        try:
            return torch.autograd.grad(y, leaf, gradient_for(y))
        except RuntimeError:
            return None

    module, peer = pair_of(NORMS[name][0])
    leaf = torch.randn(SHAPE, requires_grad=True)
    if expected := outcome(peer):
        assert_close(outcome(module), expected, rtol=2e-5, atol=2e-5)
    else:  # it may refuse as the original does, but must not be wrong
        assert_close(found := outcome(module), found and (results_of(peer, leaf)[1],))


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_keeps_its_bits(name, capsys):
    forward, reason = LOOK_ALIKES[name]
    module, peer = pair_of(forward)
    x = torch.randn(SHAPE)
    with counting() as (served, _):
        assert_close(results_of(module, x), results_of(peer, x), rtol=0, atol=0)
    assert not served
    assert reason in reported(module, capsys)


def test_a_rounding_that_shows_in_the_result_stays():
    for forward in (lambda m, x: (rms(x) * m.w).half().float(), lambda m, x: rms(x).half().float()):
        y = pair_of(forward)[0](torch.randn(SHAPE))
        assert torch.equal(y, y.half().float())


def test_a_write_between_two_steps_is_respected():
    def forward(m, x):
        y, weight = rms(x), m.w.clone()
        wide = weight.double()
        weight.detach().mul_(2)
        return (y * wide).float()

    check_same(*pair_of(forward), torch.randn(SHAPE), calls=1)


# What decides the path through `forward` may change between calls.

SWITCH = {"on": True}
is_on = True


def outside(x):
    return x / (squares(x).sqrt() + 0.5)


def set_on_both(name, value):
    return lambda modules, patch: [setattr(module, name, value) for module in modules]


BRANCHES = {
    "mode": (lambda m, x: rms(x) if m.training else outside(x), set_on_both("training", False)),
    "attribute": (lambda m, x: outside(x) if m.eps > 1 else rms(x), set_on_both("eps", 2.0)),
    "new attribute": (lambda m, x: outside(x) if hasattr(m, "a") else rms(x), set_on_both("a", 0)),
    "global": (
        lambda m, x: rms(x) if is_on else outside(x),
        lambda modules, patch: patch.setitem(globals(), "is_on", False),
    ),
    "dictionary": (
        lambda m, x: rms(x) if SWITCH["on"] else outside(x),
        lambda modules, patch: patch.setitem(SWITCH, "on", False),
    ),
    "helper": (
        lambda m, x: rms(x),
        lambda modules, patch: patch.setitem(globals(), "rms", outside),
    ),
    "PyTorch": (
        lambda m, x: rms(x),
        lambda modules, patch: patch.setattr(torch, "rsqrt", torch.sqrt),
    ),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_follows_a_later_change(name, monkeypatch):
    forward, change = BRANCHES[name]
    pair, x = pair_of(forward), torch.randn(SHAPE)
    check_same(*pair, x, calls=1)
    change(pair, monkeypatch)
    check_same(*pair, x, calls=0)


@pytest.mark.parametrize(
    ("condition", "other"),
    [
        (lambda x: x.shape[0] < 100, torch.randn(100, 2, WIDTH)),
        (lambda x: len(x) % 2 == 0, torch.randn(3, WIDTH, WIDTH)),
        (lambda x: x.dim() == 3, torch.randn(WIDTH, WIDTH)),
        (lambda x: x.dtype is torch.float32, torch.randn(SHAPE).double()),
        (lambda x: x.is_contiguous(), torch.randn(SHAPE).mT),
        (lambda x: isinstance(x, torch.Tensor) and x.numel() > 8, torch.randn(1, 1, WIDTH)),
    ],
)
def test_a_branch_follows_the_input(condition, other):
    pair = pair_of(lambda m, x: rms(x) if condition(x) else outside(x))
    for x, calls in [(torch.randn(SHAPE), 1), (other, 0)] * 2:
        check_same(*pair, x, calls=calls)


def test_a_branch_follows_arguments_and_pytorchs_modes():
    def forward(m, x, plain=True):
        is_usual = torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
        return rms(x) if plain and is_usual else outside(x)

    (module, peer), x = pair_of(forward), torch.randn(SHAPE)
    check_same(module, peer, x, calls=1)
    check_same(module, peer, x, False, calls=0)
    assert torch.equal(module(x, plain=False), outside(x))
    for mode in (torch.no_grad(), torch.autocast("cpu")):
        with mode:
            assert torch.equal(module(x), outside(x))


def test_a_branch_follows_whether_two_tensors_are_one():
    class Skip(nn.Module):
        def forward(self, x, skip):
            return rms(x) if skip is x else rms(x) + skip

    x, other = torch.randn(2, *SHAPE)
    for order in ((x, other, x), (other, x, other)):
        programs.configurations.pop(Skip, None)
        module = convert(Skip())
        for skip in order:
            assert_close(module(x, skip), Skip()(x, skip))


@pytest.mark.parametrize(
    ("number", "calls"), [(np.sqrt(8), 1), (enum.IntEnum("Size", {"BIG": 3}).BIG, 0)]
)
def test_a_number_may_be_of_a_subclass(number, calls):
    module, peer = pair_of(lambda m, x: rms(x) * m.w * number)
    check_same(module, peer, torch.randn(SHAPE), calls=calls)


def test_a_new_eps_is_used():
    pair, x = pair_of(lambda m, x: rms(x, m.eps)), torch.randn(SHAPE)
    for eps in (0.1, 3.0):
        set_on_both("eps", eps)(pair, None)
        check_same(*pair, x, calls=1)


def test_a_new_length_needs_no_new_trace():
    pair = pair_of(lambda m, x: m.w * rms(x))
    check_same(*pair, torch.randn(2, 3, WIDTH), calls=1)
    with mock.patch.object(programs, "Trace", wraps=programs.Trace) as trace:
        check_same(*pair, torch.randn(5, 7, WIDTH), calls=1)
        assert not trace.called
        check_same(*pair, torch.randn(5, 7, 1), calls=1)  # the weight now broadcasts it
        assert trace.called


def test_effects_happen_once_for_each_call(capsys):
    def counts(m, x):
        m.eps += 1
        return rms(x)

    def appends(m, x):
        log.append(x)
        return rms(x)

    def rebinds(m, x):
        nonlocal total
        total += 1
        return rms(x)

    def prints(m, x):
        try:
            print("called")
        finally:
            return rms(x)  # noqa: B012

    def accumulates(m, x):
        m.center.add_(1)
        return rms(x)

    log, total, x = [], 0, torch.randn(SHAPE)
    modules = [pair_of(each)[0] for each in (counts, appends, rebinds, prints, accumulates)]
    center = modules[-1].center.clone()
    for module in modules * 3:
        assert_close(module(x), rms(x))
    assert (modules[0].eps, len(log), total) == (3.1, 3, 3)
    assert capsys.readouterr().out == "called\n" * 3
    assert_close(modules[-1].center, center + 3)


def test_settings_that_keep_changing_are_traced_only_so_often(monkeypatch):
    monkeypatch.setattr(programs, "MOST_CHANGES", 3)
    module, x = pair_of(lambda m, x: rms(x, m.eps))[0], torch.randn(SHAPE)
    for module.eps in range(1, 6):
        assert calls_in(module, x) == (module.eps <= 3)
        assert_close(module(x), rms(x, module.eps))


def test_a_submodules_hook_still_runs():
    layers, seen = pytest.importorskip("timm.layers"), []
    peer, x = randomize(layers.BatchNormAct2d(4)), torch.randn(3, 4, 2, 2)
    module = convert(copy.deepcopy(peer))
    check_same(module, peer, x, calls=1)
    for each in (module, peer):
        each.act.register_forward_hook(lambda _, inputs, y: seen.append(y) or y + 1)
    check_same(module, peer, x, calls=1)
    assert len(seen) == 2
    assert_close(module.state_dict(), peer.state_dict())


def test_an_error_is_the_originals():
    module, peer = pair_of(lambda m, x: rms(x) * m.w)
    messages = []
    for each in (module, peer):
        with pytest.raises(RuntimeError) as error:
            each(torch.randn(2, WIDTH + 1))
        messages.append(str(error.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("name", ["rounded before the weight", "random"])
def test_a_trace_keeps_no_tensor_alive(name):
    module, x = pair_of((NORMS | LOOK_ALIKES)[name][0])[0], torch.randn(SHAPE)
    reference = weakref.ref(x)
    gc.disable()
    try:
        module(x)
        del x
        assert reference() is None
    finally:
        gc.enable()


def test_a_frozen_norm_keeps_no_input_for_backward():
    module, x = pair_of(NORMS["frozen, learning nothing"][0])[0], torch.randn(SHAPE)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t):
        assert calls_in(module, x.requires_grad_()) == 1
    assert x.numel() not in sizes


class Adaptive(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.SiLU(), nn.Linear(3, 2 * WIDTH))

    def forward(self, x, condition):
        scale, shift = self.embed(condition).unsqueeze(1).chunk(2, dim=-1)
        return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_module_that_does_more_can_be_copied(duplicate):
    peer = Adaptive()
    module = duplicate(original := convert(copy.deepcopy(peer)))
    randomize(original)
    check_same(module, peer, torch.randn(SHAPE), torch.randn(WIDTH, 3), calls=1)


def test_it_can_be_scripted():
    peer, x = randomize(from_transformers("gemma", "GemmaRMSNorm")(WIDTH)), torch.randn(SHAPE)
    assert_close(torch.jit.script(convert(copy.deepcopy(peer)))(x), peer(x))


# Whole models


def test_a_hundred_layers_on_the_meta_device(capsys):
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        model = transformers.Qwen3Model(transformers.Qwen3Config(num_hidden_layers=100))
    state, start = torch.get_rng_state(), time.process_time()
    convert(model)
    assert time.process_time() - start < 2
    assert "401 of 401 are served" in reported(model, capsys)
    assert torch.equal(torch.get_rng_state(), state)
    norm = model.norm.to_empty(device="cpu")
    assert calls_in(randomize(norm), torch.randn(2, len(norm.weight))) == 1


def test_the_report_has_a_row_for_each_kind_and_changes_nothing(capsys):
    layers = pytest.importorskip("timm.layers")

    model = nn.ModuleDict({
        "blocks": nn.ModuleList(nn.ModuleDict({"norm": nn.LayerNorm(4)}) for _ in range(3)),
        "stem": layers.BatchNormAct2d(4),
        "adaptive": Adaptive(),
        "odd": module_of(LOOK_ALIKES["eps outside"][0]),
    })  # fmt: skip
    before = copy.deepcopy(model.state_dict())
    rows = [
        "Module         Count  Class           Served  Formula, or reason",
        "blocks.*.norm  3      LayerNorm       yes     layer_norm",
        "stem           1      BatchNormAct2d  yes     batch_norm (activation=relu)",
        "adaptive       1      Adaptive        yes     layer_norm (scale, shift)",
        "odd            1      Written         no      eps is outside the root",
    ]
    assert reported(model, capsys).splitlines() == [
        *rows,
        "5 of 6 would be served after convert().",
    ]
    assert reported(convert(model), capsys).splitlines() == [*rows, "5 of 6 are served."]
    assert_close(model.state_dict(), before)
