"""Finds where a graph normalizes: as a call of one of PyTorch's norms, or written out.

A norm that is written out starts with a reduction. From there we follow the statistic through
each operation, and keep it in the form c * (v + eps)^p, where v is a mean square or a variance.
It is a norm if it ends up dividing the values that it was taken from. So the order and spelling
of the operations do not matter, and anything that leaves the form is a look-alike.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from .._call import BATCH, GROUP, LAYER, RMS, Settings
from .graph import (
    WHOLE_NORMS,
    axes_in,
    before_widening,
    constant,
    facts,
    is_aligned,
    is_tensor,
    number,
    operand_beside,
    spans,
    step_of,
)


@dataclass(frozen=True)
class Norm:
    """Nodes that one call of ours can replace."""

    how: Settings
    #: By their names in Operands. All but the momentum are nodes.
    operands: dict[str, Any]
    #: The axes of x that the weight spans.
    axes: tuple[int, ...]
    #: All that the call stands for. The last is its result.
    nodes: tuple[Node, ...]
    #: A number that multiplies the weight.
    factor: float = 1
    #: The types that the nodes round to on the way, and that the call does not.
    skipped: frozenset[torch.dtype] = field(default_factory=frozenset)

    @property
    def x(self) -> Node:
        node: Node = self.operands["x"]
        return node

    @property
    def result(self) -> Node:
        return self.nodes[-1]


def with_operand(norm: Norm, name: str, node: Node, *, reshapes: bool = True) -> Norm:
    """The kernels read any type, so the casts before an operand become part of the norm."""
    *steps, source = before_widening(node, reshapes=reshapes)
    return replace(norm, operands=norm.operands | {name: source}, nodes=(*steps, *norm.nodes))


# ---- Calls of PyTorch's norms ----


def whole_norm(node: Node, step: tuple[Any, ...]) -> Norm | None:
    """It is a drop-in, until a neighbour joins it."""
    running, momentum = (None, None), 0.0
    match step:
        case ("layer_norm", x, shape, weight, bias, eps):
            how = Settings(LAYER, True, constant(eps), constant(shape))
        case ("rms_norm", x, shape, weight, eps):
            how, bias = Settings(RMS, True, constant(eps), constant(shape)), None
        case ("group_norm", x, groups, weight, bias, eps):
            how = Settings(GROUP, True, constant(eps), groups=constant(groups))
        case ("batch_norm" | "instance_norm", x, mean, var, weight, bias, training, momentum, eps):
            how = Settings(WHOLE_NORMS[step[0]], True, constant(eps), training=training)
            running = mean, var
        case _:
            return None
    names = "x", "weight", "bias", "running_mean", "running_var"
    given = zip(names, (x, weight, bias, *running), strict=True)
    operands = {name: each for name, each in given if each is not None}
    if not all(map(is_tensor, operands.values())) or not isinstance(how.shape, tuple):
        return None
    if number(momentum) is None or any(isinstance(each, Node) for each in (*how, *how.shape)):
        return None
    rank = len(facts(x).shape)
    axes = tuple(range(rank - len(how.shape), rank)) if how.norm <= RMS else (1,)
    return Norm(how, operands | {"momentum": number(momentum)}, axes, (node,))


def l2_norm(node: Node) -> Norm | None:
    match step_of(node):
        case ("normalize", x, p, dim, eps) if is_tensor(x) and number(p) == 2:
            axes, eps = axes_in(x, dim), number(eps)
            if len(axes) == 1 and eps is not None and 0 < eps < math.inf:
                norm = Norm(Settings(RMS, False, eps, l2=True), {}, axes, (node,))
                return with_operand(norm, "x", x, reshapes=False)
    return None


# ---- Statistics ----


@dataclass(frozen=True)
class Statistic:
    """The last of `nodes` is factor * (v + eps)^power * weight."""

    #: v is taken from the values of x, over `axes`. Without an x, v is the stored `nodes[0]`.
    x: Node | None
    axes: tuple[int, ...]
    is_centred: bool
    nodes: tuple[Node, ...]
    factor: float = 1
    power: float = 1
    eps: float = 0
    #: What the length of x has been clamped to, as in `F.normalize`.
    least_length: float | None = None
    weight: Node | None = None
    #: Whether it has been broadcast, and so may not be reshaped any more.
    is_spread: bool = False


def count_of(x: Node, axes: tuple[int, ...]) -> int:
    return math.prod(int(facts(x).shape[axis]) for axis in axes)


def other_axes(x: Node, axes: tuple[int, ...]) -> list[int]:
    return [axis for axis in range(len(facts(x).shape)) if axis not in axes]


def mean_in(node: Any, x: Node, axes: tuple[int, ...]) -> list[Node] | None:
    """The nodes that make it, if it is the mean of x over those axes."""
    if not spans(node, facts(x).shape, other_axes(x, axes)):
        return None
    *steps, reduction = before_widening(node, reshapes=True)
    match step_of(reduction):
        case ("div", total, count) if number(count) == count_of(x, axes):
            steps, reduction, expected = [*steps, reduction], total, "sum"
        case _:
            expected = "mean"
    match step_of(reduction):
        case (name, values, dim, _) if name == expected and is_tensor(values):
            *casts, source = before_widening(values)
            if source is x and axes_in(values, dim) == axes:
                return [*casts, reduction, *steps]
    return None


def values_in(node: Node, axes: tuple[int, ...]) -> tuple[Node, bool, list[Node]]:
    """Gives x, whether the node is x less its mean rather than x itself, and the nodes between."""
    *steps, source = before_widening(node)
    match step_of(source):
        case ("sub", values, mean) if is_tensor(values):
            *casts, x = before_widening(values)
            if facts(x).shape == facts(source).shape and (nodes := mean_in(mean, x, axes)):
                return x, True, [*casts, *nodes, source, *steps]
    return source, False, steps


def base_of_square(node: Any) -> Node | None:
    match step_of(node):
        case ("square", base):
            pass
        case ("pow", base, exponent) if number(exponent) == 2:
            pass
        case ("mul", base, other) if base is other:
            pass
        case _:
            return None
    return base if is_tensor(base) else None


def reduction_at(node: Node) -> Statistic | None:
    """If the node sums squares, in whatever way."""
    steps: list[Node] = []
    match step_of(node):
        case ("mean" | "sum" as name, squares, dim, _) if is_tensor(squares):
            steps = before_widening(squares)
            values, correction = base_of_square(steps[-1]), None
        case ("var" | "std" as name, values, dim, unbiased, _, correction):
            correction = number(unbiased if correction is None else correction)
        case ("norm" as name, values, p, dim, _) if p in (2, "fro", None):
            correction = None
        case _:
            return None
    if values is None or not is_tensor(values) or not (axes := axes_in(values, dim)):
        return None
    count = count_of(values, axes)
    if name == "norm" and len(axes) > 1:  # it may be the spectral norm
        return None
    if name in ("var", "std") and (correction is None or correction >= count):
        return None
    x, is_centred, nodes = values_in(values, axes)
    power = 0.5 if name in ("std", "norm") else 1
    divisor = 1 if name in ("sum", "norm") else count - (correction or 0)
    is_centred = is_centred or correction is not None
    return Statistic(x, axes, is_centred, (*nodes, *steps, node), (count / divisor) ** power, power)


def stored_variance_at(node: Node) -> Statistic | None:
    """If the node adds a number to one value for each channel, as a frozen BatchNorm does."""
    match step_of(node):
        case ("add", a, b) if is_tensor(a) != is_tensor(b):
            variance, eps = (a, b) if is_tensor(a) else (b, a)
            is_vector = sum(1 for size in facts(variance).shape if size != 1) <= 1
            if is_vector and (eps := number(eps)) is not None:
                return Statistic(None, (1,), True, (variance, node), eps=eps)
    return None


EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1, "square": 2}


def raised(found: Statistic, exponent: float | None) -> Statistic | None:
    if not exponent or not abs(exponent) <= 2 or found.weight is not None:
        return None
    return scaled(replace(found, factor=1, power=found.power * exponent), found.factor**exponent)


def scaled(found: Statistic | None, factor: float | None) -> Statistic | None:
    """A negative factor would have no root, and an extreme one might overflow in the weight."""
    if found is None or factor is None or not 1e-15 < found.factor * factor < 1e15:
        return None
    return replace(found, factor=found.factor * factor)


def fits(found: Statistic) -> bool:
    """Whether each statistic meets its own values when it is broadcast."""
    if found.x is None or found.is_spread:
        return True
    return spans(found.nodes[-1], facts(found.x).shape, other_axes(found.x, found.axes))


def is_weight(found: Statistic, node: Any) -> bool:
    if found.weight is not None or not is_tensor(node):
        return False
    if found.x is None:
        return is_aligned(node, found.nodes[-1])
    return fits(found) and spans(node, facts(found.x).shape, found.axes)


def after(found: Statistic, user: Node) -> Statistic | None:
    """The statistic one operation later, if that keeps the form."""
    last = found.nodes[-1]
    is_variance = found.power == 1 and found.weight is None and found.least_length is None
    if (term := operand_beside(user, "add", last)) is not None:
        eps = number(term) if is_variance else None
        return None if eps is None else replace(found, eps=found.eps + eps / found.factor)
    if (other := operand_beside(user, "mul", last)) is not None:
        if found.power == -0.5 and is_weight(found, other):
            return replace(found, weight=other, is_spread=True)
        return scaled(found, number(other))
    match step_of(user):
        case ("cast", _):
            return found
        case ("reshape", _) if not found.is_spread or found.x is None:
            return found
        case ("expand", _) if found.x and fits(found):
            is_whole = facts(user).shape == facts(found.x).shape
            return replace(found, is_spread=True) if is_whole else None
        case (name, _) if name in EXPONENTS:
            return raised(found, EXPONENTS[name])
        case ("clamp", _, least, None) | ("clamp_min", _, least) if step_of(last)[:1] == ("norm",):
            is_usual = not found.is_centred and 0 < (number(least) or 0) < math.inf
            return replace(found, least_length=number(least)) if is_usual else None
        case ("pow", base, exponent) if base is last:
            return raised(found, number(exponent))
        case ("div", top, bottom) if top is last and (divisor := number(bottom)):
            return scaled(found, 1 / divisor)
        case ("div", top, bottom) if bottom is last and top is not last:
            if found.power == 0.5 and is_weight(found, top):
                inverse = raised(found, -1)
                return inverse and replace(inverse, weight=top, is_spread=True)
            return scaled(raised(found, -1), number(top))
        case ("sub", top, square) if top is last and is_variance and found.x and fits(found):
            # The mean square, less the squared mean.
            nodes = mean_in(base_of_square(square), found.x, found.axes)
            if nodes and found.factor == 1 and not found.is_centred:
                return replace(found, is_centred=True, nodes=(*nodes, square, *found.nodes))
    return None


# ---- Dividing by a statistic ----


def quotient_at(found: Statistic, user: Node) -> tuple[Statistic, Node] | None:
    """If the user divides a tensor by the root: the statistic as its multiplier, and the tensor."""
    last = found.nodes[-1]
    multiplier: Statistic | None = found
    match step_of(user):
        case ("div", top, bottom) if bottom is last and top is not last:
            multiplier = raised(found, -1)
        case _:
            top = operand_beside(user, "mul", last)
    if multiplier is None or multiplier.power != -0.5 or not is_tensor(top):
        return None
    is_usual = 0 <= found.eps < math.inf and facts(user).shape == facts(top).shape
    return (multiplier, top) if is_usual and fits(found) else None


def assemble(how: Settings, x: Node, found: Statistic, nodes: list[Node]) -> Norm:
    skipped = frozenset(facts(node).dtype for node in nodes[:-1])
    factor = 1 if math.isclose(found.factor, 1, rel_tol=1e-15) else found.factor
    norm = Norm(how, {"x": x}, found.axes, tuple(nodes), factor, skipped)
    return norm if found.weight is None else with_operand(norm, "weight", found.weight)


def measured_norm(found: Statistic, top: Node, user: Node) -> Norm | None:
    x, is_centred, nodes = values_in(top, found.axes)
    if x is found.x and is_centred == found.is_centred:
        how = Settings(LAYER if is_centred else RMS, False, found.eps)
        count = count_of(x, found.axes)
        factor_of_l2 = found.factor * math.sqrt(count)
        if found.least_length is not None:
            how = how._replace(eps=found.least_length, l2=True)
        elif not is_centred and count > 1 and math.isclose(factor_of_l2, 1, rel_tol=1e-15):
            how = how._replace(eps=found.eps * count, l2=True, eps_under_root=True)
        found = replace(found, factor=factor_of_l2) if how.l2 else found
        return assemble(how, x, found, [*nodes, *found.nodes, user])
    match step_of(top):
        case ("mul", a, b):  # as in `weight * x * rsqrt(v)`
            for values, other in ((a, b), (b, a)):
                weighted = replace(found, weight=other) if is_weight(found, other) else None
                if is_tensor(values) and (more := weighted or scaled(found, number(other))):
                    more = replace(more, nodes=(top, *more.nodes))
                    if norm := measured_norm(more, values, user):
                        return norm
    return None


def is_by_channel(node: Any, x: Node) -> bool:
    return len(facts(x).shape) > 1 and spans(node, facts(x).shape, [1])


def frozen_norm(found: Statistic, top: Node, user: Node) -> Norm | None:
    """Either (x - mean) * scale, or x * scale + (bias - mean * scale)."""
    variance, *nodes = found.nodes
    if found.factor != 1 or not is_by_channel(found.nodes[-1], top):
        return None
    match step_of(top):
        case ("sub", x, mean) if is_tensor(x) and is_by_channel(mean, top):
            vectors, nodes = {"running_mean": mean}, [*nodes, top, user]
        case _:
            if (folded := folded_mean(found.nodes[-1], user)) is None:
                return None
            x, (vectors, later) = top, folded
            nodes += later
    vectors["running_var"] = variance
    is_learned = facts(vectors["running_mean"]).requires_grad or facts(variance).requires_grad
    if is_learned or facts(x).shape != facts(top).shape:
        return None
    norm = assemble(Settings(BATCH, False, found.eps, training=False), x, found, nodes)
    for name, vector in vectors.items():
        norm = with_operand(norm, name, vector)
    return with_operand(norm, "x", x, reshapes=False)


def folded_mean(scale: Node, product: Node) -> tuple[dict[str, Node], list[Node]] | None:
    """Reads `product + (bias - mean * scale)`, and gives those two vectors and the nodes."""
    if len(product.users) != 1:
        return None
    (total,) = product.users
    shift = operand_beside(total, "add", product)
    if not is_by_channel(shift, product):
        return None
    *steps, shift = before_widening(shift, reshapes=True)
    match step_of(shift):
        case ("sub", bias, moved) if is_aligned(bias, shift) and is_aligned(moved, shift):
            for each in before_widening(scale, reshapes=True):
                mean = operand_beside(moved, "mul", each)
                if is_aligned(mean, each):
                    vectors = {"running_mean": mean, "bias": bias}
                    return vectors, [moved, shift, *steps, product, total]
    return None


# ---- Searching ----


def fault_in(found: Statistic, user: Node) -> str | None:
    """For the report: why an operation on the statistic makes no norm of ours."""
    if found.x is None:
        return None
    if found.power != 1 and number(operand_beside(user, "add", found.nodes[-1])):
        return "eps is outside the root"
    if (quotient := quotient_at(found, user)) and found.is_centred:
        is_uncentred = values_in(quotient[1], found.axes)[:2] == (found.x, False)
        return "the variance is centred, but the values are not" if is_uncentred else None
    return None


def follow(found: Statistic) -> Iterator[Norm | str]:
    for user in found.nodes[-1].users:
        complete = measured_norm if found.x else frozen_norm
        if (quotient := quotient_at(found, user)) and (norm := complete(*quotient, user)):
            yield norm
        elif later := after(found, user):
            yield from follow(replace(later, nodes=(*later.nodes, user)))
        elif fault := fault_in(found, user):
            yield fault


def norms_from(node: Node) -> Iterator[Norm | str]:
    """The norms that start at this node, and the faults of the look-alikes that do."""
    if not is_tensor(node) or 0 in facts(node).shape:
        return
    if norm := whole_norm(node, step_of(node)) or l2_norm(node):
        yield norm
    elif found := reduction_at(node) or stored_variance_at(node):
        yield from follow(found)
