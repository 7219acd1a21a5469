"""enable(cuda=True). All but the first two tests need a GPU."""

import pytest
import torch
from formulas import NORMS, assert_near, exact_results
from test_torch import FUNCTIONS, LAYOUTS, TOLERANCES, inputs, results
from torch import nn
from torch.testing import assert_close

import normkit.torch
from normkit.torch import _override, call_counts, disable, enable, is_enabled, use_cuda_kernels

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _start_afresh():
    torch.manual_seed(0)
    yield
    disable()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_an_error():
    with pytest.raises(RuntimeError, match=r"could not find a GPU|built without CUDA"):
        enable(cuda=True)
    assert not is_enabled()


@pytest.mark.skipif(not torch.version.cuda, reason="needs a PyTorch with CUDA")
def test_cuda_kernels_are_replaced_only_when_asked():
    def replaced():
        tables = (
            torch._C._dispatch_dump(f"aten::{name}") for name in _override.IN_C | _override.ON_CUDA
        )
        return ["\nCUDA: registered at normkit" in table for table in tables]

    use_cuda_kernels(False)
    enable()
    assert not any(replaced())
    _override.take_over("CUDA")
    assert all(replaced())
    disable()
    assert not any(replaced())


def on_gpu(norm, *arguments):
    return [tensor.detach().cuda().requires_grad_() for tensor in inputs(norm, *arguments)]


@needs_gpu
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 6, 4, 5), (4, 32, 30, 40)])
def test_matches_the_formula(norm, dtype, layout, shape):
    x, weight, bias = on_gpu(norm, shape, dtype)
    x = LAYOUTS[layout](x)
    dy, before = torch.randn_like(x), call_counts()
    with enable(cuda=True):
        ours = results(norm, x, weight, bias, dy)
    name = "batch_norm" if norm == "instance" else f"{norm}_norm"
    assert all(call_counts()[key] == before[key] + 1 for key in (name, f"{name}_backward"))
    axes = [3 if norm in ("layer", "rms") else 1]
    exact = exact_results(norm, x, weight, bias * (norm != "rms"), dy, axes=axes, groups=2)
    for actual, expected in zip(ours, exact, strict=False):
        assert (actual.dtype, actual.device) == (dtype, x.device)
        assert_near(actual, expected, TOLERANCES[dtype])


@needs_gpu
@pytest.mark.parametrize("module", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_running_statistics_and_eval(module):
    ours, theirs = (module(4, affine=True, track_running_stats=True).cuda() for _ in range(2))
    for training in (True, True, False):
        x = torch.randn(3, 4, 5, 5).cuda() * 2 + 1
        with enable(cuda=True):
            y = ours.train(training)(x)
        assert_close(y, theirs.train(training)(x))
        assert_close(ours.state_dict(), theirs.state_dict())


@needs_gpu
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_graph_outlives_a_switch(norm, dtype, ours_first, layout):
    x, weight, bias = on_gpu(norm, (3, 8, 4, 5), dtype)
    x = x.contiguous(memory_format=layout) if norm != "rms" else x
    dy = torch.randn_like(x)
    expected = results(norm, x, weight, bias, dy)[1]
    switches = [lambda: enable(cuda=True), disable]
    switches[not ours_first]()
    before = sum(call_counts().values())
    y = FUNCTIONS[norm](x, weight, bias)
    switches[ours_first]()
    assert_near(torch.autograd.grad(y, x, dy)[0], expected.double(), TOLERANCES[dtype])
    assert sum(call_counts().values()) == before + 1


@needs_gpu
@pytest.mark.parametrize("norm", ["batch", "instance"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_graph_of_mixed_types_outlives_disable(norm, dtype):
    x, weight, bias = on_gpu(norm, (3, 8, 4, 5))
    x = x.to(dtype, memory_format=torch.channels_last)
    dy = torch.randn_like(x)
    expected = results(norm, x, weight, bias, dy)[1]
    with enable(cuda=True):
        y = FUNCTIONS[norm](x, weight, bias)
    assert_near(torch.autograd.grad(y, x, dy)[0], expected.double(), TOLERANCES[x.dtype])


@needs_gpu
@pytest.mark.parametrize("norm", NORMS)
def test_a_cuda_graph_captures_the_call(norm):
    """So the kernels are on the current stream, and the workspace is from PyTorch's allocator."""
    x, weight, bias = (tensor.detach() for tensor in on_gpu(norm, (4, 32, 30, 40)))
    graph = torch.cuda.CUDAGraph()
    with enable(cuda=True):
        new_x = torch.randn_like(x)
        expected = FUNCTIONS[norm](new_x, weight, bias)
        with torch.cuda.graph(graph):
            y = FUNCTIONS[norm](x, weight, bias)
    x.copy_(new_x)
    graph.replay()
    assert torch.equal(y, expected)


@needs_gpu
@pytest.mark.parametrize(("x_device", "weight_device"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_mixed_devices_are_refused(x_device, weight_device):
    x, weight = torch.ones(2, 4, device=x_device), torch.ones(4, device=weight_device)
    with enable(cuda=True), pytest.raises(RuntimeError, match="device"):
        torch.native_layer_norm(x, [4], weight, None, 1e-5)


@needs_gpu
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("library", [torch.nn.functional, normkit.torch.functional])
def test_a_lack_of_memory_is_pytorchs_own_error(norm, library):
    """Tools such as accelerate catch it, and try again with a smaller batch."""
    x = torch.ones(1, 1, 1, 1, device="cuda").expand(1 << 12, 1 << 10, 1 << 10, 1 << 6)
    arguments = {"group": [2], "instance": [], "batch": [None, None, None, None, True]}
    with enable(cuda=True), pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        getattr(library, f"{norm}_norm")(x, *arguments.get(norm, [x.shape[-1:]]))


@needs_gpu
def test_calls_of_one_shape_keep_their_own_plans():
    """They differ only in what is left out of the place of a plan, and outnumber its neighbours."""
    x, weight, bias = (tensor.detach() for tensor in on_gpu("layer", (3, 6, 4, 8)))
    calls = [(w, b, eps) for w in (weight, None) for b in (bias, None) for eps in (0.1, 1, 10)]
    expected = [torch.layer_norm(x, [8], *call) for call in calls]
    with enable(cuda=True):
        for _ in range(2):
            assert_close([torch.layer_norm(x.clone(), [8], *call) for call in calls], expected)
