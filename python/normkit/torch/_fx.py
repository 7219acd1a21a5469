"""Gives `torch.fx` our calls whole, as it takes PyTorch's own."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from ._private import PLAIN_GETATTR, forward_hooks_of


def tracer_of(input: object, weight: object) -> Any:
    """Returns None outside a trace. Within one, a constant input is a real tensor."""
    traced = input if isinstance(input, Proxy) else weight
    return traced.tracer if isinstance(traced, Proxy) else None


def tracer_for(module: nn.Module, input: object) -> Any:
    """Also None if the module cannot be one node: the root of the trace, or the module whose
    subclass has called us from a `forward` that does more."""
    if is_dynamo_compiling() or nn.Module.__getattr__ is PLAIN_GETATTR:
        return None
    tracer = tracer_of(input, module.weight)
    is_ours = hasattr(type(module).forward, "__wrapped__")
    return tracer if tracer and is_ours and tracer.path_of_module(module) else None


def add_function(tracer: Any, function: Callable[..., Any], *given: Any, **named: Any) -> Tensor:
    return cast(Tensor, tracer.create_proxy("call_function", function, given, named))


def add_module(tracer: Any, module: nn.Module, input: Tensor, **named: Any) -> Tensor:
    """Traced through, a module would freeze its training mode, and count a batch only once."""
    path = tracer.path_of_module(module)
    if forward_hooks_of(module):  # these are being traced already
        return cast(Tensor, tracer.create_proxy("get_attr", path, (), {}).forward(input, **named))
    return cast(Tensor, tracer.create_proxy("call_module", path, (input,), named))
