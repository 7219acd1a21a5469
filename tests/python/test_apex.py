"""normkit.torch.apex against apex's signatures and types, and against the formulas in float64."""

import copy
import inspect
import pickle
import weakref

import pytest
import torch
from formulas import assert_near, exact_results
from test_fusions import needs_gpu, on_each_device
from test_torch import TOLERANCES
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from normkit.torch import apex, call_counts
from normkit.torch.apex import fast_layer_norm
from normkit.torch.apex import fused_layer_norm_cuda as extension

SHAPE, EPS = (4, 6), 1e-3
#: By norm and form: the function, the autograd Function, and the extension's forward and backward.
FORMS = {
    ("layer", "plain"): "fused_layer_norm FusedLayerNormFunction forward backward",
    (
        "layer",
        "affine",
    ): "fused_layer_norm_affine FusedLayerNormAffineFunction forward_affine backward_affine",
    (
        "layer",
        "mixed",
    ): "mixed_dtype_fused_layer_norm_affine FusedLayerNormAffineMixedDtypesFunction"
    " forward_affine_mixed_dtypes backward_affine",
    ("rms", "plain"): "fused_rms_norm FusedRMSNormFunction rms_forward rms_backward",
    (
        "rms",
        "affine",
    ): "fused_rms_norm_affine FusedRMSNormAffineFunction rms_forward_affine rms_backward_affine",
    ("rms", "mixed"): "mixed_dtype_fused_rms_norm_affine FusedRMSNormAffineMixedDtypesFunction"
    " rms_forward_affine_mixed_dtypes rms_backward_affine",
}
MODULES = [
    apex.FusedLayerNorm,
    apex.FusedRMSNorm,
    apex.MixedFusedLayerNorm,
    apex.MixedFusedRMSNorm,
    apex.FastLayerNorm,
]
each_form = pytest.mark.parametrize(("norm", "form"), FORMS)
each_module = pytest.mark.parametrize("module", MODULES)
either_memory = pytest.mark.parametrize("efficient", [False, True])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


class Case:
    """The mixed forms get an input of a wider type than `dtype`."""

    def __init__(self, norm, form, dtype=torch.float32, device="cpu", rows=(3, 5), shape=SHAPE):
        self.norm, self.form, self.dtype, self.shape = norm, form, dtype, shape
        self.function, self.Function, self.forward, self.backward = (
            getattr(extension if i > 1 else apex, name)
            for i, name in enumerate(FORMS[norm, form].split())
        )
        wider = torch.float32 if dtype.itemsize == 2 else torch.float64
        x = (torch.randn(*rows, *shape) + 2).to(device, wider if form == "mixed" else dtype)
        self.x = x.mT.contiguous().mT.requires_grad_()
        self.dy = torch.randn(x.shape).to(device, dtype)
        count = 0 if form == "plain" else 2 if norm == "layer" else 1
        drawn = [torch.rand(shape) + 0.5, torch.randn(shape) / 2][:count]
        self.parameters = [each.to(device, dtype).requires_grad_() for each in drawn]
        self.inputs = [self.x, *self.parameters]

    def through(self, way, efficient):
        """Returns y, by any of the ways that autograd follows."""
        arguments = *self.inputs, self.shape, EPS, efficient
        if way == "function":
            return self.function(*arguments)
        if way == "Function":
            return self.Function.apply(*arguments)
        if way == "fwd":
            return getattr(apex, f"{self.function.__name__}_fwd")(*arguments)[0]
        name = "Fused" + {"layer": "LayerNorm", "rms": "RMSNorm"}[self.norm]
        if self.form == "mixed":
            module = getattr(apex, f"Mixed{name}")(self.shape, EPS, memory_efficient=efficient)
        else:
            module = getattr(apex, name)(self.shape, EPS, self.form == "affine", efficient)
        named = dict(zip(["weight", "bias"], self.parameters, strict=False))
        return torch.func.functional_call(module, named, self.x, strict=True)

    def results(self, y):
        return [y, *torch.autograd.grad(y, self.inputs, self.dy)]

    def exact(self):
        neutral = [self.x.new_ones(self.shape), self.x.new_zeros(self.shape)]
        weight, bias = [*self.parameters, *neutral[len(self.parameters) :]]
        axes = list(range(self.x.dim() - len(self.shape), self.x.dim()))
        exact = exact_results(self.norm, self.x, weight, bias, self.dy, axes=axes, eps=EPS)
        return exact[: 1 + len(self.inputs)]

    def check(self, results, dx_dtype=None):
        dtypes = [self.dtype, dx_dtype or self.x.dtype, *[self.dtype] * len(self.parameters)]
        for actual, expected, dtype in zip(results, self.exact(), dtypes, strict=True):
            assert (actual.dtype, actual.device) == (dtype, self.x.device)
            assert_near(actual, expected, TOLERANCES[self.dtype])
        assert results[0].is_contiguous()


def ways(form):
    return ["module", "function", "Function"] + ["fwd"] * (form != "mixed")


def calls_since(before):
    return {
        name: count - before[name] for name, count in call_counts().items() if count != before[name]
    }


@on_each_device
@each_form
@either_memory
def test_modules_functions_and_autograd_functions(device, norm, form, efficient):
    for dtype in TOLERANCES:
        case = Case(norm, form, dtype, device)
        for way in ways(form):
            before = call_counts()
            case.check(case.results(case.through(way, efficient)))
            assert calls_since(before) == {f"{norm}_norm": 1, f"{norm}_norm_backward": 1}


@on_each_device
@each_form
@either_memory
def test_the_extension(device, norm, form, efficient):
    for dtype in TOLERANCES:
        case = Case(norm, form, dtype, device)
        outputs = case.forward(case.x, SHAPE, *case.parameters, EPS)
        assert type(outputs) is list
        assert not any(each.requires_grad for each in outputs)
        y, *statistics = outputs
        rows = case.x.detach().double().reshape(15, 24)
        mean = rows.mean(1) * (norm == "layer")
        exact = [mean, ((rows - mean[:, None]).square().mean(1) + EPS).rsqrt()][norm == "rms" :]
        for actual, expected in zip(statistics, exact, strict=True):
            assert actual.dtype == torch.promote_types(case.x.dtype, torch.float32)
            assert_near(actual, expected, TOLERANCES[actual.dtype])

        if efficient and norm == "layer":
            statistics[0] = None
        kept = y if efficient else case.x
        flag = [True] if efficient else []  # older callers give none
        gradients = case.backward(case.dy, *statistics, kept, SHAPE, *case.parameters, EPS, *flag)
        assert type(gradients) is (torch.Tensor if form == "plain" else list)
        case.check([y, *([gradients] if form == "plain" else gradients)], kept.dtype)
        if form != "mixed":
            named = {"grad_output": case.dy, "input_or_output": kept, "normalized_shape": SHAPE}
            named |= zip(["invvar", "mean"], reversed(statistics), strict=False)
            named |= zip(["weight", "bias"], case.parameters, strict=False)
            bwd = getattr(apex, f"{case.function.__name__}_bwd")
            again = bwd(**named, eps=EPS, memory_efficient=efficient)
            assert type(again) is (torch.Tensor if form == "plain" else tuple)
            torch.testing.assert_close(again, gradients, rtol=0, atol=0)


@on_each_device
@either_memory
@pytest.mark.parametrize("hidden", [2, 100, 768, 70001])
def test_fast_layer_norm_at_any_hidden_size(device, efficient, hidden):
    case = Case("layer", "mixed", torch.float16, device, rows=(2,), shape=(hidden,))
    module = apex.FastLayerNorm(hidden, EPS, efficient)
    named = dict(zip(["weight", "bias"], case.parameters, strict=True))
    case.check(case.results(torch.func.functional_call(module, named, case.x, strict=True)))
    case.check(case.results(apex.FastLayerNormFN.apply(*case.inputs, EPS, efficient)))

    y, mu, rsigma = fast_layer_norm.ln_fwd(*case.inputs, EPS)
    if efficient:
        gradients = fast_layer_norm.ln_bwd(case.dy, y, None, rsigma, *case.parameters, True)
    else:
        gradients = fast_layer_norm.ln_bwd(case.dy, case.x, mu, rsigma, case.parameters[0])
    case.check([y, *gradients[:3]], y.dtype if efficient else None)
    assert_close([parts.sum(0).half() for parts in gradients[3:]], gradients[1:3])


def test_signatures_and_defaults():
    def signature(function):
        bare = [
            p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()
        ]
        return str(inspect.Signature(bare))[1:-1]

    last = "memory_efficient=False"
    for norm, form in FORMS:
        case = Case(norm, form)
        first = ", ".join(["input", "weight", "bias"][: len(case.inputs)])
        assert signature(case.function) == f"{first}, normalized_shape, eps=1e-06, {last}"
        assert signature(case.Function.forward) == f"ctx, {first}, normalized_shape, eps, {last}"
    for module in MODULES[:2]:
        assert signature(module) == f"normalized_shape, eps=1e-05, elementwise_affine=True, {last}"
    for module in MODULES[2:4]:
        assert signature(module) == f"normalized_shape, eps=1e-05, *, {last}, **kwargs"
    assert signature(apex.FastLayerNorm) == f"hidden_size, eps=1e-05, {last}"
    assert signature(apex.FastLayerNormFN.forward) == f"ctx, x, gamma, beta, epsilon, {last}"
    assert signature(apex.manual_rms_norm) == "input, normalized_shape, weight, eps"
    assert len(extension.__all__) == 10
    assert apex.supports_custom_op()


@each_module
def test_module_state(module):
    ours = module(6, 0.5)
    theirs = (torch.nn.RMSNorm if "RMS" in module.__name__ else torch.nn.LayerNorm)(6, 0.5)
    assert not isinstance(ours, type(theirs))
    assert_close(ours.state_dict(), theirs.state_dict())
    if module is apex.FastLayerNorm:
        assert (ours.epsilon, ours.memory_efficient) == (0.5, False)
    else:
        assert type(ours.normalized_shape) is torch.Size
        assert (ours.eps, ours.elementwise_affine, ours.memory_efficient) == (0.5, True, False)
        assert repr(ours).endswith("(torch.Size([6]), eps=0.5, elementwise_affine=True)")

    ours.load_state_dict({name: torch.randn(6) for name in theirs.state_dict()})
    x = torch.randn(2, 6)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(twin(x), ours(x))
    ours.reset_parameters()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_modules_without_parameters():
    layer, rms = (module(6, elementwise_affine=False) for module in MODULES[:2])
    assert layer.weight is layer.bias is rms.weight is None
    assert not hasattr(rms, "bias")
    for mixed, base in zip(MODULES[2:4], MODULES[:2], strict=True):
        with pytest.warns(UserWarning, match="elementwise_affine"):
            assert isinstance(mixed(6, elementwise_affine=True, sequence_parallel=False), base)
        with pytest.warns(UserWarning, match="weight"), pytest.raises(RuntimeError, match="weight"):
            mixed(6, elementwise_affine=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_normalized_value_is_rounded_before_the_weight(dtype):
    case = Case("rms", "affine", dtype)
    expected = apex.fused_rms_norm(case.x, SHAPE, EPS) * case.parameters[0]
    for way in ways("affine"):
        assert torch.equal(case.through(way, False), expected)
    assert torch.equal(apex.manual_rms_norm(case.x, SHAPE, *case.parameters, EPS), expected)


def test_manual_rms_norm_has_the_types_of_t5():
    f16, f32, f64 = torch.float16, torch.float32, torch.float64
    for x, weight, y in [(f16, None, f32), (f16, f32, f32), (f32, f16, f16), (f64, f32, f64)]:
        ones = None if weight is None else torch.ones(2, dtype=weight)
        actual = apex.manual_rms_norm(torch.tensor([1, 7], dtype=x), [2], ones, 0)
        assert_close(actual, torch.tensor([0.2, 1.4], dtype=y))


@each_module
@pytest.mark.parametrize("device", ["fake", pytest.param("real", marks=needs_gpu)])
def test_cuda_autocast_narrows(module, device, request):
    request.addfinalizer(lambda: torch.set_autocast_enabled("cuda", False))
    torch.set_autocast_enabled("cuda", True)
    assert module(6)(torch.ones(2, 6)).dtype == torch.float32  # on a CPU
    with (
        FakeTensorMode() if device == "fake" else torch.device("cuda"),
        torch.device("cuda"),
        torch.no_grad(),
    ):
        assert module(6)(torch.ones(2, 6)).dtype == torch.float16
        wide = {name: p.double() for name, p in module(6).named_parameters()}
        y = torch.func.functional_call(module(6), wide, torch.ones(2, 6).double())
        assert y.dtype == torch.float64


@on_each_device
@each_form
@either_memory
def test_memory_efficient_keeps_the_output_and_frees_the_input(device, norm, form, efficient):
    for way in ways(form):
        case, saved = Case(norm, form, device=device), []
        case.x = case.inputs[0] = case.x.contiguous() + 1
        memory = weakref.ref(case.x.untyped_storage())
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, s=saved: s.append(t) or t, lambda t: t
        ):
            y = case.through(way, efficient)
        large = [each.data_ptr() for each in saved if each.numel() >= y.numel()]
        assert large == [y.data_ptr() if efficient else case.x.data_ptr()]
        del case
        assert (memory() is None) == efficient


@on_each_device
@pytest.mark.parametrize("norm", ["layer", "rms"])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_memory_efficient_at_a_zero_weight(device, norm, dtype):
    case = Case(norm, "affine", dtype, device, shape=(24,))
    case.parameters[0].data[0] = 0
    for way in ways("affine"):
        case.check(case.results(case.through(way, True)))
    y, *statistics = case.forward(case.x, case.shape, *case.parameters, EPS)
    with pytest.raises(RuntimeError, match="a weight is zero"):
        case.backward(case.dy, *statistics, y, case.shape, *case.parameters, EPS, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("deviation", "weight", "bias"), [(1e-4, 1, 1), (1e-6, 1, 0.1), (1e-6, 1e-4, 0)]
)
def test_memory_efficient_at_a_variance_far_below_eps(dtype, deviation, weight, bias):
    x, dy = (torch.randn(16, 64) * deviation).to(dtype), torch.randn(16, 64).to(dtype)
    parameters = [
        torch.full([64], each, dtype=dtype, requires_grad=True) for each in (weight, bias)
    ]

    def gradients(efficient):
        norm = apex.fused_layer_norm_affine
        y = checkpoint(norm, x, *parameters, [64], 1e-5, efficient, use_reentrant=False)
        return torch.autograd.grad(y, parameters, dy)

    assert_close(gradients(True), gradients(False), atol=0, rtol=0)


def test_backward_from_the_output_takes_a_weight_that_costs_few_digits():
    (x, dy), weight, bias = torch.randn(2, 4, 8), torch.full([8], 0.05), torch.full([8], 0.25)
    y, *statistics = extension.forward_affine(x, [8], weight, bias, EPS)
    from_y, from_x = (
        extension.backward_affine(dy, *statistics, kept, [8], weight, bias, EPS, kept is y)
        for kept in (y, x)
    )
    assert_close(from_y, from_x)


@each_form
def test_every_way_gives_the_same_bits(norm, form):
    case = Case(norm, form, torch.bfloat16)
    expected = case.results(case.through("module", False))
    for way in ways(form):
        assert_close(case.results(case.through(way, False)), expected, atol=0, rtol=0)


@pytest.mark.parametrize("norm", ["layer", "rms"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_what_memory_efficient_costs(norm, dtype):
    """With -s, it prints the table of docs/apex.md."""
    for efficient, ratio in [(False, 100), (True, 0.5), (True, 4), (True, 100)]:
        case = Case(norm, "affine", dtype, rows=(64,), shape=(768,))
        case.x.data -= 2
        if norm == "layer":
            case.parameters[1].data = case.parameters[0].data * ratio
        pairs = list(
            zip(case.results(case.through("module", efficient)), case.exact(), strict=True)
        )
        dx, dweight = (((ours - exact).norm() / exact.norm()).item() for ours, exact in pairs[1:3])
        print(
            f"\n{norm} {dtype} {efficient=} bias/weight={ratio}: {dx=:.0e} {dweight=:.0e}", end=""
        )
        assert max(dx, dweight) < 3 * torch.finfo(dtype).eps


@each_form
@either_memory
def test_double_backward(norm, form, efficient):
    case = Case(norm, form, torch.float64, rows=(2,), shape=(3,))
    for call in (case.function, case.Function.apply):
        arguments = *case.inputs, (3,), EPS, efficient
        assert torch.autograd.gradgradcheck(call, arguments, fast_mode=True)


@each_form
@either_memory
def test_tensor_subclasses_and_the_meta_device(norm, form, efficient):
    class Subclass(torch.Tensor):
        pass

    case = Case(norm, form)
    case.inputs[0] = case.x.as_subclass(Subclass)
    case.check(case.results(case.through("Function", efficient)))
    y, *statistics = case.forward(case.inputs[0], SHAPE, *case.parameters, EPS)
    kept, unused_eps = y if efficient else case.inputs[0], 0
    found = case.backward(
        case.dy, *statistics, kept, SHAPE, *case.parameters, unused_eps, efficient
    )
    case.check([y, *([found] if form == "plain" else found)], kept.dtype)
    case = Case(norm, form, device="meta")
    for way in ways(form):
        shapes = [each.shape for each in case.results(case.through(way, efficient))]
        assert shapes == [case.x.shape, *(each.shape for each in case.inputs)]


@either_memory
def test_compiles_whole(efficient):
    case = Case("layer", "affine")
    module = apex.FusedRMSNorm(SHAPE, memory_efficient=efficient)

    def model(x, weight, bias):
        x = case.function(module(x), weight, bias, SHAPE, EPS, efficient)
        return case.Function.apply(x * weight, weight, bias, SHAPE, EPS, efficient)

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for actual, eager in zip(
        *(case.results(f(*case.inputs)) for f in (compiled, model)), strict=True
    ):
        assert_near(actual, eager.detach().double(), 1e-5)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.parametrize("module", MODULES[:4])
def test_torchscript(module):
    module, x = module(6), torch.randn(2, 6)
    for converted in (torch.jit.script(module), torch.jit.trace(module, x + 1)):
        assert_close(converted(x), module(x))


@each_module
def test_channels_last_input_gives_contiguous_output(module):
    x = torch.randn(2, 3, 4, 6)
    y = module(6)(x.contiguous(memory_format=torch.channels_last))
    assert_close(y, module(6)(x), check_stride=True)


@each_form
def test_empty_and_unbatched_input(norm, form):
    case = Case(norm, form, rows=())
    empty = Case(norm, form, rows=(0,))
    for way in ways(form):
        case.check(case.results(case.through(way, False)))
        y, dx, *others = empty.results(empty.through(way, True))
        assert y.shape == dx.shape == empty.x.shape
        assert not any(each.any() for each in others)


def test_errors_name_the_argument():
    x, weight = torch.ones(2, 6), torch.ones(6)
    y, mean, invvar = extension.forward(x, [6], EPS)
    for name, call in [
        ("normalized_shape", lambda: extension.forward(x, [5], EPS)),
        ("normalized_shape", lambda: extension.rms_forward(x, [], EPS)),
        ("normalized_shape", lambda: apex.FusedLayerNorm(5)(x)),
        ("weight", lambda: extension.forward_affine_mixed_dtypes(x, [6], weight[1:], weight, EPS)),
        ("dy", lambda: extension.backward(y[:1], mean, invvar, x, [6], EPS)),
        ("rstd", lambda: extension.rms_backward(y, invvar[:1], x, [6], EPS)),
        ("mean", lambda: extension.backward(y, None, invvar, x, [6], EPS)),
        ("beta", lambda: fast_layer_norm.ln_bwd(y, y, None, invvar, weight, None, True)),
    ]:
        with pytest.raises(RuntimeError, match=name):
            call()


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("act", [None, "", "silu", "Swish"])
def test_group_norm(act, affine):
    ours, theirs = (
        apex.GroupNorm(2, 6, 1e-2, affine, act=act),
        torch.nn.GroupNorm(2, 6, 1e-2, affine),
    )
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 6, 3, 5).to(torch.bfloat16, memory_format=torch.channels_last)
    y, expected = ours(x), theirs(x.float())
    expected = torch.nn.functional.silu(expected) if act else expected
    torch.testing.assert_close(y, expected.bfloat16(), check_stride=True)
    function = apex.cuda_group_norm_nhwc_two_pass
    assert torch.equal(function(x, G=2, weight=ours.weight, bias=ours.bias, eps=1e-2, act=act), y)


def test_group_norm_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match="act is 'relu'"):
        apex.GroupNorm(2, 6, act="relu")
    with pytest.raises(ValueError, match="num_groups is 4"):
        apex.GroupNorm(4, 6)
