"""The fused norms of flash-attn under their own names, on CPUs and CUDA.

    from normkit.torch.flash_attn.ops.rms_norm import DropoutAddRMSNorm

For code that imports them from `flash_attn` itself, call `install()` first.
"""

from ._install import install

__all__ = ["install"]
