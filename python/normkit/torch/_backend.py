"""`torch.compile(model, backend="normkit")`: eager PyTorch, with each norm and its neighbours
joined into one call of ours. PyTorch finds it by an entry point. It generates no kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx

from . import _compile, _private
from ._call import GROUP, Operands, Results, Settings
from ._fallbacks import MOST_AXES, takes_cuda
from ._recognize.graph import describe, spelling_of
from ._recognize.rewrite import rewrite
from ._route import serve

#: They change a tensor's shape in place, and the graph then has only its last shape.
RESHAPES_IN_PLACE = {"as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "t_"}
RESHAPES_IN_PLACE |= {"swapaxes_", "swapdims_", "transpose_", "unsqueeze_"}


def is_servable(example: object) -> bool:
    if not isinstance(example, Tensor) or not _private.is_fake_of_plain_tensor(example):
        return False
    is_ours = example.device.type == "cpu" or (example.device.type == "cuda" and takes_cuda())
    # A size that depends on values cannot be compared with another.
    has_sizes = all(_private.hint_of(size) is not None for size in example.shape)
    return is_ours and has_sizes and example.dim() <= MOST_AXES


def run_directly(always: bool, *arguments: Any) -> Results:
    count = len(Operands._fields)
    how = Settings(*arguments[count:])
    return serve(how._replace(shape=tuple(how.shape)), arguments[:count])


def replace_operator(graph: fx.Graph, node: fx.Node) -> None:
    """Our operator is for compilers that plan its call once. Run as it is, it would plan each time.

    A converted GroupNorm becomes one by default, and is turned back so that it can be joined.
    """
    count = len(Operands._fields)
    arguments: Any = node.args[1:]
    given, how = Operands(*arguments[:count]), Settings(*arguments[count:])
    if not (how.drop_in and how.norm == GROUP):
        node.target = run_directly
        return
    for y in list(node.users):
        y.target, y.args = F.group_norm, (given.x, how.groups, given.weight, given.bias, how.eps)
    graph.erase_node(node)


def tidy(graph: fx.Graph) -> None:
    """Takes out what the compiler has recorded of the way through a converted norm."""
    for node in list(graph.nodes):
        if node.target is _compile.operator:
            replace_operator(graph, node)
        elif node.target in (getattr, _private.are_transforms_active) and not node.users:
            graph.erase_node(node)


def backend(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    tidy(module.graph)
    nodes = list(module.graph.nodes)
    for node in nodes:
        if getattr(node.target, "__name__", None) == "tag_activation_checkpoint":
            backend(getattr(module, node.args[0].target), ())
    if not any(spelling_of(node) in RESHAPES_IN_PLACE for node in nodes):
        for node in nodes:
            if is_servable(example := node.meta.get("example_value")):
                describe(node, example, example.requires_grad)
        rewrite(module.graph)
    module.recompile()
    return module.forward
