"""Runs a backward call, and refuses one whose gradients would be wrong."""

import copy
import enum
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ._arrays import Array, Input, Output
from ._call import Call
from ._options import ACCUMULATE, NO_BIAS, NO_SHIFT, ZERO_CENTERED, Norm
from ._statistics import Forward, recall, sample_of


class Unstated(enum.Enum):
    """The default of backward's `bias` and `shift`, for which None means that forward had none."""

    UNSTATED = enum.auto()

    def __repr__(self) -> str:
        return self.name


UNSTATED = Unstated.UNSTATED
LIKE_X = "dgate", "dshortcut"


def backward(
    call: Call,
    dy: Input,
    out: Output | None,
    accumulate: bool,
    gradients: dict[str, Output | None],
    **addends: Input | Unstated | None,
) -> tuple[Array, ...]:
    """Returns dx and `gradients`, creating those that are None. `addends` are bias and shift.

    The gradient of a gate or shortcut, if there is one, comes last.
    """
    # What a masked dy hides has no gradient.
    call.read_data("dy", dy.filled(0) if isinstance(dy, np.ma.MaskedArray) else dy)
    call.read(**{name: value for name, value in addends.items() if value is not UNSTATED})
    forward = recall(call.array("rstd")) or recall(call.array("mean"))
    if forward:
        check_against(forward, call)
        call.eps = forward.eps  # which rstd already holds, so no other could be right
    for name, value in addends.items():
        check_addend(call, name, value, forward, "dscale" in gradients)
    call.flags |= 0 if "bias" in call.operands else NO_BIAS
    call.flags |= 0 if "shift" in call.operands else NO_SHIFT

    dx = call.write_like_x("dx", out)
    results = {
        name: call.write(name, name, new_gradient(call, name) if given is None else given)
        for name, given in gradients.items()
    }
    if accumulate and any(gradients.get(name) is not None for name in LIKE_X):
        raise ValueError("accumulate is True, but dgate and dshortcut can only be overwritten")
    if accumulate:
        call.flags |= ACCUMULATE
    if accumulate and out is not None:
        if "dx_addend" in call.operands:
            raise ValueError("dsum is given, but dx already adds to out")
        call.operands["dx_addend"] = call.operands["dx"]
    if "y" in call.operands:
        check_recoverable(call)
    sums = {name: given for name, given in gradients.items() if name not in LIKE_X}
    check_room(call, [name for name, given in sums.items() if given is not None])
    call.run(backward=True)
    return dx, *(
        results[name]
        if given is not None or name in LIKE_X
        else narrowed(results[name], differentiated(call, name))
        for name, given in gradients.items()
    )


# ---- Agreement with forward ----


def check_against(forward: Forward, call: Call) -> None:
    theirs, ours = forward.settings["function"], call.settings["function"]
    if theirs != ours:
        raise ValueError(
            f"the statistics are those of {theirs}, but this is the backward of {ours}"
        )
    is_whole = call.x.shape == forward.shape  # a reshaped x numbers its axes in another way
    for name, value in forward.settings.items():
        if call.settings[name] != value and (is_whole or not name.endswith("axis")):
            raise ValueError(f"{name} is {call.settings[name]!r}, but forward's was {value!r}")
    for name in ("weight", "scale", "gate", "shortcut", "mask", "lengths"):
        if name in forward.operands and name not in call.operands:
            raise ValueError(f"{name} is required, since forward had one")
    if call.x.size == math.prod(forward.shape):
        check_data(forward.samples, call)


def check_data(samples: dict[str, Array], call: Call) -> None:
    """Refuses one of forward's arrays in the place of another.

    An x that is none of them passes, since the caller may have rounded it or computed it again.
    """
    given = sample_of(call.x).tobytes()
    held = [field for field, sample in samples.items() if sample.tobytes() == given]
    needed = "y" if "y" in call.operands else "sum" if "residual" in samples else "x"
    if not held or needed in held:
        return
    with np.errstate(all="ignore"):
        right = samples.get(needed)
        if right is None:  # forward did not write the sum
            right = samples["x"].astype(np.float64) + samples["residual"].astype(np.float64)
        if right.astype(call.x.dtype).tobytes() == given:  # as after a residual of zeros
            return
    words = {"x": "input", "y": "output", "residual": "residual", "sum": "sum"}
    wrong = f"x holds forward's {words[held[0]]}"
    if needed == "y":
        raise ValueError(f"from_output is True, but {wrong}")
    advice = "the sum of its input and residual" if needed == "sum" else "its input"
    has_other_way = "y" in held and call.norm in (Norm.LAYER, Norm.RMS)
    raise ValueError(f"{wrong}: pass {advice}{', or from_output=True' if has_other_way else ''}")


def check_addend(
    call: Call, name: str, value: object, forward: Forward | None, finds_dscale: bool
) -> None:
    """Most gradients do not depend on the bias or the shift. Where they do, it must be known."""
    if "y" in call.operands:
        reason = "from_output"
    elif call.name_epilogue() or (name == "bias" and finds_dscale):
        reason = call.name_epilogue() or "scale"
    else:
        return
    if forward and name in forward.operands and name not in call.operands:
        raise ValueError(f"{name} is required with {reason}, since forward had one")
    is_likely = name == "bias" or "y" in call.operands or finds_dscale
    if not forward and value is UNSTATED and is_likely:
        raise ValueError(
            f"{name} is required with {reason}: pass forward's, or {name}=None if it had none"
        )


# ---- Backward from the output ----


def largest_usable_ratio(spacing: float) -> float:
    """The |bias / weight| at which (y - bias) / weight keeps half of y's digits.

    `spacing` is that of y's type at 1. Beyond this, a backward that has only y refuses.
    """
    return 1 / math.sqrt(spacing)


def check_recoverable(call: Call) -> None:
    samples, size = call.x.shape[0], np.prod(call.parameter_shape, dtype=int)

    def values(name: str, rows: int, if_absent: float) -> Any:
        array = call.array(name)
        if array is None or array.size != rows * size:  # the library refuses a wrong shape
            return np.float64(if_absent)
        return array.astype(call.arithmetic_dtype()).reshape(rows, size).astype(np.float64)

    # NumPy's finfo does not know bfloat16.
    is_bfloat16 = call.x.dtype.type.__name__ == "bfloat16"
    limits = np.finfo(np.float32 if is_bfloat16 else call.x.dtype)
    spacing = 2.0**-7 if is_bfloat16 else float(limits.eps)
    with np.errstate(all="ignore"):
        one = 1 if call.flags & ZERO_CENTERED else 0
        weight, scale = one + values("weight", 1, 1 - one), 1 + values("scale", samples, 0)
        offset = abs(values("bias", 1, 0) * scale) + abs(values("shift", samples, 0))
        least = offset / largest_usable_ratio(spacing) + float(limits.smallest_normal)
        is_lost = abs(weight * scale) < least
    if call.x.size and is_lost.any():
        place = np.nonzero(np.atleast_2d(is_lost))[1][0]
        name = "weight * (1 + scale)" if "scale" in call.operands else "weight"
        raise ValueError(
            f"from_output is True, but element {place} of {name} is 0, or too small beside what "
            f"is added, to be undone in {call.x.dtype}: pass forward's input instead"
        )


# ---- Sums that outgrow float16 ----


def differentiated(call: Call, gradient: str) -> Array | None:
    """The operand whose type a new gradient takes."""
    return call.array(gradient[1:] if gradient in ("dscale", "dshift") else "weight")


def wanted_gradients(**pairs: tuple[object, Output | None]) -> dict[str, Output | None]:
    """Takes each gradient's operand and array, and keeps those that the result has."""
    return {
        name: out
        for name, (of, out) in pairs.items()
        if out is not None or (of is not None and of is not UNSTATED)
    }


def new_gradient(call: Call, name: str) -> Array:
    if name in LIKE_X:
        return np.empty_like(call.x, call.operands[name[1:]][0].dtype)
    like, by_sample = differentiated(call, name), name in ("dscale", "dshift")
    shape = like.shape if like is not None and by_sample else call.parameter_shape
    dtype = call.arithmetic_dtype() if like is None or like.dtype == np.float16 else like.dtype
    return np.zeros(shape, dtype)  # since the call may add to it


def fits_float16(sums: Array) -> bool:
    with np.errstate(all="ignore"):
        return bool((np.isinf(sums.astype(np.float16)) == np.isinf(sums)).all())


def narrowed(sums: Array, like: Array | None) -> Array:
    if like is None or like.dtype != np.float16 or not fits_float16(sums):
        return sums
    with np.errstate(under="ignore"):
        return sums.astype(np.float16)


def check_room(call: Call, given: Iterable[str]) -> None:
    """Tries the caller's float16 gradients in a wider type first, so that a refusal writes none."""
    wide = {
        name: array.astype(call.arithmetic_dtype())
        for name in given
        if (array := call.operands[name][0]).dtype == np.float16
    }
    if not wide:
        return
    trial = copy.copy(call)
    unwanted = {"dx", "dx_addend", "dresidual", "dweight", "dbias", "dscale", "dshift", *LIKE_X}
    trial.operands = {name: call.operands[name] for name in call.operands.keys() - unwanted}
    for name, array in wide.items():
        trial.write(name, name, array)
    trial.run(backward=True)
    for name, sums in wide.items():
        if not fits_float16(sums):
            largest = abs(sums[np.isfinite(sums)]).max()
            raise ValueError(f"{name} is float16, which cannot hold {largest:g}: pass float32")
