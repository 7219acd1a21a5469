"""Reads the nodes of an fx graph, however their operations were spelled."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from .._call import BATCH, CODES, GROUP, INSTANCE, LAYER, RMS

#: An operation's name and all of its arguments, or () if it is none that the matcher knows.
Step = tuple[Any, ...]


class Facts(NamedTuple):
    """About a node's tensor. In a compiled graph, the sizes may be symbols."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


def settled(size: Any) -> Any:
    """A plain integer, if the size is a symbol that can have only one value."""
    value = size.node.maybe_as_int() if isinstance(size, torch.SymInt) else None
    return size if value is None else value


def describe(node: Node, example: Tensor, requires_grad: bool) -> None:
    """A node without facts is never part of a match."""
    if example.dtype in CODES:
        shape, strides = (tuple(map(settled, each)) for each in (example.shape, example.stride()))
        known = shape, strides, example.dtype, example.device
        node.meta[Facts] = Facts(*known, requires_grad)  # type: ignore[index]


def is_tensor(value: object) -> bool:
    return isinstance(value, Node) and Facts in value.meta  # type: ignore[comparison-overlap]


def facts(node: Node) -> Facts:
    found: Facts = node.meta[Facts]  # type: ignore[index]
    return found


def constant(value: Any) -> Any:
    """A compiled graph may have a node for a number. Reading a float makes the compiler guard it.
    A size that varies stays a node, or each new size would be compiled anew."""
    if isinstance(value, list | tuple):
        return tuple(map(constant, value))
    example = settled(value.meta.get("example_value")) if isinstance(value, Node) else None
    if isinstance(example, torch.SymFloat):
        return float(example)
    return example if isinstance(example, int | float) else value


def number(value: Any) -> float | None:
    value = None if is_tensor(value) else constant(value)
    return value if isinstance(value, int | float) else None


# ---- Operations ----

WHOLE_NORMS = {
    "layer_norm": LAYER,
    "rms_norm": RMS,
    "group_norm": GROUP,
    "instance_norm": INSTANCE,
    "batch_norm": BATCH,
    "normalize": RMS,
}
CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16"}
#: They keep the elements in their order.
RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten"}
RESHAPES |= {"squeeze", "unsqueeze"}
SYNONYMS = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "clip": "clamp",
    "expand_as": "expand",
    "linalg_vector_norm": "norm",
    "linalg_norm": "norm",
    "swish": "silu",
}
KEYWORD_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "ord": "p"}

BINARY = {"other": None}
REDUCTION = {"dim": None, "keepdim": False}
SPREAD = {"dim": None, "unbiased": True, "keepdim": False, "correction": None}
AFFINE = {"weight": None, "bias": None}
RUNNING = {"running_mean": None, "running_var": None}
#: The arguments after the input, with their defaults. A call with any other is not understood.
SIGNATURES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["add", "sub", "mul", "div"], BINARY),
    **{name: {} for name in ("square", "sqrt", "rsqrt", "reciprocal", "sigmoid")},
    **dict.fromkeys(["mean", "sum"], REDUCTION),
    **dict.fromkeys(["var", "std", "var_mean", "std_mean"], SPREAD),
    **dict.fromkeys(["relu", "silu"], {"inplace": False}),  # noqa: RUF024
    "leaky_relu": {"negative_slope": 0.01, "inplace": False},
    "gelu": {"approximate": "none"},
    "pow": {"exponent": None},
    "clamp": {"min": None, "max": None},
    "clamp_min": {"min": None},
    "norm": {"p": 2, **REDUCTION},
    "normalize": {"p": 2, "dim": 1, "eps": 1e-12},
    "layer_norm": {"normalized_shape": None, **AFFINE, "eps": 1e-5},
    "rms_norm": {"normalized_shape": None, "weight": None, "eps": None},
    "group_norm": {"num_groups": None, **AFFINE, "eps": 1e-5},
    "instance_norm": {**RUNNING, **AFFINE, "use_input_stats": True, "momentum": 0.1, "eps": 1e-5},
    "batch_norm": {**RUNNING, **AFFINE, "training": False, "momentum": 0.1, "eps": 1e-5},
}
#: Their results share memory with nothing else.
FRESH = {*SIGNATURES, "linear", "conv1d", "conv2d", "conv3d", "clone", "cat"}

HOMES = {"torch", "torch.functional", "torch.nn.functional", "_operator"}
HOMES |= {"torch._C._nn", "torch._C._linalg"}
IN_PLACE_OPERATORS = {f"i{name}": name for name in ("add", "sub", "mul", "truediv", "pow")}
OTHER_WRITERS = {"setitem", "call", "iand", "ior", "ixor", "imod", "ifloordiv", "imatmul"}
OTHER_WRITERS |= {"ilshift", "irshift", "backward"}


def spelling_of(node: Node) -> str:
    """Empty unless the node calls a public operation of PyTorch's, or an operator of Python's."""
    name = node.target if node.op == "call_method" else ""
    if node.op == "call_function" and getattr(node.target, "__module__", None) in HOMES:
        name = getattr(node.target, "__name__", "")
    return "" if str(name).startswith("_") else str(name)


def plain_name(spelling: str) -> str:
    name = IN_PLACE_OPERATORS.get(spelling, spelling).removesuffix("_")
    return SYNONYMS.get(name, name)


def name_of(node: Node) -> str:
    return plain_name(spelling_of(node))


def arguments_of(node: Node) -> dict[str, Any] | None:
    """Those after the input, or None if the call does not fit SIGNATURES."""
    name = name_of(node)
    signature = SIGNATURES.get(name)
    if signature is None or not node.args or len(node.args) > 1 + len(signature):
        return None
    # `torch` has functions of these names too, with the arguments in another order.
    if name in ("batch_norm", "instance_norm") and node.target is getattr(torch, name):
        return None
    named = {KEYWORD_SYNONYMS.get(key, key): value for key, value in node.kwargs.items()}
    if not named.keys() <= signature.keys():
        return None
    return signature | dict(zip(signature, node.args[1:], strict=False)) | named


def is_in_place(node: Node) -> bool:
    spelling = spelling_of(node)
    if spelling.endswith("_") or spelling in IN_PLACE_OPERATORS or spelling in OTHER_WRITERS:
        return True
    if spelling in SIGNATURES and (arguments := arguments_of(node)) is not None:
        return bool(arguments.get("inplace"))
    # Activations may get `inplace` by position.
    is_flagged = node.op == "call_function" and bool(node.args) and node.args[-1] is True
    return is_flagged or bool(node.kwargs.get("inplace")) or node.kwargs.get("out") is not None


def is_fresh(node: Any) -> bool:
    """Whether no other tensor shares its memory yet."""
    if not isinstance(node, Node) or not (name_of(node) in FRESH or node.meta.get("is_fresh")):
        return False
    return not is_in_place(node) or writes_unseen(node)


def writes_unseen(node: Node) -> bool:
    """Whether it changes a tensor that nothing else reads, and so might as well make a new one."""
    target: Any = node.args[0] if node.args and "out" not in node.kwargs else None
    return is_fresh(target) and len(target.users) == 1


def updates_statistics(node: Node) -> bool:
    if name_of(node) not in ("batch_norm", "instance_norm"):
        return False
    arguments = arguments_of(node)
    if arguments is None:
        return True
    trains = arguments.get("training") or arguments.get("use_input_stats")
    return bool(trains) and arguments["running_mean"] is not None


def disturbs(node: Node) -> bool:
    """Whether moving a read of some tensor past this node might change what is read, or how."""
    if "disturbs" in node.meta:
        return bool(node.meta["disturbs"])
    if node.op in ("placeholder", "get_attr"):
        return False
    writes = is_in_place(node) and not writes_unseen(node)
    return writes or not spelling_of(node) or updates_statistics(node)


def is_reshape(node: Node) -> bool:
    if name_of(node) != "getitem":
        return name_of(node) in RESHAPES and not is_in_place(node)
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    return all(each is None or each is ... or each == slice(None) for each in index)


def step_of(node: Any) -> Step:
    """Casts, reshapes and `expand` have just their input: the node's facts tell the rest."""
    if not is_tensor(node) or not node.args or (is_in_place(node) and not writes_unseen(node)):
        return ()
    name, first = name_of(node), node.args[0]
    if name in CASTS or name == "expand" or is_reshape(node):
        if not is_tensor(first) or facts(first).device != facts(node).device:
            return ()
        if name in CASTS:
            return "cast", first
        is_same_type = facts(first).dtype == facts(node).dtype  # `view` also reinterprets bits
        return ("expand" if name == "expand" else "reshape", first) if is_same_type else ()
    if name == "getitem" and isinstance(first, Node) and name_of(first) in ("var_mean", "std_mean"):
        return half_of_pair(first, node.args[1])
    arguments = arguments_of(node)
    return () if arguments is None else (name, first, *arguments.values())


def half_of_pair(pair: Node, index: Any) -> Step:
    arguments = arguments_of(pair)
    if arguments is None or index not in (0, 1):
        return ()
    if index == 0:
        return name_of(pair).removesuffix("_mean"), pair.args[0], *arguments.values()
    return "mean", pair.args[0], arguments["dim"], arguments["keepdim"]


def operand_beside(node: Node, name: str, known: Node) -> Any:
    """The other operand, if the node is that sum or product. Otherwise None."""
    match step_of(node):
        case (found, a, b) if found == name and (a is known) != (b is known):
            return b if a is known else a
    return None


# ---- Looking through what changes no value ----


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of the one type is a value of the other."""
    return wide == narrow or wide.itemsize > narrow.itemsize


def before_widening(node: Node, *, reshapes: bool = False) -> list[Node]:
    """The node, and each earlier one with the same values. The last is their source."""
    match step_of(node):
        case ("cast", earlier) if holds(facts(node).dtype, facts(earlier).dtype):
            return [node, *before_widening(earlier, reshapes=reshapes)]
        case ("reshape", earlier) if reshapes:
            return [node, *before_widening(earlier, reshapes=reshapes)]
    return [node]


def is_alias(node: Node) -> bool:
    """Whether it is its input under another shape or name."""
    match step_of(node):
        case ("reshape", _):
            return True
        case ("cast", earlier):
            return facts(earlier).dtype == facts(node).dtype and not node.kwargs.get("copy")
    return False


# ---- Shapes ----


def axes_in(node: Node, dim: Any) -> tuple[int, ...]:
    """Empty unless `dim` names axes of the node, and their sizes are fixed and not 0."""
    shape, dim = facts(node).shape, constant(dim)
    given = dim if isinstance(dim, tuple) else (dim,)
    if not shape or not all(
        type(axis) is int and type(shape[axis]) is int and shape[axis] for axis in given
    ):
        return ()
    return tuple(sorted(axis % len(shape) for axis in given))


def spans(node: Any, shape: Sequence[int], axes: Sequence[int]) -> bool:
    """Whether it broadcasts against `shape` with a value for each index of those axes alone."""
    if not is_tensor(node) or len(own := facts(node).shape) > len(shape):
        return False
    padded = (1,) * (len(shape) - len(own)) + own
    return all(size == (shape[axis] if axis in axes else 1) for axis, size in enumerate(padded))


def is_aligned(a: Any, b: Node) -> bool:
    """Whether their shapes differ in leading 1s at most, so that neither is broadcast."""
    if not is_tensor(a):
        return False
    sizes = zip_longest(reversed(facts(a).shape), reversed(facts(b).shape), fillvalue=1)
    return all(size == other for size, other in sizes)
