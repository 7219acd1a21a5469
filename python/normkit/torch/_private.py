"""All that we use of PyTorch's private names, and what happens if a release has dropped one.

`optional` names have a public way that is slower. Without a `needed` one we cannot tell whether a
call is safe to take, so all go to PyTorch. A `required` one raises a clear error when it is called.
"""

import contextlib
import functools
import pkgutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

Function = TypeVar("Function")

#: The needed names that this PyTorch lacks.
missing: list[str] = []


def optional(name: str, otherwise: Any) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return otherwise


def never(*arguments: object) -> bool:
    return False


def needed(name: str) -> Any:
    found = optional(name, never)
    if found is never:
        missing.append(name)
    return found


def required(name: str) -> Any:
    def complain(*arguments: object) -> NoReturn:
        raise RuntimeError(f"normkit needs {name}, which PyTorch {torch.__version__} lacks")

    return optional(name, complain)


# ---- What watches a call ----

are_transforms_active = needed("torch._C:_are_functorch_transforms_active")
count_dispatch_modes = needed("torch._C:_len_torch_dispatch_stack")
has_function_modes = needed("torch._C:_is_torch_function_mode_enabled")
list_function_modes = needed("torch.overrides:_get_current_function_mode_stack")
without_dispatch_modes = needed("torch.utils._python_dispatch:_disable_current_modes")
without_function_modes = needed("torch._C:DisableTorchFunction")
top_saved_tensors_hooks = needed("torch._C:_autograd._top_saved_tensors_default_hooks")
is_tracing = optional("torch._C:_is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
DeviceContext = optional("torch.utils._device:DeviceContext", None)
has_storage = needed("torch._C:_has_storage")
needed("torch.autograd.forward_ad:_current_level")


def is_transformed() -> bool:
    """Under `torch.func`, or with dual tensors."""
    return bool(are_transforms_active()) or getattr(forward_ad, "_current_level", -1) >= 0


def has_saved_tensors_hooks() -> bool:
    return bool(top_saved_tensors_hooks(False))


# ---- Tensors and autograd ----

#: The attribute that gives the extension a tensor's address in C++.
ADDRESS = "_cdata"
needed(f"torch:Tensor.{ADDRESS}")
is_zero_tensor = needed("torch:Tensor._is_zerotensor")
#: An `assert` that fx can trace, which libraries use in their norms.
assert_true = optional("torch:_assert", None)
#: It takes a third of the time of `torch.empty_like`, which is much of a small call.
empty_strided_cpu = optional("torch._C:_dynamo.guards._empty_strided_cpu", None)


def apply_of(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without its wrapper for `torch.func`, which never gets as far as our Function."""
    base = optional("torch._C:_FunctionBase", None)
    apply: Callable[..., Any] = (
        vars(base)["apply"].__get__(None, function) if base else function.apply
    )
    return apply


def call_backward_directly(function: type[torch.autograd.Function]) -> None:
    """Each backward would otherwise look it up anew, in two more Python calls."""
    if node := getattr(function, "_backward_cls", None):
        node.apply = function.backward


# ---- Checkpoints ----

#: Tells the runs of backward apart. Outside any, it gives -1.
current_backward = required("torch._C:_current_graph_task_id")
pop_saved_tensors_hooks = required("torch._C:_autograd._pop_saved_tensors_default_hooks")
push_saved_tensors_hooks = required("torch._C:_autograd._push_saved_tensors_default_hooks")
#: The function that a non-reentrant checkpoint's record calls for the second forward. If no record
#: is found, that forward saves other tensors than the first, and PyTorch raises an error.
RECOMPUTE = "recompute_fn"


def open_checkpoints() -> list[Any]:
    """The records of the non-reentrant checkpoints whose forward is running. Each has put hooks on
    a stack of which only the top can be read, and those keep it in their closure."""
    stack = []
    while hooks := top_saved_tensors_hooks(False):
        stack.append(hooks)
        pop_saved_tensors_hooks()
    for hooks in reversed(stack):
        push_saved_tensors_hooks(*hooks)
    ours = (
        pack for pack, _ in stack if getattr(pack, "__module__", "") == "torch.utils.checkpoint"
    )
    kept = (cell.cell_contents for pack in ours for cell in pack.__closure__ or ())
    return [each for each in kept if hasattr(each, RECOMPUTE)]


# ---- The compiler ----


def untraced(function: Function) -> Function:
    """Dynamo runs it instead of tracing it. PyTorch's own decorator would import all of Dynamo.

    If Dynamo stopped reading this mark, it would trace the function, and so count differently.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def hint_of(size: int | torch.SymInt) -> int | None:
    """The size being compiled for, if it is known. This adds no guard."""
    return size if isinstance(size, int) else getattr(size.node, "hint", None)


def hints_of(sizes: Iterable[int]) -> tuple[int, ...]:
    """The same in code that Dynamo traces. Where it has no way, the graph is for these sizes."""
    hint = getattr(torch.fx.experimental.symbolic_shapes, "optimization_hint", int)
    return tuple([hint(size) for size in sizes])


FakeTensor = optional("torch._subclasses.fake_tensor:FakeTensor", None)


def is_fake_of_plain_tensor(example: Tensor) -> bool:
    """The compiler's example of a subclass, such as DTensor, has that class."""
    return type(example) is FakeTensor and example.layout == torch.strided and not example.is_nested


# ---- The dispatcher ----

has_kernel = required("torch._C:_dispatch_has_kernel_for_dispatch_key")
get_schema = required("torch._C:_get_schema")
destroy_library = required("torch.library:Library._destroy")
#: Takes an operator that PyTorch builds from others, and its arguments, and calls those others.
decompose = required("torch._ops:OpOverload.decompose")


def is_from_dsl(kernel: object) -> bool:
    """Whether PyTorch has itself put a tuned kernel there, as it does with QuACK's RMSNorm."""
    return "/torch/_native/" in repr(kernel).replace("\\", "/")


def spend_override_warning() -> None:
    """PyTorch warns once of any override. From C the warning goes past Python's filters."""
    # An operator that nothing uses, since other threads may be running.
    if unused := optional("torch:ops.aten._test_optional_intlist.default", None):
        with warnings.catch_warnings(action="ignore"):
            library = torch.library.Library("aten", "IMPL")
            library.impl(unused, never, "CPU")
            destroy_library(library)


def keep_decomposable(operator: Any) -> None:
    """Exporters and compilers take an operator apart only if it has no kernel for the device, so
    ours would leave it whole in their graphs. This does what they would have done."""

    def decompose_under(mode: Any, *arguments: Any) -> Any:
        with mode:
            result = decompose(operator, *arguments)
        kept_whole = result is NotImplemented
        return mode.__torch_dispatch__(operator, (), arguments) if kept_whole else result

    if tracer := optional("torch._subclasses.functional_tensor:FunctionalTensorMode", None):
        operator.py_impl(tracer)(decompose_under)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """For operations that are no part of the user's program."""
    with torch.no_grad(), without_dispatch_modes():
        yield


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Also hides them from function modes, but leaves the grad mode as the program has it."""
    with without_dispatch_modes(), without_function_modes():
        yield


# ---- Modules ----

if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
else:
    BatchNormBase = nn.BatchNorm1d.__base__

#: InstanceNorm's `forward` calls this method once it has checked and batched its input.
APPLY_INSTANCE_NORM = "_apply_instance_norm"
#: DataParallel copies a module's attributes with this method.
REPLICATE = "_replicate_for_data_parallel"
#: BatchNorm's `forward` starts with this method. A release without it has no such check to repeat.
CHECK_INPUT_DIM = "_check_input_dim"
has_input_check = optional(f"torch.nn:BatchNorm1d.{CHECK_INPUT_DIM}", None) is not None


#: While it traces, fx replaces this method with one that makes a proxy of each parameter.
PLAIN_GETATTR = nn.Module.__getattr__


@functools.lru_cache
def has_properties(cls: type) -> bool:
    return hasattr(cls, "weight") or hasattr(cls, "bias")


def weight_and_bias(module: Any) -> tuple[Any, Any]:
    """Through `Module.__getattr__`, finding them takes longer than a row's arithmetic.

    But pruning takes a parameter out of its dictionary, and a property or attribute hides one.
    """
    cls: Any = type(module)
    if not is_dynamo_compiling() and cls.__getattr__ is PLAIN_GETATTR and not has_properties(cls):
        own = module.__dict__
        found = own.get("_parameters", ())
        if "weight" in found and "bias" in found and "weight" not in own and "bias" not in own:
            return found["weight"], found["bias"]
    return module.weight, module.bias


def quick_read(module: object, variable: str, name: str) -> str | None:
    """The same shortcut as source code, for a member of the module that `variable` names."""
    if isinstance(module, nn.Module) and type(module).__getattr__ is PLAIN_GETATTR:
        for table in ("_parameters", "_buffers", "_modules"):
            if name in vars(module).get(table, ()):
                return f"{variable}.__dict__.get({name!r}, {variable}.{table}[{name!r}])"
    return None


def check_input_dim(module: nn.Module, x: Tensor) -> None:
    if has_input_check:
        getattr(module, CHECK_INPUT_DIM)(x)


def forward_hooks_of(module: nn.Module) -> Iterable[object]:
    return [*getattr(module, "_forward_hooks", ()), *getattr(module, "_forward_pre_hooks", ())]


HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
GLOBAL_HOOKS = [needed(f"torch.nn.modules.module:_global{name}") for name in HOOKS]


def just_calls_forward(module: nn.Module) -> bool:
    """Whether calling the module does nothing else: it has no hooks, and is not compiled."""
    own = vars(module)
    if type(module).__call__ is not nn.Module.__call__ or own.get("_compiled_call_impl"):
        return False
    return not any(GLOBAL_HOOKS) and not any(own.get(name, True) for name in HOOKS)


__all__ = ["BatchNormBase"]
