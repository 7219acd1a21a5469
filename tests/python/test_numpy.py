import os
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import threadpoolctl
from formulas import NORMS, assert_near, exact_results
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import normkit

TOLERANCES = {
    np.float64: 1e-13,
    np.float32: 2e-6,
    np.float16: 2**-11 + 2e-6,
    bfloat16: 2**-8 + 2e-6,
}


def random(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def run(norm, x, weight, bias, dy, axes, stats=True):
    forward, backward = getattr(normkit, f"{norm}_norm"), getattr(normkit, f"{norm}_norm_backward")
    options = {"axis": tuple(axes)} if norm in ("layer", "rms") else {"channel_axis": axes[0]}
    groups = [2] if norm == "group" else []
    parameters = [weight] if norm == "rms" else [weight, bias]
    y, *saved = forward(x, *groups, *parameters, **options, eps=1e-5, return_stats=True)
    names = ["rstd"] if norm == "rms" else ["mean", "rstd"]
    saved = dict(zip(names, saved, strict=True)) if stats else {}
    return [y, *backward(dy, x, *groups, weight, **saved, **options, eps=1e-5)]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("axes", [[1], [3], [1, 2], [2, 3]])
@pytest.mark.parametrize("stats", [True, False])
def test_matches_the_formula(norm, dtype, axes, stats):
    axes = axes if norm in ("layer", "rms") else axes[-1:]
    x, dy = (random(3, 6, 4, 10, dtype=dtype, seed=seed) for seed in (1, 2))
    weight, bias = (random(*(x.shape[a] for a in axes), dtype=dtype, seed=seed) for seed in (3, 4))
    exact = exact_results(norm, x, weight, bias * (norm != "rms"), dy, axes=axes, groups=2)
    results = run(norm, x, weight, bias, dy, axes, stats)
    for actual, expected in zip(results, exact[: 3 if norm == "rms" else 4], strict=True):
        assert actual.dtype == dtype
        assert_near(actual, expected, TOLERANCES[dtype])


def misaligned(array):
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def record_field(array):
    records = np.zeros(array.shape, [("tag", np.uint8), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


DISGUISES = [
    misaligned,
    record_field,
    np.asfortranarray,
    lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    lambda array: np.flip(np.flip(array).copy()),
    lambda array: np.broadcast_to(array, array.shape),  # read-only
    lambda array: array.astype(array.dtype.newbyteorder()),
]


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    norm=st.sampled_from(["layer", "rms"]),
    shape=st.lists(st.integers(0, 40), min_size=1, max_size=3),
    dtype=st.sampled_from([np.float16, np.float32, np.float64]),
    disguises=st.lists(st.sampled_from(DISGUISES), min_size=4, max_size=4),
)
def test_arrays_as_users_hold_them_give_the_same_bits(norm, shape, dtype, disguises):
    clean = [
        random(*s, dtype=dtype, seed=i)
        for i, s in enumerate([shape, shape[-1:], shape[-1:], shape])
    ]
    held = [disguise(array) for disguise, array in zip(disguises, clean, strict=True)]
    for actual, expected in zip(run(norm, *held, [-1]), run(norm, *clean, [-1]), strict=True):
        assert_array_equal(actual, expected, strict=True)


def test_mixed_types_and_lists():
    x, weight = random(5, 8, dtype=bfloat16), random(8, dtype=np.float64)
    single = normkit.layer_norm(x.astype(np.float32), weight.astype(np.float32))
    assert_array_equal(normkit.layer_norm(x, weight), single.astype(bfloat16), strict=True)
    assert_array_equal(normkit.layer_norm(x, weight, out=np.empty((5, 8), np.float32)), single)
    assert_allclose(normkit.layer_norm([1.0, 3.0], [2, 4], eps=0), [-2, 4])


@pytest.mark.parametrize("function", [normkit.instance_norm, normkit.batch_norm])
def test_channels_last_stays_channels_last(function):
    x = random(2, 5, 5, 8).transpose(0, 3, 1, 2)
    y = function(x)
    assert y.strides == x.strides
    assert_array_equal(y.transpose(0, 2, 3, 1), function(x.transpose(0, 2, 3, 1), channel_axis=-1))


def test_in_place_makes_no_copy():
    x = random(512, 1024, dtype=bfloat16)[:, :1000]
    expected = normkit.rms_norm(x)
    tracemalloc.start()
    result = normkit.rms_norm(x, out=x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result is x
    assert peak < x.nbytes / 20
    assert_array_equal(x, expected)


def test_gradients_accumulate():
    x, dy = random(6, 9), random(6, 9, seed=1)
    gradients = normkit.layer_norm_backward(dy, x)
    totals = [np.ones_like(gradient) for gradient in gradients]
    normkit.layer_norm_backward(
        dy, x, out=totals[0], dweight=totals[1], dbias=totals[2], accumulate=True
    )
    for total, gradient in zip(totals, gradients, strict=True):
        assert_allclose(total, gradient + 1, atol=1e-6)
    assert_array_equal(normkit.layer_norm_backward(dy, x, accumulate=True)[1], gradients[1])


@pytest.mark.parametrize(("unbiased", "variance"), [(True, 7), (False, 14 / 3)])
def test_running_statistics(unbiased, variance):
    x = np.array([[1.0], [2.0], [6.0]])
    running = {"running_mean": np.zeros(1), "running_var": np.ones(1)}
    normkit.batch_norm(x, **running, momentum=0.5, unbiased=unbiased)
    assert_allclose(list(running.values()), [[1.5], [0.5 + variance / 2]])
    rstd = (running["running_var"] + 1e-5) ** -0.5
    assert_allclose(normkit.batch_norm(x, **running, training=False), (x - 1.5) * rstd)
    dx, dweight, _ = normkit.batch_norm_backward(x, x, **running, training=False)
    assert_allclose(dx, x * rstd)
    assert_allclose(dweight, (x * (x - 1.5)).sum() * rstd)


X = random(2, 6, 4)


@pytest.mark.parametrize(
    ("function", "options", "error", "text"),
    [
        (normkit.layer_norm, {"x": X.astype(int)}, TypeError, "x has dtype int64"),
        (
            normkit.layer_norm,
            {"weight": np.ones(4, complex)},
            TypeError,
            "weight has dtype complex",
        ),
        (normkit.layer_norm, {"weight": np.ones(5)}, ValueError, r"weight has shape \(5\)"),
        (normkit.layer_norm, {"weight": np.ones(0)}, ValueError, r"weight has shape \(0\)"),
        (normkit.layer_norm, {"axis": 3}, ValueError, "axis: axis 3 is out of bounds"),
        (normkit.layer_norm, {"axis": (1, -2)}, ValueError, "each once"),
        (normkit.layer_norm, {"axis": ()}, ValueError, "one or more axes"),
        (normkit.layer_norm, {"axis": 1.0}, TypeError, "axis must be an integer"),
        (normkit.layer_norm, {"eps": -1}, ValueError, "eps is -1"),
        (normkit.layer_norm, {"eps": None}, TypeError, "eps must be a number"),
        (normkit.layer_norm, {"out": np.empty((2, 6, 5))}, ValueError, "out has shape"),
        (normkit.layer_norm, {"out": X[::-1]}, ValueError, "out overlaps x"),
        (normkit.layer_norm, {"out": np.broadcast_to(X, X.shape)}, ValueError, "out is read-only"),
        (normkit.layer_norm, {"out": record_field(X)}, ValueError, "out must have native"),
        (normkit.rms_norm, {"x": np.ones((1,) * 9)}, ValueError, "x has rank 9"),
        (normkit.rms_norm, {"x": np.ones((1,) * 40)}, ValueError, "x has rank 40"),
        (normkit.group_norm, {"groups": 4}, ValueError, "groups is 4"),
        (normkit.group_norm, {"groups": -1, "return_stats": True}, ValueError, "groups is -1"),
        (normkit.batch_norm, {"training": False}, ValueError, "running_mean is required"),
        (normkit.batch_norm, {"running_var": np.ones(5)}, ValueError, "running_var has shape"),
        (normkit.batch_norm, {"running_var": [1.0] * 6}, TypeError, "running_var is written"),
        (normkit.instance_norm, {"channel_axis": 0}, ValueError, "holds the samples"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(function, options, error, text):
    out = np.zeros_like(X)
    with pytest.raises(error, match=text):
        function(**{"x": X, "out": out, **options})
    assert not out.any()
    assert_array_equal(X, random(2, 6, 4))


def test_thread_count_changes_no_bits():
    x, before = random(300, 700), normkit.get_num_threads()
    results = []
    for threads in (1, 3, before):
        normkit.set_num_threads(threads)
        assert normkit.info()["threads"] == threads
        results.append(b"".join(a.tobytes() for a in normkit.layer_norm_backward(x[::-1], x)))
    assert len(set(results)) == 1
    with pytest.raises(ValueError, match="threads is 0"):
        normkit.set_num_threads(0)


def test_large_calls_release_the_gil():
    """With switching turned off, the other thread can run only if a call lets it."""
    x, gate, ran = random(512, 1024), threading.Lock(), []
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e3)
    try:
        with gate:
            other = threading.Thread(target=lambda: ran.append(gate.acquire()))
            other.start()
        for _ in range(20000):
            if not ran:
                normkit.layer_norm(x, out=x)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_a_fresh_process_needs_only_numpy_and_obeys_its_environment():
    code = (
        "import sys; sys.modules['threadpoolctl'] = None; import normkit;"
        "print(normkit.info()['isa'], normkit.get_num_threads(), 'torch' in sys.modules)"
    )
    environment = {**os.environ, "NORMKIT_ISA": "portable", "OMP_NUM_THREADS": "5"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.split() == ["portable", "5", "False"]


def test_threadpoolctl_limits_the_threads():
    ours = threadpoolctl.ThreadpoolController().select(user_api="normkit")
    before = normkit.get_num_threads()
    assert [library["num_threads"] for library in ours.info()] == [before]
    with ours.limit(limits=before + 1):
        assert normkit.get_num_threads() == before + 1
        with threadpoolctl.threadpool_limits(1):
            assert normkit.get_num_threads() == 1
    assert normkit.get_num_threads() == before


def test_a_thread_count_must_be_an_integer():
    with pytest.raises(TypeError, match=r"threads must be an integer, not 2\.5"):
        normkit.set_num_threads(2.5)
