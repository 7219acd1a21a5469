"""100,000 calls through each binding, failing ones included, leave nothing behind."""

import ctypes
import gc
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import normkit
import normkit.torch
from normkit.torch import apex, functional

CALLS = 100_000
WIDE = 16384  # so that scratch memory comes from malloc

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="asks glibc about its heap")


def heap_bytes():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = type(
        "Info", (ctypes.Structure,), {"_fields_": [("at", ctypes.c_size_t * 10)]}
    )
    counters = mallinfo().at
    return counters[4] + counters[7]  # mapped, and in use


def usage(watched):
    gc.collect()
    tensors = [item for item in watched if torch.is_tensor(item)]
    return {
        "references": sum(sys.getrefcount(item) for item in watched),
        "tensor references": sum(tensor._use_count() for tensor in tensors),
        "singleton references": sum(map(sys.getrefcount, (None, False, True))),
        "objects": sys.getallocatedblocks(),
        "bytes": heap_bytes(),
    }


def assert_no_leak(watched, good, bad):
    """`good` maps each step to the number of calls that it makes. Each of `bad` makes one."""

    def run(rounds):
        for _ in range(rounds):
            for step in good:
                step()
            for step in bad:
                try:
                    step()
                except (ValueError, TypeError, RuntimeError):
                    continue
                pytest.fail("a bad call was accepted")

    rounds = -(-CALLS // (sum(good.values()) + len(bad)))
    run(100)  # fills the caches
    before = usage(watched)
    run(rounds)
    growth = {name: now - before[name] for name, now in usage(watched).items()}
    # A leak in any one step would be at least a reference, an object or 32 bytes in each round.
    assert growth["references"] == growth["tensor references"] == 0
    assert max(growth["singleton references"], growth["objects"], growth["bytes"] / 32) < rounds / 4


def test_numpy():
    x, weight, running = np.ones((2, 4, 8), np.float32), np.ones(8), np.ones(4)
    wide, integers = np.ones(WIDE, np.float32), x.astype(int)
    good = [
        lambda: normkit.layer_norm(x, weight, residual=x, return_sum=True, return_stats=True),
        lambda: normkit.layer_norm_backward(x, x, weight),
        lambda: normkit.rms_norm(wide, out=wide),
        lambda: normkit.group_norm(x, 2, activation="silu"),
        lambda: normkit.instance_norm_backward(x, x),
        lambda: normkit.batch_norm(x, running_var=running),
    ]
    bad = [
        lambda: normkit.layer_norm(x, running),
        lambda: normkit.rms_norm(x, out=x[::-1]),
        lambda: normkit.group_norm_backward(x, integers, 2),
    ]
    assert_no_leak([x, weight, running, wide, normkit._runtime.pool], dict.fromkeys(good, 1), bad)


def check_layers(layers, more, bad):
    """Runs each layer forward and backward. `more` and `bad` are functions of the input."""
    x, dy = torch.randn(2, 4, 8, requires_grad=True), torch.randn(2, 4, 8)
    plain = x.detach()
    parameters = [parameter for layer in layers for parameter in layer.parameters()]

    def train():
        y = x
        for layer in layers:
            y = layer(y)
        torch.autograd.grad(y, [x, *parameters], dy)

    before = sum(normkit.torch.call_counts().values())
    good = {train: 2 * len(layers)} | {lambda step=step: step(plain): 1 for step in more}
    assert_no_leak([x, dy, plain, *parameters], good, [lambda step=step: step(x) for step in bad])
    assert sum(normkit.torch.call_counts().values()) - before > 0.8 * CALLS


def five_norms(module):
    norms = [module.LayerNorm(8), module.RMSNorm(8), module.GroupNorm(2, 4)]
    return [*norms, module.InstanceNorm1d(4, affine=True), module.BatchNorm1d(4)]


def test_modules_and_functions():
    short = torch.ones(3)
    more = [
        lambda x: functional.layer_norm(x, [8]),
        lambda x: functional.rms_norm(x, [8], residual=x, return_sum=True),
        lambda x: functional.group_norm(x, 2, activation="relu"),
    ]
    bad = [
        lambda x: functional.layer_norm(x.detach(), [7]),
        lambda x: functional.group_norm(x, 2, short),
    ]
    check_layers(five_norms(normkit.torch), more, bad)


def test_enable():
    short = torch.ones(3)
    normkit.torch.enable()
    try:
        more = [lambda x: F.layer_norm(x, [8]), lambda x: F.layer_norm(x.mT[(None,) * 7], [4])]
        check_layers(five_norms(torch.nn), more, [lambda x: F.layer_norm(x, [8], short)])
    finally:
        normkit.torch.disable()


def test_apex():
    weight, short = torch.ones(8), torch.ones(3)
    layers = [
        apex.FusedLayerNorm(8),
        apex.FusedRMSNorm(8, memory_efficient=True),
        apex.FastLayerNorm(8),
    ]
    extension = apex.fused_layer_norm_cuda

    def both_passes(x):
        _, mean, rstd = extension.forward_affine(x, [8], weight, weight, 1e-5)
        extension.backward_affine(x, mean, rstd, x, [8], weight, weight, 1e-5)

    check_layers(
        layers, [both_passes], [lambda x: extension.backward(x, short, short, x, [8], 1e-5)]
    )
