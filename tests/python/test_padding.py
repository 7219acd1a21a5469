"""Masks and lengths, in NumPy and PyTorch. tests/c holds the kernels to their bounds."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import normkit
import normkit.torch
from normkit.torch import functional

LENGTHS = [7, 3, 0, 5]
NORMS = {
    "group": lambda of, x, weight, bias, _, **more: of.group_norm(x, 2, weight, bias, **more),
    "instance": lambda of, x, weight, bias, running, **more: of.instance_norm(
        x, *running, weight, bias, **more
    ),
    "batch": lambda of, x, weight, bias, running, **more: of.batch_norm(
        x, *running, weight, bias, True, **more
    ),
}


def mask_for(lengths):
    return (torch.arange(7) < torch.tensor(lengths)[:, None])[:, None]


def inputs():
    torch.manual_seed(0)
    x = torch.randn(4, 6, 7, dtype=torch.float64).masked_fill(~mask_for(LENGTHS), torch.nan)
    return [each.requires_grad_() for each in (x, *torch.randn(2, 6, dtype=torch.float64))]


def statistics():
    return [torch.full([6], value, dtype=torch.float64) for value in (0.5, 2.0)]


def unpadded(norm, x, weight, bias, running):
    """PyTorch on the valid values alone."""
    clips = [x[i : i + 1, :, :length] for i, length in enumerate(LENGTHS)]
    if norm == "batch":
        outputs = NORMS[norm](F, torch.cat(clips, 2), weight, bias, running).split(LENGTHS, 2)
    else:
        own = [statistics() for _ in clips]
        outputs = [
            NORMS[norm](F, clip, weight, bias, each) if clip.numel() else clip
            for clip, each in zip(clips, own, strict=True)
        ]
        for total, vector in enumerate(running):
            vector.copy_(sum(own[i][total] for i in (0, 1, 3)) / 3)
    return torch.cat([F.pad(y, (0, 7 - y.shape[2])) for y in outputs])


def by_the_formula(function):
    def traced(*arguments):
        with FlopCounterMode(display=False):
            return function(*arguments)

    return traced


def compiled(function):
    def run(*arguments):
        torch.compiler.reset()
        normkit.torch.set_compile_policy("always")
        try:
            return torch.compile(function, backend="aot_eager", fullgraph=True)(*arguments)
        finally:
            normkit.torch.set_compile_policy("auto")

    return run


@pytest.mark.parametrize("route", [lambda f: f, by_the_formula, compiled])
@pytest.mark.parametrize("padding", [{"mask": mask_for(LENGTHS)}, {"lengths": LENGTHS}])
@pytest.mark.parametrize("norm", NORMS)
def test_padding_changes_nothing(norm, padding, route):
    given, ours, theirs = inputs(), statistics(), statistics()
    before = normkit.torch.call_counts()[f"{norm}_norm"]
    y = route(lambda *given: NORMS[norm](functional, *given, ours, **padding))(*given)
    assert normkit.torch.call_counts()[f"{norm}_norm"] - before == (route is not by_the_formula)
    expected = unpadded(norm, *given, theirs)
    dy = torch.randn_like(y).masked_fill(~mask_for(LENGTHS), torch.nan)
    assert_close([y, *ours], [expected, *theirs])
    assert_close(torch.autograd.grad(y, given, dy), torch.autograd.grad(expected, given, dy))


@pytest.mark.parametrize("norm", NORMS)
def test_second_derivatives_with_fusions(norm):
    def function(x, weight, bias, shortcut):
        more = {"lengths": LENGTHS, "shortcut": shortcut, "activation": "silu"}
        return NORMS[norm](functional, x, weight, bias, [None, None], **more)

    x, weight, bias = inputs()
    given = [x.detach().nan_to_num().requires_grad_(), weight, bias]
    given.append(torch.randn_like(x, requires_grad=True))
    assert torch.autograd.gradcheck(function, given, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, given, fast_mode=True)


@pytest.mark.parametrize("route", [lambda f: f, by_the_formula])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_mask_over_features(name, route):
    x, valid = torch.randn(5, 9), torch.arange(9) % 3 != 1
    spoilt = x.masked_fill(~valid, torch.nan)
    y = route(lambda: getattr(functional, name)(spoilt, [9], eps=1e-5, mask=valid))()
    assert_close(y[:, valid], getattr(F, name)(x[:, valid], [6], eps=1e-5))
    assert not y[:, ~valid].any()


def test_lengths_along_another_dimension_give_the_bits_of_a_sample_alone():
    x = torch.randn(3, 8, 40, 5).to(memory_format=torch.channels_last)
    y = functional.group_norm(x, 2, lengths=torch.tensor([40, 9, 21]), length_dim=2)
    alone = x[1:2, :, :9].clone(memory_format=torch.channels_last)
    assert torch.equal(y[1:2, :, :9], functional.group_norm(alone, 2))


@pytest.mark.parametrize(
    ("padding", "error", "text"),
    [
        ({"lengths": [7, 8, 0, 0]}, ValueError, r"lengths\[1\] is 8"),
        ({"lengths": [7, 1, -1, 0]}, ValueError, r"lengths\[2\] is -1"),
        ({"lengths": [1.0] * 4}, TypeError, "lengths has dtype"),
        ({"lengths": [1, 2]}, (RuntimeError, ValueError), "lengths has shape"),
        ({"mask": torch.ones(4, 1, 7)}, TypeError, "mask has dtype"),
        ({"mask": torch.ones(4, 7).bool()}, (RuntimeError, ValueError), "mask has shape"),
        ({"mask": mask_for(LENGTHS), "lengths": LENGTHS}, ValueError, "mask and lengths"),
    ],
)
def test_bad_padding_is_named_and_nothing_is_written(padding, error, text):
    x, (mean, var) = inputs()[0].detach(), statistics()
    with pytest.raises(error, match=text):
        functional.batch_norm(x, mean, var, training=True, **padding)
    with pytest.raises(error, match=text):
        normkit.batch_norm(x, running_mean=mean, running_var=var, **padding)
    assert_close([mean, var], statistics())


@pytest.mark.parametrize("kind", ["mask", "lengths", "masked array"])
@pytest.mark.parametrize("norm", NORMS)
def test_numpy_has_the_same(norm, kind):
    given = inputs()
    y = NORMS[norm](functional, *given, [None, None], lengths=LENGTHS)
    dy = torch.randn_like(y)
    x, weight, bias = (each.detach().numpy() for each in given)
    padding = {"mask": {"mask": mask_for(LENGTHS)}, "lengths": {"lengths": LENGTHS}}.get(kind, {})
    first = [x if padding else np.ma.masked_invalid(x), *[2] * (norm == "group"), weight]
    output, mean, rstd = getattr(normkit, f"{norm}_norm")(
        *first, bias, return_stats=True, **padding
    )
    backward = getattr(normkit, f"{norm}_norm_backward")
    results = output, *backward(dy, *first, mean=mean, rstd=rstd, **padding)
    for actual, expected in zip(results, [y, *torch.autograd.grad(y, given, dy)], strict=True):
        assert_close(torch.from_numpy(np.ma.getdata(actual)), expected)
    if padding:
        with pytest.raises(ValueError, match=f"{kind} is required"):
            backward(dy, *first, mean=mean, rstd=rstd)
    else:
        assert all(np.array_equal(each.mask, np.isnan(x)) for each in results[:2])


def test_a_masked_array_is_normalized_as_numpy_would_and_in_place():
    x = np.ma.masked_less(np.random.default_rng(0).normal(size=(4, 30)), -0.5)
    expected = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    assert normkit.layer_norm(x, eps=0, out=x) is x
    assert np.ma.allclose(x, expected)
    assert np.array_equal(x.mask, expected.mask)


def test_an_array_of_lengths_may_be_refilled_before_backward():
    x, lengths = inputs()[0], np.array(LENGTHS)
    y = functional.group_norm(x, 2, lengths=lengths)
    lengths[:] = 7
    (dx,) = torch.autograd.grad(y, x, torch.randn_like(y))
    assert not dx.masked_select(~mask_for(LENGTHS)).any()
    assert functional.group_norm(x[:0], 2, lengths=[]).shape == (0, 6, 7)


@pytest.mark.parametrize("route", [lambda f: f, by_the_formula])
def test_an_empty_sample_is_harmless_without_eps(route):
    x, weight, _ = inputs()
    y = route(lambda: functional.instance_norm(x, weight=weight, eps=0.0, lengths=LENGTHS))()
    gradients = torch.autograd.grad(y, [x, weight], torch.randn_like(y))
    assert all(each.isfinite().all() for each in gradients)
