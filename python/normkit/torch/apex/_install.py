"""Serves this package under apex's import names."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from .. import apex
from . import fast_layer_norm, fused_layer_norm_cuda

MODULES = ["FusedLayerNorm", "FusedRMSNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm"]
FAST = ["FastLayerNorm", "FastLayerNormFN"]


def contents() -> dict[str, tuple[ModuleType, list[str]]]:
    """For each of apex's modules, the one of ours that has its names, and those names."""
    elsewhere = {*FAST, "fast_layer_norm", "fused_layer_norm_cuda", "install"}
    fused = [name for name in apex.__all__ if name not in elsewhere]
    return {
        "apex": (apex, []),
        # Programs that find apex tend to import this at once, even if they never use it.
        "apex.amp": (apex, []),
        "apex.normalization": (apex, MODULES),
        "apex.normalization.fused_layer_norm": (apex, fused),
        "apex.contrib": (apex, []),
        "apex.contrib.layer_norm": (apex, ["FastLayerNorm"]),
        "apex.contrib.layer_norm.layer_norm": (apex, FAST),
        "fused_layer_norm_cuda": (fused_layer_norm_cuda, fused_layer_norm_cuda.__all__),
        "fast_layer_norm": (fast_layer_norm, fast_layer_norm.__all__),
    }


class Importer(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self.contents = contents()

    def children(self, package: str) -> list[str]:
        return [name for name in self.contents if name.rpartition(".")[0] == package]

    def serves(self, name: str) -> bool:
        spec = sys.modules[name].__spec__ if name in sys.modules else importlib.util.find_spec(name)
        return spec is not None and spec.loader is self

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # A real apex gets no submodules from us.
        if name not in self.contents or (path is not None and not self.serves("apex")):
            return None
        return ModuleSpec(name, self, origin="normkit", is_package=bool(self.children(name)))

    def exec_module(self, module: ModuleType) -> None:
        def explain(name: str) -> None:
            raise AttributeError(
                f"{module.__name__} has no {name!r}: it is normkit's, which has only apex's norms"
            )

        source, names = self.contents[module.__name__]
        vars(module).update({name: getattr(source, name) for name in names}, __getattr__=explain)
        for child in self.children(module.__name__):
            importlib.import_module(child)


def install() -> bool:
    """Lets `import apex.normalization` find these norms. Returns False if a real apex comes first.

    It also serves `apex.contrib.layer_norm`, `fused_layer_norm_cuda` and `fast_layer_norm`. Python
    asks normkit last, so whatever is really installed under those names is still what it imports.
    """
    importer = next((finder for finder in sys.meta_path if isinstance(finder, Importer)), None)
    if importer is None:
        sys.meta_path.append(importer := Importer())
    return importer.serves("apex")
