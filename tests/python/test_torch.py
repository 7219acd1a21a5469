import contextlib
import importlib
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from formulas import NORMS, assert_near, exact_results
from torch import nn
from torch.testing import assert_close

import normkit.torch
from normkit.torch import call_counts, disable, enable, is_enabled

TOLERANCES = {torch.float64: 1e-13, torch.float32: 2e-6, torch.float16: 2e-3, torch.bfloat16: 2e-2}
FUNCTIONS = {
    "layer": lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b),
    "rms": lambda x, w, b: F.rms_norm(x, x.shape[-1:], w, 1e-5),
    "group": lambda x, w, b: F.group_norm(x, 2, w, b),
    "instance": lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
    "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
}
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _start_afresh():
    torch.manual_seed(0)
    yield
    disable()


@contextlib.contextmanager
def served(*norms):
    """Enables normkit, and insists that these calls reach it."""
    before = call_counts()
    with enable():
        yield
    for norm in norms:
        assert call_counts()[norm] > before[norm], f"{norm} did not reach normkit"


def inputs(norm, shape=(3, 6, 4, 5), dtype=torch.float32, parameter_dtype=None):
    width = shape[-1 if norm in ("layer", "rms") else 1]
    parameters = [torch.randn(width).to(parameter_dtype or dtype) for _ in range(2)]
    return [tensor.requires_grad_() for tensor in (torch.randn(shape).to(dtype), *parameters)]


def results(norm, x, weight, bias, dy):
    y = FUNCTIONS[norm](x, weight, bias)
    return [y, *torch.autograd.grad(y, [x, weight, bias][: 2 if norm == "rms" else 3], dy)]


def check_against_formula(norm, x, weight, bias, dy):
    with served(f"{norm}_norm", f"{norm}_norm_backward"):
        ours = results(norm, x, weight, bias, dy)
    axes = [x.dim() - 1 if norm in ("layer", "rms") else 1]
    exact = exact_results(norm, x, weight, bias * (norm != "rms"), dy, axes=axes, groups=2)
    for actual, expected, like in zip(ours, exact, [x, x, weight, bias], strict=False):
        assert actual.dtype == like.dtype
        assert_near(actual, expected, TOLERANCES[x.dtype])
    return ours


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    "shape", [(5, 6, 7), (2, 4, 3, 4, 5), (2, 4, 1, 2, 1, 2, 1, 2, 2, 3), (4, 32, 30, 40)]
)
def test_matches_the_formula(norm, dtype, shape):
    if norm in ("rms", "instance") and len(shape) > 8:  # their route passes longer shapes on
        shape = shape[:2] + shape[-6:]
    x, weight, bias = inputs(norm, shape, dtype)
    check_against_formula(norm, x, weight, bias, torch.randn_like(x))


@pytest.mark.parametrize("norm", ["layer", "group", "instance", "batch"])
def test_half_input_with_float_parameters(norm):
    x, weight, bias = inputs(norm, dtype=torch.bfloat16, parameter_dtype=torch.float32)
    check_against_formula(norm, x, weight, bias, torch.randn_like(x))


LAYOUTS = {
    "contiguous": lambda t: t,
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "sliced": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "transposed": lambda t: t.mT.contiguous().mT,
}


@pytest.mark.parametrize("norm", ["layer", "group", "instance", "batch"])
@pytest.mark.parametrize("x_layout", LAYOUTS)
@pytest.mark.parametrize("dy_layout", [*LAYOUTS, "expanded"])
def test_layouts(norm, x_layout, dy_layout):
    x, weight, bias = inputs(norm)
    x = LAYOUTS[x_layout](x)
    dy = (
        torch.ones(()).expand_as(x)
        if dy_layout == "expanded"
        else LAYOUTS[dy_layout](torch.randn(x.shape))
    )
    like = FUNCTIONS[norm](x, weight, bias)
    assert check_against_formula(norm, x, weight, bias, dy)[0].stride() == like.stride()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize(
    "layout", [LAYOUTS["contiguous"], LAYOUTS["channels_last"], lambda t: t[:, :, :, :1].mT]
)
def test_operators_return_what_pytorchs_do(dtype, affine, layout):
    x = layout(torch.randn(3, 4, 4, 4).to(dtype))
    w, running = torch.ones(4, dtype=dtype) if affine else None, torch.ones(4, dtype=dtype)
    calls = [
        lambda: aten.native_layer_norm(x, [4], w, w, 1e-5),
        lambda: aten.native_batch_norm(x, w, w, None, None, True, 0.1, 1e-5),
        lambda: aten.native_batch_norm(x, w, w, running, running, False, 0.1, 1e-5),
        lambda: aten.native_group_norm(x.contiguous(), w, w, 3, 4, x[0, 0].numel(), 2, 1e-5),
    ]
    for call in calls:
        with enable():
            ours = call()
        assert_close(ours, call(), atol=10 * TOLERANCES[dtype], rtol=10 * TOLERANCES[dtype])


def test_batch_norm_layout_ignores_the_strides_of_single_axes():
    x = torch.randn(5, 3, 6).mT.unsqueeze(-1)
    with served("batch_norm"):
        assert FUNCTIONS["batch"](x, None, None).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("module", [nn.BatchNorm2d, nn.InstanceNorm2d])
@pytest.mark.parametrize("momentum", [0.3, None])
def test_running_statistics_and_eval(module, momentum):
    ours, theirs = (
        module(4, momentum=momentum, affine=True, track_running_stats=True) for _ in range(2)
    )
    for training in (True, True, False):
        x, dy = torch.randn(3, 4, 5, 5).mul(2).add(1).requires_grad_(), torch.randn(3, 4, 5, 5)
        outcomes = []
        for layer in (ours, theirs):
            name = "instance_norm" if module is nn.InstanceNorm2d else "batch_norm"
            with served(name, f"{name}_backward") if layer is ours else contextlib.nullcontext():
                y = layer.train(training)(x)
                outcomes.append([y, torch.autograd.grad(y, [x, *layer.parameters()], dy)])
        assert_close(*outcomes)
        assert_close(ours.state_dict(), theirs.state_dict())


def test_instance_norm_tracks_a_variance_far_below_eps():
    layer, x = (
        nn.InstanceNorm1d(2, track_running_stats=True, momentum=1.0),
        torch.randn(3, 2, 50) * 1e-7,
    )
    x[:, 0] = 5
    with served("instance_norm"):
        layer(x)
    assert_close(layer.running_var, x.var(2).mean(0), atol=0, rtol=1e-5)


@pytest.mark.parametrize("training", [True, False])
def test_instance_norm_with_half_parameters_and_float_buffers(training):
    x, weight, bias = inputs("instance", dtype=torch.float16)
    wide = weight.float(), bias.float()
    expected = F.instance_norm(x.float(), torch.zeros(6), torch.ones(6), *wide, training).half()
    with enable():
        actual = F.instance_norm(x, torch.zeros(6), torch.ones(6), weight, bias, training)
    assert_close(actual, expected, atol=5e-3, rtol=5e-3)


# ---- What PyTorch's own kernels get wrong ----


@pytest.mark.parametrize("norm", ["layer", "group", "instance", "batch"])
def test_large_mean(norm):
    x, weight, bias = inputs(norm)
    x = LAYOUTS["channels_last"](x + 5000)
    with served(f"{norm}_norm"):
        y = FUNCTIONS[norm](x, weight, bias)
        constant = FUNCTIONS[norm](torch.full_like(x, 12345678), None, None)
    exact = exact_results(norm, x, weight, bias, x, axes=[3 if norm == "layer" else 1], groups=2)
    assert_near(y, exact[0], 1e-6)
    assert not constant.any()


def test_instance_norm_with_channels_last_gradient():
    x = torch.arange(4.0).reshape(2, 2).repeat(1, 2, 1, 1).requires_grad_()
    dy = torch.zeros(1, 2, 2, 2).contiguous(memory_format=torch.channels_last)
    dy[0, 0, 0, 1] = 1
    with served("instance_norm_backward"):
        F.instance_norm(x).backward(dy)
    assert x.grad[0, 0].flatten().tolist() == pytest.approx(
        [-0.3578, 0.6261, -0.1789, -0.0894], abs=1e-4
    )


def test_group_norm_with_only_a_bias():
    x, _, bias = inputs("group")
    with served("group_norm_backward"):
        F.group_norm(x, 2, None, bias).sum().backward()
    assert bias.grad.tolist() == [60] * 6


def test_bfloat16_sums():
    layer = nn.LayerNorm(64, dtype=torch.bfloat16)
    with served("layer_norm_backward"):
        layer(torch.tensor([1, -1], dtype=torch.bfloat16).repeat(4096, 32)).sum().backward()
    assert layer.bias.grad[0] == layer.weight.grad[0] == 4096


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.InstanceNorm2d(4, affine=True, track_running_stats=True), (0, 4, 5, 5)),
        # Later releases refuse an image without pixels before any kernel sees it.
        (nn.GroupNorm(2, 4), (2, 4, 0, 5) if torch.__version__ < "2.14" else (0, 4, 5, 5)),
        (nn.BatchNorm2d(4), (0, 4, 5, 5)),
        (nn.LayerNorm(5), (0, 5)),
        (nn.RMSNorm(5), (3, 0, 5)),
    ],
)
def test_empty_input(layer, shape):
    with enable():
        y = layer(torch.empty(shape, requires_grad=True))
        y.sum().backward()
    assert y.shape == shape
    assert all(parameter.grad.tolist() == [0] * len(parameter) for parameter in layer.parameters())
    if hasattr(layer, "running_mean"):
        assert layer.running_mean.tolist() == [0] * 4
        assert layer.running_var.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (
            lambda x, r: aten.native_batch_norm(x, None, None, None, None, False, 0.1, 1e-5),
            "running_mean is required",
        ),
        (
            lambda x, r: aten.native_batch_norm(x, None, None, r, torch.ones(5), True, 0.1, 1e-5),
            "running_var has 5 elements, but needs 6",
        ),
        (lambda x, r: aten.native_group_norm(x, r[:2], None, 2, 6, 4, 3, 1e-5), "weight has 2"),
    ],
)
def test_what_would_crash_pytorch_is_named_and_running_statistics_stay(call, text):
    running = torch.zeros(6)
    with enable(), pytest.raises(RuntimeError, match=text):
        call(torch.randn(2, 6, 4), running)
    assert not running.any()


@pytest.mark.parametrize(
    "call",
    [
        lambda x, r: F.instance_norm(x, r, torch.ones(5)),
        lambda x, r: F.instance_norm(x, r, r + 1, torch.ones(5)),
        lambda x, r: F.batch_norm(x, r, r + 1, r.double(), training=True),
        lambda x, r: F.layer_norm(x, [5]),
        lambda x, r: F.layer_norm(x, [4], torch.ones(0)),
        lambda x, r: F.layer_norm(x, [6, 4], torch.ones(24)),
        lambda x, r: F.layer_norm(x.long(), [4]),
        lambda x, r: F.rms_norm(x, [4], torch.ones(5)),
        lambda x, r: aten.native_group_norm(x, None, None, 2, 6, 4, 4, 1e-5),
    ],
)
def test_errors_have_pytorchs_words_and_running_statistics_stay(call):
    x, running = torch.randn(2, 6, 4), torch.zeros(6)
    with pytest.raises(RuntimeError) as expected:
        call(x, running)
    with enable(), pytest.raises(RuntimeError) as actual:
        call(x, running)
    assert (actual.type, str(actual.value)) == (expected.type, str(expected.value))
    assert not running.any()


@pytest.mark.parametrize("norm", ["layer", "group", "batch"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_statistics_cost_the_gradients_nothing(norm, dtype):
    """In float16 this rstd overflows, and in either type this mean loses the deviations."""
    function = {
        "layer": lambda x, w: F.layer_norm(x, [8], w, eps=1e-12),
        "group": lambda x, w: F.group_norm(x, 1, w, eps=1e-12),
        "batch": lambda x, w: F.batch_norm(x, None, None, w, training=True, eps=1e-12),
    }[norm]
    x, dy = (torch.randn(8, 8) + 100).to(dtype), torch.randn(8, 8).to(dtype)
    x[0] = x[:, 0] = 0
    weight = torch.ones(8, dtype=dtype, requires_grad=True)
    (exact,) = torch.autograd.grad(function(x.double(), wide := weight.double()), wide, dy.double())
    with served(f"{norm}_norm_backward"):
        assert_near(*torch.autograd.grad(function(x, weight), weight, dy), exact, TOLERANCES[dtype])


# ---- The rest of PyTorch still works ----


@pytest.mark.parametrize("norm", NORMS)
def test_first_and_second_derivatives(norm):
    arguments = inputs(norm, (2, 4, 3), torch.float64)
    with served(f"{norm}_norm_backward"):
        assert torch.autograd.gradcheck(FUNCTIONS[norm], arguments, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(FUNCTIONS[norm], arguments)


def per_sample_gradients(f, x):
    return torch.func.vmap(torch.func.grad(lambda sample: f(sample[None]).sin().sum()))(x)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    "transform",
    [
        per_sample_gradients,
        lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
        lambda f, x: torch.inference_mode()(f)(x),
        lambda f, x: torch.autocast("cpu")(f)(x),
        lambda f, x: torch.compile(f, fullgraph=True, backend="aot_eager")(x),
    ],
)
def test_transforms(norm, transform):
    x, weight, bias = (tensor.detach() for tensor in inputs(norm))

    def function(x):
        return FUNCTIONS[norm](x, weight, bias)

    expected = transform(function, x)
    torch.compiler.reset()
    with enable():
        assert_close(transform(function, x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_hessian_of_instance_norm_with_running_statistics(layout):
    x = torch.randn(2, 3, 2, 3, dtype=torch.float64).contiguous(memory_format=layout)

    def outcome():
        module = torch.nn.InstanceNorm2d(3, track_running_stats=True).double()
        return torch.func.hessian(lambda x: module(x).sin().sum())(x), module.running_var

    expected = outcome()
    with enable():
        assert_close(outcome(), expected)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("switches", [(enable, disable), (disable, enable)])
def test_a_graph_outlives_a_switch(norm, dtype, switches):
    x, weight, bias = inputs(norm, dtype=dtype)
    dy = torch.randn_like(x)
    expected = results(norm, x, weight, bias, dy)[1]
    switches[0]()
    y = FUNCTIONS[norm](x, weight, bias)
    switches[1]()
    assert_near(torch.autograd.grad(y, x, dy)[0], expected.double(), TOLERANCES[dtype])


def test_switching():
    with enable():
        with enable():
            pass
        assert is_enabled()
    assert not is_enabled()
    before = call_counts()
    for norm in NORMS:
        results(norm, *inputs(norm), torch.ones(3, 6, 4, 5))
    assert call_counts() == before


def test_thread_count_changes_no_bits():
    arguments, before = inputs("layer", (500, 300)), torch.get_num_threads()
    outcomes = []
    with served("layer_norm_backward"):
        for threads in (1, 3, before):
            torch.set_num_threads(threads)
            outcomes.append(results("layer", *arguments, arguments[0].detach().cos()))
    assert_close(outcomes[1:], outcomes[:-1], atol=0, rtol=0)


def test_enable_is_silent():
    code = "import normkit.torch; normkit.torch.enable(); normkit.torch.disable()"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert process.stderr == b""


def test_an_old_pytorch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.1"))
    with pytest.raises(ImportError, match=r"needs PyTorch 2\.10 or later, not 2\.9\.1"):
        importlib.reload(normkit.torch._version)
