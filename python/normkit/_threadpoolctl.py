"""Lets threadpoolctl see and limit the threads of the NumPy functions. Importing this needs it."""

from threadpoolctl import LibController, register  # type: ignore[import-untyped]

from . import _core, _runtime


class Controller(LibController):  # type: ignore[misc]
    user_api = internal_api = "normkit"
    filename_prefixes = ("_core.",)
    check_symbols = ("normkit_extension",)  # other packages have a _core too

    def get_num_threads(self) -> int:
        return _runtime.get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        _runtime.set_num_threads(num_threads)

    def get_version(self) -> str:
        return _core.version()


register(Controller)
