"""Gives `torch.fx` our calls whole, as it takes PyTorch's own."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor, nn
from torch.fx import Proxy


def tracer_of(input: object, weight: object) -> Any:
    """Returns None outside a trace. Within one, a constant input is a real tensor."""
    traced = input if isinstance(input, Proxy) else weight
    return traced.tracer if isinstance(traced, Proxy) else None


def add_function(tracer: Any, function: Callable[..., Any], *given: Any, **named: Any) -> Tensor:
    return cast(Tensor, tracer.create_proxy("call_function", function, given, named))


def add_module(tracer: Any, module: nn.Module, input: Tensor) -> Tensor:
    """Traced through, a module would freeze its training mode, and count a batch only once."""
    path = tracer.path_of_module(module)
    if not path:
        raise RuntimeError(f"torch.fx can trace {type(module).__name__} only inside another module")
    if module._forward_hooks or module._forward_pre_hooks:  # these are being traced already
        return cast(Tensor, tracer.create_proxy("get_attr", path, (), {}).forward(input))
    return cast(Tensor, tracer.create_proxy("call_module", path, (input,), {}))
