"""normkit inside PyTorch 2.10 or later.

    import normkit.torch
    normkit.torch.enable()

From then on, unmodified models run their norms on CPU tensors through normkit's kernels.
`convert(model)` does that for one model, hand-written norms included.
`normkit.torch.functional` has the norms' fusions.
"""

from . import _version  # noqa: F401, I001
from . import _migrations, functional  # noqa: F401
from ._compile import set_compile_policy
from ._convert import convert, revert
from ._fallbacks import call_counts, fallback_counts
from ._modules import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    LayerNorm2d,
    RMSNorm,
)
from ._override import disable, enable, is_enabled, use_cuda_kernels
from ._padding import ignore_padding
from ._report import report
from ._sync_batch_norm import SyncBatchNorm

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "LayerNorm2d",
    "RMSNorm",
    "SyncBatchNorm",
    "call_counts",
    "convert",
    "disable",
    "enable",
    "fallback_counts",
    "functional",
    "ignore_padding",
    "is_enabled",
    "report",
    "revert",
    "set_compile_policy",
    "use_cuda_kernels",
]
