"""Looks for cliffs: input on which normkit takes many times as long as on its neighbour.

The calls go through NumPy, on one thread, in f32. Times are compared for each value.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import normkit

from . import timing
from .contestants import repeat

Array = NDArray[np.float32]
LAYOUTS: dict[str, Callable[[Array], Array]] = {
    "": lambda x: x,
    "nhwc": lambda x: np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1),
    "Fortran": np.asfortranarray,
}
#: These are x's alone.
VIEWS: dict[str, Callable[[Array], Array]] = {
    "stepped": lambda x: x.repeat(2, axis=-1)[..., ::2],
    "reversed": lambda x: x[..., ::-1],
}


@dataclass(frozen=True)
class Call:
    """The parameters span axis 1."""

    norm: str
    shape: tuple[int, ...]
    layout: str = ""
    option: str = ""
    groups: int = 32

    def __str__(self) -> str:
        name = f"{self.norm} {self.groups}" if self.norm == "group" else self.norm
        return " ".join(
            f"{name} {'x'.join(map(str, self.shape))} {self.layout} {self.option}".split()
        )

    def prepare(self) -> list[Callable[[], object]]:
        """Returns forward and backward."""
        random: Any = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
        x, dy, out, other = (LAYOUTS[self.layout](random(self.shape)) for _ in range(4))
        x = VIEWS.get(self.option, lambda x: x)(x)
        if self.option == "one NaN":
            x[tuple(extent // 2 for extent in self.shape)] = np.nan
        weight, bias = random((2, self.shape[1]))
        both: dict[str, Any] = {"weight": weight, "out": out}
        both |= {"layer": {"axis": 1}, "group": {"groups": self.groups}}.get(self.norm, {})
        forward: dict[str, Any] = {"bias": bias}
        backward: dict[str, Any] = {"bias": bias}
        if self.option == "modulation":
            scale, forward["shift"], backward["dscale"], backward["dshift"] = random(
                (4, *x.shape[:2])
            )
            both["scale"] = scale
        elif self.option == "residual":
            forward |= {"residual": other, "sum_out": np.empty_like(other)}
            backward["dsum"] = other
        elif self.option in ("round_to", "silu"):
            both |= {"activation": "silu"} if self.option == "silu" else {"round_to": np.float16}
        run = partial(getattr(normkit, f"{self.norm}_norm"), x, **both, **forward)
        _, mean, rstd = run(return_stats=True)
        backward |= {"mean": mean.copy(), "rstd": rstd.copy()}  # copies are not checked
        return [
            run,
            partial(getattr(normkit, f"{self.norm}_norm_backward"), dy, x, **both, **backward),
        ]


IMAGES, MIDDLE = Call("batch", (16, 64, 32, 32)), Call("layer", (64, 256, 64))
#: Each with its neighbour.
KNOWN = [
    *(
        (Call("layer", s, option="modulation"), Call("layer", s))
        for s in ((1024, 768), (16384, 48))
    ),
    *((Call("group", (4096, 256), groups=g), Call("layer", (4096, 256))) for g in (1, 32)),
    (Call("group", (1024, 256, 2, 2)), Call("batch", (1024, 256, 2, 2))),
    (Call("layer", (1024, 256, 4)), MIDDLE),
    (Call("layer", (16384, 8, 8)), Call("layer", (2048, 8, 64))),
    (replace(MIDDLE, option="round_to"), MIDDLE),
    (Call("layer", (1024, 1024), "Fortran"), Call("layer", (1024, 1024))),
    (replace(IMAGES, layout="nhwc", option="one NaN"), replace(IMAGES, layout="nhwc")),
    *((replace(IMAGES, option=view), IMAGES) for view in VIEWS),
]


def extents() -> Iterator[tuple[Call, Call]]:
    """Every norm, layout and fusion, with each axis tiny and each other one huge in its place."""
    usual = (64, 128, 128)
    for norm, layout in itertools.product(("layer", "group", "instance", "batch"), ("", "nhwc")):
        for option in ("", "residual", "modulation") if norm == "layer" else ("", "silu"):
            neighbour = Call(norm, usual, layout, option)
            for tiny, huge in itertools.permutations(range(3), 2):
                shape = list(usual)
                shape[tiny], shape[huge] = 2, usual[huge] * usual[tiny] // 2
                yield replace(neighbour, shape=tuple(shape), groups=min(32, shape[1])), neighbour


def compare(pairs: Iterable[tuple[Call, Call]], pattern: str, rounds: int) -> None:
    print(f"{'time over the neighbour':44}{'forward':>9}{'backward':>9}  the neighbour")
    threads = normkit.get_num_threads()
    normkit.set_num_threads(1)
    for pair in pairs:
        if not re.search(pattern, str(pair[0])):
            continue
        cells = ""
        for own, other in zip(*(call.prepare() for call in pair), strict=True):
            seconds = timing.race({"own": repeat(own), "other": repeat(other)}, rounds)
            sizes = math.prod(pair[0].shape) / math.prod(pair[1].shape)
            cells += f"{seconds['own'] / seconds['other'] / sizes:9.1f}"
        print(f"{pair[0]!s:44}{cells}  {pair[1]}", flush=True)
    normkit.set_num_threads(threads)
