"""The one autograd Function."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from .._core import torch_signature
from . import _private
from ._call import INSTANCE, Operands, Refusal, Results
from ._fallbacks import count_fallback, find_observer, find_obstacle
from ._formula import pytorch_only
from ._passes import Run
from ._plan import Plan
from ._recovery import by_row, recover_input

Gradients = tuple[Tensor | None, ...]
#: Places among the Function's arguments, which are the plan and then the operands.
X, RESIDUAL = 1, 1 + Operands._fields.index("residual")


class Norm(torch.autograd.Function):
    """Returns y, the sum, mean and rstd. Without x, a second derivative must go through rstd."""

    @staticmethod
    def forward(
        ctx: Any,
        plan: Plan,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Any = None,
        running_var: Any = None,
        momentum: float = 0.0,
        residual: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
    ) -> Gradients:
        if running_mean is not None and (running_mean.requires_grad or running_var.requires_grad):
            raise Refusal
        y, total, mean, rstd = plan.forward(
            x, weight, bias, running_mean, running_var, momentum, residual, scale, shift
        )
        how, ctx.plan = plan.how, plan
        ctx.set_materialize_grads(False)
        if total is not None and not (ctx.needs_input_grad[X] or ctx.needs_input_grad[RESIDUAL]):
            ctx.mark_non_differentiable(total)
        if how.memory_efficient:
            ctx.save_for_backward(y, weight, bias, scale, shift, None, rstd)
            return y, total, mean, rstd
        if not how.training:  # copies, since training may change them before backward
            mean, rstd = running_mean.clone(), running_var.clone()
        bias = None if plan.unsaved_bias else bias
        ctx.save_for_backward(x if total is None else total, weight, bias, scale, shift, mean, rstd)
        return (y, total, mean, rstd) if how.return_statistics else (y, total, None, None)

    @staticmethod
    def backward(ctx: Any, dy: Any, dsum: Any, dmean: Any, drstd: Any) -> Gradients:
        plan, wanted, saved = ctx.plan, ctx.needs_input_grad, ctx.saved_tensors
        shares_dx = len(wanted) > RESIDUAL and wanted[RESIDUAL]
        if shares_dx:
            wanted = (False, True, *wanted[X + 1 :])
        gradients = None
        if dy is not None and drstd is None:
            gradients = by_kernels(plan, wanted, dy, dsum, saved)
        if gradients is None:
            gradients = by_formula(plan, dy, dsum, drstd, saved)
        if shares_dx and gradients[RESIDUAL] is None:
            return *gradients[:RESIDUAL], gradients[X], *gradients[RESIDUAL + 1 :]
        return gradients


def by_kernels(plan: Any, wanted: Any, dy: Tensor, dsum: Any, saved: Any) -> Gradients | None:
    """If they cannot serve, this counts why."""
    reason = (
        "double backward" if is_grad_enabled() else "mode" if is_compiling() else find_observer()
    )
    run = plan.backward if reason is None else plan.backward_operator if reason == "mode" else None
    if run is not None:
        try:
            gradients: Gradients = run(wanted, dy, dsum, *saved)
        except Refusal:
            reason = find_obstacle(dy, dsum, *saved)
        else:
            return gradients
    count_fallback(reason or "layout")
    return None


def materialize(gradient: Tensor) -> Tensor:
    """Autograd may pass a gradient that is negated lazily, or all zeros without memory."""
    if not is_compiling() and _private.is_zero_tensor(gradient):
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    return gradient.resolve_neg()


def by_formula(plan: Any, dy: Any, dsum: Any, drstd: Any, saved: Any) -> Gradients:
    x, weight, bias, scale, shift, mean, rstd = saved
    if unsaved := plan.unsaved_bias:  # its gradient does not depend on its value
        bias = torch.zeros(unsaved.shape, dtype=unsaved.dtype, device=x.device, requires_grad=True)
    running_mean, running_var = (None, None) if plan.how.training else (mean, rstd)
    given = Operands(x, weight, bias, running_mean, running_var, scale=scale, shift=shift)
    if not is_compiling():
        torch_signature(given)  # raises if a storage has been freed
    if plan.how.memory_efficient:
        with torch.enable_grad():
            given = given._replace(x=recover_input(plan.how, given, rstd))
    dx, *gradients = differentiate(plan.formula, given, dy)
    if drstd is not None:
        drstd = by_row(plan.how, x, -drstd * rstd**3) * given.x / math.prod(plan.how.shape)
    terms = [materialize(term) for term in (dx, dsum, drstd) if term is not None]
    return None, sum(terms[1:], terms[0]) if terms else None, *gradients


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


def on_copies(layouts: dict[int, torch.memory_format], run: Run, *operands: Any) -> Any:
    copies = list(operands)
    for place, layout in layouts.items():
        copies[place] = operands[place].clone(memory_format=layout)
    return run(*copies)


def updating_last(run: Run, *operands: Any) -> Any:
    """A checkpoint's second forward stops at the last saved tensor. PyTorch's InstanceNorm has
    not changed its running statistics by then, and so must ours not have."""
    given = Operands(*operands)
    if given.running_mean is None or given.running_var is None:
        return run(*operands)
    mean, var = given.running_mean.clone(), given.running_var.clone()
    results = run(*given._replace(running_mean=mean, running_var=var))
    given.running_mean.copy_(mean)
    given.running_var.copy_(var)
    return results


def runner_of(plan: Plan) -> Run:
    """A function of the operands that returns the results."""
    run = plan.forward if plan.backward is None else partial(record, plan)
    if plan.backward is not None and plan.how.norm == INSTANCE and plan.how.training:
        run = partial(updating_last, run)
    return partial(on_copies, plan.copies, run) if plan.copies else run
