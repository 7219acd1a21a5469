"""Gives `torch.fx` our calls whole, as it takes PyTorch's own."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy


def tracer_of(input: object, weight: object) -> Any:
    """Returns None outside a trace. Within one, a constant input is a real tensor."""
    traced = input if isinstance(input, Proxy) else weight
    return traced.tracer if isinstance(traced, Proxy) else None


def add_function(tracer: Any, function: Callable[..., Any], *given: Any, **named: Any) -> Tensor:
    result: Tensor = tracer.create_proxy("call_function", function, given, named)
    return result


def add_module(tracer: Any, module: nn.Module, input: Tensor) -> Tensor:
    """Traced through, a module would freeze its training mode, and count a batch only once."""
    path = tracer.path_of_module(module)
    if not path:
        raise RuntimeError(f"torch.fx can trace {type(module).__name__} only inside another module")
    result: Tensor
    if module._forward_hooks or module._forward_pre_hooks:  # these are being traced already
        result = tracer.create_proxy("get_attr", path, (), {}).forward(input)
    else:
        result = tracer.create_proxy("call_module", path, (input,), {})
    return result
