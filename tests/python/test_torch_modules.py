"""normkit.torch's modules beside PyTorch's: arguments, state, results, layouts and errors."""

import collections
import contextlib
import copy
import inspect
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from formulas import assert_near
from torch import nn
from torch.testing import assert_close

import normkit.torch as ours
from normkit.torch import call_counts, fallback_counts, functional

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
TRACKED = {"affine": True, "track_running_stats": True}
UNTRACKED = {"InstanceNorm2d": {"track_running_stats": False}}
#: Class, arguments and the shape of an input.
CASES = [
    ("LayerNorm", {"normalized_shape": 5}, (3, 6, 4, 5)),
    ("LayerNorm", {"normalized_shape": (4, 5), "bias": False, "eps": 0.1}, (3, 4, 5)),
    ("LayerNorm", {"normalized_shape": 5, "elementwise_affine": False}, (5,)),
    ("RMSNorm", {"normalized_shape": 5}, (3, 6, 4, 5)),
    ("RMSNorm", {"normalized_shape": (4, 5), "eps": 0.1, "elementwise_affine": False}, (4, 5)),
    ("GroupNorm", {"num_groups": 2, "num_channels": 6}, (3, 6, 4, 5)),
    ("GroupNorm", {"num_groups": 1, "num_channels": 6, "affine": False}, (3, 6)),
    ("BatchNorm1d", {"num_features": 6, "momentum": None}, (7, 6)),
    ("BatchNorm2d", {"num_features": 6}, (3, 6, 4, 5)),
    ("BatchNorm3d", {"num_features": 6, "track_running_stats": False}, (2, 6, 2, 3, 4)),
    ("InstanceNorm1d", {"num_features": 6, **TRACKED}, (6, 9)),
    ("InstanceNorm2d", {"num_features": 6, **TRACKED}, (3, 6, 4, 5)),
    ("InstanceNorm3d", {"num_features": 6, "momentum": None}, (2, 6, 2, 3, 4)),
]
each_case = pytest.mark.parametrize(("name", "arguments", "shape"), CASES)
ONE_OF_EACH = [case for case in CASES if case[2] == (3, 6, 4, 5)]
each_norm = pytest.mark.parametrize(("name", "arguments", "shape"), ONE_OF_EACH)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def randomize(module):
    for parameter in module.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return module


def make_pair(name, arguments, device="cpu"):
    """Ours, and PyTorch's in the same state."""
    module = getattr(ours, name)(**arguments, device=device)
    peer = randomize(getattr(nn, name)(**arguments, device=device))
    module.load_state_dict(peer.state_dict())
    return module, peer


@contextlib.contextmanager
def counting():
    """Yields the calls that we served and those that we passed on, filled in at the end."""
    counts = collections.Counter(), collections.Counter()
    before = call_counts(), fallback_counts()
    yield counts
    for count, start, end in zip(counts, before, (call_counts(), fallback_counts()), strict=True):
        count.update(collections.Counter(end) - collections.Counter(start))


def key_of(name):
    return name.lower().partition("norm")[0] + "_norm"


def step(module, x, dy=None):
    x = x.detach().requires_grad_()
    y = module(x)
    dy = torch.arange(y.numel(), device=y.device).view(y.shape).cos() if dy is None else dy
    return [y, *torch.autograd.grad(y, [x, *module.parameters()], dy.to(y.dtype))]


@on_each_device
@each_case
@pytest.mark.parametrize("enabled", [False, True])
def test_results_and_state_are_pytorchs(name, arguments, shape, enabled, device):
    module, peer = make_pair(name, arguments, device)
    assert isinstance(module, type(peer))
    assert inspect.signature(type(module)) == inspect.signature(type(peer))
    assert repr(module) == repr(peer)
    for training in (True, True, False):
        x = torch.randn(shape, device=device) * 2 + 1
        switch = ours.enable(cuda=device == "cuda") if enabled else contextlib.nullcontext()
        with switch, counting() as (served, passed_on):
            results = step(module.train(training), x)
            with torch.inference_mode():
                assert torch.equal(copy.deepcopy(module)(x), results[0])
        assert served == {key_of(name): 2, f"{key_of(name)}_backward": 1}
        assert not passed_on
        assert_close(results, step(peer.train(training), x))
        assert_close(module.state_dict(), peer.state_dict())
    assert module.state_dict()._metadata == peer.state_dict()._metadata
    assert peer.load_state_dict(module.state_dict()) == ([], [])


@on_each_device
def test_dys_strides_momentum_and_threads_may_change_after_a_pass_is_prepared(device, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    module, peer = make_pair("BatchNorm2d", {"num_features": 64}, device)
    shape = (4, 64, 24, 24)  # large enough for threads and a workspace
    usual = {"view": lambda dy: dy, "momentum": 0.1, "threads": 2}
    changes = [
        {"view": lambda dy: dy.transpose(2, 3)},
        {"view": lambda dy: dy[:1].expand(shape)},
        {"momentum": 0.7},
        {"threads": 1},
        {"threads": 3},
    ]
    # The second call prepares, and the third is the first to run what it prepared.
    for change in [{}, {}, {}, *changes, {}]:
        now = usual | change
        torch.set_num_threads(now["threads"])
        module.momentum = peer.momentum = now["momentum"]
        x, dy = (
            torch.randn(shape, device=device) + 1,
            now["view"](torch.randn(shape, device=device)),
        )
        with counting() as (served, passed_on):
            results = step(module, x, dy)
        assert served == {"batch_norm": 1, "batch_norm_backward": 1}
        assert not passed_on
        assert_close(results, step(peer, x, dy), rtol=1e-4, atol=1e-3)
        assert_close(module.state_dict(), peer.state_dict())


@pytest.mark.parametrize("name", ["layer", "rms", "group", "instance", "batch"])
def test_functions_have_pytorchs_arguments_and_defaults(name):
    def positional(module):
        parameters = inspect.signature(getattr(module, f"{name}_norm")).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]

    assert positional(functional) == positional(F)


LAYOUTS = {
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.mT.contiguous().mT,
    "channels_innermost": lambda t: t.transpose(1, 3).contiguous().transpose(1, 3),
    "sliced": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "misaligned": lambda t: F.pad(t.flatten(), (1, 0))[1:].view(t.shape),
    "expanded": lambda t: t[:1].expand(t.shape),
}


@on_each_device
@each_norm
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(name, arguments, shape, layout, device):
    module, peer = make_pair(name, arguments, device)
    x, dy = (LAYOUTS[layout](torch.randn(shape, device=device)) for _ in range(2))
    results = step(module, x, dy)
    assert_close(results, step(peer, x.contiguous(), dy.contiguous()))
    keeps = layout == "channels_last" and name != "LayerNorm"
    assert results[0].stride() == (x if keeps else x.contiguous()).stride()
    with torch.no_grad():
        assert_close(module(x), results[0], check_stride=True)


@on_each_device
@pytest.mark.parametrize(("name", "arguments", "shape"), ONE_OF_EACH[2:])
def test_channels_last_input_is_not_copied(name, arguments, shape, device):
    module, _ = make_pair(name, arguments | UNTRACKED.get(name, {}), device)
    x, dy = (LAYOUTS["channels_last"](torch.randn(shape, device=device)) for _ in range(2))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y, dx, *_ = step(module, x, dy)
    assert "NormBackward" in (called := {event.name for event in profile.events()})
    assert not called & {"aten::copy_", "aten::clone"}
    assert y.stride() == dx.stride() == x.stride()


@on_each_device
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_layer_norm_2d(layout, device):
    module = randomize(ours.LayerNorm2d(6, device=device))
    peer = nn.LayerNorm(6, 1e-6, device=device)
    peer.load_state_dict(module.state_dict())
    x, dy = (torch.randn(3, 6, 4, 5, device=device).to(memory_format=layout) for _ in range(2))
    with counting() as (served, _):
        y, dx, *gradients = step(module, x, dy)
    assert served == {"layer_norm": 1, "layer_norm_backward": 1}
    assert y.is_contiguous(memory_format=layout)
    expected = step(peer, x.movedim(1, -1), dy.movedim(1, -1))
    assert_close([y.movedim(1, -1), dx.movedim(1, -1), *gradients], expected)


@on_each_device
@each_norm
@pytest.mark.parametrize("parameter_dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_mixed_types(name, arguments, shape, parameter_dtype, device):
    module, peer = (each.to(parameter_dtype) for each in make_pair(name, arguments, device))
    x, dy = torch.randn(2, *shape, device=device).bfloat16()
    results, exact = step(module, x, dy), step(peer.double(), x.double(), dy)
    assert results[0].dtype == torch.bfloat16
    for actual, expected in zip(results, exact, strict=True):
        assert_near(actual, expected.detach(), 2**-8)


@each_norm
def test_an_empty_batch(name, arguments, shape):
    module, _ = make_pair(name, arguments)
    y, _, *gradients = step(module, torch.empty(0, *shape[1:]))
    assert y.shape == (0, *shape[1:])
    assert not any(gradient.any() for gradient in gradients)
    assert not getattr(module, "running_mean", y).any()


ONES, IMAGE = torch.ones(6), torch.randn(2, 6, 3, 3)
MISTAKES = [
    lambda M, F: M.LayerNorm(5)(IMAGE),
    lambda M, F: M.LayerNorm([3, 3])(ONES),
    lambda M, F: M.LayerNorm(3)(IMAGE.long()),
    lambda M, F: M.RMSNorm(5)(IMAGE),
    lambda M, F: M.RMSNorm([6, 6])(ONES),
    lambda M, F: M.GroupNorm(4, 6),
    lambda M, F: M.GroupNorm(2, 4)(IMAGE),
    lambda M, F: M.GroupNorm(2, 6)(ONES),
    lambda M, F: M.GroupNorm(6, 6)(ONES[None]),
    lambda M, F: M.GroupNorm(2, 6)(IMAGE.long()),
    lambda M, F: M.BatchNorm1d(6)(IMAGE),
    lambda M, F: M.BatchNorm1d(6)(ONES[None]),
    lambda M, F: M.BatchNorm2d(5)(IMAGE),
    lambda M, F: M.BatchNorm2d(6, eps=-1).eval()(IMAGE),
    lambda M, F: M.BatchNorm2d(6, eps=0)(IMAGE),
    lambda M, F: M.BatchNorm3d(6)(IMAGE),
    lambda M, F: M.InstanceNorm1d(6)(IMAGE),
    lambda M, F: M.InstanceNorm2d(5, affine=True)(IMAGE),
    lambda M, F: M.InstanceNorm2d(6)(IMAGE[..., :1, :1]),
    lambda M, F: F.layer_norm(IMAGE, []),
    lambda M, F: F.layer_norm(IMAGE, 3),
    lambda M, F: F.layer_norm(IMAGE, [3], ONES),
    lambda M, F: F.layer_norm(IMAGE, [3], None, ONES[:3, None]),
    lambda M, F: F.layer_norm(IMAGE, [3, 3], torch.ones(9)),
    lambda M, F: F.layer_norm(IMAGE, [3], eps=None),
    lambda M, F: F.layer_norm(IMAGE, [3], [1.0, 1.0, 1.0]),
    lambda M, F: F.layer_norm(IMAGE.numpy(), [3]),
    lambda M, F: F.rms_norm(IMAGE, [3], ONES),
    lambda M, F: F.group_norm(IMAGE, 4),
    lambda M, F: F.batch_norm(IMAGE, None, None),
    lambda M, F: F.batch_norm(IMAGE, ONES.clone(), None, training=True),
    lambda M, F: F.batch_norm(IMAGE, ONES.clone().requires_grad_(), ONES),
    lambda M, F: F.instance_norm(IMAGE, use_input_stats=False),
    lambda M, F: F.instance_norm(IMAGE, weight=ONES[:5]),
]


@pytest.mark.parametrize("mistake", MISTAKES, ids=range(len(MISTAKES)))
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_mistakes_raise_what_pytorch_raises(mistake, mode):
    def outcome(*namespaces):
        try:
            return mode()(mistake)(*namespaces).shape
        except (RuntimeError, TypeError, ValueError) as error:
            return type(error)

    assert outcome(ours, functional) == outcome(nn, F)


class Subclass(torch.Tensor):
    pass


@each_norm
@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("tensor subclass", lambda x: x.as_subclass(Subclass)),
        ("layout", lambda x: torch._neg_view(-x)),
        ("device", lambda x: x.to("meta")),
    ],
)
def test_what_we_cannot_read_goes_to_pytorch(name, arguments, shape, reason, change):
    x = change(torch.randn(shape))
    module, peer = make_pair(name, arguments, x.device)
    with counting() as (served, passed_on):
        results = step(module, x)
    assert (served, passed_on) == ({}, {reason: 1})
    assert type(results[0]) is type(x)
    assert_close(results, step(peer, x), atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_go_to_pytorch(layout):
    module, peer = make_pair("LayerNorm", {"normalized_shape": 5})
    x = torch.nested.nested_tensor([torch.randn(2, 5), torch.randn(3, 5)], layout=layout)
    assert_close(module(x).unbind(), peer(x).unbind())


def test_modes_see_pytorchs_operations_unless_they_only_set_the_device():
    module, x = ours.LayerNorm(5), torch.randn(2, 5)
    with counting() as (served, passed_on):
        with torch.device("cpu"):
            module(x)
        for pre_dispatch in (False, True):
            trace = torch.fx.experimental.proxy_tensor.make_fx(module, pre_dispatch=pre_dispatch)
            assert_close(trace(x)(x.cos()), F.layer_norm(x.cos(), [5]))
    assert (served, passed_on) == ({"layer_norm": 1}, {"mode": 2})


@each_norm
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies(name, arguments, shape, duplicate):
    module, x = make_pair(name, arguments)[0], torch.randn(shape)
    twin = duplicate(module)
    assert type(twin) is type(module)
    assert torch.equal(twin(x), module(x))
    assert twin.weight is not module.weight


def test_a_pruned_or_parametrized_weight_is_used():
    from torch.nn.utils import parametrize, prune  # noqa: PLC0415

    x, pair = torch.randn(3, 5), make_pair("LayerNorm", {"normalized_shape": 5})
    for module in pair:
        prune.l1_unstructured(module, "weight", 2)
        parametrize.register_parametrization(module, "bias", nn.Tanh())
    assert_close(*(step(module, x) for module in pair))


class OnePlus(nn.LayerNorm):
    @property
    def weight(self):
        return 1 + super().__getattr__("weight")


def test_what_hides_a_parameter_is_used():
    x, shadowed = torch.randn(3, 5), nn.LayerNorm(5)
    vars(shadowed)["bias"] = torch.randn(5)
    for module in (OnePlus(5), shadowed):
        expected = module(x)
        with counting() as (served, _):
            assert_close(ours.convert(module)(x), expected)
        assert served == {"layer_norm": 1}


@on_each_device
@pytest.mark.parametrize("enabled", [False, True])
def test_instance_norm_may_train_between_inference_and_its_backward(enabled, device):
    def gradients(module):
        y = module.eval()(x)
        module.train()(9 * x)
        return torch.autograd.grad(y.sum(), [x, *module.parameters()])

    module, peer = make_pair("InstanceNorm1d", {"num_features": 6, **TRACKED}, device)
    x = torch.randn(3, 6, 5, device=device, requires_grad=True)
    expected = gradients(copy.deepcopy(peer))
    with ours.enable(cuda=device == "cuda") if enabled else contextlib.nullcontext():
        assert_close(gradients(peer if enabled else module), expected)


class Normalized(torch.utils.data.Dataset):
    def __init__(self):
        self.norm, self.x = ours.LayerNorm(512).requires_grad_(False), torch.randn(2, 256, 512)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        with counting() as (served, _):
            y = self.norm(self.x[index])
        return y, served["layer_norm"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can fork safely after threads")
def test_forked_workers_reach_the_kernels_after_the_parent_has_used_threads():
    data = Normalized()
    expected = data.norm(data.x)
    loader = torch.utils.data.DataLoader(
        data, None, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    outputs, calls = zip(*loader, strict=True)
    assert torch.equal(torch.stack(outputs), expected)
    assert calls == (1, 1)


@pytest.mark.parametrize(("name", "keyword"), [("layer_norm", "shape"), ("rms_norm", "bias")])
def test_an_unknown_keyword_is_blamed_on_the_public_function(name, keyword):
    with pytest.raises(TypeError, match=rf"^{name}\(\) got an unexpected .* '{keyword}'"):
        getattr(functional, name)(torch.ones(2, 4), [4], **{keyword: None})
