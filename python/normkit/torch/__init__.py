"""normkit inside PyTorch 2.10 or later.

    import normkit.torch
    normkit.torch.enable()

From then on, unmodified models run their norms on CPU tensors through normkit's kernels.
"""

from ._override import call_counts, disable, enable, is_enabled

__all__ = ["call_counts", "disable", "enable", "is_enabled"]
