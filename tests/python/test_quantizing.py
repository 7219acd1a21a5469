"""A quantized output, and dropout. tests/c checks every code."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from test_padding import by_the_formula, compiled
from torch.testing import assert_close

import normkit
from normkit.torch import functional

DTYPES = {"int8": torch.int8, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
LARGEST = {"int8": 127, "e4m3": 448, "e5m2": 57344}
ROUTES = [lambda f: f, by_the_formula, compiled]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("quantize", "block_size", "static_scale"),
    [("int8", None, None), ("e4m3", 16, None), ("e5m2", None, None), ("int8", None, 0.01)],
)
def test_codes_are_those_of_the_two_steps(quantize, block_size, static_scale, route):
    torch.manual_seed(0)
    x, residual, weight = torch.randn(2, 3, 64), torch.randn(2, 3, 64), torch.randn(64)
    x[0, 1] = residual[0, 1] = 0
    options = {"quantize": quantize, "block_size": block_size, "static_scale": static_scale}
    fused = {"residual": residual, "return_sum": True, "eps": 1e-6}
    q, scales, total = route(lambda: functional.rms_norm(x, [64], weight, **fused, **options))()
    y = F.rms_norm(x + residual, [64], weight, 1e-6).unflatten(-1, (-1, block_size or 64))
    top = LARGEST[quantize]
    expected = y.abs().amax(-1) / top if static_scale is None else torch.tensor(static_scale)
    assert_close([scales, total], [expected, x + residual])
    values = (y / scales[..., None]).nan_to_num().clamp(-top - (quantize == "int8"), top)
    codes = (values.round() if quantize == "int8" else values).to(DTYPES[quantize]).flatten(-2)
    assert q.dtype == codes.dtype
    assert torch.equal(q.float(), codes.float())

    arrays = normkit.rms_norm(x, weight, **fused, **options)
    assert np.array_equal(arrays[0].astype(np.float32), q.float())
    assert_close(torch.from_numpy(arrays[1]), scales)


@pytest.mark.parametrize("route", ROUTES[:2])
def test_a_subnormal_scale_leaves_zeros_zero(route):
    x = torch.tensor([[0.0, 1, -1, 2]])
    q, _ = route(lambda: functional.rms_norm(x, [4], quantize="e4m3", static_scale=1e-39))()
    assert q.float().tolist() == [[0, 448, -448, 448]]


@pytest.mark.parametrize("route", ROUTES[:2])
def test_a_nan_shows_in_its_scale_alone_and_channels_have_one_for_each_pixel(route):
    x = torch.randn(2, 8, 3, 3, dtype=torch.bfloat16)
    x[1, 2, 0, 1] = torch.nan
    weight = torch.ones(8, requires_grad=True)
    more = {"over_channels": True}
    q, scales = route(lambda: functional.layer_norm(x, [8], weight, quantize="int8", **more))()
    assert torch.equal(scales.isnan(), x.isnan().any(1, keepdim=True))
    y = functional.layer_norm(x, [8], dtype=torch.float32, **more)
    assert ((q * scales - y).abs() > scales * 0.5001).sum() == 0
    assert not scales.requires_grad


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"quantize": "int4"}, "quantize is 'int4'"),
        ({"quantize": "int8", "block_size": 3}, "block_size is 3"),
        ({"block_size": 4}, "quantize is required"),
        ({"static_scale": 1.0}, "quantize is required"),
        ({"quantize": "int8", "static_scale": torch.ones(3)}, "static_scale has shape"),
        ({"dropout": 1.5, "residual": torch.ones(2, 8)}, "dropout is 1.5"),
    ],
)
def test_bad_options_are_named(options, text):
    with pytest.raises((RuntimeError, ValueError), match=text):
        functional.layer_norm(torch.ones(2, 8), [8], **options)
    with pytest.raises(ValueError, match=text):
        normkit.layer_norm(torch.ones(2, 8), **options)


def test_a_sum_that_needs_a_gradient_is_refused():
    x = torch.ones(2, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="quantize has no backward"):
        functional.layer_norm(x, [8], residual=x, return_sum=True, quantize="int8")


def dropped(x, residual, dropout=0.25, seed=0):
    torch.manual_seed(seed)
    return functional.layer_norm(
        x, x.shape[-1:], residual=residual, dropout=dropout, return_sum=True
    )


def test_dropout_follows_pytorchs_seed_and_its_elements_are_independent():
    x = torch.ones(2048, 1024)
    first, again, other = (dropped(x, 0 * x, seed=seed)[1] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    normal = ((first != 0).double() - 0.75) / (0.75 * 0.25) ** 0.5
    products = [normal * normal.roll(shift, axis) for axis in (0, 1) for shift in (1, 2, 16, 512)]
    for values in (normal, normal * (other - 1), *products):
        assert abs(values.mean()) < 5 / x.numel() ** 0.5
    for axis in (0, 1):  # rows and columns are as uneven as chance makes them
        assert abs(normal.sum(axis).var() / x.shape[axis] - 1) < 0.2


def test_dropout_is_the_same_by_the_formula_and_in_both_backwards():
    given = [torch.randn(3, 700, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert_close(dropped(*given), by_the_formula(dropped)(*given))
    assert torch.autograd.gradcheck(dropped, given, fast_mode=True)
    assert torch.autograd.gradgradcheck(dropped, given, fast_mode=True)
    assert torch.equal(dropped(*given, dropout=1.0)[1], given[1])


def test_numpy_has_dropout():
    x, dy = np.random.default_rng(0).normal(size=(2, 5, 40))
    options = {"dropout": 0.5, "seed": 7}
    _, total = normkit.layer_norm(x, residual=0 * x, return_sum=True, **options)
    dresidual = np.empty_like(x)
    dx = normkit.layer_norm_backward(dy, total, dresidual=dresidual, **options)[0]
    assert np.array_equal(total, 2 * x * (total != 0))
    assert np.array_equal(dresidual, normkit.layer_norm_backward(dy, total)[0])
    assert np.array_equal(dx, 2 * dresidual * (total != 0))
