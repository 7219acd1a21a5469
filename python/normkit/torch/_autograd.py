"""The one autograd Function."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from . import _private
from ._call import Operands, Refusal, Results
from ._dropout import drop
from ._fallbacks import count_fallback, find_observer, find_obstacle
from ._formula import pytorch_only
from ._passes import Run, check_storage
from ._plan import Plan
from ._recovery import by_row, recover_input

Gradients = tuple[Tensor | None, ...]
#: Places among the Function's arguments, which are the plan and then the operands.
X, RESIDUAL = 1, 1 + Operands._fields.index("residual")


class Norm(torch.autograd.Function):
    """Takes a plan and the operands.

    Between a model's large operations, each line here misses the CPU's caches. So whatever can be
    decided once is decided in the plan.
    """

    @staticmethod
    def forward(ctx: Any, plan: Plan, *operands: Any) -> Any:
        results = plan.forward(*operands)
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*plan.pick(results + operands))
        if plan.outputs > 1 and results[1] is not None and not plan.wanted & {"x", "residual"}:
            ctx.mark_non_differentiable(results[1])
        return results[: plan.outputs]

    @staticmethod
    def backward(ctx: Any, dy: Any, dsum: Any = None, _: Any = None, drstd: Any = None) -> Any:
        plan, saved = ctx.plan, ctx.saved_tensors
        gradients = (
            backward_by_kernels(plan, dy, dsum, saved) if dy is not None and drstd is None else None
        )
        gradients = gradients or backward_by_formula(plan, dy, dsum, drstd, saved)
        if "residual" in plan.wanted and gradients[RESIDUAL] is None:
            return *gradients[:RESIDUAL], gradients[X], *gradients[RESIDUAL + 1 :]
        return gradients


def backward_by_kernels(plan: Any, dy: Tensor, dsum: Any, saved: Any) -> Gradients | None:
    """If they cannot serve, this counts why."""
    if is_grad_enabled():
        reason: str | None = "double backward"
    else:
        reason = "mode" if is_dynamo_compiling() else find_observer()
    run = plan.backward if reason is None else plan.backward_operator if reason == "mode" else None
    if run is not None:
        try:
            gradients: Gradients = run(dy, dsum, *saved)
        except Refusal:
            reason = find_obstacle(dy, dsum, *saved)
        else:
            return gradients
    count_fallback(reason or "layout")
    return None


def materialize(gradient: Tensor) -> Tensor:
    """Autograd may pass a gradient that is negated lazily, all zeros without memory, or freed."""
    if not is_compiling():
        if _private.is_zero_tensor(gradient):
            return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
        check_storage([gradient], ["gradient"])
    return gradient.resolve_neg()


def backward_by_formula(plan: Any, dy: Any, dsum: Any, drstd: Any, saved: Any) -> Gradients:
    x, named = saved[0], dict(zip(plan.saved[1:], saved[1:], strict=True))
    given = Operands(x, **{name: named[name] for name in Operands._fields if name in named})
    if unsaved := plan.unsaved_bias:  # its gradient does not depend on its value
        bias = torch.zeros(unsaved.shape, dtype=unsaved.dtype, device=x.device, requires_grad=True)
        given = given._replace(bias=bias)
    if not is_compiling():
        check_storage(given)
    if plan.how.memory_efficient:
        with torch.enable_grad():
            given = given._replace(x=recover_input(plan.how, given, named["rstd"]))
    dx, *gradients = differentiate(plan.formula, given, dy)
    if drstd is not None:
        drstd = by_row(plan.how, x, -drstd * named["rstd"] ** 3)
        drstd = drstd * given.x / math.prod(plan.how.shape)
    terms = [materialize(term) for term in (dx, dsum, drstd) if term is not None]
    result: list[Any] = [None, sum(terms[1:], terms[0]) if terms else None, *gradients]
    if plan.how.dropout and terms:
        result[RESIDUAL], result[X] = result[X], drop(plan.how, result[X], named["seed"])
    return tuple(result)


def differentiate(
    formula: Callable[[Operands], Results], given: Operands, dy: Tensor | None
) -> list[Tensor | None]:
    """Returns a gradient for each operand that requires one."""
    create_graph, gradients = is_grad_enabled(), {}
    with torch.enable_grad(), pytorch_only():
        # Aliases, or one operand's gradient would include what reaches it through another. A view
        # would change the strides of axes of size 1, from which PyTorch's kernels guess a layout.
        wanted = {
            name: tensor[...]
            for name, tensor in given._asdict().items()
            if isinstance(tensor, Tensor) and tensor.requires_grad
        }
        y = formula(given._replace(**wanted))[0]  # type: ignore[arg-type]
    if wanted and dy is not None:
        # PyTorch's InstanceNorm misreads a channels-last gradient.
        seed = materialize(dy).contiguous()
        found = torch.autograd.grad(y, list(wanted.values()), seed, create_graph=create_graph)
        gradients = dict(zip(wanted, found, strict=True))
    return [gradients.get(name) for name in Operands._fields]


# ---- Running a plan ----

record = _private.apply_of(Norm)
_private.call_backward_directly(Norm)


def on_copies(layouts: dict[int, torch.memory_format], run: Run, *operands: Any) -> Any:
    check_storage(operands)
    copies = list(operands)
    for place, layout in layouts.items():
        copies[place] = operands[place].clone(memory_format=layout)
    return run(*copies)


def run_then_update_statistics(run: Run, *operands: Any) -> Any:
    """Writes the running statistics last, with `copy_`, as PyTorch's InstanceNorm does.

    That raises their versions. And a checkpoint's second forward, which stops at the last saved
    tensor, leaves them alone.
    """
    given: Any = Operands(*operands)
    check_storage(given)
    mean, var = given.running_mean.clone(), given.running_var.clone()
    results = run(*given._replace(running_mean=mean, running_var=var))
    given.running_mean.copy_(mean)
    given.running_var.copy_(var)
    return results


def runner_of(plan: Plan) -> Run:
    """A function of the operands that returns the results."""
    run = partial(record, plan) if plan.wanted else plan.forward
    if plan.defers_statistics:
        run = partial(run_then_update_statistics, run)
    return partial(on_copies, plan.copies, run) if plan.copies else run
