"""Times small calls by each of normkit's routes into PyTorch, and prints a table.

Each figure is a ratio of interleaved medians: the route's time over that of PyTorch's own module,
or of its function for the routes that are functions.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import normkit.torch
from normkit._bench import keep_freed_memory
from normkit.torch import apex, functional

from .contestants import repeat
from .timing import race

#: By route, the contestant that it is measured against.
PEERS = {
    "enable()": "nn",
    "convert()": "nn",
    "Module": "nn",
    "apex module": "nn",
    "F, enable()": "F",
    "Function": "F",
    "apex function": "F",
}
#: Class, its arguments, and the shapes of its inputs. InstanceNorm needs a third axis.
NORMS: list[tuple[str, tuple[Any, ...], list[tuple[int, ...]]]] = [
    ("LayerNorm", (768,), [(1, 768), (128, 768)]),
    ("RMSNorm", (768, 1e-5), [(1, 768), (128, 768)]),
    ("GroupNorm", (32, 768), [(1, 768), (128, 768)]),
    ("BatchNorm1d", (768,), [(1, 768), (128, 768)]),
    ("InstanceNorm1d", (32, 1e-5, 0.1, True), [(1, 32, 24), (128, 32, 24)]),
]


def as_function(library: Any, norm: Any) -> Callable[[Tensor], Tensor]:
    weight, bias = norm.weight, getattr(norm, "bias", None)
    if isinstance(norm, nn.LayerNorm):
        return lambda x: library.layer_norm(x, (768,), weight, bias, 1e-5)
    if isinstance(norm, nn.RMSNorm):
        return lambda x: library.rms_norm(x, (768,), weight, 1e-5)
    if isinstance(norm, nn.GroupNorm):
        return lambda x: library.group_norm(x, 32, weight, bias)
    if isinstance(norm, nn.InstanceNorm1d):
        return lambda x: library.instance_norm(x, None, None, weight, bias)
    mean, var, training = norm.running_mean, norm.running_var, norm.training
    return lambda x: library.batch_norm(x, mean, var, weight, bias, training)


def routes_of(name: str, arguments: tuple[Any, ...], training: bool) -> dict[str, Any]:
    """By route: what to call, and the module that has its parameters."""
    norm = getattr(nn, name)(*arguments).train(training)
    modules = {
        "nn": norm,
        "enable()": norm,
        "convert()": normkit.torch.convert(copy.deepcopy(norm)),
        "Module": getattr(normkit.torch, name)(*arguments).train(training),
    }
    functions = {"F": as_function(F, norm), "Function": as_function(functional, norm)}
    functions["F, enable()"] = functions["F"]
    if name in ("LayerNorm", "RMSNorm"):
        modules["apex module"] = getattr(apex, f"Fused{name}")(*arguments)
        fused: Any = (
            apex.fused_layer_norm_affine if name == "LayerNorm" else apex.fused_rms_norm_affine
        )
        rest = *norm.parameters(), (768,), 1e-5
        functions["apex function"] = lambda x: fused(x, *rest)
    routes = {route: (function, norm) for route, function in functions.items()}
    return routes | {route: (module, module) for route, module in modules.items()}


def train(call: Callable[[Tensor], Tensor], inputs: list[Tensor], dy: Tensor) -> None:
    torch.autograd.grad(call(inputs[0]), inputs, dy)


def time_routes(routes: dict[str, Any], x: Tensor, rounds: int) -> dict[str, float]:
    runs, dy = {}, torch.randn_like(x)
    for route, (call, owner) in routes.items():
        step = partial(train, call, [x, *owner.parameters()], dy)
        runs[route] = repeat(step if x.requires_grad else partial(call, x))
    scopes = {route: normkit.torch.enable for route in routes if "enable" in route}
    with torch.set_grad_enabled(x.requires_grad):
        return race(runs, rounds, scopes)


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.calls", description=__doc__)
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--only", default="", help="the start of a norm's name")
    options = parser.parse_args()
    keep_freed_memory()
    print(f"PyTorch {torch.__version__}, float32, {torch.get_num_threads()} CPU threads\n")
    print_row("Norm", "Input", "Step", "PyTorch's module, µs", *PEERS)
    print_row(*["---"] * (4 + len(PEERS)))
    for name, arguments, shapes in NORMS:
        for shape in shapes if name.startswith(options.only) else []:
            for trains in (False, True):
                # BatchNorm cannot measure one row, and so uses its running statistics.
                routes = routes_of(name, arguments, training=trains and shape[0] > 1)
                x = torch.randn(shape, requires_grad=trains)
                seconds = time_routes(routes, x, options.rounds)
                cells = [
                    f"{seconds[route] / seconds[peer]:.2f}" if route in seconds else ""
                    for route, peer in PEERS.items()
                ]
                step = "forward and backward" if trains else "inference"
                print_row(
                    name, "x".join(map(str, shape)), step, f"{1e6 * seconds['nn']:.1f}", *cells
                )


if __name__ == "__main__":
    main()
