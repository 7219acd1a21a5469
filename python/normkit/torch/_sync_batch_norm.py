"""BatchNorm over the samples of all processes."""

import copy
import numbers
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._options import Norm, Options
from . import _call, _forwards, _private
from ._autograd import materialize, runner_of
from ._block import hand_over, is_in_block
from ._call import BATCH, Operands, Results, Settings
from ._fallbacks import count_fallback, find_observer, find_obstacle
from ._formula import Reduction, check_lengths, finish, measure, update_running, without_padding
from ._forwards import Serve
from ._modules import replace
from ._passes import Pass, Result, check_storage, dense
from ._plan import Plan, in_layout_of, options_of, own_output
from ._route import serve

PADDING = "mask", "lengths"

# ---- By the kernels ----


def run(step: int, backward: bool, options: Options, result: Result, **inputs: Any) -> Tensor:
    described = Pass(step, backward, options, tuple(inputs), (result,))
    tensor: Tensor = described.prepare(inputs["x"].device)(*inputs.values())[0]
    return tensor


def forward(group: Any, options: Options, y: Result, *operands: Any) -> Any:
    x = operands[0]
    shaped = dense("moments", [4, x.shape[1]], torch.float64)
    named = Operands(*operands)._asdict()
    own = run(Norm.OWN_PART, False, options, shaped, x=x, **{name: named[name] for name in PADDING})
    parts = own.new_empty((dist.get_world_size(group), *own.shape))
    dist.all_gather(list(parts), own, group)
    moments = run(Norm.MERGE_PARTS, False, Options(), shaped, x=parts)
    return run(BATCH, False, options, y, **named, moments=moments), None, moments, None


def backward(
    group: Any, options: Options, y: Result, wanted: frozenset[str], dy: Tensor, *others: Any
) -> Any:
    _, x, weight, bias, moments, *padding = others
    inputs = {"x": x, "dy": materialize(dy), "weight": weight, "moments": moments}
    inputs |= zip(PADDING, padding, strict=True)
    shaped = dense("gradient_sums", [2, x.shape[1]], torch.float64)
    sums = run(Norm.OWN_PART, True, options, shaped, **inputs)
    # These stay this process's own, like any layer's, for the trainer to average.
    dweight = sums[0].to(weight.dtype, copy=True) if "weight" in wanted else None
    dbias = sums[1].to(bias.dtype, copy=True) if "bias" in wanted else None
    dx = None
    if "x" in wanted:
        dist.all_reduce(sums, group=group)
        dx = run(BATCH, True, options, y._replace(name="dx"), **inputs, gradient_sums=sums)
    return None, dx, dweight, dbias, *[None] * (len(Operands._fields) - 3)


def by_kernels(group: Any, how: Settings, given: Operands) -> Results:
    x, options = given.x, options_of(how, given.x)
    y = own_output(how, x)
    plan = Plan(how, partial(forward, group, options, y), wanted=_call.wanted_of(given))
    if plan.wanted:
        plan.save(
            {"x": "x", "weight": "weight", "bias": "bias", "moments": "mean"}
            | {name: name for name in PADDING}
        )
        plan.backward = partial(backward, group, options, y, plan.wanted)
        plan.backward = partial(in_layout_of, y, plan.backward) if x.is_cuda else plan.backward
        plan.formula = partial(by_formula, group, how)
    results: Results = runner_of(plan)(*given)
    return results


# ---- By the formula ----


class SumOverProcesses(torch.autograd.Function):
    """PyTorch's differentiable all-reduce is deprecated."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, own.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return SumOverProcesses.apply(gradient, ctx.group), None  # type: ignore[no-untyped-call]


class AcrossProcesses(Reduction):
    def __init__(self, group: Any, x: Tensor, mask: Tensor | None) -> None:
        everywhere = x.new_ones([], dtype=torch.bool).expand(x.shape)
        super().__init__([0, *range(2, x.dim())], everywhere if mask is None else mask)
        self.group = group

    def total(self, x: Tensor) -> Tensor:
        total: Tensor = SumOverProcesses.apply(super().total(x), self.group)  # type: ignore[no-untyped-call]
        return total

    def own_extremes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        low, high = super().own_extremes(x)
        both = torch.stack([-low, high])
        dist.all_reduce(both, dist.ReduceOp.MAX, self.group)
        return -both[0], both[1]


def by_formula(group: Any, how: Settings, given: Operands) -> Results:
    dtype = given.x.dtype
    given = without_padding(how, given._replace(x=given.x.to(_call.wide_dtype(dtype))))
    over = AcrossProcesses(group, given.x, given.mask)
    found = measure(given.x, over, _call.eps_of(how, given.x), centres=True)
    update_running(given, found, over.count)
    return (finish(how, given._replace(x=found.normal)).to(dtype),)


# ---- The modules ----


def find_reason(eps: Any, *tensors: Tensor | None) -> str | None:
    if torch.compiler.is_compiling():
        return "compiler"
    is_usual = isinstance(eps, numbers.Real) and float(eps) > 0
    return find_observer() or find_obstacle(*tensors) or (None if is_usual else "arguments")


def serve_across(group: Any, settings: tuple[Any, ...], operands: tuple[Any, ...]) -> Results:
    """The way is chosen, and any error raised, before the first collective."""
    if is_in_block():
        return hand_over(partial(serve_across, group), settings, operands)
    how, given = Settings(*settings), Operands(*operands)
    _call.check(how, given, is_part=True)
    for name, tensor in _call.tensors_of(given).items():
        if tensor.device != given.x.device:
            raise RuntimeError(f"{name} is on {tensor.device}, but input is on {given.x.device}")
    if not torch.compiler.is_compiling():
        check_storage(given)
    check_lengths(how, given)
    if reason := find_reason(how.eps, *_call.tensors_of(given).values()):
        count_fallback(reason)
        return by_formula(group, how, given)
    return by_kernels(group, how, given)


def sync_batch_norm(module: Any, x: Tensor, drop_in: bool, padded: Serve | None = None) -> Tensor:
    distributed = module.training and dist.is_available() and dist.is_initialized()
    if not distributed or dist.get_world_size(module.process_group) == 1:
        return _forwards.batch_norm(module, x, drop_in, padded or serve)
    may_pass_on = drop_in and not x.is_cpu and not is_in_block()  # PyTorch's takes no padding
    if may_pass_on and (reason := find_reason(module.eps, x, module.weight)):
        count_fallback(reason)
        y: Tensor = type(module).forward(module, x)
        return y
    if x.dim() > 1 and x.shape[1] != module.num_features:
        raise RuntimeError(f"input has {x.shape[1]} channels, not {module.num_features}")
    across = partial(serve_across, module.process_group)
    return _forwards.batch_norm(
        module, x, drop_in, partial(padded, by=across) if padded else across
    )


class SyncBatchNorm(_private.BatchNormBase):
    """`torch.nn.SyncBatchNorm`, for CPU tensors as well as CUDA's.

    In training it takes its statistics over all processes of `process_group`, with one collective
    forward and one backward. Their batches may differ in size, be empty, or be padded. If a
    collective fails, its error is raised and the running statistics are as they were.

    It is no subclass of PyTorch's, which `DistributedDataParallel` refuses on CPUs.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_group = process_group
        if not bias:  # older PyTorch has no such argument
            self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    forward = replace(nn.BatchNorm1d.forward, sync_batch_norm)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Returns `module` with each BatchNorm replaced. Parameters and buffers are not copied.

        Raises TypeError, and changes nothing, if one of them does more than normalize.
        """
        for path, each in module.named_modules():
            if isinstance(each, _private.BatchNormBase):
                require_replaceable(path, each)
        converted: nn.Module = replace_batch_norms(cls, module, process_group, {})
        return converted


def require_channels(self: nn.Module, input: Tensor) -> None:
    if input.dim() < 2:
        raise ValueError(f"input needs 2 or more dimensions, but has {input.dim()}")


setattr(SyncBatchNorm, _private.CHECK_INPUT_DIM, require_channels)


def require_replaceable(path: str, norm: nn.Module) -> None:
    known = nn.BatchNorm1d.forward, nn.SyncBatchNorm.forward
    forwards = type(norm).forward, getattr(norm.forward, "__func__", None)
    if any(getattr(each, "__wrapped__", each) not in known for each in forwards):
        cause = "has a forward of its own, whose other work would be lost"
    elif parametrize.is_parametrized(norm) or any(map(nn.parameter.is_lazy, norm.parameters())):
        cause = "is lazy or parametrized"
    else:
        return
    raise TypeError(
        f"{path or 'module'} cannot become a SyncBatchNorm: this {type(norm).__name__} {cause}"
    )


def replace_batch_norms(cls: Any, module: Any, group: Any, done: dict[nn.Module, nn.Module]) -> Any:
    """A norm that is used in two places stays one module."""
    if module in done:
        return done[module]
    twin = module
    if isinstance(module, _private.BatchNormBase):
        twin = cls.__new__(cls)
        # Its hooks, its qconfig and all else stay, except what `convert` bound to the old module.
        vars(twin).update(
            {
                name: copy.copy(value) if isinstance(value, dict | set) else value
                for name, value in vars(module).items()
                if getattr(value, "__self__", None) is not module
            },
            process_group=group,
        )
    done[module] = twin
    for name, child in module.named_modules(remove_duplicate=False):
        if name and "." not in name:
            twin.add_module(name, replace_batch_norms(cls, child, group, done))
    return twin
