"""The fused norms of NVIDIA's apex under their own names, on CPUs and CUDA.

    from normkit.torch.apex import FusedLayerNorm

For code that imports `apex.normalization` itself, call `install()` first.
"""

from . import fast_layer_norm, fused_layer_norm_cuda
from ._autograd import (
    FastLayerNormFN,
    FusedLayerNormAffineFunction,
    FusedLayerNormAffineMixedDtypesFunction,
    FusedLayerNormFunction,
    FusedRMSNormAffineFunction,
    FusedRMSNormAffineMixedDtypesFunction,
    FusedRMSNormFunction,
)
from ._functions import (
    fused_layer_norm,
    fused_layer_norm_affine,
    fused_rms_norm,
    fused_rms_norm_affine,
    manual_rms_norm,
    mixed_dtype_fused_layer_norm_affine,
    mixed_dtype_fused_rms_norm_affine,
)
from ._group_norm import (
    GroupNorm,
    cuda_group_norm_nhwc_one_pass,
    cuda_group_norm_nhwc_two_pass,
    cuda_group_norm_v2_nhwc,
)
from ._install import install
from ._modules import (
    FastLayerNorm,
    FusedLayerNorm,
    FusedRMSNorm,
    MixedFusedLayerNorm,
    MixedFusedRMSNorm,
)
from ._operators import (
    fused_layer_norm_affine_bwd,
    fused_layer_norm_affine_fwd,
    fused_layer_norm_bwd,
    fused_layer_norm_fwd,
    fused_rms_norm_affine_bwd,
    fused_rms_norm_affine_fwd,
    fused_rms_norm_bwd,
    fused_rms_norm_fwd,
    supports_custom_op,
)

__all__ = [
    "FastLayerNorm",
    "FastLayerNormFN",
    "FusedLayerNorm",
    "FusedLayerNormAffineFunction",
    "FusedLayerNormAffineMixedDtypesFunction",
    "FusedLayerNormFunction",
    "FusedRMSNorm",
    "FusedRMSNormAffineFunction",
    "FusedRMSNormAffineMixedDtypesFunction",
    "FusedRMSNormFunction",
    "GroupNorm",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "cuda_group_norm_nhwc_one_pass",
    "cuda_group_norm_nhwc_two_pass",
    "cuda_group_norm_v2_nhwc",
    "fast_layer_norm",
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_layer_norm_affine_bwd",
    "fused_layer_norm_affine_fwd",
    "fused_layer_norm_bwd",
    "fused_layer_norm_cuda",
    "fused_layer_norm_fwd",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "fused_rms_norm_affine_bwd",
    "fused_rms_norm_affine_fwd",
    "fused_rms_norm_bwd",
    "fused_rms_norm_fwd",
    "install",
    "manual_rms_norm",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
    "supports_custom_op",
]
