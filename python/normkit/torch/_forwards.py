"""What the `forward` of each of PyTorch's norms does, as a call of ours.

A converted module and a module of our own class differ only in `drop_in`.
"""

import types
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, NamedTuple

from torch import Tensor

from ._call import BATCH, GROUP, INSTANCE, LAYER, RMS, Results
from ._private import check_input_dim, weight_and_bias
from ._route import serve

#: Takes the module, its input, `drop_in`, and perhaps a function to use in place of `serve`.
Adapter = Callable[..., Tensor]
Serve = Callable[..., Results]
Method = Callable[..., Any]


class Known(NamedTuple):
    """A method that a converted module may do without."""

    adapter: Adapter
    #: The function of `torch.nn.functional` that the method calls.
    function_name: str


def disguise(function: Method, original: Any) -> Method:
    """Gives a method the signature of `original`, and to TorchScript its source.

    TorchScript looks that source's names up in the function's globals, so they become the
    original's, and `function` may use no global of its own.
    """
    names = function.__code__.co_varnames
    if function.__code__.co_argcount == 2:  # its input may be passed by keyword
        names = *original.__code__.co_varnames[:2], *names[2:]
    code = function.__code__.replace(co_varnames=names)
    twin = types.FunctionType(code, original.__globals__, closure=function.__closure__)
    return update_wrapper(twin, original)


def home_of(function: object) -> str:
    """The module that it was written in, which `functools.wraps` cannot hide."""
    return str(getattr(function, "__globals__", {}).get("__name__", ""))


def unless_patched(function: object, home: str) -> object:
    """None for a function that someone has put in the place of that module's own."""
    return function if home_of(function) == home else None


def layer_norm(module: Any, x: Tensor, drop_in: bool, serve: Serve = serve) -> Tensor:
    settings = LAYER, drop_in, module.eps, tuple(module.normalized_shape)
    weight, bias = weight_and_bias(module)
    return serve(settings, (x, weight, bias))[0]


def rms_norm(module: Any, x: Tensor, drop_in: bool, serve: Serve = serve) -> Tensor:
    settings = RMS, drop_in, module.eps, tuple(module.normalized_shape)
    return serve(settings, (x, module.weight))[0]


def group_norm(module: Any, x: Tensor, drop_in: bool, serve: Serve = serve) -> Tensor:
    settings = GROUP, drop_in, module.eps, (), module.num_groups
    weight, bias = weight_and_bias(module)
    return serve(settings, (x, weight, bias))[0]


def instance_norm(module: Any, x: Tensor, drop_in: bool, serve: Serve = serve) -> Tensor:
    """For the method that gets a checked and batched input."""
    training = module.training or not module.track_running_stats
    running = module.running_mean, module.running_var, module.momentum or 0.0
    settings = INSTANCE, drop_in, module.eps, (), 0, training
    return serve(settings, (x, *weight_and_bias(module), *running))[0]


def batch_norm(module: Any, x: Tensor, drop_in: bool, serve: Serve = serve) -> Tensor:
    check_input_dim(module, x)
    training, tracks, momentum = module.training, module.track_running_stats, module.momentum
    counter = module.num_batches_tracked if training and tracks else None
    # First, as in PyTorch: a checkpoint's second forward may never return from the norm.
    if counter is not None:
        counter.add_(1)
        momentum = 1 / float(counter) if momentum is None else momentum
    mean, var = (module.running_mean, module.running_var) if tracks or not training else (None,) * 2
    settings = BATCH, drop_in, module.eps, (), 0, training or (mean is None and var is None)
    operands = x, *weight_and_bias(module), mean, var, 0.0 if momentum is None else momentum
    try:
        y = serve(settings, operands)[0]
    except (RuntimeError, TypeError, ValueError):
        if counter is not None and not drop_in:  # a refused batch does not count
            counter.sub_(1)
        raise
    return y
