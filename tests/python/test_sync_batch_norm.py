"""SyncBatchNorm in real processes, which talk through gloo on the loopback interface."""

import copy
import datetime
import multiprocessing
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from formulas import assert_near
from loopback import use_loopback
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from normkit.torch import SyncBatchNorm, call_counts, convert, ignore_padding, use_cuda_kernels

RANKS = 3
#: Each rank's samples, at each step.
BATCHES = [(5, 0, 2), (1, 3, 4), (0, 0, 0), (0, 1, 0)]
SETTINGS = {
    "float32": {},
    "channels-last, cumulative": {"momentum": None},
    "float64, without parameters": {"affine": False, "dtype": torch.float64},
}
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


class Offset(nn.Module):
    """Gives the norm an input that needs a gradient."""

    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(4, 3, 3))

    def forward(self, x):
        return x + self.offset


def make_model(name):
    torch.manual_seed(0)
    model = nn.Sequential(Offset(), nn.BatchNorm2d(4, **SETTINGS[name]))
    for parameter in model[1].parameters():
        nn.init.normal_(parameter)
    return model


def make_batch(name, step):
    """Far from zero, and with another mean in each sample."""
    torch.manual_seed(step)
    shape = sum(BATCHES[step]), 4, 3, 3
    x = torch.randn(shape) + 1000 + torch.arange(shape[0]).view(-1, 1, 1, 1)
    layout = torch.channels_last if "channels-last" in name else torch.contiguous_format
    dtype = SETTINGS[name].get("dtype", torch.float32)
    return x.to(dtype, memory_format=layout), torch.randn(shape).to(dtype)


def run_step(model, x, dy):
    model.zero_grad()
    y = model(x.requires_grad_())
    y.backward(torch._neg_view(-dy))  # as autograd passes the gradient of a conjugate
    state = [parameter.grad for parameter in model.parameters()], list(model.buffers())
    return copy.deepcopy((y.detach(), x.grad, *state))


def train(rank, name, device):
    model = SyncBatchNorm.convert_sync_batchnorm(make_model(name)).to(device)
    model = DistributedDataParallel(model, broadcast_buffers=False)
    steps = []
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
    ):
        for step, sizes in enumerate(BATCHES):
            own = [tensor.split(sizes)[rank].to(device) for tensor in make_batch(name, step)]
            steps.append(run_step(model, *own))
    return steps, gather.call_count, reduce.call_count


class Subclass(torch.Tensor):
    pass


def penalize(norm, x, dy):
    """A gradient penalty. Returns the gradients of x and of the weight, and the buffers."""
    (dx,) = torch.autograd.grad(norm(x.requires_grad_()).sin(), x, dy, create_graph=True)
    results = *torch.autograd.grad(dx.square().sum(), [x, norm.weight]), *norm.buffers()
    return [result.as_subclass(torch.Tensor) for result in results]


def penalize_own_part(rank):
    """Through our kernels, and then through the formula that serves what they cannot read."""
    norm = convert(nn.SyncBatchNorm.convert_sync_batchnorm(make_model("float32")[1])).double()
    x, dy = (tensor.double().split(BATCHES[0])[rank] for tensor in make_batch("float32", 0))
    return [
        penalize(copy.deepcopy(norm), each, dy) for each in (x.clone(), x.as_subclass(Subclass))
    ]


#: The valid rows of each rank's two samples. One rank has none.
LENGTHS = [(3, 1), (0, 0), (0, 2)]
PADDINGS = "lengths", "mask", "block"


def make_padded():
    torch.manual_seed(0)
    mask = (torch.arange(3) < torch.tensor(LENGTHS).view(-1, 1))[:, None, :, None]
    x, dy = (torch.randn(2, 6, 4, 3, 3, dtype=torch.float64) + 5).where(mask, torch.nan)
    return x, dy, mask


def pad_own_part(rank, padding, by_formula):
    """Returns the results of a step, and how many calls reached the kernels."""
    x, dy, mask = (tensor.split(2)[rank] for tensor in make_padded())
    x, before = x.as_subclass(Subclass) if by_formula else x, sum(call_counts().values())
    if padding == "block":
        norm = convert(nn.SyncBatchNorm.convert_sync_batchnorm(make_model("float32")[1]))
        with ignore_padding(mask[:, 0, :, 0], length_dim=2):
            y = norm.double()(x.requires_grad_())
    else:
        norm = SyncBatchNorm.convert_sync_batchnorm(make_model("float32")[1])
        given = {"mask": mask} if padding == "mask" else {"lengths": LENGTHS[rank], "length_dim": 2}
        y = norm.double()(x.requires_grad_(), **given)
    results = y, *torch.autograd.grad(y, [x, *norm.parameters()], dy), *norm.buffers()
    plain = [result.detach().as_subclass(torch.Tensor) for result in results]
    return plain, sum(call_counts().values()) - before


def outlive_a_rank(rank):
    norm = SyncBatchNorm(4)
    model = DistributedDataParallel(norm, broadcast_buffers=False)
    for _ in range(2):  # the second rebuilds DDP's buckets, with a collective of its own
        model(torch.randn(3, 4)).sum().backward()
    before = copy.deepcopy(norm.state_dict())
    dist.barrier()
    if rank == 1:
        os._exit(0)
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
        try:
            model(torch.randn(3, 4))
        except RuntimeError:
            return gather.call_count, before, norm.state_dict()
    return None


def work(rank, folder):
    torch.set_num_threads(1)
    use_cuda_kernels(torch.cuda.is_available())
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, RANKS, rank)
    trained = {(name, device): train(rank, name, device) for name in SETTINGS for device in DEVICES}
    torch.save(trained, folder / f"trained{rank}")
    torch.save(penalize_own_part(rank), folder / f"penalized{rank}")
    padded = {(each, way): pad_own_part(rank, each, way) for each in PADDINGS for way in (0, 1)}
    torch.save(padded, folder / f"padded{rank}")
    torch.save(outlive_a_rank(rank), folder / f"outlived{rank}")
    os._exit(0)  # a broken group cannot be closed


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    use_loopback()
    folder = tmp_path_factory.mktemp("ranks")
    spawn = multiprocessing.get_context("spawn")
    ranks = [spawn.Process(target=work, args=(rank, folder), daemon=True) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(400)
    assert [process.exitcode for process in ranks] == [0] * RANKS
    return folder


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SETTINGS)
def test_three_ranks_act_as_one_process(folder, name, device):
    ranks = [torch.load(folder / f"trained{r}", "cpu")[name, device] for r in range(RANKS)]
    assert all(counts == [len(BATCHES)] * 2 for _, *counts in ranks)
    model, tolerance = make_model(name).double(), 1e-11 if "float64" in name else 2e-6
    for step, sizes in enumerate(BATCHES):
        y, dx, gradients, buffers = run_step(model, *(t.double() for t in make_batch(name, step)))
        results = [steps[step] for steps, *_ in ranks]
        assert [len(result[0]) for result in results] == list(sizes)
        if sum(sizes) > 0:
            assert_near(torch.cat([result[0] for result in results]), y, tolerance)
            assert_near(torch.cat([result[1] for result in results]), dx, tolerance)
        for actual, exact in zip(results[0][2], gradients, strict=True):
            assert_near(actual * RANKS, exact, 2e-6)  # DDP averages
        for actual, exact in zip(results[0][3], buffers, strict=True):
            assert_near(actual, exact, tolerance)
        for result in results[1:]:
            assert_close(result[2:], results[0][2:], rtol=0, atol=0)


@pytest.mark.parametrize("way", [0, 1], ids=["kernels", "formula"])
def test_a_gradient_penalty_spans_the_ranks(folder, way):
    ranks = [torch.load(folder / f"penalized{rank}")[way] for rank in range(RANKS)]
    dx, dweight, *buffers = zip(*ranks, strict=True)
    batch = (tensor.double() for tensor in make_batch("float32", 0))
    expected = penalize(make_model("float32")[1].double(), *batch)
    assert_close([torch.cat(dx), sum(dweight), *(each[0] for each in buffers)], expected)


@pytest.mark.parametrize("way", [0, 1], ids=["kernels", "formula"])
@pytest.mark.parametrize("padding", PADDINGS)
def test_padding_is_left_out_on_every_rank(folder, padding, way):
    ranks = [torch.load(folder / f"padded{rank}")[padding, way] for rank in range(RANKS)]
    assert [calls > 0 for _, calls in ranks] == [way == 0] * RANKS
    y, dx, dweight, dbias, *buffers = zip(*(results for results, _ in ranks), strict=True)
    x, dy, mask = make_padded()
    valid = mask[:, 0, :, 0]

    def packed(tensor):
        return tensor.transpose(1, 2)[valid].unsqueeze(2)

    *expected, gradients, running = run_step(
        make_model("float32")[1].double(), *map(packed, (x, dy))
    )
    assert_close([packed(torch.cat(y)), packed(torch.cat(dx))], expected)
    assert not any(torch.cat(each).masked_select(~mask).any() for each in (y, dx))
    assert_close([sum(dweight), sum(dbias)], gradients)
    assert_close(buffers, [[each] * RANKS for each in running])


@pytest.mark.parametrize("rank", [0, 2])
def test_a_dead_rank_is_an_error_that_changes_nothing(folder, rank):
    collectives, before, after = torch.load(folder / f"outlived{rank}")
    assert collectives == 1
    assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"track_running_stats": False}])
def test_alone_it_is_batch_norm(options):
    torch.manual_seed(0)
    ours, theirs = SyncBatchNorm(4, **options), nn.BatchNorm1d(4, **options)
    ours.load_state_dict(theirs.state_dict())
    for training in (True, True, False):
        x, dy = torch.randn(2, 5, 4, 3)
        results = [run_step(norm.train(training), x.clone(), dy) for norm in (ours, theirs)]
        assert_close(*results)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("eps", -1e-5, ValueError),
        ("running_var", torch.ones(3), RuntimeError),
        ("running_var", torch.ones(4, device="meta"), RuntimeError),
    ],
)
def test_a_bad_argument_is_refused_before_any_collective(name, value, error):
    setattr(norm := SyncBatchNorm(4), name, value)
    with mock.patch("normkit.torch._sync_batch_norm.dist") as processes:
        processes.get_world_size.return_value = 2
        with pytest.raises(error, match=f"^{name} "):
            norm(torch.randn(3, 4))
    assert not processes.all_gather.called
    assert not processes.all_reduce.called


def test_conversion_keeps_the_tensors_and_the_mode():
    model = make_model("float32").eval()
    before = model.state_dict(keep_vars=True)
    model = SyncBatchNorm.convert_sync_batchnorm(model)
    assert isinstance(model[1], SyncBatchNorm)
    assert not model[1].training
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)


def test_conversion_keeps_the_qconfig_and_the_hooks():
    norm = nn.BatchNorm1d(4)
    norm.qconfig = "marker"
    norm.register_forward_hook(lambda module, args, y: y.relu())
    converted = SyncBatchNorm.convert_sync_batchnorm(norm)
    assert (type(converted), converted.qconfig) == (SyncBatchNorm, "marker")
    assert converted(torch.randn(5, 4)).min() == 0


def test_conversion_refuses_a_norm_that_does_more():
    from timm.layers import BatchNormAct2d  # noqa: PLC0415 (each rank imports this file)

    model = nn.Sequential(nn.BatchNorm2d(4), BatchNormAct2d(4))
    with pytest.raises(TypeError, match="1 cannot become a SyncBatchNorm: this BatchNormAct2d"):
        SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[0]) is nn.BatchNorm2d
