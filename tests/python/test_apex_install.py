"""apex.install(), and the programs that import apex."""

import importlib
import importlib.metadata
import importlib.util
import runpy
import sys

import pytest
import torch
from torch.testing import assert_close

from normkit.torch import apex, call_counts

NAMES = ("apex", "fused_layer_norm_cuda", "fast_layer_norm")
pytestmark = pytest.mark.skipif(
    any(map(importlib.util.find_spec, NAMES)), reason="needs a Python without apex"
)


@pytest.fixture(autouse=True)
def _uninstall(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in list(sys.modules):
        if name.partition(".")[0] in NAMES:
            del sys.modules[name]


def test_nothing_is_served_until_asked():
    assert not any(map(importlib.util.find_spec, NAMES))
    assert not set(NAMES) & importlib.metadata.packages_distributions().keys()


def test_apex_s_import_names():
    assert apex.install()
    finders = list(sys.meta_path)
    served = importlib.import_module("apex")
    assert apex.install()
    assert sys.meta_path == finders
    for name in ("FusedLayerNorm", "FusedRMSNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm"):
        assert getattr(served.normalization, name) is getattr(apex, name)

    program = """
from apex.contrib.group_norm import GroupNorm
from apex.contrib.group_norm.group_norm import (
    cuda_group_norm_nhwc_one_pass, cuda_group_norm_nhwc_two_pass, cuda_group_norm_v2_nhwc
)
from apex.contrib.layer_norm import FastLayerNorm
from apex.contrib.layer_norm.layer_norm import FastLayerNormFN
from apex.normalization.fused_layer_norm import *
import fast_layer_norm, fused_layer_norm_cuda
"""
    exec(program, names := {})
    for name in {*apex.__all__} - {*NAMES, "install"}:
        assert names[name] is getattr(apex, name)
    assert names["fused_layer_norm_cuda"].forward is apex.fused_layer_norm_cuda.forward
    assert names["fast_layer_norm"].ln_bwd is apex.fast_layer_norm.ln_bwd


def test_a_program_that_probes_for_apex_and_imports_amp_starts():
    apex.install()
    for _ in ("before the first import", "after it"):
        assert importlib.util.find_spec("apex") is not None
        exec("from apex import amp; import apex.amp", names := {})
    with pytest.raises(AttributeError, match="only apex's norms"):
        names["amp"].initialize()
    for missing in ("from apex.optimizers import FusedAdam", "from apex.amp import scale_loss"):
        with pytest.raises(ImportError):
            exec(missing)


@pytest.mark.parametrize("first", ["path", "import", "install"])
def test_a_real_apex_is_never_shadowed(first, tmp_path, monkeypatch):
    (tmp_path / "apex").mkdir()
    (tmp_path / "apex/__init__.py").write_text("real = True")
    (tmp_path / "fast_layer_norm.py").write_text("real = True")
    if first == "install":
        assert apex.install()
    monkeypatch.syspath_prepend(tmp_path)
    if first == "import":
        importlib.import_module("apex")
    assert not apex.install()
    assert importlib.import_module("apex").real
    assert importlib.import_module("fast_layer_norm").real
    assert importlib.util.find_spec("apex.amp") is None
    # An apex that was built without its extension gets ours.
    assert (
        importlib.import_module("fused_layer_norm_cuda").forward
        is apex.fused_layer_norm_cuda.forward
    )


def test_timm_s_fast_norm(monkeypatch):
    layers = pytest.importorskip("timm.layers")
    apex.install()
    # timm looks for apex as it is imported, which another test may have done.
    afresh = runpy.run_path(layers.fast_norm.__file__)
    for name in ("fast_layer_norm", "fast_rms_norm", "fast_rms_norm2d"):
        monkeypatch.setattr(layers.norm, name, afresh[name])

    def results(fast):
        monkeypatch.setattr(layers.fast_norm, "_USE_FAST_NORM", fast)
        torch.manual_seed(0)
        kinds = layers.LayerNorm, layers.LayerNorm2d, layers.RmsNorm, layers.RmsNorm2d
        norms = [kind(8, affine=affine) for kind in kinds for affine in (True, False)]
        x = torch.randn(2, 8, 3, 8, requires_grad=True)
        parameters = [torch.nn.init.normal_(p) for norm in norms for p in norm.parameters()]
        y = torch.stack([norm(x) for norm in norms])
        return y, *torch.autograd.grad(y, [x, *parameters], torch.randn_like(y))

    expected, before = results(False), call_counts()
    assert_close(results(True), expected, rtol=1e-5, atol=1e-5)
    for name in ("layer_norm", "layer_norm_backward", "rms_norm", "rms_norm_backward"):
        assert call_counts()[name] == before[name] + 4
