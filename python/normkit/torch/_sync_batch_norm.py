"""BatchNorm over the samples of all processes."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .._options import Norm, Options
from ._formulas import differentiate, wide_dtype
from ._library import can_serve, in_layout_of, materialize, run
from ._modules import BatchNorm
from ._routes import can_serve_backward, takes_operator


def gather_moments(x: Tensor, group: Any) -> Tensor:
    own = x.new_empty((4, x.shape[1]), dtype=torch.float64)
    run(Norm.OWN_PART, Options(), x=x, moments=own)
    parts = own.new_empty((dist.get_world_size(group), *own.shape))
    dist.all_gather(list(parts), own, group)
    run(Norm.MERGE_PARTS, Options(), x=parts, moments=own)
    return own


class SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, own.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return SumOverProcesses.apply(gradient, ctx.group), None  # type: ignore[no-untyped-call]


def by_formula(options: Options, group: Any, x: Tensor, *vectors: Tensor | None) -> Tensor:
    """In PyTorch's operations. `vectors` are weight, bias, running_mean and running_var."""
    add_up: Any = SumOverProcesses.apply
    weight, bias, running_mean, running_var = vectors
    values = x.movedim(1, -1).to(wide_dtype(x.dtype))
    others = list(range(x.dim() - 1))
    count = add_up(torch.full([], x.numel() // x.shape[1], device=x.device), group)
    mean = add_up(values.sum(others), group) / count.clamp(min=1)
    squares = add_up((values - mean).square().sum(others), group)
    y = (values - mean) * (squares / count.clamp(min=1) + options.eps).rsqrt()
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    with torch.no_grad():
        variance = squares / (count - 1).clamp(min=1)
        for running, batch in ((running_mean, mean), (running_var, variance)):
            if running is not None:
                running.add_((batch - running) * (count > 0) * options.momentum)
    result: Tensor = y.to(x.dtype).movedim(-1, 1)
    return result


class SynchronizedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running: dict[str, Any],
        options: Options,
        group: Any,
    ) -> Tensor:
        moments, y = gather_moments(x, group), torch.empty_like(x)
        run(Norm.BATCH, options, x=x, y=y, weight=weight, bias=bias, moments=moments, **running)
        ctx.options, ctx.group = options, group
        ctx.save_for_backward(x, weight, bias, moments)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, moments = ctx.saved_tensors
        dy = materialize(dy)
        if not can_serve_backward(False, dy):
            formula = partial(by_formula, ctx.options, ctx.group)
            return *differentiate(formula, [x, weight, bias, None, None], dy), None
        sums = moments.new_empty((2, x.shape[1]))
        inputs = {"x": x, "dy": in_layout_of(x, dy), "weight": weight, "moments": moments}
        run(Norm.OWN_PART, ctx.options, backward=True, **inputs, gradient_sums=sums)
        # These stay this process's own, like any layer's, for the trainer to average.
        dweight = sums[0].to(weight.dtype, copy=True) if ctx.needs_input_grad[1] else None
        dbias = sums[1].to(bias.dtype, copy=True) if ctx.needs_input_grad[2] else None
        dx = None
        if ctx.needs_input_grad[0]:
            dist.all_reduce(sums, group=ctx.group)
            dx = torch.empty_like(x)
            run(Norm.BATCH, ctx.options, backward=True, **inputs, gradient_sums=sums, dx=dx)
        return dx, dweight, dbias, None, None, None


class SyncBatchNorm(BatchNorm, replaces=nn.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm`, for CPU tensors as well as CUDA's.

    In training it takes its statistics over all processes of `process_group`, with one collective
    forward and one backward. Their batches may differ in size, or be empty. If a collective
    fails, its error is raised and the running statistics are as they were.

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

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"input needs 2 or more dimensions, but has {input.dim()}")

    def _synchronizes(self) -> bool:
        distributed = self.training and dist.is_available() and dist.is_initialized()
        return distributed and dist.get_world_size(self.process_group) > 1

    def _normalize(
        self, input: Tensor, mean: Tensor | None, var: Tensor | None, momentum: float
    ) -> Tensor:
        if not self._synchronizes():
            return super()._normalize(input, mean, var, momentum)
        if not input.is_floating_point():
            raise RuntimeError(f"input must hold floating-point numbers, not {input.dtype}")
        if input.shape[1] != self.num_features:  # before a collective of the wrong size
            raise RuntimeError(f"input has {input.shape[1]} channels, not {self.num_features}")
        options, vectors = Options(self.eps, momentum=momentum), (self.weight, self.bias, mean, var)
        if not can_serve(input, *vectors):
            takes_operator((input, *vectors), may_gain=False)  # to count why not
            return by_formula(options, self.process_group, input, *vectors)
        running = {"running_mean": mean, "running_var": var}
        y: Tensor = SynchronizedNorm.apply(  # type: ignore[no-untyped-call]
            input, self.weight, self.bias, running, options, self.process_group
        )
        return y

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Returns `module` with each BatchNorm replaced. Parameters and buffers are not copied."""
        converted = module
        if isinstance(module, _BatchNorm):
            settings = module.eps, module.momentum, module.affine, module.track_running_stats
            converted = cls(module.num_features, *settings, process_group).train(module.training)
            for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
                setattr(converted, name, getattr(module, name))
        for name, child in module.named_children():
            converted.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return converted
