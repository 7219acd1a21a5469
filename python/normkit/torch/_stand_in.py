"""What the stand-ins for other libraries share: their import names, and their Functions."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: For each of the library's modules, the one of ours that has its names, and those names.
Contents = dict[str, tuple[ModuleType, Sequence[str]]]


class Function:
    """Callers use `apply`, and read the signature of `forward` to learn what it takes."""

    forward: Callable[..., Any]

    @classmethod
    def apply(cls, *arguments: Any) -> Any:
        return cls.forward(None, *arguments)


def spec_of(name: str) -> ModuleSpec | None:
    """What an import of that name gives, or would give."""
    return sys.modules[name].__spec__ if name in sys.modules else importlib.util.find_spec(name)


def is_stand_in(name: str) -> bool:
    return isinstance(getattr(spec_of(name), "loader", None), Importer)


class Importer(MetaPathFinder, Loader):
    def __init__(self, library: str, contents: Contents) -> None:
        self.library, self.contents = library, contents

    def children(self, package: str) -> list[str]:
        return [name for name in self.contents if name.rpartition(".")[0] == package]

    def describe(self, name: str) -> ModuleSpec:
        return ModuleSpec(name, self, origin="normkit", is_package=bool(self.children(name)))

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # A real package gets no submodules from us.
        if name in self.contents and (path is None or is_stand_in(name.rpartition(".")[0])):
            return self.describe(name)
        return None

    def exec_module(self, module: ModuleType) -> None:
        def explain(name: str) -> None:
            raise AttributeError(
                f"{module.__name__} has no {name!r}: it is normkit's, which has only "
                f"{self.library}'s norms"
            )

        source, names = self.contents[module.__name__]
        vars(module).update({name: getattr(source, name) for name in names}, __getattr__=explain)
        for child in self.children(module.__name__):
            importlib.import_module(child)

    def install(self) -> None:
        """Python asks it last, so whatever is really installed is still what it imports."""
        others = (each for each in sys.meta_path if isinstance(each, Importer))
        if all(each.library != self.library for each in others):
            sys.meta_path.append(self)

    def preload(self, name: str) -> None:
        """Python then finds the module without looking for its parent, which need not exist."""
        if name not in sys.modules:
            sys.modules[name] = importlib.util.module_from_spec(self.describe(name))
            self.exec_module(sys.modules[name])
