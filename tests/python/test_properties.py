"""Any call, however odd, is refused with nothing written, or matches the formula."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from formulas import NORMS, assert_near, exact_results
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from numpy.lib.stride_tricks import as_strided

import normkit
import normkit.torch
from normkit.torch import apex, functional

EPS = 0.25  # keeps even a statistic of two values well conditioned
DTYPES = {
    torch.float32: np.float32,
    torch.float64: np.float64,
    torch.float16: np.float16,
    torch.bfloat16: bfloat16,
}
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


@st.composite
def tensors(draw, shape):
    """Of any type, with axes that are permuted, stepped, sliced or broadcast."""
    order = draw(st.permutations(range(len(shape))))
    steps = draw(
        st.lists(st.sampled_from([1, 1, 1, 2, 0]), min_size=len(shape), max_size=len(shape))
    )
    strides, size = [0] * len(shape), 1
    for axis in order:
        strides[axis] = size * steps[axis]
        size *= max(shape[axis] * steps[axis], 1)
    offset = draw(st.integers(0, 1))
    values = torch.randn(offset + size, generator=torch.Generator().manual_seed(size))
    return values.to(draw(st.sampled_from(list(DTYPES)))).as_strided(shape, strides, offset)


@dataclass
class Case:
    norm: str
    axes: list[int]
    groups: int
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor
    dy: torch.Tensor
    is_spoiled: bool = False


@st.composite
def cases(draw, any_axes, most_axes):
    norm = draw(st.sampled_from(NORMS))
    is_layer = norm in ("layer", "rms")
    rank = draw(st.integers(1 if is_layer else 2, most_axes))
    shape = [draw(st.integers(1, max(2, 60 // rank**2))) for _ in range(rank)]
    if draw(st.integers(0, 19)) == 19:
        shape[draw(st.integers(0, rank - 1))] = 0
    if not is_layer:
        axes = [draw(st.integers(1, rank - 1)) if any_axes else 1]
    elif any_axes:
        axes = sorted(draw(st.sets(st.integers(0, rank - 1), min_size=1)))
    else:
        axes = list(range(draw(st.integers(0, rank - 1)), rank))
    spanned = [shape[axis] for axis in axes]
    groups = math.gcd(spanned[0], draw(st.integers(1, 6)))
    case = Case(norm, axes, groups, *(draw(tensors(s)) for s in (shape, spanned, spanned, shape)))

    case.is_spoiled = draw(st.integers(0, 3)) == 3
    if case.is_spoiled and norm == "group":
        case.groups = draw(st.integers(max_value=0) | st.integers(min_value=spanned[0] + 2**56))
    elif case.is_spoiled:
        shapes = st.lists(st.integers(0, 3), max_size=8)
        case.weight = draw(
            tensors(draw(shapes.filter(lambda s: math.prod(s) != math.prod(spanned))))
        )
    return case


def check_results(case, results):
    """Of y, dx, dweight and, but for RMSNorm, dbias."""
    x, weight, bias, dy = case.x, case.weight, case.bias, case.dy
    assert [tuple(result.shape) for result in results[:3]] == [x.shape, x.shape, weight.shape]
    if x.numel() == 0:
        assert not any(gradient.any() for gradient in results[2:])
        return
    options = {"axes": case.axes, "groups": case.groups, "eps": EPS}
    exact = exact_results(case.norm, x, weight, bias * (case.norm != "rms"), dy, **options)
    arithmetic = 1e-12 if x.dtype == torch.float64 else 2e-5
    for result, expected in zip(results, exact, strict=False):
        assert_near(result, expected, arithmetic + epsilon_of(result))


def epsilon_of(result):
    dtypes = {np.dtype(array_type): dtype for dtype, array_type in DTYPES.items()}
    return torch.finfo(dtypes.get(result.dtype, result.dtype)).eps


def as_array(tensor, backwards):
    """With the same values and strides, or their negatives."""
    storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    values = storage.double().numpy().astype(DTYPES[tensor.dtype])
    values = values[::-1].copy()[::-1] if backwards else values
    strides = [stride * values.strides[0] for stride in tensor.stride()]
    # as_strided does not know bfloat16.
    bits = values.view(f"u{values.itemsize}")[tensor.storage_offset() :]
    return as_strided(bits, tensor.shape, strides, writeable=False).view(values.dtype)


@seeded
@given(case=cases(any_axes=True, most_axes=9), backwards=st.booleans())
def test_numpy(case, backwards):
    x, weight, bias, dy = (
        as_array(t, backwards) for t in (case.x, case.weight, case.bias, case.dy)
    )
    is_layer = case.norm in ("layer", "rms")
    options = {"axis": tuple(case.axes)} if is_layer else {"channel_axis": case.axes[0]}
    options |= {"weight": weight, "eps": EPS} | (
        {"groups": case.groups} if case.norm == "group" else {}
    )
    y, dx = np.full_like(x, 7), np.full_like(x, 7)
    calls = [
        lambda: getattr(normkit, f"{case.norm}_norm")(
            x, out=y, **options, **({} if case.norm == "rms" else {"bias": bias})
        ),
        lambda: getattr(normkit, f"{case.norm}_norm_backward")(dy, x, out=dx, **options),
    ]
    if not case.is_spoiled and x.ndim <= 8:
        check_results(case, [calls[0](), *calls[1]()])
        return
    for call in calls:
        with pytest.raises(ValueError, match=r"^(weight|groups|x) "):
            call()
    assert (y == 7).all()
    assert (dx == 7).all()


def call_torch(case, x, weight, bias, running):
    function = getattr(functional, f"{case.norm}_norm")
    if case.norm in ("layer", "rms"):
        return function(
            x, x.shape[case.axes[0] :], *[weight, bias][: 1 + (case.norm == "layer")], eps=EPS
        )
    if case.norm == "group":
        return function(x, case.groups, weight, bias, EPS)
    return function(x, *running, weight, bias, True, eps=EPS)


def has_one_value_for_each_statistic(case):
    """PyTorch refuses these."""
    samples, channels = case.x.shape[:2]
    pooled = {"batch": samples, "instance": 1}.get(case.norm) or samples * channels // case.groups
    return math.prod(case.x.shape[2:]) * pooled == 1 and samples > 0


@seeded
@given(case=cases(any_axes=False, most_axes=8))
def test_pytorch(case):
    case.dy = case.dy.to(case.x.dtype)
    inputs = [tensor.detach().requires_grad_() for tensor in (case.x, case.weight, case.bias)]
    running = torch.ones(2, case.x.shape[case.axes[0]])
    if case.is_spoiled or (case.norm in NORMS[2:] and has_one_value_for_each_statistic(case)):
        with pytest.raises((ValueError, RuntimeError), match=r"weight|groups|one value"):
            call_torch(case, *inputs, running)
        assert (running == 1).all()
        return
    y = call_torch(case, *inputs, running)
    gradients = torch.autograd.grad(y, inputs[: 2 if case.norm == "rms" else 3], case.dy)
    check_results(case, [y, *gradients])


# ---- Past the limits ----

HUGE = 1 << 29, 1 << 29


@pytest.mark.parametrize("norm", NORMS)
def test_numpy_refuses_a_size_past_the_limit(norm):
    x = as_strided(np.ones(1, np.float16), HUGE, (0, 0))
    groups = [1] * (norm == "group")
    with pytest.raises(ValueError, match="x is too large"):
        getattr(normkit, f"{norm}_norm")(x, *groups, out=x)
    with pytest.raises(MemoryError):
        getattr(normkit, f"{norm}_norm")(x, *groups)


@pytest.fixture
def _enabled():
    normkit.torch.enable()
    yield
    normkit.torch.disable()


@pytest.mark.usefixtures("_enabled")
@pytest.mark.parametrize("shape", [HUGE, (1 << 31, 1 << 31)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.layer_norm(x, x.shape[1:]),
        lambda x: functional.rms_norm(x, x.shape[1:]),
        lambda x: functional.group_norm(x, 1),
        lambda x: functional.batch_norm(x, None, None, training=True),
        lambda x: apex.fused_layer_norm(x, x.shape[1:]),
        lambda x: F.layer_norm(x, x.shape[1:]),
        lambda x: F.batch_norm(x, None, None, training=True),
    ],
)
def test_pytorch_refuses_a_size_past_the_limit(function, shape):
    with pytest.raises(RuntimeError, match=r"memory|overflow"):
        function(torch.ones(1).expand(shape))


@pytest.mark.usefixtures("_enabled")
@pytest.mark.parametrize("layer_norm", [functional.layer_norm, F.layer_norm])
@pytest.mark.parametrize("rank", [9, 64])
def test_pytorch_keeps_its_ranks_past_the_limit(layer_norm, rank):
    x = torch.tensor([1.0, 3.0]).view(*[1] * (rank - 1), 2)
    assert torch.equal(layer_norm(x, [2], eps=0), x - 2)
