"""Replaces each norm in a graph with one call of ours."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .._call import (
    BATCH,
    GROUP,
    INSTANCE,
    LAYER,
    LIKE_X,
    RMS,
    Operands,
    Results,
    Settings,
    wide_dtype,
)
from .._route import serve
from .copies import needs_copy
from .graph import Facts, facts, is_tensor, updates_statistics
from .layouts import (
    Order,
    arrange,
    inverse_of,
    is_dense_image,
    laid_out,
    order_of,
    strides_after,
)
from .match import Norm, norms_from
from .neighbours import widest

NAMES = {
    LAYER: "layer_norm",
    RMS: "rms_norm",
    GROUP: "group_norm",
    INSTANCE: "instance_norm",
    BATCH: "batch_norm",
}
#: The operands that have one value for each weight.
VECTORS = "weight", "bias", "running_mean", "running_var"
#: These tie the call to the axes of x in their own order.
BY_POSITION = {"residual", "scale", "shift"}


class Findings(NamedTuple):
    norms: list[Norm]
    #: Why the look-alikes are none.
    faults: list[str]


def formula_of(norm: Norm) -> str:
    """In the words of `normkit.torch.functional`."""
    how, rank = norm.how, len(facts(norm.x).shape)
    parts = [name for name in norm.operands if name not in ("x", "momentum", *VECTORS)]
    if how.norm <= RMS and norm.axes[-1] != rank - 1:
        parts.insert(0, f"over axis {', '.join(map(str, norm.axes))}")
    settings = settings_of(norm)
    for name in (
        "gate_first",
        "group_size",
        "eps_under_root",
        "zero_centered",
        "round_to",
        "activation",
    ):
        if value := getattr(settings, name):
            parts.append(name if value is True else f"{name}={str(value).removeprefix('torch.')}")
    return ("l2_norm" if how.l2 else NAMES[how.norm]) + (f" ({', '.join(parts)})" if parts else "")


def settings_of(norm: Norm) -> Settings:
    how, x, dtype = norm.how, facts(norm.x), facts(norm.result).dtype
    if how.drop_in:
        return how
    if how.norm <= RMS:
        shape = tuple(int(x.shape[axis]) for axis in norm.axes)
        how = how._replace(shape=shape, contiguous=True)
    is_last = norm.operands.keys() <= {"x", "residual"} and norm.factor == 1 and not how.activation
    needless = (wide_dtype(x.dtype, dtype), *([dtype] if is_last else []))
    return how._replace(dtype=dtype, round_to=None if how.round_to in needless else how.round_to)


# ---- What the new nodes call ----


def call_with(how: Settings) -> Callable[..., Results]:
    def norm(*operands: Any) -> Results:
        return serve(how, operands)

    return norm


class Frozen(torch.autograd.Function):
    """A BatchNorm that learns nothing. Like the original, it keeps a vector for backward, not x."""

    @staticmethod
    def forward(ctx: Any, how: Settings, *operands: Any) -> Tensor:
        given: Any = Operands(*operands)
        slope = (given.running_var.to(wide_dtype(given.x.dtype)) + how.eps).rsqrt()
        slope = slope if given.weight is None else slope * given.weight
        ctx.slope, ctx.others = slope.view(-1, *[1] * (given.x.dim() - 2)), len(operands) - 1
        return serve(how, operands)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return None, dy * ctx.slope.to(dy.dtype), *[None] * ctx.others


def call_frozen_with(how: Settings) -> Callable[..., Results]:
    def frozen_norm(*operands: Any) -> Results:
        return (Frozen.apply(how, *operands),)  # type: ignore[no-untyped-call]

    return frozen_norm


def is_frozen(norm: Norm) -> bool:
    how = norm.how
    tensors = {name: node for name, node in norm.operands.items() if is_tensor(node)}
    learns = {name for name, node in tensors.items() if facts(node).requires_grad}
    is_affine = not how.activation and tensors.keys() <= {"x", *VECTORS}
    is_usual = how.norm == BATCH and not how.training and not how.drop_in and is_affine
    return is_usual and learns == {"x"} and facts(norm.result).requires_grad


# ---- Writing the nodes ----


def operands_for(graph: Graph, norm: Norm, order: Order | None) -> list[Any]:
    """In the order of Operands, without the defaults at the end."""
    x, operands = facts(norm.x), dict(norm.operands)
    shape = tuple(int(x.shape[axis]) for axis in norm.axes)
    for name, node in norm.operands.items():
        if norm.how.drop_in or not is_tensor(node):
            continue
        if needs_copy(norm, name) and not is_frozen(norm):
            operands[name] = graph.call_method("clone", (node,))
        if name in VECTORS and facts(node).shape != shape:
            operands[name] = graph.call_method("reshape", (operands[name], shape))
        if name in ("x", *LIKE_X) and order:
            operands[name] = graph.call_method("permute", (operands[name], order))
    if norm.factor != 1:
        wide: dict[str, Any] = {
            "dtype": wide_dtype(x.dtype, facts(norm.result).dtype),
            "device": x.device,
        }
        if "weight" in operands:
            weight = graph.call_method("to", (operands["weight"],), wide)
            operands["weight"] = graph.call_function(operator.mul, (weight, norm.factor))
        else:
            operands["weight"] = graph.call_function(torch.full, (shape, norm.factor), wide)
    count = 1 + max(map(Operands._fields.index, operands))
    return list(Operands(**operands)[:count])


def write(graph: Graph, norm: Norm) -> tuple[Node, Node]:
    """Returns the nodes of the call and of its y."""
    how, x, result = settings_of(norm), facts(norm.x), facts(norm.result)
    order = unchanged = tuple(range(len(x.shape)))
    if how.drop_in:
        has_strides = True
    elif how.norm > RMS:
        how = how._replace(contiguous=result.strides == strides_after(result.shape, order))
        has_strides = how.contiguous or (is_dense_image(x) and x.strides == result.strides)
    else:
        if not BY_POSITION & norm.operands.keys():
            order, over_channels = arrange(result, norm.axes)
            how = how._replace(over_channels=over_channels)
        has_strides = strides_after(result.shape, order) == result.strides
    operands = operands_for(graph, norm, None if order == unchanged else order)
    function = call_frozen_with(how) if is_frozen(norm) else call_with(how)
    call = graph.call_function(function, tuple(operands))
    y = graph.call_function(operator.getitem, (call, 0))
    y.meta["is_fresh"] = True
    if order != unchanged:
        y = graph.call_method("permute", (y, inverse_of(order)))
    if not has_strides:
        is_fixed = all(type(each) is int for each in (*result.shape, *result.strides))
        layout = order_of(result), inverse_of(order_of(result))
        y = graph.call_function(laid_out, (y, *layout, result.strides if is_fixed else None))
        y.meta["disturbs"] = False
    return call, y


def substitute(old: Node, new: Node) -> None:
    new.meta[Facts] = facts(old)  # type: ignore[index]
    old.replace_all_uses_with(new)


def replace_norm(graph: Graph, norm: Norm) -> None:
    with graph.inserting_before(norm.result):
        call, y = write(graph, norm)
        call.meta.update(disturbs=any(map(updates_statistics, norm.nodes)), is_fresh=True)
        substitute(norm.result, y)
        if "residual" in norm.operands:
            total = graph.call_function(operator.getitem, (call, 1))
            total.meta["is_fresh"] = True
            stay = [user for user in norm.nodes[0].users if user in norm.nodes]
            norm.nodes[0].replace_all_uses_with(total, lambda user: user not in stay)
            total.meta[Facts] = facts(norm.nodes[0])  # type: ignore[index]
    # A node that something else reads as well, such as a mean that is returned, stays.
    for node in sorted(set(norm.nodes), reverse=True):
        if not node.users:
            graph.erase_node(node)


def rewrite(graph: Graph) -> Findings:
    findings, gone = Findings([], []), set[Node]()
    for node in list(graph.nodes):
        while node not in gone and (norm := first_norm_from(node, findings.faults)):
            replace_norm(graph, norm)
            findings.norms.append(norm)
            gone.update(each for each in norm.nodes if not each.users)
    return findings


def first_norm_from(node: Node, faults: list[str]) -> Norm | None:
    for found in norms_from(node):
        if isinstance(found, str):
            faults.append(found)
        elif math.prod(facts(found.x).shape) and (norm := widest(found)):
            return norm
    return None
