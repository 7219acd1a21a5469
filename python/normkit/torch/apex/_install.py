"""Serves this package under apex's import names."""

from .. import apex
from .._stand_in import Contents, Importer, is_stand_in
from . import fast_layer_norm, fused_layer_norm_cuda

MODULES = ["FusedLayerNorm", "FusedRMSNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm"]
FAST = ["FastLayerNorm", "FastLayerNormFN"]


def contents() -> Contents:
    group = [name for name in apex.__all__ if "group" in name.lower()]
    elsewhere = {*FAST, *group, "fast_layer_norm", "fused_layer_norm_cuda", "install"}
    fused = [name for name in apex.__all__ if name not in elsewhere]
    return {
        "apex": (apex, []),
        # Programs that find apex tend to import this at once, even if they never use it.
        "apex.amp": (apex, []),
        "apex.normalization": (apex, MODULES),
        "apex.normalization.fused_layer_norm": (apex, fused),
        "apex.contrib": (apex, []),
        "apex.contrib.group_norm": (apex, ["GroupNorm"]),
        "apex.contrib.group_norm.group_norm": (apex, group),
        "apex.contrib.layer_norm": (apex, ["FastLayerNorm"]),
        "apex.contrib.layer_norm.layer_norm": (apex, FAST),
        "fused_layer_norm_cuda": (fused_layer_norm_cuda, fused_layer_norm_cuda.__all__),
        "fast_layer_norm": (fast_layer_norm, fast_layer_norm.__all__),
    }


def install() -> bool:
    """Lets `import apex.normalization` find these norms. Returns False if a real apex comes first.

    It also serves `apex.contrib.layer_norm`, `apex.contrib.group_norm`, `fused_layer_norm_cuda` and
    `fast_layer_norm`. Whatever is really installed under those names is still what Python imports.
    """
    Importer("apex", contents()).install()
    return is_stand_in("apex")
