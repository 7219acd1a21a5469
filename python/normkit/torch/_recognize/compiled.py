"""A converted hand-written norm under `torch.compile`.

By default the compiler gets the module's own `forward`. The policy "always" asks for our kernels,
so there the module is traced outside the compiler, which then takes the program in.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compile, _private
from .._fallbacks import count_fallback, find_obstacle
from .programs import program_from
from .trace import Trace

#: The compiler takes only plain values from a function that it does not trace. So the programs
#: are left here, and it gets their names.
shelf = SimpleNamespace()


@_private.untraced
def shelve_program(
    module: nn.Module, shape: Any, strides: Any, dtype: Any, device: Any, learns: bool
) -> Any:
    """Returns the program's name and those of the attributes that it takes after x, or None."""
    with _private.unwatched():
        x = torch.empty_strided(shape, strides, dtype=dtype, device=device, requires_grad=learns)
    trace = Trace(module, (x,), {})
    program = program_from(trace)
    owned = {
        id(each): name
        for name, each in (
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        )
    }
    names = tuple(owned.get(id(each)) for each in trace.hand_over_inputs()[1:])
    if program.run is None or not program.is_general or program.has_effects or None in names:
        return None
    key = f"program_{len(vars(shelf))}"
    setattr(shelf, key, program.run)
    return key, *names


shelve_program.__name__ = "_normkit_shelve_program"


def run_forward(module: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    reason = "export" if _compile.is_exporting() else "compiler"
    takes_one = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
    if reason == "compiler" and _compile.compile_policy == "always" and takes_one:
        (x,) = args
        if find_obstacle(x) is None:
            layout = _private.hints_of(x.shape), _private.hints_of(x.stride())
            # As a method, since the compiler would tie the graph to a module that is an argument.
            found = module._normkit_shelve_program(*layout, x.dtype, x.device, x.requires_grad)
            if found is not None:
                # Its result is dropped, but the compiler guards all that it reads.
                forward(module, x)
                return getattr(shelf, found[0])(None, x, *[getattr(module, n) for n in found[1:]])
    count_fallback(reason)
    return forward(module, *args, **kwargs)
