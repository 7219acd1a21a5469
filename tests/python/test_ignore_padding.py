"""Padding through the modules' keywords, and through `ignore_padding`."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from test_fusions import on_each_device
from test_padding import by_the_formula
from test_torch_modules import counting
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import normkit.torch
from normkit.torch import apex, convert, functional, ignore_padding

LONGEST, LENGTHS, OTHERS = 61, [61, 33, 18], [24, 61, 47]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def mask_for(lengths, longest=LONGEST):
    return torch.arange(longest) < torch.tensor(lengths)[:, None]


def batch(lengths=LENGTHS):
    return (torch.randn(3, 4, LONGEST, dtype=torch.float64) + 1) * mask_for(lengths)[:, None]


def one_by_one(model, x, lengths=LENGTHS):
    """Each sample alone, and then padded with zeros."""
    results = [model(x[i : i + 1, :, :length]) for i, length in enumerate(lengths)]
    longest = max(y.shape[2] for y in results)
    return torch.cat([F.pad(y, (0, longest - y.shape[2])) for y in results])


def with_gradients(model, y):
    model.zero_grad()
    y.sin().sum().backward()
    return y, [parameter.grad for parameter in model.parameters()]


# ---- Keywords ----


@pytest.mark.parametrize("by", ["mask", "lengths"])
@pytest.mark.parametrize(
    "make",
    [
        lambda of: of.GroupNorm(2, 4),
        lambda of: of.InstanceNorm2d(4, affine=True, track_running_stats=True),
        lambda of: of.BatchNorm2d(4, momentum=None),
        lambda of: getattr(of, "BatchNorm2d" if of is nn else "SyncBatchNorm")(4),
    ],
)
def test_a_module_takes_padding(make, by):
    ours, theirs, x = make(normkit.torch), make(nn), torch.randn(3, 4, 9, 2)
    padded = F.pad(x, (0, 0, 0, 5), value=torch.nan)
    mask = (torch.arange(14) < 9)[:, None]
    y = ours(padded, **({"mask": mask} if by == "mask" else {"lengths": [9] * 3, "length_dim": 2}))
    assert_close(y, F.pad(theirs(x), (0, 0, 0, 5)))
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_a_module_takes_a_mask_over_features(name):
    x, ours = torch.randn(5, 6), getattr(normkit.torch, name)(9)
    y = ours(F.pad(x, (0, 3), value=torch.nan), mask=torch.arange(9) < 6)
    assert_close(y, F.pad(getattr(nn, name)(6)(x), (0, 3)))
    with pytest.raises(TypeError, match="unexpected keyword argument 'lengths'"):
        ours(y, lengths=[6] * 5)


def test_a_module_refuses_bad_padding_and_counts_no_batch():
    norm = normkit.torch.BatchNorm1d(4).double()
    with pytest.raises(ValueError, match=r"lengths\[1\] is 62"):
        norm(batch(), lengths=[1, 62, 1])
    with pytest.raises(TypeError, match="unexpected keyword argument 'activation'"):
        norm(batch(), activation="relu")
    assert norm.num_batches_tracked == 0
    with pytest.raises(ValueError, match="must be a batch"):
        normkit.torch.InstanceNorm2d(3)(batch(), lengths=LENGTHS)


def test_fx_keeps_a_module_s_padding():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = normkit.torch.GroupNorm(2, 4).double()

        def forward(self, x, lengths):
            return self.norm(x, lengths=lengths)

    model, x = Model(), batch()
    assert_close(torch.fx.symbolic_trace(model)(x, LENGTHS), one_by_one(model.norm, x))


# ---- The block ----


class Subclassed(nn.GroupNorm):
    def forward(self, x):
        return F.silu(super().forward(x))


def make_model(of=nn):
    """A convolution without padding, as wav2vec2's first, and then two with."""
    return nn.Sequential(
        nn.Sequential(nn.Conv1d(4, 4, 6, 3), of.GroupNorm(4, 4)),
        nn.Sequential(nn.Conv1d(4, 4, 3, 2, 1), of.InstanceNorm1d(4, affine=True), nn.GELU()),
        nn.Sequential(nn.Conv1d(4, 4, 3, padding="same"), Subclassed(2, 4)),
        nn.Sequential(nn.Conv1d(4, 4, 1), of.BatchNorm1d(4).eval()),
    ).double()


def compiled(model):
    torch.compiler.reset()
    fast = torch.compile(model, backend="eager")
    fast(batch())  # so that there is a graph without padding, which must not be used
    return fast


@on_each_device
@pytest.mark.parametrize("kind", ["PyTorch's", "converted", "ours"])
@pytest.mark.parametrize(
    "padding", [{"lengths": LENGTHS, "padded_length": LONGEST}, {"mask": mask_for(LENGTHS).long()}]
)
def test_each_sample_gets_what_it_gets_alone(kind, padding, device):
    model = make_model(normkit.torch if kind == "ours" else nn).to(device)
    model, x = convert(model) if kind == "converted" else model, batch().to(device)
    expected = with_gradients(model, one_by_one(model, x))
    with counting() as (calls, _), ignore_padding(**padding):
        assert_close(with_gradients(model, model(x)), expected)
    assert sum(calls.values()) == 8
    assert not torch.allclose(model(x), expected[0])


@pytest.mark.parametrize("route", [by_the_formula, compiled])
def test_no_route_loses_the_padding(route):
    norms = nn.GroupNorm(2, 4), convert(nn.InstanceNorm1d(4)), normkit.torch.GroupNorm(1, 4)
    model = nn.Sequential(nn.Conv1d(4, 4, 6, 3), *norms).double()
    run = route(model)
    for lengths in (LENGTHS, OTHERS):
        with ignore_padding(mask_for(lengths)):
            y = run(x := batch(lengths))
        assert_close(y, one_by_one(model, x, lengths))
    assert_close(run(x), model(x))


LAYERS = [
    nn.Conv1d(4, 4, 10, 5),
    nn.Conv1d(4, 4, 3, 2, 4, dilation=2),
    nn.Conv1d(4, 4, 4, padding="valid"),
    nn.ConvTranspose1d(4, 4, 5, 3, 2, output_padding=1, dilation=2),
    nn.MaxPool1d(3, 2, 1, ceil_mode=True),
    nn.MaxPool1d(2, 4, dilation=2, ceil_mode=True),
    nn.AvgPool1d(4),
    nn.AvgPool1d(2, padding=1, ceil_mode=True),
    nn.Upsample(scale_factor=1.7),
    nn.ConstantPad1d((5, -2), 0.0),
    nn.Sequential(nn.ConstantPad1d((3, 0), 0.0), nn.Conv1d(4, 4, 4, 2)),
]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
def test_every_length_is_followed_exactly(layer):
    lengths, x = list(range(10, 38)), torch.randn(28, 4, 37)
    with ignore_padding(lengths=lengths, padded_length=37):
        y = F.group_norm(layer(x), 1)
    assert y.any(1).sum(1).tolist() == [layer(x[:1, :, :length]).shape[2] for length in lengths]


@pytest.mark.parametrize("layer", LAYERS[:3] + LAYERS[4:8], ids=lambda layer: type(layer).__name__)
def test_so_is_padding_in_front_of_whole_strides(layer):
    x, norm = torch.randn(2, 4, 100), partial(F.group_norm, num_groups=1)
    with ignore_padding(torch.arange(100) >= torch.tensor([[0], [40]])):
        y = norm(layer(x))
    alone = layer(x[1:, :, 40:]).shape[2]
    assert y[1].any(0).tolist() == [False] * (y.shape[2] - alone) + [True] * alone


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("way", [lambda model: model, convert, compiled])
def test_a_padded_length_may_come_again_with_other_lengths(way, reentrant):
    """33 of 61 frames become 34 of 61, and the second forward starts from 33 again."""
    up = nn.Sequential(nn.Conv1d(4, 4, 3, 3), nn.ConvTranspose1d(4, 4, 3, 3), nn.ZeroPad1d((1, 0)))
    norms = nn.Sequential(nn.GroupNorm(2, 4), nn.Tanh(), nn.Conv1d(4, 4, 1), nn.GroupNorm(1, 4))
    model, x = nn.Sequential(nn.GroupNorm(1, 4), up, norms).double(), batch()
    expected = with_gradients(model, one_by_one(model, x))
    first, second = way(model[:2]), way(model[2])
    with ignore_padding(mask_for(LENGTHS)):
        for _ in range(2):
            y = first(x)
            y = second(y) if reentrant is None else checkpoint(second, y, use_reentrant=reentrant)
            assert_close(with_gradients(model, y), expected)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_standardized_weight_is_not_padded(layout, strict):
    from timm.layers import StdConv2d  # noqa: PLC0415

    conv, x = StdConv2d(5, 4, 2, padding=0).to(memory_format=layout), torch.randn(1, 5, 4, 20)
    with ignore_padding(lengths=[10], padded_length=20, strict=strict):
        y = F.group_norm(conv(x), 1)
    assert_close(y[..., :9], F.group_norm(conv(x[..., :10]), 1))


def test_time_may_be_another_dimension_and_batch_norm_tracks_the_valid_frames():
    conv, norm, peer = nn.Conv2d(1, 4, (5, 3), (3, 2)), nn.BatchNorm2d(4), nn.BatchNorm2d(4)
    x = torch.randn(3, 1, LONGEST, 8)
    with ignore_padding(mask_for(LENGTHS), length_dim=2):
        norm(conv(x))
    peer(torch.cat([conv(x[i : i + 1, :, :length]) for i, length in enumerate(LENGTHS)], 2))
    assert_close(norm.state_dict(), peer.state_dict())


def test_padding_may_lie_in_front():
    x, norm = batch(), partial(F.group_norm, num_groups=2)
    with ignore_padding(mask_for(LENGTHS, 60).flip(1)):
        y = norm(x[..., :60].flip(2)), norm(F.avg_pool1d(x[..., :60].flip(2), 3))
    assert_close(y[0].flip(2), one_by_one(norm, x[..., :60]))
    assert_close(y[1].flip(2), one_by_one(lambda x: norm(F.avg_pool1d(x, 3)), x[..., :60]))


def test_other_norms_are_left_alone_and_keep_the_kernels():
    x, valid = batch(), mask_for(OTHERS)[:, None]

    def run():
        return [
            F.batch_norm(x.mean(2), None, None, training=True),
            F.group_norm(x.mean(2, keepdim=True), 2),
            functional.layer_norm(x, [LONGEST]),
            functional.group_norm(x, 2, mask=valid),
        ]

    expected = run()
    with pytest.warns(UserWarning, match="met no GroupNorm"), counting() as counts:  # noqa: SIM117
        with ignore_padding(mask_for(LENGTHS)):
            assert_close(run(), expected, rtol=0, atol=0)
    assert counts == ({"layer_norm": 1, "group_norm": 1}, {})


@pytest.mark.parametrize("route", [lambda f: f, by_the_formula])
@pytest.mark.parametrize("way", [lambda norm: norm, convert])
def test_the_output_has_pytorch_s_strides(way, route):
    image = torch.randn(3, 4, 2, LONGEST).to(memory_format=torch.channels_last)
    rows = torch.randn(3, LONGEST, 4).mT
    for norm, x in (
        (nn.InstanceNorm2d(4), image),
        (nn.GroupNorm(2, 4), image),
        (nn.GroupNorm(2, 4), rows),
    ):
        expected = norm(x).stride()
        with ignore_padding(mask_for(LENGTHS)):
            assert route(way(norm))(x).stride() == expected


def test_what_cannot_be_placed_is_refused_unless_asked():
    x, norm = batch(), nn.BatchNorm1d(4).double()
    with ignore_padding(mask_for(LENGTHS)):
        with pytest.raises(RuntimeError, match=r"\(2, 4, 61\) is padded: it needs 3 samples"):
            norm(x[:2])
        with pytest.raises(RuntimeError, match=r"needs one of the lengths \[61\] in dimension -1"):
            norm(x[..., ::2])
        with pytest.raises(RuntimeError, match="to the operator group_norm"):
            torch.ops.aten.group_norm.default(x, 2)
    assert not norm.running_mean.any()
    expected = norm(x[:2]), functional.group_norm(x[..., ::2], 2, lengths=[31, 17, 10])
    with ignore_padding(mask_for(LENGTHS), strict=False):
        assert_close((norm(x[:2]), F.group_norm(x[..., ::2], 2)), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"lengths": [1, 2]}, ValueError, "lengths and padded_length"),
        ({"lengths": [1, 5], "padded_length": 4}, ValueError, r"lengths\[1\] is 5"),
        ({"lengths": [0.5], "padded_length": 4}, TypeError, "lengths has dtype"),
        ({"lengths": [1], "mask": mask_for([1])}, ValueError, "mask and lengths"),
        ({"mask": torch.zeros(2, 3)}, TypeError, "mask has dtype"),
        ({"mask": mask_for([1])[None]}, ValueError, "mask has shape"),
        ({"length_dim": 1}, ValueError, "length_dim is 1"),
    ],
)
def test_bad_arguments_are_named(arguments, error, text):
    with pytest.raises(error, match=text), ignore_padding(**arguments):
        pass


@pytest.mark.parametrize("norm", [nn.GroupNorm(2, 4), apex.GroupNorm(2, 4)])
def test_blocks_nest_and_end_with_an_exception(norm):
    x, by_lengths = batch().float(), lambda lengths: functional.group_norm(x, 2, lengths=lengths)
    outer, inner, plain = by_lengths(LENGTHS), by_lengths(OTHERS), norm(x)
    with ignore_padding(mask_for(LENGTHS)):
        with ignore_padding(None):
            assert_close(norm(x), plain)
        with ignore_padding(mask_for(OTHERS)):
            assert_close(norm(x), inner)
        with pytest.raises(ZeroDivisionError), ignore_padding(mask_for(OTHERS)):
            _ = 1 / 0
        assert_close(norm(x), outer)
    assert_close(norm(x), plain)


# ---- Checkpoints ----


def checkpointed(model, x, outer, inner=None):
    if inner is not None:
        blocks = [partial(checkpoint, block, use_reentrant=inner) for block in model]
        model = lambda x: blocks[3](blocks[2](blocks[1](blocks[0](x))))  # noqa: E731
    return checkpoint(model, x.detach().requires_grad_(), use_reentrant=outer)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("way", [lambda model: model, convert])
@pytest.mark.parametrize("inner", [None, False, True])
@pytest.mark.parametrize("outer", [False, True])
def test_one_backward_recomputes_each_forward_with_its_own_padding(outer, inner, way):
    model, x, other = way(make_model()), batch(), batch(OTHERS)
    alone = one_by_one(model, x) * one_by_one(model, other, OTHERS) + model(x)
    with ignore_padding(mask := mask_for(LENGTHS)):
        y = checkpointed(model, x, outer, inner)
    with ignore_padding(mask.copy_(mask_for(OTHERS))):
        y = y * checkpointed(model, other, outer, inner)
    y = y + checkpointed(model, x, outer, inner)
    assert_close(with_gradients(model, y), with_gradients(model, alone))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_may_lie_within_a_checkpoint_or_around_its_backward(reentrant):
    def partly(x):
        with ignore_padding(mask_for(LENGTHS)):
            y = model(x)
        return y * model(x)

    model, x = convert(make_model()), batch()
    expected = with_gradients(model, one_by_one(model, x) * model(x))
    y = checkpointed(partly, x, reentrant)
    with ignore_padding(mask_for(OTHERS)):
        model(x)
        model.zero_grad()
        # With no tensor among its arguments, backward leaves the block on PyTorch's stack.
        edge = torch.autograd.graph.get_gradient_edge(y)
        torch.autograd.backward([edge], [y.detach().cos()])
    assert_close((y, [parameter.grad for parameter in model.parameters()]), expected)


def test_a_failed_recomputation_leaves_no_block_open():
    runs, x = iter([1, 0]), batch()
    with ignore_padding(mask_for(LENGTHS)):
        y = checkpointed(lambda x: F.group_norm(x, 2) * (1 / next(runs)), x, True)
    with pytest.raises(ZeroDivisionError):
        y.sum().backward()
    assert F.group_norm(x, 2).all()
    with ignore_padding(mask_for(LENGTHS)):
        del y
        gc.collect()  # which must not close another block in its place
        assert not F.group_norm(x, 2).all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_thread_has_its_own_padding(reentrant):
    def forward(model, lengths):
        with ignore_padding(lengths and mask_for(lengths)):
            together.wait(20)
            y = checkpointed(model, x, reentrant)
            together.wait(20)
        return y

    x, together, model = batch(), threading.Barrier(3), make_model()
    paddings = [LENGTHS, OTHERS, None]
    expected = []
    for lengths in paddings:
        with ignore_padding(lengths and mask_for(lengths)):
            expected.append(copy.deepcopy(with_gradients(model, model(x).clone())[1]))
    with ThreadPoolExecutor(3) as threads:
        outputs = list(threads.map(forward, [model] * 3, paddings))
    assert_close([with_gradients(model, y)[1] for y in outputs], expected)


def test_a_hand_written_norm_takes_the_same_way_in_both_forwards():
    class Written(nn.Module):
        def forward(self, x):
            return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()

    norm, x = convert(Written()), batch().requires_grad_()
    with counting() as counts, ignore_padding(mask_for(LENGTHS)):
        y = checkpoint(norm, F.group_norm(x, 2), use_reentrant=False)
    assert counts == ({"group_norm": 1}, {"padding": 1})
    expected = norm(functional.group_norm(x, 2, lengths=LENGTHS))
    assert_close(*(torch.autograd.grad(each.sin().sum(), x) for each in (y, expected)))
