"""The shapes that are timed on a GPU, and the tuning numbers that are tried on them."""

from .workloads import FORMULAS, FUSIONS, SUITES, Workload

ROW_NORMS = ("rms", "layer")
LARGE_BATCH = Workload("batch", (128, 256, 56, 56))
LARGE_NHWC = Workload("batch", LARGE_BATCH.shape, channels_last=True)
VAE = Workload("group", (4, 128, 512, 512), channels_last=True, groups=32, fusion="silu")
UNET = Workload("group", (2, 320, 64, 64), channels_last=True, groups=32, fusion="silu")
TOKEN, GPT2 = Workload("rms", (1, 4096)), Workload("layer", (2048, 768))

#: One of each kind, small enough for a GPU of 16 GB.
SHORT = [
    TOKEN,
    Workload("rms", (8192, 4096)),
    Workload("rms", (8192, 4096), fusion="residual"),
    GPT2,
    Workload("layer", (16384, 1152)),
    Workload("batch", (64, 256, 56, 56)),
    Workload("batch", (64, 256, 56, 56), channels_last=True),
    Workload("instance", (8, 128, 128, 128)),
    UNET,
]
#: Timed in bf16 alone.
NARROW_TABLES = {
    "short": SHORT,
    "large-rows": [
        Workload(norm, (32768, width))
        for norm in ROW_NORMS
        for width in (1024, 2048, 4096, 8192, 16384)
    ],
    "large-channels": [
        LARGE_BATCH,
        LARGE_NHWC,
        Workload("group", VAE.shape, channels_last=True, groups=32),
        VAE,
    ],
}
TABLES = {**NARROW_TABLES, **SUITES, "fusions": FUSIONS, "formulas": FORMULAS}

LONG_ROWS = [Workload(norm, (16384, width)) for norm in ROW_NORMS for width in (1152, 4096)]
FEW_ROWS = [TOKEN, Workload("rms", (128, 4096)), GPT2]
#: For each number of src/cuda/tuning.h, other values, and the shapes that depend on it.
SWEEPS = {
    "least_spread": ((1, 2), [*LONG_ROWS, LARGE_BATCH]),
    "spread_threads": ((0, 1 << 15, 1 << 18), FEW_ROWS),
    "row_block_threads": ((64, 256, 512), [Workload("rms", (1 << 18, 128)), *LONG_ROWS[::2]]),
    "total_block_threads": ((128, 256, 512), [GPT2, *LONG_ROWS]),
    "resident_threads": ((256, 1024, 2048), [GPT2, *LONG_ROWS]),
    "column_sectors": ((1, 2, 4, 8), [LARGE_NHWC, UNET, VAE]),
    "modulated_run_lines": ((8, 16, 64), [w for w in FUSIONS if w.fusion == "modulation"][:2]),
}
