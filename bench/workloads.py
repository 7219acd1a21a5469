"""The benchmark's shapes, and the tensors for one case."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

EPS = 1e-5
NEGATIVE_SLOPE = 0.2
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
USUAL_DTYPES = ("f32", "bf16")
ACTIVATIONS = ("relu", "leaky_relu", "silu", "gelu")


@dataclass(frozen=True)
class Workload:
    norm: str
    shape: tuple[int, ...]
    channels_last: bool = False
    groups: int = 0
    inference: bool = False
    #: A word for each step beside the norm.
    fusion: str = ""
    group_size: int = 0

    def has(self, *steps: str) -> bool:
        return not set(steps).isdisjoint(self.fusion.split())

    @property
    def adds(self) -> bool:
        return self.has("residual", "residual32")

    @property
    def activation(self) -> str:
        return next(filter(self.has, ACTIVATIONS), "")

    @property
    def axis(self) -> int:
        """The one that weight spans."""
        return 2 if self.norm in ("layer", "rms") and len(self.shape) == 3 else 1

    @property
    def values_per_statistic(self) -> int:
        if self.norm in ("layer", "rms"):
            return self.group_size or self.shape[self.axis]
        statistics = (self.groups or self.shape[1]) * (1 if self.norm == "batch" else self.shape[0])
        return math.prod(self.shape) // statistics

    @property
    def over_channels(self) -> bool:
        """Whether this is LayerNorm or RMSNorm over the channels of an image."""
        return self.norm in ("layer", "rms") and len(self.shape) == 4

    def __str__(self) -> str:
        notes = (
            " nhwc" * self.channels_last + " eval" * self.inference + " over C" * self.over_channels
        )
        return f"{self.norm} {'x'.join(map(str, self.shape))}{notes} {self.fusion}".rstrip()


SUITES = {
    "rows": [
        Workload("layer", (1, 768)),  # one token of GPT-2
        Workload("layer", (128, 768)),  # a sentence in BERT
        Workload("layer", (3136, 96)),  # Swin-T
        Workload("layer", (65536, 32)),  # very short rows
        Workload("layer", (2048, 768)),  # training GPT-2
        Workload("layer", (1500, 1001)),  # no row is aligned
        Workload("layer", (8192, 4096)),  # past the cache
        Workload("rms", (1, 4096)),  # one token of Llama
        Workload("rms", (512, 4096)),  # a prompt for Llama
        Workload("rms", (16384, 128)),  # attention heads
    ],
    "channels": [
        Workload("batch", (32, 64, 56, 56)),  # early in a ResNet
        Workload("batch", (32, 64, 56, 56), channels_last=True),
        Workload("batch", (32, 512, 7, 7)),  # late in a ResNet
        Workload("batch", (32, 512, 7, 7), channels_last=True),
        Workload("batch", (4096, 256)),  # an MLP
        Workload("group", (2, 320, 64, 64), groups=32),  # Stable Diffusion's U-Net
        Workload("group", (2, 320, 64, 64), channels_last=True, groups=32),
        Workload("group", (1, 128, 256, 256), channels_last=True, groups=32),  # and its VAE
        Workload("instance", (1, 128, 128, 128)),  # CycleGAN
        Workload("instance", (4, 256, 32, 32), channels_last=True),  # PatchGAN
    ],
    "more": [
        Workload("batch", (32, 64, 56, 56), inference=True),
        Workload("batch", (32, 64, 56, 56), channels_last=True, inference=True),
        Workload("batch", (32, 512, 7, 7), inference=True),
        Workload("batch", (1, 256, 14, 14), channels_last=True, inference=True),
        Workload("layer", (8, 96, 56, 56)),  # early in ConvNeXt
        Workload("layer", (32, 768, 7, 7)),  # late in ConvNeXt
        Workload("batch", (8, 3, 224, 224)),  # raw images
        Workload("batch", (8, 3, 224, 224), channels_last=True),
        Workload("group", (32, 512, 7, 7), groups=32),
        Workload("instance", (32, 512, 7, 7)),
    ],
}
ELEMENTS = 1 << 20
WIDTHS = (1, 2, 4, 7, 8, 16, 24, 31, 33, 65, 129, 1024, 2049, 16384, 16385, 1 << 18, 1 << 20)
#: Real models' widths that are no power of two, and then very long rows.
MODEL_WIDTHS = (80, 576, 1152, 2304, 5120, 50_000, 1_000_000)
CHANNELS = (1, 2, 3, 8, 17, 64, 100, 513, 2048)
#: To find cliffs: each varies one extent. The last has usual shapes, and then ten times as much.
SWEEPS = {
    "widths": [Workload("layer", (ELEMENTS // width, width)) for width in WIDTHS],
    "model-widths": [
        Workload(norm, (max(ELEMENTS // width, 4), width))
        for norm in ("layer", "rms")
        for width in MODEL_WIDTHS
    ],
    "channel-counts": [
        Workload(norm, (max(ELEMENTS // (1024 * count), 2), count, 32, 32), channels_last)
        for norm, channels_last in (("batch", False), ("batch", True), ("instance", True))
        for count in CHANNELS
    ],
    "planes": [
        Workload(norm, (4096 // side**2, 256, side, side), groups=32 * (norm == "group"))
        for norm in ("batch", "group")
        for side in (1, 2, 3, 4, 5, 8)
    ],
    "batches": [
        Workload(norm, (samples, *shape))
        for norm, shape in (("layer", (4096,)), ("batch", (1024,)), ("batch", (256, 14, 14)))
        for samples in (1, 2, 4, 16, 64)
        if (norm, samples, shape) != ("batch", 1, (1024,))  # which has no variance
    ],
    "tenfold": [
        replace(usual, shape=(usual.shape[0] * factor, *usual.shape[1:]))
        for usual in (SUITES["rows"][4], *SUITES["channels"][2:4], *SUITES["channels"][5:7])
        for factor in (1, 10)
    ],
}
SMALL = [
    Workload(norm, shape)
    for norm in ("rms", "layer")
    for shape in ((1, 128), (1, 768), (1, 4096), (32, 128))
]
FUSIONS = [
    Workload("layer", (2048, 768), fusion="residual"),
    Workload("layer", (2048, 768), fusion="residual32"),  # the residual stream is f32
    Workload("rms", (512, 4096), fusion="residual"),
    Workload("rms", (4096, 4096), fusion="residual"),
    Workload("batch", (32, 64, 56, 56), fusion="relu"),
    Workload("batch", (32, 64, 56, 56), channels_last=True, fusion="relu"),
    Workload("instance", (4, 256, 32, 32), channels_last=True, fusion="leaky_relu"),
    Workload("group", (2, 320, 64, 64), groups=32, fusion="silu"),
    Workload("group", (2, 320, 64, 64), channels_last=True, groups=32, fusion="silu"),
    Workload("layer", (8, 256, 1152), fusion="modulation"),  # DiT-XL
    Workload("layer", (1, 4096, 3072), fusion="modulation"),  # Flux
    Workload("layer", (1024, 1, 768), fusion="modulation"),  # a scale for each token
    Workload("layer", (16384, 1, 48), fusion="modulation"),
]
#: Fusions that 0.1.0 lacked, so no baseline runs them.
FORMULAS = [
    Workload("rms", (16384, 128), fusion="gate"),  # Qwen3-Next's heads, of 512 tokens
    Workload("rms", (512, 4096), fusion="gate-first"),  # Mamba-2 1.3B
    Workload("rms", (512, 8192), fusion="gate-first groups", group_size=1024),  # Codestral Mamba
    Workload("layer", (512, 4096), fusion="groups", group_size=128),  # Cohere's heads
    Workload("rms", (16384, 128), fusion="l2"),  # the keys of a delta network
    Workload("rms", (1, 96, 240, 208), fusion="l2 silu"),  # Wan's autoencoder
    Workload("layer", (3200, 512), fusion="gelu"),  # wav2vec2 large
    Workload("group", (2, 512, 3200), groups=512, fusion="gelu"),  # and base
    Workload("batch", (16, 256, 56, 56), fusion="shortcut relu"),  # ResNet-50
    Workload("batch", (16, 1024, 14, 14), channels_last=True, fusion="shortcut relu"),
    Workload("group", (2, 256, 64, 64), groups=32, fusion="modulation silu"),  # guided diffusion
    Workload("group", (2, 256, 64, 64), channels_last=True, groups=32, fusion="modulation silu"),
]


class Case:
    """The tensors that all contestants share."""

    def __init__(self, workload: Workload, dtype: torch.dtype, backward: bool) -> None:
        torch.manual_seed(0)
        self.workload, self.dtype, self.backward = workload, dtype, backward
        layout = torch.channels_last if workload.channels_last else torch.contiguous_format
        self.x = torch.randn(workload.shape).to(dtype, memory_format=layout)
        self.dy = torch.randn_like(self.x)
        self.out = torch.zeros_like(self.x)
        width = workload.shape[workload.axis]
        self.weight = (1 + torch.randn(width) / 4).to(dtype)
        self.bias = torch.randn(width).to(dtype)
        #: The other tensors of a fusion.
        self.more: dict[str, torch.Tensor] = {}
        if workload.adds:
            stream = torch.float32 if workload.fusion == "residual32" else dtype
            names = ["residual", "sum", "dsum"] + ["dresidual"] * (stream != dtype)
            self.more = {name: torch.randn_like(self.x, dtype=stream) for name in names}
        if workload.has("modulation"):
            slices = torch.randn(len(self.x), 6 * width).to(dtype).chunk(6, dim=1)
            shape = [len(self.x)] + [
                width if i == workload.axis else 1 for i in range(1, self.x.dim())
            ]
            for name, values in zip(("shift", "scale", "dshift", "dscale"), slices, strict=False):
                self.more[name] = values.view(shape)
        for name in ("gate", "shortcut"):
            if workload.has(name, f"{name}-first"):
                self.more |= {name: torch.randn_like(self.x), f"d{name}": torch.zeros_like(self.x)}

    def __str__(self) -> str:
        dtype = {dtype: name for name, dtype in DTYPES.items()}[self.dtype]
        return f"{self.workload} {dtype} {'bwd' if self.backward else 'fwd'}"

    def running_statistics(self) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.full(self.weight.shape, 0.25), torch.full(self.weight.shape, 1.5)


#: The arguments of a Case.
Recipe = tuple[Workload, torch.dtype, bool]


def recipes(
    workloads: Iterable[Workload], pattern: str, dtypes: Iterable[str] = USUAL_DTYPES
) -> Iterator[Recipe]:
    for workload in workloads:
        for dtype_name in dtypes:
            dtype = DTYPES[dtype_name]
            if workload.fusion == "residual32" and dtype == torch.float32:
                continue
            for direction in ("fwd",) if workload.inference else ("fwd", "bwd"):
                if re.search(pattern, f"{workload} {dtype_name} {direction}"):
                    yield workload, dtype, direction == "bwd"


def cases(
    workloads: Iterable[Workload], pattern: str, dtypes: Iterable[str] = USUAL_DTYPES
) -> Iterator[Case]:
    return (Case(*recipe) for recipe in recipes(workloads, pattern, dtypes))
