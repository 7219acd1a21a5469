"""The NumPy functions take other libraries' arrays, and refuse what would give a wrong result."""

import pickle
import sys

import numpy as np
import pytest
import torch
from formulas import NORMS
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import normkit

# All axes have one length, so that no wrong keyword gives itself away by a shape.
X, DY = np.random.default_rng(0).standard_normal((2, 4, 4, 4)).astype(np.float32)
WEIGHT, BIAS, SCALE, SHIFT = X[0, 0] + 3, X[0, 1], X[1] / 4, X[2]


def forward(norm, x=X, **options):
    """Returns y, and the statistics as backward's keywords."""
    options |= {"groups": 2} if norm == "group" else {}
    y, *statistics = getattr(normkit, f"{norm}_norm")(x, **options, return_stats=True)
    return y, dict(zip(("rstd", "mean"), reversed(statistics), strict=False))


def backward(norm, x=X, dy=DY, **options):
    options |= {"groups": 2} if norm == "group" else {}
    return getattr(normkit, f"{norm}_norm_backward")(dy, x, **options)


def copied(statistics):
    return {name: array.copy() for name, array in statistics.items()}


def assert_same(actual, expected):
    for left, right in zip(actual, expected, strict=True):
        assert_array_equal(left, right, strict=True)


# ---- Other libraries' arrays ----


class OnlyDLPack:
    def __init__(self, array):
        self.tensor = torch.from_numpy(array)

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)


class OnlyOldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__()


def parameter(array):
    return torch.nn.Parameter(torch.from_numpy(array))


def lazily_negated(array):
    return torch.from_numpy(-1j * array).conj().imag


def bfloat16_tensor(array):
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)


@pytest.mark.parametrize(
    ("hold", "dtype"),
    [
        (OnlyDLPack, np.float16),
        (OnlyOldDLPack, np.float64),
        (parameter, np.float32),
        (lazily_negated, np.float32),
        (bfloat16_tensor, bfloat16),
        (np.ma.masked_invalid, np.float32),  # with nothing masked
    ],
)
@pytest.mark.parametrize("norm", NORMS)
def test_arrays_of_other_libraries_give_the_same_bits(norm, hold, dtype):
    def results(x, dy, weight):
        return forward(norm, x, weight=weight)[0], *backward(norm, x, dy, weight=weight)

    arrays = [array.astype(dtype) for array in (X.T, DY, WEIGHT)]
    assert_same(results(*map(hold, arrays)), results(*arrays))


def test_tensors_are_written_in_place():
    x, mean = torch.from_numpy(X).bfloat16(), torch.zeros(4)
    array = x.float().numpy().astype(bfloat16)
    normkit.batch_norm(x, out=x, running_mean=mean, momentum=1)
    assert torch.equal(x, bfloat16_tensor(normkit.batch_norm(array)))
    assert_allclose(mean, array.astype(float).mean((0, 2)), rtol=1e-6)


def without_storage():
    tensor = torch.ones(6)[2:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("name", "value", "error", "text"),
    [
        ("x", list(np.ma.masked_less(X, 0)), ValueError, "has masked values"),
        ("weight", np.ma.masked_less(WEIGHT, 3), ValueError, "has masked values"),
        ("out", np.ma.masked_less(X, 0), ValueError, "has masked values"),
        ("x", torch.ones(4, device="meta"), TypeError, "must be a dense array in CPU memory"),
        ("x", torch.ones(4).to_sparse(), TypeError, "must be a dense array in CPU memory"),
        ("x", torch.ones(4, dtype=torch.int32), TypeError, "has dtype int32"),
        ("weight", without_storage(), TypeError, ".* storage does not hold it"),
        ("out", lazily_negated(X), TypeError, ".* negated view"),
        ("out", parameter(X.copy()), TypeError, ".* require gradient"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_array_that_cannot_be_used_is_named(name, value, error, text):
    with pytest.raises(error, match=f"^{name} {text}"):
        normkit.layer_norm(**{"x": X, name: value})


def test_bfloat16_without_ml_dtypes_says_what_to_do(monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(TypeError, match=r"x is bfloat16.* install ml_dtypes, or pass float32"):
        normkit.rms_norm(torch.ones(4, dtype=torch.bfloat16))


# ---- Forgotten keywords ----

LAYER_KEYWORDS = {"weight": WEIGHT, "axis": 1, "scale": SCALE, "zero_centered": True}
CHANNEL_KEYWORDS = {
    "weight": WEIGHT,
    "bias": BIAS,
    "channel_axis": 2,
    "activation": "leaky_relu",
    "negative_slope": 0.2,
}
KEYWORDS = dict.fromkeys(NORMS, CHANNEL_KEYWORDS)
KEYWORDS |= {"layer": LAYER_KEYWORDS | {"bias": BIAS}, "rms": LAYER_KEYWORDS}


@pytest.mark.parametrize(("norm", "name"), [(n, name) for n in NORMS for name in KEYWORDS[n]])
def test_the_statistics_catch_a_forgotten_keyword(norm, name):
    keywords, out = dict(KEYWORDS[norm]), np.zeros_like(X)
    _, statistics = forward(norm, **keywords)
    gradients = backward(norm, **keywords, **statistics)
    assert_same(gradients, backward(norm, **keywords, **copied(statistics)))
    del keywords[name]
    views = {name: array.reshape(-1)[:] for name, array in statistics.items()}
    for given in (statistics, views):
        with pytest.raises(ValueError, match=f"^{name} is .* forward"):
            backward(norm, **keywords, **given, out=out)
    assert not out.any()


@pytest.mark.parametrize("norm", NORMS)
def test_the_statistics_supply_a_forgotten_eps(norm):
    """With only rstd, or with an activation of float64 data, backward measures x again."""
    options = {"x": X.astype(float)} | (
        {} if norm in ("layer", "rms") else {"activation": "silu", "bias": None}
    )
    _, statistics = forward(norm, **options, eps=0.5)
    for given in (statistics, {"rstd": statistics["rstd"]}):
        expected = backward(norm, **options, **copied(given), eps=0.5)
        assert_same(backward(norm, **options, **given), expected)


def test_the_statistics_of_another_norm_are_refused():
    with pytest.raises(ValueError, match="those of layer_norm, but this is the backward of rms"):
        backward("rms", rstd=forward("layer")[1]["rstd"])


def test_statistics_are_plain_arrays_and_serve_a_reshaped_x():
    _, statistics = forward("layer")
    assert all(type(array) is np.ndarray for array in statistics.values())
    assert b"normkit" not in pickle.dumps(statistics)
    flat = {name: array.ravel() for name, array in statistics.items()}
    dx = backward("layer", X.reshape(16, 4), DY.reshape(16, 4), **flat)[0]
    assert_array_equal(dx.reshape(X.shape), backward("layer", **statistics)[0])


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_input_and_output_are_not_taken_for_each_other(norm):
    x = X.copy()
    y, statistics = forward(norm, x, weight=WEIGHT, out=x)
    with pytest.raises(ValueError, match="x holds forward's output"):
        backward(norm, y, weight=WEIGHT, **statistics)
    with pytest.raises(ValueError, match="x holds forward's input"):
        backward(norm, X, weight=WEIGHT, **statistics, from_output=True)


def test_nor_are_they_behind_padding_or_in_another_shape():
    x = np.random.default_rng(0).standard_normal((4, 16, 32))
    x[:, :12] = 0
    y, statistics = forward("rms", x)
    with pytest.raises(ValueError, match="x holds forward's output"):
        backward("rms", *[y.reshape(64, 32)] * 2, rstd=statistics["rstd"].ravel())


@pytest.mark.parametrize("norm", NORMS)
def test_an_input_that_forward_overwrote_is_refused(norm):
    _, statistics = forward(norm, x := X.copy(), out=x)
    with pytest.raises(ValueError, match="x holds forward's output"):
        backward(norm, x, **statistics)


@pytest.mark.parametrize("written", [False, True])
def test_after_a_residual_backward_takes_only_the_sum(written):
    sum_out = np.empty_like(X) if written else None
    _, statistics = forward("rms", residual=DY, sum_out=sum_out)
    backward("rms", X + DY, **statistics)
    for addend in (X, DY):
        with pytest.raises(ValueError, match="pass the sum"):
            backward("rms", addend, **statistics)
    x = X.astype(np.float16)
    backward("rms", x, **forward("rms", x, residual=np.zeros_like(X), sum_out=sum_out)[1])


@pytest.mark.parametrize(
    ("norm", "name", "reason", "others"),
    [
        *[(norm, "bias", {"activation": "relu"}, {}) for norm in ("group", "instance", "batch")],
        ("layer", "bias", {"scale": SCALE}, {}),
        ("layer", "bias", {"from_output": True}, {"shift": None}),
        ("layer", "shift", {"from_output": True}, {"bias": None}),
        ("rms", "shift", {"from_output": True}, {}),
    ],
)
def test_a_needed_bias_or_shift_must_be_known(norm, name, reason, others):
    options = {key: value for key, value in reason.items() if key != "from_output"}
    y, statistics = forward(norm, **options)
    keywords = {"x": y if "from_output" in reason else X, **reason, **others}
    with pytest.raises(ValueError, match=f"^{name} is required with {next(iter(reason))}: pass"):
        backward(norm, **keywords, **copied(statistics))
    stated = backward(norm, **keywords, **copied(statistics), **{name: None})
    assert_same(backward(norm, **keywords, **statistics), stated)

    _, statistics = forward(norm, **options, **{name: BIAS if name == "bias" else SHIFT})
    with pytest.raises(ValueError, match=f"^{name} is required .* forward had one"):
        backward(norm, **keywords, **statistics, **{name: None})


@pytest.mark.parametrize("name", ["running_mean", "running_var"])
@pytest.mark.parametrize("norm", ["instance", "batch"])
def test_backward_in_training_refuses_running_statistics(norm, name):
    with pytest.raises(ValueError, match=f"{name} is given, but training is True"):
        backward(norm, **{name: np.ones(4)})


# ---- Backward from the output ----


def with_element(array, value):
    changed = array.copy()
    changed.flat[-2] = value
    return changed


@pytest.mark.parametrize(
    ("norm", "dtype", "options"),
    [
        ("rms", np.float64, {"weight": with_element(WEIGHT, 0)}),
        ("rms", np.float16, {"weight": with_element(WEIGHT, 1e-7)}),
        ("rms", np.float32, {"weight": with_element(WEIGHT, -1), "zero_centered": True}),
        ("rms", np.float32, {"scale": with_element(SCALE, -1)}),
        ("rms", bfloat16, {"shift": with_element(SHIFT, 100)}),
        ("layer", np.float32, {"weight": with_element(WEIGHT, 1e-6), "bias": np.ones(4)}),
    ],
)
def test_an_output_that_has_lost_its_input_is_refused(norm, dtype, options):
    y, statistics = forward(norm, X.astype(dtype), **options)
    with pytest.raises(ValueError, match="from_output is True, but element 2 of weight"):
        backward(norm, y, **options, **statistics, from_output=True)


def test_a_small_weight_is_undone_if_nothing_is_added():
    weight = with_element(WEIGHT, 1e-20)
    y, statistics = forward("layer", weight=weight)
    gradients = backward("layer", y, weight=weight, **statistics, from_output=True)
    for actual, expected in zip(gradients, backward("layer", weight=weight), strict=True):
        assert_allclose(actual, expected, atol=1e-5)


# ---- Sums that outgrow float16 ----

ONES = np.ones((35000, 2, 2), np.float16)
SIGNS = ONES * np.array([[1, -1], [-1, 1]], np.float16)


@pytest.mark.parametrize("norm", NORMS)
def test_a_new_gradient_that_outgrows_float16_is_float32(norm):
    weight = np.ones(2, np.float16)
    assert_allclose(backward(norm, SIGNS, SIGNS, weight=weight, eps=0)[1], [70000, 70000])
    if norm != "rms":
        _, dweight, dbias = backward(norm, SIGNS, ONES, weight=weight)
        assert (dweight.dtype, dbias.dtype) == (np.float16, np.float32)
        assert_array_equal(dbias, [70000, 70000])


def test_so_is_the_gradient_of_a_shift():
    ones = ONES.reshape(1, -1, 2)
    assert_array_equal(backward("rms", ones, ones, shift=ones[:, 0])[-1], [[70000, 70000]])


@pytest.mark.parametrize("accumulate", [False, True])
def test_a_given_gradient_that_would_overflow_is_refused(accumulate):
    rows = 20000 if accumulate else 35000
    x, dy, dbias = SIGNS[:rows], ONES[:rows].copy(), np.full(2, 30000, np.float16)
    with pytest.raises(ValueError, match="dbias is float16, which cannot hold 70000"):
        backward("layer", x, dy, out=dy, dbias=dbias, accumulate=accumulate)
    assert (dy == 1).all()
    assert (dbias == 30000).all()
    backward("layer", x[:8], dy[:8], dbias=dbias, accumulate=accumulate)
    assert (dbias == 30000 * accumulate + 16).all()
