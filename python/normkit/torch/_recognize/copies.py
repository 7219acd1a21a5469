"""Tells which operands a rewritten norm must copy for its backward."""

from torch.fx import Node

from .._call import Operands, has_epilogue
from .graph import facts, is_alias, is_fresh, is_tensor, step_of
from .layouts import is_dense_image
from .match import Norm

#: Their backward reads their input.
SAVE_INPUT = {"pow", "square", "var", "std", "norm", "normalize", "silu"}


def is_saved(node: Node, by: tuple[Node, ...]) -> bool:
    return any(is_saved_by(user, node, by) for user in node.users if user in by)


def is_saved_by(user: Node, node: Node, among: tuple[Node, ...]) -> bool:
    match step_of(user):
        case ("mul" | "div", a, b):
            other = b if a is node else a
            return is_tensor(other) and facts(other).requires_grad
        case ("layer_norm", x, _, vector, *_) | ("batch_norm", x, _, _, vector, *_):
            return node in (x, vector)
        case ("group_norm", x, _, vector, *_):
            return node is vector or (node is x and is_dense_image(facts(x)))
        case (name, *_) if name in SAVE_INPUT:
            return facts(node).requires_grad
    return is_alias(user) and is_saved(user, among)


def needs_copy(norm: Norm, name: str) -> bool:
    """Our backward reads the operands. If the original's does not, the program is free to change
    one in place meanwhile, and we must then keep a copy."""
    node, given = norm.operands[name], Operands(**norm.operands)
    is_summed = "residual" in norm.operands and name in ("x", "residual")
    if not facts(norm.result).requires_grad or is_summed or name.startswith("running"):
        return False
    if name == "bias" and not (has_epilogue(norm.how, given) or given.scale is not None):
        return False
    others = [user for user in node.users if user not in norm.nodes]
    may_change = not is_fresh(node) or not all(map(is_fresh, others))
    return may_change and not is_saved(node, norm.nodes)
