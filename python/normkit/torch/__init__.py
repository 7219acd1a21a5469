"""normkit inside PyTorch 2.10 or later.

    import normkit.torch
    normkit.torch.enable()

From then on, unmodified models run their norms on CPU tensors through normkit's kernels.
`normkit.torch.functional` has the norms with their fusions.
"""

from . import functional
from ._override import call_counts, disable, enable, is_enabled
from ._sync_batch_norm import SyncBatchNorm

__all__ = ["SyncBatchNorm", "call_counts", "disable", "enable", "functional", "is_enabled"]
