"""Prints normkit's version and back ends; with `bench`, also how much faster it is here."""

import argparse
from collections.abc import Sequence

from . import _bench, _core, info


def describe_cuda() -> str:
    try:
        _core.check_cuda()
    except RuntimeError as error:
        return f"unavailable: {error}"
    return "available"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m normkit", description=__doc__)
    parser.add_argument(
        "command",
        nargs="?",
        choices=["bench"],
        help="time the norms against PyTorch's if that is installed, or else against NumPy",
    )
    command = parser.parse_args(arguments).command
    print("normkit {version}\nCPU:  {isa}, threads: {threads}".format_map(info()))
    print("CUDA:", describe_cuda(), flush=True)
    if command == "bench":
        _bench.report()


if __name__ == "__main__":
    main()
