"""Fast, accurate normalization layers for NumPy arrays; `normkit.torch` serves PyTorch.

Arrays may be float16, float32, float64 or ml_dtypes' bfloat16, each of its own type and with any
strides. Any CPU array that offers DLPack will do. They are not copied. Results are NumPy arrays,
and a new one has the type and memory layout of x.

Every forward function takes `out`, which may be x itself, and `return_stats`, which also returns
the statistics that spare backward a pass. Every backward function takes `out`, `dweight` and
`dbias` to write into, and adds to those that are given if `accumulate` is true. Given
forward's statistics, it refuses keywords that do not agree with forward's.
"""

import contextlib

from . import _core
from ._channel_norms import (
    batch_norm,
    batch_norm_backward,
    group_norm,
    group_norm_backward,
    instance_norm,
    instance_norm_backward,
)
from ._l2_norm import l2_norm, l2_norm_backward
from ._layer_norms import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from ._runtime import Info, get_num_threads, info, set_num_threads

# threadpoolctl is optional, and before 3.2 it cannot be extended.
with contextlib.suppress(ImportError):
    from . import _threadpoolctl  # noqa: F401

__version__ = _core.version()
__all__ = [
    "Info",
    "batch_norm",
    "batch_norm_backward",
    "get_num_threads",
    "group_norm",
    "group_norm_backward",
    "info",
    "instance_norm",
    "instance_norm_backward",
    "l2_norm",
    "l2_norm_backward",
    "layer_norm",
    "layer_norm_backward",
    "rms_norm",
    "rms_norm_backward",
    "set_num_threads",
]
