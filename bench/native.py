"""Loads the contestants that are written in C."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int64, c_size_t, c_void_p

import torch

from .workloads import ACTIVATIONS, EPS, NEGATIVE_SLOPE, Case

NORMS = ["layer", "rms", "group", "instance", "batch"]
DTYPES = {torch.float32: 1, torch.float16: 2, torch.bfloat16: 3}
NUMBERS = "norm backward inference dtype parameter_dtype rank axis groups statistics"
POINTERS = "x dy out weight bias dweight dbias mean rstd running_mean running_var"
FUSED_NUMBERS = "x_dtype dx_dtype sum_dtype round_to activation modulation_stride flags group_size"
FUSED_POINTERS = (
    "residual sum dsum dresidual scale shift dscale dshift gate dgate shortcut dshortcut"
)
FLAGS = {"gate-first": 1 << 6, "l2": 1 << 7}


class NativeWorkload(ctypes.Structure):
    """`struct workload` of native.h, with buffers of its own for all but x, dy and out."""

    _fields_ = (
        *((name, c_int64) for name in NUMBERS.split()),
        ("shape", c_int64 * 4),
        ("strides", c_int64 * 4),
        ("eps", c_double),
        *((name, c_void_p) for name in POINTERS.split()),
        *((name, c_int64) for name in FUSED_NUMBERS.split()),
        ("negative_slope", c_double),
        *((name, c_void_p) for name in FUSED_POINTERS.split()),
    )

    def __init__(self, case: Case, parameter_dtype: torch.dtype) -> None:
        work = case.workload
        samples, width = work.shape[0], work.shape[work.axis]
        saved = (
            torch.float64
            if work.has("gate", "gate-first", "shortcut", *ACTIVATIONS)
            else torch.float32
        )
        statistics = {"group": samples * work.groups, "instance": samples * width, "batch": width}
        count = statistics.get(work.norm, case.x.numel() // (work.group_size or width))
        self.tensors = {"x": case.x, "dy": case.dy, "out": case.out, **case.more}
        self.tensors["weight"] = case.weight.to(parameter_dtype)
        self.tensors["dweight"] = torch.zeros(width, dtype=parameter_dtype)
        if not work.inference:
            self.tensors["rstd"] = torch.zeros(count, dtype=saved)
        if work.norm != "rms":
            self.tensors["bias"] = case.bias.to(parameter_dtype)
            self.tensors["dbias"] = torch.zeros(width, dtype=parameter_dtype)
        if work.norm != "rms" and not work.inference:
            self.tensors["mean"] = torch.zeros(count, dtype=saved)
        if work.norm == "batch":
            self.tensors["running_mean"], self.tensors["running_var"] = case.running_statistics()
        super().__init__(
            norm=NORMS.index(work.norm),
            inference=work.inference,
            dtype=DTYPES[case.dtype],
            parameter_dtype=DTYPES[parameter_dtype],
            rank=case.x.dim(),
            axis=work.axis,
            groups=work.groups,
            statistics=count,
            shape=work.shape,
            strides=case.x.stride(),
            eps=EPS,
            x_dtype=DTYPES[case.x.dtype],
            dx_dtype=DTYPES[case.out.dtype],
            sum_dtype=DTYPES[case.more.get("sum", case.x).dtype],
            activation=("", *ACTIVATIONS).index(work.activation),
            flags=sum(flag for step, flag in FLAGS.items() if work.has(step)),
            group_size=work.group_size,
            modulation_stride=case.more.get("scale", case.x).stride(0),
            negative_slope=NEGATIVE_SLOPE if work.has("leaky_relu") else 0,
            **{name: tensor.data_ptr() for name, tensor in self.tensors.items()},
        )


def load(path: str) -> ctypes.CDLL:
    """Loaded after torch, the library shares its OpenMP threads."""
    library = ctypes.CDLL(path)
    workload = POINTER(NativeWorkload)
    signatures: dict[str, tuple[type | None, list[type]]] = {
        "normkit_isa": (c_char_p, []),
        "bench_normkit": (c_char_p, [workload, c_int64]),
        "bench_normkit_cuda": (c_char_p, [workload, c_void_p, c_void_p, POINTER(c_size_t)]),
        "bench_gpu_tune": (c_char_p, [c_char_p, c_int64]),
        "bench_divide": (c_char_p, [workload, c_int64, c_void_p]),
        "bench_prepared": (c_char_p, [workload, c_int64]),
        "bench_unprepared": (c_char_p, [workload, c_int64]),
        "bench_plain": (c_char_p, [workload, c_int64]),
        "bench_stream": (None, [workload, c_int64, c_bool]),
        "bench_onednn_prepare": (c_void_p, [workload]),
        "bench_onednn": (c_char_p, [c_void_p, c_int64]),
        "bench_onednn_release": (None, [c_void_p]),
        "bench_onednn_version": (c_char_p, []),
    }
    for name, (result, arguments) in signatures.items():
        if hasattr(library, name):
            getattr(library, name).restype = result
            getattr(library, name).argtypes = arguments
    return library
