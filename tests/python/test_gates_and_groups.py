"""Gates, groups, shortcuts, L2 norms and GroupNorm's modulation, in NumPy and PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from formulas import assert_near
from test_fusions import on_each_device
from test_torch import TOLERANCES

import normkit
from normkit.torch import call_counts, set_compile_policy
from normkit.torch import functional as N

ROWS, IMAGES = (3, 5, 24), (3, 8, 4, 5)
EPS = 1e-5


def rms(x, size=24):
    groups = x.unflatten(-1, (-1, size))
    return (groups * (groups.square().mean(-1, keepdim=True) + EPS).rsqrt()).flatten(-2)


def by_channel(vector):
    return vector[..., None, None]


#: The norm, its keywords, the names of its tensors beside x, and the formula of all those.
CASES = {
    "gate": ("rms", {}, "weight gate", lambda x, w, g: rms(x) * w * F.silu(g)),
    "Mamba-2": (
        "rms",
        {"gate_first": True, "group_size": 8},
        "weight gate",
        lambda x, w, g: rms(x * F.silu(g), 8) * w,
    ),
    "sigmoid gate": (
        "layer",
        {"gate_activation": "sigmoid"},
        "weight bias gate",
        lambda x, w, b, g: F.layer_norm(x, [24], w, b, EPS) * g.sigmoid(),
    ),
    "heads": (
        "layer",
        {"group_size": 6},
        "weight bias",
        lambda x, w, b: F.layer_norm(x.unflatten(-1, (4, 6)), [6], eps=EPS).flatten(-2) * w + b,
    ),
    "gelu and gate": (
        "layer",
        {"activation": "gelu"},
        "weight bias gate",
        lambda x, w, b, g: F.gelu(F.layer_norm(x, [24], w, b, EPS)) * F.silu(g),
    ),
    "ResNet": (
        "batch",
        {"activation": "relu"},
        "weight bias shortcut",
        lambda x, w, b, s: F.relu(F.batch_norm(x, None, None, w, b, True, eps=EPS) + s),
    ),
    "shortcut alone": (
        "instance",
        {},
        "weight bias shortcut",
        lambda x, w, b, s: F.instance_norm(x, weight=w, bias=b, eps=EPS) + s,
    ),
    "U-Net": (
        "group",
        {"activation": "silu"},
        "weight bias scale shift",
        lambda x, w, b, scale, shift: F.silu(
            F.group_norm(x, 2, w, b, EPS) * (1 + by_channel(scale)) + by_channel(shift)
        ),
    ),
}
each_case = pytest.mark.parametrize("case", CASES)


def tensors_for(case, dtype=torch.float64, device="cpu"):
    norm, _, names, _ = CASES[case]
    shape, width = (ROWS, 24) if norm in ("layer", "rms") else (IMAGES, 8)
    shapes = {"weight": [width], "bias": [width], "scale": [3, width], "shift": [3, width]}
    torch.manual_seed(0)
    return {
        name: torch.randn(shapes.get(name, shape)).to(device, dtype).requires_grad_()
        for name in ("x", *names.split())
    }


def by_normkit(case, x, **tensors):
    norm, options, _, _ = CASES[case]
    first = {"layer": [[24]], "rms": [[24]], "group": [2], "batch": [None, None]}.get(norm, [])
    options = options | ({"training": True} if norm == "batch" else {})
    return getattr(N, f"{norm}_norm")(x, *first, eps=EPS, **tensors, **options)


def with_gradients(y, tensors, dy):
    return [y, *torch.autograd.grad(y, list(tensors.values()), dy.to(y.dtype))]


def exact_results(formula, tensors, dy):
    exact = {name: tensor.detach().double().requires_grad_() for name, tensor in tensors.items()}
    return with_gradients(formula(*exact.values()), exact, dy)


@each_case
@on_each_device
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_pytorch_matches_the_formula(case, dtype, device):
    tensors = tensors_for(case, dtype, device)
    dy, before = torch.randn_like(tensors["x"]), sum(call_counts().values())
    ours = with_gradients(by_normkit(case, **tensors), tensors, dy)
    assert sum(call_counts().values()) == before + 2
    for actual, expected in zip(ours, exact_results(CASES[case][3], tensors, dy), strict=True):
        assert actual.dtype == dtype
        assert_near(actual, expected, TOLERANCES[dtype])


@each_case
def test_each_gradient_alone(case):
    tensors = tensors_for(case)
    dy = torch.randn_like(tensors["x"])
    _, *expected = exact_results(CASES[case][3], tensors, dy)
    for wanted, gradient in zip(tensors, expected, strict=True):
        own = {name: t if name == wanted else t.detach() for name, t in tensors.items()}
        torch.testing.assert_close(
            torch.autograd.grad(by_normkit(case, **own), own[wanted], dy)[0], gradient
        )


@each_case
def test_second_derivatives_and_transforms(case):
    tensors = tensors_for(case)

    def penalty(function):
        (dx,) = torch.autograd.grad(function().sin().sum(), tensors["x"], create_graph=True)
        return torch.autograd.grad(dx.square().sum(), list(tensors.values()))

    ours = penalty(lambda: by_normkit(case, **tensors))
    torch.testing.assert_close(ours, penalty(lambda: CASES[case][3](*tensors.values())))
    y, _ = torch.func.vjp(lambda given: by_normkit(case, **given), tensors)
    torch.testing.assert_close(y, by_normkit(case, **tensors))


@pytest.mark.parametrize("case", ["Mamba-2", "ResNet"])
@pytest.mark.parametrize("policy", ["auto", "always"])
def test_compiled(case, policy, request):
    request.addfinalizer(lambda: set_compile_policy("auto"))
    set_compile_policy(policy)
    torch.compiler.reset()
    tensors = tensors_for(case, torch.float32)
    dy, before = torch.randn_like(tensors["x"]), sum(call_counts().values())
    y = torch.compile(by_normkit, backend="aot_eager", fullgraph=True)(case, **tensors)
    ours = with_gradients(y, tensors, dy)
    assert sum(call_counts().values()) - before == (2 if policy == "always" else 0)
    for actual, expected in zip(ours, exact_results(CASES[case][3], tensors, dy), strict=True):
        assert_near(actual, expected, TOLERANCES[torch.float32])


@each_case
@pytest.mark.parametrize("saves", [True, False])
def test_numpy_matches_the_formula(case, saves):
    norm, options, _, formula = CASES[case]
    tensors = tensors_for(case, torch.float32)
    dy = torch.randn_like(tensors["x"])
    given = {name: tensor.detach().numpy() for name, tensor in tensors.items()}
    given |= options | {"eps": EPS} | ({"groups": 2} if norm == "group" else {})
    y, *saved = getattr(normkit, f"{norm}_norm")(**given, return_stats=True)
    given |= dict(zip(("rstd", "mean"), saved[::-1] if saves else (), strict=False))
    gradients = getattr(normkit, f"{norm}_norm_backward")(dy.numpy(), **given)
    for actual, expected in zip([y, *gradients], exact_results(formula, tensors, dy), strict=True):
        assert_near(torch.from_numpy(actual), expected, TOLERANCES[torch.float32])


@on_each_device
@pytest.mark.parametrize("dim", [0, 1, 2, -1])
@pytest.mark.parametrize("under_root", [False, True])
@pytest.mark.parametrize("eps", [1e-12, 2.0])
def test_l2_norm(dim, under_root, eps, device):
    def formula(x, weight):
        root = (x.square().sum(dim, keepdim=True) + eps).sqrt()
        y = x / root if under_root else F.normalize(x, dim=dim, eps=eps)
        return (y.movedim(dim, -1) * weight).movedim(-1, dim)

    torch.manual_seed(0)
    x, dy = torch.randn(2, 3, 4, 5, 6, device=device)
    tensors = {
        "x": x.requires_grad_(),
        "weight": torch.randn(x.shape[dim], device=device).requires_grad_(),
    }
    options = {"eps_under_root": under_root, "weight": tensors["weight"]}
    expected = exact_results(formula, tensors, dy)
    arrays = {"eps_under_root": under_root, "weight": tensors["weight"].detach().cpu()}
    y, rstd = normkit.l2_norm(x.detach().cpu(), dim, eps, return_stats=True, **arrays)
    gradients = normkit.l2_norm_backward(dy.cpu(), x.detach().cpu(), dim, eps, rstd=rstd, **arrays)
    by_formula, _ = torch.func.vjp(lambda x: N.l2_norm(x, dim, eps, **options), x)
    for ours in (
        with_gradients(N.l2_norm(x, dim, eps, **options), tensors, dy),
        [torch.from_numpy(array).to(device) for array in (y, *gradients)],
        [by_formula],
    ):
        for actual, exact in zip(ours, expected, strict=False):
            assert_near(actual, exact, TOLERANCES[torch.float32])


def test_l2_norm_of_zeros_and_of_huge_values():
    x = torch.tensor([[0.0, 0.0], [3e30, 4e30]], requires_grad=True)
    y = N.l2_norm(x)
    torch.testing.assert_close(y, torch.tensor([[0.0, 0.0], [0.6, 0.8]]))
    assert torch.autograd.grad(y.sum(), x)[0][0].tolist() == pytest.approx([1e12, 1e12])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
def test_rms_norm_over_the_channels_of_a_video(layout):
    x, weight = torch.randn(2, 24, 3, 4, 5).contiguous(memory_format=layout), torch.randn(24)
    y = N.rms_norm(x, [24], weight, EPS, over_channels=True, activation="silu")
    torch.testing.assert_close(y, F.silu(rms(x.movedim(1, -1)) * weight).movedim(-1, 1))
    assert y.stride() == x.stride()


def test_qwens_rounding_comes_before_the_weight_and_gate():
    x, gate, weight = (torch.randn(shape).bfloat16() for shape in (ROWS, ROWS, [24]))
    y = N.rms_norm(x, [24], weight, EPS, gate=gate, round_to=x.dtype, dtype=torch.float32)
    expected = N.rms_norm(x, [24], None, EPS).float() * weight * F.silu(gate.float())
    torch.testing.assert_close(y, expected)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"gate": torch.ones(3)}, RuntimeError, r"gate has shape \(3,\)"),
        ({"gate_activation": "relu"}, ValueError, "gate_activation is 'relu'"),
        ({"group_size": 5}, ValueError, "group_size is 5"),
        ({"group_size": 0}, ValueError, "group_size is 0"),
        ({"group_size": 2.0}, TypeError, "group_size must be an integer"),
        ({"activation": "tanh"}, ValueError, "activation is 'tanh'"),
    ],
)
def test_bad_arguments_are_named(options, error, words):
    with pytest.raises(error, match=words):
        N.rms_norm(torch.ones(ROWS), [24], **options)
    with pytest.raises(ValueError if error is RuntimeError else error, match=words[:12]):
        normkit.rms_norm(np.ones(ROWS), **options)


def test_numpys_backward_is_checked_against_forward():
    x, gate = np.random.default_rng(0).standard_normal((2, *ROWS))
    _, rstd = normkit.rms_norm(x, gate=gate, return_stats=True)
    with pytest.raises(ValueError, match="gate is required, since forward had one"):
        normkit.rms_norm_backward(x, x, rstd=rstd)
    with pytest.raises(ValueError, match="gate_first is True, but forward's was False"):
        normkit.rms_norm_backward(x, x, rstd=rstd, gate=gate, gate_first=True)
    with pytest.raises(ValueError, match="those of rms_norm, but this is the backward of l2_norm"):
        normkit.l2_norm_backward(x, x, rstd=rstd)
