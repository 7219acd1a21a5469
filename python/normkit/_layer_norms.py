"""LayerNorm and RMSNorm."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import DTypeLike

from ._arrays import Array, Input, Output, as_input, as_output, dtype_named
from ._backward import UNSTATED, Unstated, backward, wanted_gradients
from ._call import Call, dtype_code
from ._options import (
    GATE_FIRST,
    GIVEN_SCALES,
    OTHER_CODES,
    ZERO_CENTERED,
    Activation,
    GateActivation,
    Norm,
    Quantize,
    as_index,
    as_real,
    count_groups,
    gate_code,
    quantized_type,
    shape_of_scales,
)

Axes = int | Sequence[int]


class LayerOptions(TypedDict, total=False):
    axis: Axes
    eps: float
    out: Output | None
    residual: Input | None
    sum_dtype: DTypeLike | None
    sum_out: Output | None
    scale: Input | None
    shift: Input | None
    zero_centered: bool
    round_to: DTypeLike | None
    gate: Input | None
    gate_first: bool
    gate_activation: GateActivation
    group_size: int | None
    activation: Activation
    negative_slope: float
    mask: Input | None
    dropout: float
    seed: int | None


class QuantizingOptions(LayerOptions, total=False):
    return_stats: bool
    return_sum: bool
    block_size: int | None
    static_scale: Input | None


class LayerCall(Call):
    def __init__(self, norm: Norm, x: Input, axis: Axes, eps: float, x_name: str = "x") -> None:
        super().__init__(norm, x, eps, x_name)
        given = axis if isinstance(axis, Sequence) else (axis,)
        axes = {self.axis_index("axis", each) for each in given}
        if not axes or len(axes) < len(given):
            raise ValueError(f"axis is {axis}, but must name one or more axes, each once")
        self.axes = sum(1 << each for each in axes)
        self.settings["axis"] = sorted(axes)
        self.parameter_shape = tuple(n for i, n in enumerate(self.x.shape) if i in axes)
        self.statistic_shape = tuple(n for i, n in enumerate(self.x.shape) if i not in axes)

    def fuse(self, zero_centered: bool, round_to: DTypeLike | None) -> None:
        self.flags |= ZERO_CENTERED if zero_centered else 0
        self.settings["zero_centered"] = bool(zero_centered)
        self.round_to = 0 if round_to is None else dtype_code("round_to", np.dtype(round_to))

    def use_gate(self, gate: Input | None, first: bool, activation: GateActivation) -> None:
        self.gate_activation = gate_code(activation)
        self.settings |= {"gate_first": bool(first), "gate_activation": activation}
        if gate is not None:
            self.read_data("gate", gate)
            self.flags |= GATE_FIRST if first else 0

    def use_groups(self, size: int | None) -> None:
        self.settings["group_size"] = size
        if size is not None:
            self.group_size = as_index("group_size", size)
            self.statistic_shape += (count_groups(self.parameter_shape, self.group_size),)

    def add(
        self, residual: Input | None, returns: bool, dtype: DTypeLike | None, out: Output | None
    ) -> list[Array]:
        """Returns the sum, if the result has it."""
        wanted = returns or dtype is not None or out is not None
        if residual is None:
            if wanted:
                raise ValueError("residual is required with return_sum, sum_dtype or sum_out")
            return []
        types = {self.x.dtype, self.read_data("residual", residual).dtype}
        if out is not None:
            total = self.write("sum", "sum_out", out)
            if dtype is not None and total.dtype != dtype:
                raise ValueError(f"sum_out has dtype {total.dtype}, which is not sum_dtype")
        elif wanted:
            common = self.x.dtype if len(types) == 1 else self.arithmetic_dtype()
            total = np.empty_like(self.x, common if dtype is None else dtype)
            self.write("sum", "the sum", total)
        return [total] if returns else []

    def drop(self, dropout: float, seed: int | None) -> None:
        self.settings |= {"dropout": dropout, "seed": seed}
        self.dropout = as_real("dropout", dropout)
        if seed is not None:
            self.read_exactly("seed", np.array([as_index("seed", seed)], np.int64))

    def write_codes(
        self,
        quantize: Quantize,
        block_size: int | None,
        static_scale: Input | None,
        out: Output | None,
    ) -> tuple[Array, Array]:
        dtype = dtype_named(quantized_type(quantize), "the output")
        codes = np.empty_like(self.x, dtype) if out is None else as_output("out", out)
        if codes.dtype != dtype:
            raise TypeError(
                f"out has dtype {codes.dtype}, but quantize={quantize!r} writes {dtype}"
            )
        self.write("y", "out", codes, OTHER_CODES[dtype.name])
        axes = [axis for axis in range(self.x.ndim) if self.axes >> axis & 1]
        shape = shape_of_scales(self.x.shape, axes, block_size)
        self.block_size = block_size or 0
        if static_scale is None:
            return self.with_mask(codes), self.write(
                "y_scales", "the scales", np.empty(shape, np.float32)
            )
        scales = as_input("static_scale", static_scale).astype(np.float32)
        self.flags |= GIVEN_SCALES
        self.names["y_scales"] = "static_scale"
        return self.with_mask(codes), self.read_data("y_scales", scales)

    def finish(
        self,
        out: Output | None,
        return_stats: bool,
        more: list[Array],
        quantize: Quantize | None,
        block_size: int | None,
        static_scale: Input | None,
    ) -> Any:
        if quantize is not None:
            codes, scales = self.write_codes(quantize, block_size, static_scale, out)
            return self.run_forward(codes, return_stats, scales, *more)
        if block_size is not None or static_scale is not None:
            raise ValueError("quantize is required with block_size or static_scale")
        return self.forward(out, return_stats, *more)

    def pass_through_sum(self, dsum: Input | None, dresidual: Output | None) -> None:
        if dsum is not None:
            self.read_data("dsum", dsum)
            self.operands["dx_addend"], self.names["dx_addend"] = self.operands.pop("dsum"), "dsum"
        if dresidual is not None:
            self.write("dresidual", "dresidual", dresidual)


@overload
def layer_norm(
    x: Input,
    weight: Input | None = ...,
    bias: Input | None = ...,
    *,
    return_stats: Literal[False] = ...,
    return_sum: Literal[False] = ...,
    **options: Unpack[LayerOptions],
) -> Array: ...
@overload
def layer_norm(
    x: Input,
    weight: Input | None = ...,
    bias: Input | None = ...,
    *,
    return_stats: Literal[True],
    return_sum: Literal[False] = ...,
    **options: Unpack[LayerOptions],
) -> tuple[Array, Array, Array]: ...
@overload
def layer_norm(
    x: Input,
    weight: Input | None = ...,
    bias: Input | None = ...,
    *,
    return_stats: bool = ...,
    return_sum: Literal[True],
    **options: Unpack[LayerOptions],
) -> tuple[Array, ...]: ...
@overload
def layer_norm(
    x: Input,
    weight: Input | None = ...,
    bias: Input | None = ...,
    *,
    quantize: Quantize,
    **options: Unpack[QuantizingOptions],
) -> tuple[Array, ...]: ...
def layer_norm(
    x: Input,
    weight: Input | None = None,
    bias: Input | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
    out: Output | None = None,
    return_stats: bool = False,
    residual: Input | None = None,
    return_sum: bool = False,
    sum_dtype: DTypeLike | None = None,
    sum_out: Output | None = None,
    scale: Input | None = None,
    shift: Input | None = None,
    zero_centered: bool = False,
    round_to: DTypeLike | None = None,
    gate: Input | None = None,
    gate_first: bool = False,
    gate_activation: GateActivation = "silu",
    group_size: int | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
    mask: Input | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    quantize: Quantize | None = None,
    block_size: int | None = None,
    static_scale: Input | None = None,
) -> Any:
    """Returns (x - mean) / sqrt(variance + eps) * weight + bias, with statistics over `axis`.

    weight and bias have the shape of those axes, in x's order. With `return_stats` the result is
    (y, mean, rstd), where the statistics have the shape of the other axes.

    These are done in the same pass:

    residual       is added to x first. The sum is rounded to `sum_dtype`, by default the type that
                   holds both. With `return_sum` it follows y in the result. `sum_out` takes it in
                   place, and may be the residual.
    scale, shift   make the result y * (1 + scale) + shift. They have an axis of samples, as x does,
                   and then weight's shape.
    zero_centered  multiplies by 1 + weight.
    round_to       is a type that the normalized value is rounded to before the weight.
    activation     comes next: "relu", "leaky_relu" with `negative_slope`, "silu", "gelu" or
                   "sigmoid".
    gate           has x's shape. Its `gate_activation`, "silu" or "sigmoid", multiplies the result;
                   or with `gate_first`, the norm's input.
    group_size     gives each run of so many features its own statistic, along one more axis.
    mask           is boolean, broadcasts to x, and is True for the features that count. The others
                   give 0. The mask of a masked array counts too.
    dropout        zeroes elements of x before the residual, and scales up the rest. An integer
                   `seed` decides which.
    quantize       "int8", "e4m3" or "e5m2" makes the result (q, scales, ...), with y near
                   q * scales. There is a scale for each row, or for each `block_size` features; or
                   `static_scale` gives them, or one for all.
    """
    call = LayerCall(Norm.LAYER, x, axis, eps)
    call.read(weight=weight, bias=bias, scale=scale, shift=shift)
    call.fuse(zero_centered, round_to)
    call.use_gate(gate, gate_first, gate_activation)
    call.use_groups(group_size)
    call.activate(activation, negative_slope)
    call.use_mask(mask)
    call.drop(dropout, seed)
    more = call.add(residual, return_sum, sum_dtype, sum_out)
    return call.finish(out, return_stats, more, quantize, block_size, static_scale)


def layer_norm_backward(
    dy: Input,
    x: Input,
    weight: Input | None = None,
    *,
    mean: Input | None = None,
    rstd: Input | None = None,
    axis: Axes = -1,
    eps: float = 1e-5,
    out: Output | None = None,
    dweight: Output | None = None,
    dbias: Output | None = None,
    accumulate: bool = False,
    dsum: Input | None = None,
    dresidual: Output | None = None,
    bias: Input | Unstated | None = UNSTATED,
    scale: Input | None = None,
    shift: Input | Unstated | None = UNSTATED,
    dscale: Output | None = None,
    dshift: Output | None = None,
    zero_centered: bool = False,
    round_to: DTypeLike | None = None,
    from_output: bool = False,
    gate: Input | None = None,
    gate_first: bool = False,
    gate_activation: GateActivation = "silu",
    group_size: int | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
    dgate: Output | None = None,
    mask: Input | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
) -> tuple[Array, ...]:
    """Returns (dx, dweight, dbias) for `layer_norm`, with or without its statistics.

    dscale, dshift and dgate follow, for those that are given. After a residual, x is the sum,
    `dsum` is the sum's own gradient, and dx is that of both addends. `dresidual` takes a copy of dx
    in its own type, from before any dropout.

    With `from_output`, x is forward's y, and `rstd` is needed. The gradients are then as accurate
    as (y - bias) / weight, and the call is refused if that keeps under half of y's digits.

    `scale` needs forward's `bias`. `from_output`, an activation and a gate that comes last need its
    `bias` and `shift`. None says that it had none, and so do its own statistics.
    """
    call = LayerCall(Norm.LAYER, x, axis, eps, "y" if from_output else "x")
    call.read(weight=weight, mean=mean, rstd=rstd, scale=scale)
    call.fuse(zero_centered, round_to)
    call.use_gate(gate, gate_first, gate_activation)
    call.use_groups(group_size)
    call.activate(activation, negative_slope)
    call.use_mask(mask)
    call.drop(dropout, seed)
    call.pass_through_sum(dsum, dresidual)
    gradients = {"dweight": dweight, "dbias": dbias}
    gradients |= wanted_gradients(
        dscale=(scale, dscale), dshift=(shift, dshift), dgate=(gate, dgate)
    )
    return backward(call, dy, out, accumulate, gradients, bias=bias, shift=shift)


@overload
def rms_norm(
    x: Input,
    weight: Input | None = ...,
    *,
    return_stats: Literal[False] = ...,
    return_sum: Literal[False] = ...,
    **options: Unpack[LayerOptions],
) -> Array: ...
@overload
def rms_norm(
    x: Input,
    weight: Input | None = ...,
    *,
    return_stats: Literal[True],
    return_sum: Literal[False] = ...,
    **options: Unpack[LayerOptions],
) -> tuple[Array, Array]: ...
@overload
def rms_norm(
    x: Input,
    weight: Input | None = ...,
    *,
    return_stats: bool = ...,
    return_sum: Literal[True],
    **options: Unpack[LayerOptions],
) -> tuple[Array, ...]: ...
@overload
def rms_norm(
    x: Input,
    weight: Input | None = ...,
    *,
    quantize: Quantize,
    **options: Unpack[QuantizingOptions],
) -> tuple[Array, ...]: ...
def rms_norm(
    x: Input,
    weight: Input | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-6,
    out: Output | None = None,
    return_stats: bool = False,
    residual: Input | None = None,
    return_sum: bool = False,
    sum_dtype: DTypeLike | None = None,
    sum_out: Output | None = None,
    scale: Input | None = None,
    shift: Input | None = None,
    zero_centered: bool = False,
    round_to: DTypeLike | None = None,
    gate: Input | None = None,
    gate_first: bool = False,
    gate_activation: GateActivation = "silu",
    group_size: int | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
    mask: Input | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    quantize: Quantize | None = None,
    block_size: int | None = None,
    static_scale: Input | None = None,
) -> Any:
    """Returns x / sqrt(mean(x ** 2) + eps) * weight, with the mean over `axis`.

    weight has the shape of those axes, in x's order. With `return_stats` the result is (y, rstd),
    where rstd has the shape of the other axes. The options after it are those of `layer_norm`.
    """
    call = LayerCall(Norm.RMS, x, axis, eps)
    call.read(weight=weight, scale=scale, shift=shift)
    call.fuse(zero_centered, round_to)
    call.use_gate(gate, gate_first, gate_activation)
    call.use_groups(group_size)
    call.activate(activation, negative_slope)
    call.use_mask(mask)
    call.drop(dropout, seed)
    more = call.add(residual, return_sum, sum_dtype, sum_out)
    return call.finish(out, return_stats, more, quantize, block_size, static_scale)


def rms_norm_backward(
    dy: Input,
    x: Input,
    weight: Input | None = None,
    *,
    rstd: Input | None = None,
    axis: Axes = -1,
    eps: float = 1e-6,
    out: Output | None = None,
    dweight: Output | None = None,
    accumulate: bool = False,
    dsum: Input | None = None,
    dresidual: Output | None = None,
    scale: Input | None = None,
    shift: Input | Unstated | None = UNSTATED,
    dscale: Output | None = None,
    dshift: Output | None = None,
    zero_centered: bool = False,
    round_to: DTypeLike | None = None,
    from_output: bool = False,
    gate: Input | None = None,
    gate_first: bool = False,
    gate_activation: GateActivation = "silu",
    group_size: int | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
    dgate: Output | None = None,
    mask: Input | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
) -> tuple[Array, ...]:
    """Returns (dx, dweight) for `rms_norm`. The options are those of `layer_norm_backward`."""
    call = LayerCall(Norm.RMS, x, axis, eps, "y" if from_output else "x")
    call.read(weight=weight, rstd=rstd, scale=scale)
    call.fuse(zero_centered, round_to)
    call.use_gate(gate, gate_first, gate_activation)
    call.use_groups(group_size)
    call.activate(activation, negative_slope)
    call.use_mask(mask)
    call.drop(dropout, seed)
    call.pass_through_sum(dsum, dresidual)
    gradients = {"dweight": dweight} | wanted_gradients(
        dscale=(scale, dscale), dshift=(shift, dshift), dgate=(gate, dgate)
    )
    return backward(call, dy, out, accumulate, gradients, shift=shift)
