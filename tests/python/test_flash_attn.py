"""flash-attn's names, against their formula in float64, and `install()`."""

import importlib
import importlib.util
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from test_fusions import on_each_device
from test_padding import by_the_formula, compiled
from test_torch_modules import counting
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from normkit.torch import flash_attn
from normkit.torch.flash_attn.ops import layer_norm, rms_norm
from normkit.torch.flash_attn.ops.triton import layer_norm as triton

SHAPE, EPS = (4, 5, 24), 1e-2
each_norm = pytest.mark.parametrize("name", ["layer", "rms"])
each_dropout = pytest.mark.parametrize("p", [0.0, 0.25])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def tensors(count, *shape, device="cpu"):
    return [
        torch.randn(shape, dtype=torch.float64).to(device).requires_grad_() for _ in range(count)
    ]


def function_of(name, form=""):
    return getattr({"layer": layer_norm, "rms": rms_norm}[name], f"dropout_add_{name}_norm{form}")


def normalized(name, total, weight, bias):
    return getattr(F, f"{name}_norm")(total, SHAPE[-1:], eps=EPS) * weight + bias


def dropped(x, mask, p):
    assert abs(mask.double().mean() - (1 - p)) <= p / 2
    return x * mask / (1 - p)


def assert_same(actual, expected, inputs):
    """In value, and in the gradients of the inputs that are given."""
    assert_close(actual, expected)
    inputs, seeds = [t for t in inputs if t is not None], [torch.randn_like(y) for y in expected]
    assert_close(*(torch.autograd.grad(each, inputs, seeds) for each in (actual, expected)))


@on_each_device
@each_norm
@each_dropout
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("scales", [False, True])
def test_dropout_add(name, p, adds, scales, device):
    x, residual = tensors(2, *SHAPE, device=device)
    weight, bias, layerscale = tensors(3, 24, device=device)
    residual, rowscale = residual if adds else None, torch.rand(4, 5, device=device)
    more = {"rowscale": rowscale, "layerscale": layerscale} if scales else {}
    with counting() as (_, fallbacks):
        *results, mask = function_of(name)(
            x, residual, weight, bias, p, EPS, prenorm=True, return_dropout_mask=True, **more
        )
    assert (mask.dtype, fallbacks) == (torch.uint8, {})
    total = dropped(x * rowscale[..., None] * layerscale if scales else x, mask, p)
    total = total + residual if adds else total
    inputs = x, residual, weight, bias, more.get("layerscale")
    assert_same(results, [normalized(name, total, weight, bias), total], inputs)


@each_norm
@each_dropout
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("module", ["cuda", "triton"])
def test_parallel_residual(name, p, adds, module):
    (x0, x1, residual), parameters = tensors(3, *SHAPE), tensors(4, 24)
    residual, flags = residual if adds else None, {"prenorm": True, "return_dropout_mask": True}
    if module == "cuda":
        function = function_of(name, "_parallel_residual")
        *results, mask0, mask1 = function(x0, x1, residual, *parameters, p, EPS, **flags)
    else:
        function = getattr(triton, f"{name}_norm_fn")
        *results, mask0, mask1 = function(
            x0, *parameters[:2], residual, x1, *parameters[2:], EPS, p, **flags
        )
        assert [getattr(m, "dtype", None) for m in (mask0, mask1)] == [
            torch.bool if p else None
        ] * 2
    assert not p or not torch.equal(mask0, mask1)
    total = dropped(x0, mask0, p) + dropped(x1, mask1, p) if p else x0 + x1
    total = total + residual if adds else total
    outputs = [normalized(name, total, *pair) for pair in (parameters[:2], parameters[2:])]
    assert_same(results, [*outputs, total], [x0, x1, residual, *parameters])


def numbers_for(chosen):
    rows = torch.tensor(chosen).repeat_interleave(5)
    return (rows.cumsum(0) * rows).int().view(4, 5)


@each_norm
@each_dropout
def test_subset(name, p):
    (x0,), (residual,) = tensors(1, 3, 5, 24), tensors(1, *SHAPE)
    weight, bias, layerscale = tensors(3, 24)
    subsets = numbers_for([1, 0, 1, 1]), numbers_for([0, 1, 1, 0])
    *results, mask = function_of(name, "_subset")(
        x0, residual, weight, bias, p, EPS, layerscale, *subsets, 1.3, 10, True, False, True
    )
    total = residual.index_add(0, torch.tensor([0, 2, 3]), dropped(x0 * 1.3 * layerscale, mask, p))
    expected = [normalized(name, total, weight, bias)[1:3], total]
    assert_same(results, expected, [x0, residual, weight, bias, layerscale])


def test_the_functions_take_their_flags_in_their_own_order():
    (x, x1, residual), (weight, bias, scale) = tensors(3, *SHAPE), tensors(3, 24)
    rows, subsets = torch.rand(4, 5), [numbers_for([1] * 4)] * 2
    flags = False, True, True  # residual_in_fp32, prenorm, is_rms_norm
    first, pair = (
        (x, residual, weight, bias),
        (x, x1, residual, weight, bias, scale, None, 0.0, EPS),
    )
    assert_close(
        [
            layer_norm.DropoutAddLayerNormFn.apply(*first, rows, scale, 0.0, EPS, *flags),
            layer_norm.DropoutAddLayerNormSubsetFn.apply(
                *first, scale, *subsets, 0.0, EPS, 2.0, 20, *flags
            ),
            layer_norm.DropoutAddLayerNormParallelResidualFn.apply(*pair, *flags),
            triton.LayerNormFn.apply(x, weight, bias, residual, None, None, None, EPS),
        ],
        [
            function_of("rms")(*first, 0.0, EPS, rows, scale, True),
            function_of("rms")(2 * x, *first[1:], 0.0, EPS, None, scale, True),
            function_of("rms", "_parallel_residual")(*pair, True),
            layer_norm.layer_norm(x + residual, weight, bias, EPS),
        ],
    )


@pytest.mark.parametrize(
    ("residual", "in_fp32", "expected"),
    [(None, False, torch.bfloat16), (None, True, torch.float32), (torch.half, True, torch.half)],
)
@each_dropout
def test_types_and_strides(residual, in_fp32, expected, p):
    x, weight = torch.randn(24, 5).bfloat16().T, torch.ones(24)
    more = {"prenorm": True, "residual_in_fp32": in_fp32, "dropout_p": p}
    y, total = triton.rms_norm_fn(x, weight, None, residual and x.to(residual), **more)
    assert (y.dtype, total.dtype, y.is_contiguous()) == (torch.bfloat16, expected, True)
    assert triton.rms_norm_fn(x, weight, None, out_dtype=torch.half).dtype == torch.half


def test_out_and_a_linear_layer():
    (x, residual), (weight, bias), (matrix,) = (
        tensors(2, *SHAPE),
        tensors(2, 24),
        tensors(1, 24, 24),
    )
    out, residual_out = torch.empty(2, *SHAPE, dtype=torch.float64).unbind()
    with torch.no_grad():
        y = triton.layer_norm_fn(
            x, weight, bias, residual, eps=EPS, out=out, residual_out=residual_out
        )
    assert y.data_ptr() == out.data_ptr()
    assert_close(
        [out, residual_out], [normalized("layer", x + residual, weight, bias), x + residual]
    )
    given = x, weight, bias, matrix, bias, residual
    expected = [F.linear(normalized("rms", x + residual, weight, bias), matrix, bias), x + residual]
    assert_same(triton.LayerNormLinearFn.apply(*given, EPS, True, False, True), expected, given)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("layer", lambda: layer_norm.DropoutAddLayerNorm(24, p=0.5, eps=EPS)),
        ("rms", lambda: rms_norm.DropoutAddRMSNorm(24, p=0.5, eps=EPS)),
        ("rms", lambda: triton.RMSNorm(24, EPS, 0.5)),
        ("rms", lambda: triton.RMSNorm(24, EPS, 0.5, zero_centered_weight=True)),
    ],
)
def test_a_module_drops_in_training_only_and_in_one_call(name, make):
    module, (x, residual) = pickle.loads(pickle.dumps(make())), torch.randn(2, *SHAPE)
    assert list(module.state_dict()) == ["weight", "bias"][: 1 + (name == "layer")]
    expected = normalized(name, x + residual, 1, 0)
    with counting() as counts:
        (y := module(x, residual)).sum().backward()
    assert not torch.allclose(y, expected)
    assert counts == ({f"{name}_norm": 1, f"{name}_norm_backward": 1}, {})
    assert_close(module.eval()(x, residual), expected)
    assert_close(rms_norm.RMSNorm(24, EPS)(x), normalized("rms", x, 1, 0))


def checkpointed(function):
    return lambda *arguments: checkpoint(function, *arguments, use_reentrant=False)


@each_dropout
@pytest.mark.parametrize("route", [by_the_formula, checkpointed, compiled])
def test_every_route_has_the_same_dropout_and_bias(route, p):
    def run(route):
        torch.manual_seed(1)
        return [route(lambda x, *both: function_of("rms")(x, None, *both, p, EPS))(*given)]

    given = [*tensors(1, *SHAPE), *tensors(2, 24)]
    assert_same(run(route), run(lambda function: function), given)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"dropout_p": -0.1}, "dropout_p is -0.1"),
        ({"rowscale": torch.ones(3)}, "rowscale has shape"),
        ({"x1": torch.ones(1, 8)}, "x1 has shape"),
        ({"residual": torch.ones(8)}, "residual has shape"),
        ({"weight1": torch.ones(7)}, "weight1 has shape"),
        ({"bias1": torch.ones(8)}, "weight1 is required"),
        ({"residual_out": torch.ones(8)}, "residual_out has shape"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(arguments, text):
    out = torch.zeros(2, 8)
    with pytest.raises((RuntimeError, ValueError), match=text):
        triton.layer_norm_fn(torch.randn(2, 8), torch.ones(8), None, out=out, **arguments)
    assert not out.any()


def test_bad_subsets_are_named():
    given, numbers = (torch.ones(SHAPE), None, torch.ones(24), None, 0.0, EPS), numbers_for([1] * 4)
    with pytest.raises(ValueError, match="must be given together"):
        function_of("rms", "_subset")(*given, x0_subset=numbers)
    with pytest.raises(ValueError, match="out_subset must hold row numbers from 1 to 19"):
        function_of("rms", "_subset")(*given, None, numbers, numbers, out_numrows=19)


# ---- install() ----


@pytest.fixture
def _uninstall(monkeypatch):
    if importlib.util.find_spec("flash_attn"):
        pytest.skip("needs a Python without flash-attn")
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]


@pytest.mark.usefixtures("_uninstall")
def test_the_norms_import_and_flash_attention_does_not():
    with pytest.raises(ImportError):
        importlib.import_module("flash_attn.ops.rms_norm")
    assert [flash_attn.install(), flash_attn.install()] == [True, True]
    for ours in (layer_norm, rms_norm, triton):
        exec(f"from {ours.__name__.removeprefix('normkit.torch.')} import *", names := {})
        assert all(names[name] is getattr(ours, name) for name in ours.__all__)
    exec("from flash_attn.ops import rms_norm", names)
    assert names["rms_norm"].RMSNorm is rms_norm.RMSNorm
    for statement in (
        "import flash_attn",
        "from flash_attn import flash_attn_func",
        "from flash_attn.ops.fused_dense import FusedDense",
        "from flash_attn.ops.triton.rotary import apply_rotary",
    ):
        with pytest.raises(ImportError):
            exec(statement)
    assert importlib.util.find_spec("flash_attn") is None


@pytest.mark.usefixtures("_uninstall")
@pytest.mark.parametrize("has_extension", [False, True])
def test_a_real_flash_attn_keeps_what_it_can_import(has_extension, tmp_path, monkeypatch):
    (ops := tmp_path / "flash_attn/ops").joinpath("triton").mkdir(parents=True)
    for path in ("../__init__", "rms_norm", "triton/layer_norm"):
        (ops / f"{path}.py").write_text("RMSNorm = 'real'")
    if has_extension:
        (tmp_path / "dropout_layer_norm.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert not flash_attn.install()
    names = "flash_attn", "flash_attn.ops.triton.layer_norm", "flash_attn.ops.rms_norm"
    found = [importlib.import_module(name).RMSNorm for name in names]
    assert found == ["real", "real", "real" if has_extension else rms_norm.RMSNorm]


@pytest.mark.usefixtures("_uninstall")
def test_transformers_and_diffusers_find_no_flash_attention():
    """Each looks for it anew here, as it would if it were imported after `install()`."""
    flash_attn.install()
    transformers = pytest.importorskip("transformers.utils.import_utils")
    diffusers = pytest.importorskip("diffusers.utils.import_utils")
    for library in (transformers, diffusers):
        assert not library._is_package_available("flash_attn")[0]
        assert library._is_package_available("torch")[0]
