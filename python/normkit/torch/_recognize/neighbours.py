"""Extends a norm over the operations before and after it that the kernels can do too.

The kernels may leave out a rounding of the original's, which makes the result more accurate. They
may not where the result has a wider type, since the rounding is then plain to see in it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch.fx import Node

from .._call import GROUP, INSTANCE, RMS
from .copies import needs_copy
from .graph import (
    before_widening,
    disturbs,
    facts,
    holds,
    is_alias,
    is_tensor,
    number,
    operand_beside,
    spans,
    step_of,
    updates_statistics,
)
from .layouts import is_packed
from .match import Norm, with_operand

#: Takes a norm and the one user of its result, and gives the norm with that done too, or None.
Stage = Callable[[Norm, Node], Norm | None]


def with_settings(norm: Norm, **settings: Any) -> Norm:
    return replace(norm, how=norm.how._replace(**settings))


def shape_of(norm: Norm) -> tuple[int, ...]:
    return facts(norm.result).shape


def is_over_rows(norm: Norm) -> bool:
    rank = len(shape_of(norm))
    return norm.how.norm <= RMS and norm.axes == tuple(range(rank - len(norm.axes), rank))


def less_one(node: Any) -> Node | None:
    """The tensor t, if the node is 1 + t."""
    match step_of(node):
        case ("add", a, b) if is_tensor(a) != is_tensor(b):
            tensor, term = (a, b) if is_tensor(a) else (b, a)
            return tensor if number(term) == 1 else None
    return None


def with_gate(norm: Norm, opened: Any, shape: tuple[int, ...]) -> Norm | None:
    """If `opened` is the activation of a gate of that shape."""
    if norm.how.norm > RMS or "gate" in norm.operands or not is_tensor(opened):
        return None
    nodes = before_widening(opened)
    match step_of(nodes[-1]):
        case ("silu" | "sigmoid" as name, gate, *_) if (
            is_tensor(gate) and facts(gate).shape == shape
        ):
            skipped = norm.skipped | {facts(nodes[-1]).dtype}
            norm = replace(norm, nodes=(*nodes, *norm.nodes), skipped=skipped)
            norm = with_operand(norm, "gate", gate, reshapes=False)
            return with_settings(norm, gate_activation=name)
    return None


# ---- Groups ----


def in_groups(norm: Norm) -> Norm | None:
    """The same norm as one over the last two axes, with a statistic for each run along the last."""
    shape = shape_of(norm)
    is_plain = norm.operands.keys() <= {"x"} and not norm.how.l2 and not norm.how.group_size
    if not is_over_rows(norm) or len(norm.axes) != 1 or len(shape) < 2:
        return None
    wider = replace(norm, axes=(len(shape) - 2, len(shape) - 1))
    if shape[-2] == 1:
        return wider
    return with_settings(wider, group_size=int(shape[-1])) if is_plain else None


def rejoined(norm: Norm, user: Node) -> Norm | None:
    """If the last axis was split for the norm, and the user joins it again."""
    grouped = norm if len(norm.axes) == 2 and is_over_rows(norm) else in_groups(norm)
    if grouped is None or not norm.operands.keys() <= {"x", "weight", "bias"}:
        return None
    match step_of(norm.x), step_of(user):
        case ("reshape", whole), ("reshape", _) if facts(whole).shape == facts(user).shape:
            shape = facts(whole).shape
            if shape and shape[-1] == math.prod(shape_of(norm)[-2:]):
                grouped = replace(grouped, axes=(len(shape) - 1,), nodes=(norm.x, *norm.nodes))
                return with_operand(grouped, "x", whole, reshapes=False)
    return None


# ---- After the norm ----


def times_number(norm: Norm, user: Node) -> Norm | None:
    factor = number(operand_beside(user, "mul", norm.result))
    if factor is None or not math.isfinite(factor) or norm.how.norm > RMS:
        return None
    product = norm.factor * factor
    return replace(norm, factor=1 if math.isclose(product, 1, rel_tol=1e-15) else product)


def weight(norm: Norm, user: Node) -> Norm | None:
    vector = operand_beside(user, "mul", norm.result)
    if is_tensor(vector) and len(facts(vector).shape) == 2 < len(shape_of(norm)):
        is_by_head = not spans(vector, shape_of(norm), norm.axes)
        norm = (in_groups(norm) if is_by_head else None) or norm
    if "weight" in norm.operands or not spans(vector, shape_of(norm), norm.axes):
        return None
    # The kernels add the 1 in float32 or wider, so a sum that is rounded further stays outside.
    centred = less_one(vector) if facts(vector).dtype.itemsize >= 4 else None
    if centred is None or norm.how.norm > RMS or norm.factor != 1:
        return with_operand(norm, "weight", vector)
    norm = replace(norm, nodes=(vector, *norm.nodes), skipped=norm.skipped | {facts(vector).dtype})
    return with_settings(with_operand(norm, "weight", centred), zero_centered=True)


def bias(norm: Norm, user: Node) -> Norm | None:
    vector = operand_beside(user, "add", norm.result)
    is_bias = spans(vector, shape_of(norm), norm.axes)
    return with_operand(norm, "bias", vector) if is_bias else None


def is_by_sample(norm: Norm, node: Any) -> bool:
    has_samples = norm.how.norm == GROUP or (is_over_rows(norm) and 0 not in norm.axes)
    return has_samples and spans(node, shape_of(norm), (0, *norm.axes))


def scale(norm: Norm, user: Node) -> Norm | None:
    total = operand_beside(user, "mul", norm.result)
    if (rows := less_one(total)) is None or not is_by_sample(norm, rows):
        return None
    norm = replace(norm, nodes=(total, *norm.nodes), skipped=norm.skipped | {facts(total).dtype})
    return with_operand(norm, "scale", rows, reshapes=False)


def shift(norm: Norm, user: Node) -> Norm | None:
    rows = operand_beside(user, "add", norm.result)
    return with_operand(norm, "shift", rows, reshapes=False) if is_by_sample(norm, rows) else None


def shortcut(norm: Norm, user: Node) -> Norm | None:
    other = operand_beside(user, "add", norm.result)
    if norm.how.norm <= RMS or not is_tensor(other) or facts(other).shape != shape_of(norm):
        return None
    return with_operand(norm, "shortcut", other, reshapes=False)


def activation(norm: Norm, user: Node) -> Norm | None:
    match step_of(user):
        case ("relu" | "silu" as name, _, _) | ("gelu" as name, _, "none"):
            return with_settings(norm, activation=name)
        case ("leaky_relu", _, slope, _) if 0 <= (number(slope) or -1) < math.inf:
            return with_settings(norm, activation="leaky_relu", negative_slope=number(slope))
    return None


def gate(norm: Norm, user: Node) -> Norm | None:
    return with_gate(norm, operand_beside(user, "mul", norm.result), shape_of(norm))


#: In the kernels' order.
STAGES: list[Stage] = [weight, bias, scale, shift, shortcut, activation, gate]


def is_bare(norm: Norm, stages: list[Stage]) -> bool:
    """Whether its result is still the normalized value, which the kernels can round."""
    return stages == STAGES and norm.how.norm <= RMS and norm.factor == 1


def with_rounding(norm: Norm, stages: list[Stage]) -> Norm:
    """Accounts for the type of its result, which is about to become an intermediate value."""
    dtype, rounded = facts(norm.result).dtype, norm.how.round_to
    if is_bare(norm, stages) and (rounded is None or holds(rounded, dtype)):
        return with_settings(norm, round_to=dtype)
    return replace(norm, skipped=norm.skipped | {dtype})


def extended(norm: Norm, stages: list[Stage], user: Node) -> tuple[Norm, list[Stage]] | None:
    """The norm with its user done too, and the stages that can still follow."""
    if not is_tensor(user):
        return None
    if facts(user).shape != shape_of(norm):
        whole = rejoined(norm, user)
        return None if whole is None else (whole, stages)
    norm = with_rounding(norm, stages)
    if step_of(user)[:1] == ("cast",) or number(operand_beside(user, "add", norm.result)) == 0:
        return norm, stages
    is_before_bias = bias in stages and not norm.how.zero_centered
    if is_before_bias and (longer := times_number(norm, user)):
        return longer, stages
    for place, stage in enumerate(stages):
        if longer := stage(norm, user):
            return longer, stages[place + 1 :]
    return None


def extensions(norm: Norm) -> Iterator[Norm]:
    """Each has one more of the operations that follow."""
    done = bias if "bias" in norm.operands else weight if "weight" in norm.operands else None
    stages = STAGES[STAGES.index(done) + 1 :] if done else STAGES
    while len(norm.result.users) == 1:
        (user,) = norm.result.users
        if (longer := extended(norm, stages, user)) is None:
            return
        norm, stages = longer
        norm = replace(norm, nodes=(*norm.nodes, user))
        yield norm


# ---- Before the norm ----


def with_gate_first(norm: Norm) -> Norm | None:
    product = norm.x
    match step_of(product):
        case ("mul", a, b) if all(user in norm.nodes for user in product.users):
            shape, skipped = facts(product).shape, norm.skipped | {facts(product).dtype}
            norm = replace(norm, nodes=(product, *norm.nodes), skipped=skipped)
            for x, opened in ((a, b), (b, a)):
                if (
                    is_tensor(x)
                    and facts(x).shape == shape
                    and (gated := with_gate(norm, opened, shape))
                ):
                    return with_settings(
                        with_operand(gated, "x", x, reshapes=False), gate_first=True
                    )
    return None


def with_residual(norm: Norm) -> Norm | None:
    """The call also returns the sum, so its other users must come after the call."""
    total = norm.x
    is_other_operand_too = list(norm.operands.values()).count(total) > 1
    if not is_over_rows(norm) or is_other_operand_too or needs_copy(norm, "x"):
        return None
    match step_of(total):
        case ("add", a, b) if is_tensor(a) and is_tensor(b):
            others = [user for user in total.users if user not in norm.nodes]
            is_whole = facts(a).shape == facts(b).shape and facts(a).device == facts(b).device
            is_plain = is_packed(facts(total)) and facts(total)[:2] == facts(norm.result)[:2]
            if is_whole and is_plain and all(user > norm.result for user in others):
                operands = norm.operands | {"x": a, "residual": b}
                norm = replace(norm, operands=operands, nodes=(total, *norm.nodes))
                return with_settings(norm, sum_dtype=facts(total).dtype, return_sum=True)
    return None


# ---- Choosing ----


def is_undisturbed(norm: Norm) -> bool:
    """The call reads its operands where the last node was, and so later than the others did."""
    own = set(norm.nodes)
    node = min(each for each in own if each is norm.result or not is_alias(each))
    while node is not norm.result:
        if node not in own and disturbs(node):
            return False
        node = node.next
    return True


def is_faithful(norm: Norm) -> bool:
    result = facts(norm.result)
    tensors = filter(is_tensor, norm.operands.values())
    return (
        all(holds(dtype, result.dtype) for dtype in norm.skipped)
        and all(facts(each).device == result.device for each in tensors)
        and is_undisturbed(norm)
    )


def can_move(norm: Norm) -> bool:
    """Whether nothing would see the running statistics change later than they did."""
    if not updates_statistics(norm.result):
        return True
    running = norm.operands["running_mean"], norm.operands["running_var"]
    is_alone = all(each.op == "placeholder" and len(each.users) == 1 for each in running)
    return is_alone and norm.how.norm != INSTANCE


def as_our_own(norm: Norm) -> Norm:
    """A drop-in takes only what PyTorch's function does. Our own call takes more."""
    for name in ("x", "weight", "bias") if norm.how.drop_in else ():
        if name in norm.operands:
            norm = with_operand(norm, name, norm.operands[name], reshapes=False)
    return with_settings(norm, drop_in=False)


def widest(core: Norm) -> Norm | None:
    """The norm with as many of its neighbours as can join it. None if even it alone must stay."""
    own = as_our_own(core)
    choices = [own, *extensions(own)] if can_move(core) else [own]
    norm = next(filter(is_faithful, reversed(choices)), None)
    for before in (with_gate_first, with_residual):
        if norm and (joined := before(norm)) and is_faithful(joined):
            return joined
    if core.how.drop_in and (norm is None or all(map(is_alias, set(norm.nodes) - {core.result}))):
        return core
    return norm
