"""Draws the speedups."""

import matplotlib
from matplotlib.figure import Figure

from .kernels import Result

COLOURS = {"f32": "#1f63b5", "bf16": "#d9730d", "f16": "#2a8a4a"}
MARKERS = {"fwd": ("o", "forward"), "bwd": ("D", "backward")}


def draw(results: list[Result], subtitle: str, path: str) -> None:
    rows = list(dict.fromkeys(str(result.workload) for result in results))
    figure = Figure(figsize=(8, 1.4 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for dtype, direction in dict.fromkeys((each.dtype, each.direction) for each in results):
        own = [each for each in results if (each.dtype, each.direction) == (dtype, direction)]
        marker, name = MARKERS[direction]
        axes.scatter(
            [each.speedup for each in own],
            [rows.index(str(each.workload)) for each in own],
            s=28,
            marker=marker,
            edgecolors=COLOURS[dtype],
            facecolors=COLOURS[dtype] if direction == "fwd" else "none",
            label=f"{dtype} {name}",
            zorder=3,
        )
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(rows)), rows)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(color="#e4e4e4")
    axes.set_title(subtitle, fontsize=10)
    axes.set_xlabel("Times as fast as the faster of PyTorch and oneDNN")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "normkit"}):
        figure.savefig(path, metadata={"Date": None})
