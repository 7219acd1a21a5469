"""Fusions through NumPy and normkit.torch.functional, against the unfused formulas in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from formulas import assert_near, normalize
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal
from torch.testing import assert_close

import normkit
from normkit.torch import _formula, functional

TOLERANCES = {torch.float64: 1e-12, torch.float32: 3e-6, torch.bfloat16: 2**-7}
ACTIVATIONS = {"relu": F.relu, "leaky_relu": lambda z: F.leaky_relu(z, 0.2), "silu": F.silu}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
LAYER_FUSIONS = [
    "residual",
    "residual wide",
    "scale shift",
    "zero_centered",
    "memory_efficient",
    "residual scale shift zero_centered memory_efficient",
]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def only_our_kernels(monkeypatch):
    monkeypatch.delattr(_formula, "normalize")


def off_centre(*shape, dtype):
    return (torch.randn(shape) + (8 if dtype == torch.bfloat16 else 1000)).to(dtype)


def layer_inputs(norm, fusions, dtype, device="cpu", shape=(3, 5, 24)):
    width = shape[-1]
    tensors = {"x": off_centre(*shape, dtype=dtype)}
    tensors["weight"] = (torch.rand(width) / 2 + ("zero_centered" not in fusions)).to(dtype)
    if norm == "layer":
        tensors["bias"] = torch.randn(width).to(dtype)
    if "residual" in fusions:
        wide = torch.promote_types(dtype, torch.float32)
        tensors["residual"] = torch.randn(shape).to(wide if "wide" in fusions else dtype)
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    if "scale" in fusions:  # slices of one projection
        projection = torch.rand(shape[0], 6 * width).to(device, dtype)
        tensors["shift"], tensors["scale"] = projection.chunk(6, dim=1)[:2]
    return {name: tensor.requires_grad_() for name, tensor in tensors.items()}


def fused_layer(norm, fusions, x, **tensors):
    flags = {name: name in fusions for name in ("zero_centered", "memory_efficient")}
    function = getattr(functional, f"{norm}_norm")
    result = function(
        x, x.shape[-1:], eps=1e-5, return_sum="residual" in tensors, **tensors, **flags
    )
    return list(result) if "residual" in tensors else [result]


def exact_layer(norm, fusions, tensors):
    given = {name: tensor.detach().double().requires_grad_() for name, tensor in tensors.items()}
    total = given["x"]
    if "residual" in given:
        total = total + given["residual"]
        total = total + ((tensors["x"] + tensors["residual"]).double() - total).detach()
    weight = given["weight"] + ("zero_centered" in fusions)
    y = normalize(norm, total, weight, given.get("bias"), axes=[2])
    if "scale" in given:
        y = y * (1 + given["scale"][:, None]) + given["shift"][:, None]
    return [y, total] if "residual" in given else [y], list(given.values())


def check_with_gradients(outputs, inputs, exact_outputs, exact_inputs, tolerance):
    seeds = [torch.randn_like(output) for output in outputs]
    ours = [*outputs, *torch.autograd.grad(outputs, inputs, seeds)]
    exact = torch.autograd.grad(exact_outputs, exact_inputs, [seed.double() for seed in seeds])
    for actual, expected in zip(ours, [*exact_outputs, *exact], strict=True):
        assert_near(actual, expected.detach(), tolerance)


@on_each_device
@pytest.mark.usefixtures("only_our_kernels")
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("fusions", LAYER_FUSIONS)
@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_layer_fusions(norm, fusions, dtype, device):
    tensors = layer_inputs(norm, fusions, dtype, device)
    outputs = fused_layer(norm, fusions, **tensors)
    assert [output.dtype for output in outputs] == [
        tensors[name].dtype for name in ("x", "residual") if name in tensors
    ]
    with torch.no_grad():
        assert torch.equal(fused_layer(norm, fusions, **tensors)[0], outputs[0])
    exact = exact_layer(norm, fusions, tensors)
    check_with_gradients(outputs, list(tensors.values()), *exact, TOLERANCES[dtype])


def channel_function(norm, training=True):
    running = [torch.full([6], 0.5), torch.full([6], 2.0)]

    def function(module, x, weight, bias, **options):
        if norm == "group":
            return module.group_norm(x, 2, weight, bias, **options)
        given = [None if training else vector.to(weight) for vector in running]
        return getattr(module, f"{norm}_norm")(x, *given, weight, bias, training, **options)

    return function


@on_each_device
@pytest.mark.usefixtures("only_our_kernels")
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("norm", ["group", "instance", "batch", "batch in inference"])
def test_activations(norm, activation, layout, dtype, device):
    training = norm != "batch in inference"
    x = off_centre(3, 6, 4, 5, dtype=dtype) if training else torch.randn(3, 6, 4, 5)
    inputs = [x.to(memory_format=layout), torch.randn(6), torch.randn(6)]
    inputs = [tensor.to(device, dtype).requires_grad_() for tensor in inputs]
    function = channel_function(norm.split()[0], training)
    y = function(functional, *inputs, activation=activation, negative_slope=0.2)
    assert y.is_contiguous(memory_format=layout)
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    z = normalize(norm, *exact, axes=[1], groups=2) if training else function(F, *exact)
    check_with_gradients([y], inputs, [ACTIVATIONS[activation](z)], exact, TOLERANCES[dtype])


@pytest.mark.parametrize("norm", ["instance_norm", "batch_norm"])
def test_running_statistics_ignore_the_activation(norm):
    x = torch.randn(3, 6, 4, 5, requires_grad=True)
    ours, theirs = ([torch.zeros(6), torch.ones(6)] for _ in range(2))
    y = getattr(functional, norm)(x, *ours, None, None, True, activation="relu")
    torch.autograd.grad(y.sum(), x, create_graph=True)  # which must not update them again
    assert_close(y, getattr(F, norm)(x, *theirs, None, None, True).relu())
    assert_close(ours, theirs)


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
def test_rounding_gives_llama_s_results(weight_dtype):
    x = torch.randn(64, 512).bfloat16()
    weight = torch.randn(512).to(weight_dtype).requires_grad_()
    normal = x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    llama = weight * normal.to(x.dtype)
    ours, unrounded = (
        functional.rms_norm(x, [512], weight, 1e-6, round_to=dtype, dtype=weight_dtype)
        for dtype in (x.dtype, None)
    )
    assert (ours != llama).float().mean() < 1e-3 < 0.2 < (unrounded != llama).float().mean()
    if weight_dtype == torch.float32:
        ours, llama = (torch.autograd.grad(y.sum(), weight)[0] for y in (ours, llama))
        assert (ours - llama).abs().median() < 1e-5


def test_memory_efficient_keeps_the_output_and_not_the_input():
    x, weight = torch.randn(4, 8, requires_grad=True), torch.arange(1.0, 9, requires_grad=True)
    y = functional.layer_norm(x, [8], weight, memory_efficient=True)
    kept = {tensor.data_ptr() for tensor in y.grad_fn.saved_tensors if tensor is not None}
    assert y.data_ptr() in kept
    assert x.data_ptr() not in kept


#: Each leaves a column of the output without the normalized value.
ERASURES = {
    "zero weight": {"weight": 0},
    "large bias": {"bias": 3e4},
    "large shift": {"shift": 3e4},
    "zero scale": {"scale": -1},
    "underflow": {"weight": 2**-24, "bias": 0, "shift": 0},
    "overflow": {"weight": 6e4},
}


@pytest.mark.parametrize("erasure", ERASURES)
def test_memory_efficient_keeps_the_input_where_the_output_has_lost_it(erasure):
    def gradients(memory_efficient):
        y = functional.layer_norm(x, [8], **parameters, memory_efficient=memory_efficient)
        return torch.autograd.grad(y, [x, *parameters.values()], x.detach().cos() / 64)

    x = torch.randn(2, 4, 8).half().requires_grad_()
    shapes = {"weight": 8, "bias": 8, "scale": (2, 8), "shift": (2, 8)}
    parameters = {name: torch.ones(shape).half().requires_grad_() for name, shape in shapes.items()}
    gradients(True)  # so that the choice must be made again
    for name, value in ERASURES[erasure].items():
        parameters[name].data[..., 0] = value
    assert_close(gradients(True), gradients(False), atol=0, rtol=0)


@pytest.mark.parametrize("norm", ["layer", "rms", "group", "batch"])
def test_first_and_second_derivatives(norm):
    if norm in ("layer", "rms"):
        fusions = "residual scale shift zero_centered"
        tensors = layer_inputs(norm, fusions, torch.float64, shape=(2, 2, 4))
        inputs = [(t - t.mean()).detach().requires_grad_() for t in tensors.values()]

        def function(*values):
            return tuple(fused_layer(norm, fusions, **dict(zip(tensors, values, strict=True))))
    else:
        inputs = [torch.randn(s).double().requires_grad_() for s in ((2, 6, 2), 6, 6)]

        def function(*values):
            return channel_function(norm)(functional, *values, activation="silu")

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_transforms_and_compilation_get_the_same_values():
    fusions = "residual scale shift zero_centered"
    tensors = layer_inputs("rms", fusions, torch.float32)

    def function(tensors):
        return fused_layer("rms", fusions, **tensors)[0]

    y = function(tensors)
    assert_close(torch.compile(function, backend="eager", fullgraph=True)(tensors), y)
    gradients = torch.func.grad(lambda tensors: function(tensors).sum())(tensors)
    assert_close(list(gradients.values()), torch.autograd.grad(y.sum(), list(tensors.values())))
    assert function({name: t.to("meta") for name, t in tensors.items()}).shape == y.shape


@pytest.mark.parametrize("norm", ["layer_norm", "group_norm"])
def test_gradients_without_plain_memory(norm):
    x, size = torch.randn(3, 4, 4, requires_grad=True), [4] if norm == "layer_norm" else 2

    def gradients(module):
        def function(x):
            return getattr(module, norm)(x, size)

        loss = (torch.complex(x * 0, function(x)).conj() * (x + 1j * x)).real.sum()
        jacobian = torch.autograd.functional.jacobian(function, x, vectorize=True)
        return jacobian, torch.autograd.grad(loss, x)

    assert_close(gradients(functional), gradients(F))
    (zeros,) = torch.autograd.grad(getattr(functional, norm)(x, size).sgn().sum(), x)
    assert not zeros.any()


@pytest.mark.parametrize(
    ("norm", "size", "shape"), [("layer_norm", [3], 3), ("group_norm", 1, (3, 1))]
)
def test_a_differentiable_backward_takes_any_weight_that_forward_did(norm, size, shape):
    x, dy = torch.randn(5, 3, 3, requires_grad=True), torch.randn(5, 3, 3)
    y = getattr(functional, norm)(x, size, torch.randn(shape).bfloat16())
    assert_close(*(torch.autograd.grad(y, x, dy, True, create) for create in (False, True)))


def test_one_value_is_refused_and_a_constant_sum_needs_no_gradient():
    x, weight = torch.randn(1, 4), torch.ones(4, requires_grad=True)
    with pytest.raises(ValueError, match="one value for each statistic"):
        functional.batch_norm(x, None, None, training=True)
    assert not functional.rms_norm(x, [4], weight, residual=x, return_sum=True)[1].requires_grad


@pytest.mark.parametrize("shape", [(0, 5, 8), (2, 0, 8)])
def test_empty_input(shape):
    fusions = "residual scale shift"
    tensors = layer_inputs("layer", fusions, torch.float32, shape=shape)
    y, _ = fused_layer("layer", fusions, **tensors)
    gradients = torch.autograd.grad(y.sum(), list(tensors.values()))
    assert_close(gradients, [torch.zeros_like(tensor) for tensor in tensors.values()])


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"residual": torch.ones(2, 4)}, RuntimeError, r"residual has shape \(2, 4\)"),
        ({"scale": torch.ones(3, 4)}, RuntimeError, "scale has shape .* 2 samples of"),
        ({"return_sum": True}, ValueError, "residual is required"),
        ({"round_to": torch.int8}, TypeError, "round_to is torch.int8"),
        ({"shortcut": None}, TypeError, "shortcut"),
    ],
)
def test_bad_fusions_are_named(options, error, text):
    with pytest.raises(error, match=text):
        functional.layer_norm(torch.ones(2, 3, 4), [4], **options)


# ---- NumPy ----


def as_array(tensor):
    array = tensor.detach().float().numpy()
    return array.astype(bfloat16) if tensor.dtype == torch.bfloat16 else array


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fusions", LAYER_FUSIONS)
@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_numpy_has_the_same_layer_fusions(norm, fusions, dtype):
    tensors = layer_inputs(norm, fusions, dtype)
    outputs = fused_layer(norm, fusions, **tensors)
    seeds = [torch.randn_like(output) for output in outputs]
    found = torch.autograd.grad(outputs, list(tensors.values()), seeds)
    expected = dict(zip(tensors, map(as_array, found), strict=True))

    arrays = {name: as_array(tensor) for name, tensor in tensors.items()}
    x, residual = arrays.pop("x"), arrays.pop("residual", None)
    options = {**arrays, "eps": 1e-5, "zero_centered": "zero_centered" in fusions}
    results = getattr(normkit, f"{norm}_norm")(
        x, **options, residual=residual, return_sum=residual is not None, return_stats=True
    )
    for actual, output in zip(results, outputs, strict=False):
        assert_array_equal(actual, as_array(output), strict=True)

    options |= dict(zip(("rstd", "mean"), reversed(results[len(outputs) :]), strict=False))
    kept = x
    if residual is not None:
        kept = results[1]
        options |= {"dsum": as_array(seeds[1]), "dresidual": np.empty_like(residual)}
    if "memory_efficient" in fusions:
        kept, options["from_output"] = results[0], True
    backward = getattr(normkit, f"{norm}_norm_backward")
    gradients = backward(as_array(seeds[0]), kept, **options, out=np.empty_like(x))
    names = [name for name in ("x", "weight", "bias", "scale", "shift") if name in tensors]
    for name, actual in zip(names, gradients, strict=True):
        assert_array_equal(actual, expected[name], strict=True)
    if residual is not None:
        assert_array_equal(options["dresidual"], expected["residual"])


def test_numpy_sums_in_place_or_in_a_wider_type_and_rounds():
    x, residual = (as_array(torch.randn(4, 40).bfloat16()) for _ in range(2))
    y, total = normkit.rms_norm(x, residual=residual, return_sum=True, sum_dtype=np.float32)
    assert_array_equal(total, x.astype(np.float32) + residual, strict=True)
    assert_array_equal(y, normkit.rms_norm(total).astype(bfloat16), strict=True)
    assert_array_equal(normkit.rms_norm(total, round_to=bfloat16), y.astype(np.float32))
    expected = x + residual
    normkit.rms_norm(x, residual=residual, sum_out=residual, out=x)
    assert_array_equal(residual, expected)
    assert_array_equal(x, normkit.rms_norm(expected))
    with pytest.raises(ValueError, match="sum_out has shape"):
        normkit.rms_norm(x, residual=residual, sum_out=residual[1:].copy())


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("norm", ["group", "instance", "batch"])
def test_numpy_has_the_same_activations(norm, activation):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 6, 20), 6, 6)]
    options = {"activation": activation, "negative_slope": 0.2}
    output, seed = channel_function(norm)(functional, *inputs, **options), torch.randn(3, 6, 20)
    x, weight, bias = map(as_array, inputs)
    first = [x, 2, weight] if norm == "group" else [x, weight]
    y, mean, rstd = getattr(normkit, f"{norm}_norm")(*first, bias, return_stats=True, **options)
    backward = getattr(normkit, f"{norm}_norm_backward")
    gradients = backward(seed.numpy(), *first, bias=bias, mean=mean, rstd=rstd, **options)
    expected = [output, *torch.autograd.grad(output, inputs, seed)]
    for actual, tensor in zip([y, *gradients], expected, strict=True):
        assert_array_equal(actual, as_array(tensor), strict=True)
    with pytest.raises(ValueError, match="activation is 'mish'"):
        normkit.batch_norm(x, activation="mish")
