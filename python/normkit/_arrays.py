"""Views a caller's argument as a NumPy array, without a copy if it has memory to share."""

import importlib
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _core


class OffersDLPack(Protocol):
    def __dlpack__(self) -> object: ...


Array = NDArray[Any]
Input: TypeAlias = ArrayLike | OffersDLPack
Output: TypeAlias = Array | OffersDLPack


class Lender:
    """Passes an array's DLPack capsule on to NumPy, which takes bfloat16 only as integers."""

    def __init__(self, source: Any) -> None:
        self.source, self.is_bfloat16 = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        self.is_bfloat16 = _core.prepare_for_numpy(capsule)
        return capsule


def settled_tensor(tensor: Any, is_written: bool) -> Any:
    """PyTorch exports a tensor without its pending change of sign, and even without its memory."""
    if is_written and tensor.is_neg():
        raise BufferError("it is a negated view")
    tensor = tensor if is_written else tensor.detach()
    storage = tensor.untyped_storage()
    size = storage.nbytes() if storage.data_ptr() else 0
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    end = tensor.storage_offset() + sum((extent - 1) * stride for extent, stride in axes) + 1
    if tensor.numel() and end * tensor.element_size() > size:
        raise BufferError("its storage does not hold it")
    return tensor.resolve_neg()


def from_dlpack(name: str, source: Any, is_written: bool) -> Array:
    try:
        is_tensor = hasattr(source, "untyped_storage")  # so that PyTorch need not be imported
        lender = Lender(settled_tensor(source, is_written) if is_tensor else source)
        array = np.from_dlpack(lender)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a dense array in CPU memory, but this {type(source).__name__} "
            f"cannot be used as one: {error}"
        ) from error
    if not lender.is_bfloat16:
        return array
    return array.view(dtype_named("bfloat16", name))


def dtype_named(type_name: str, owner: str) -> np.dtype[Any]:
    try:
        module = np if hasattr(np, type_name) else importlib.import_module("ml_dtypes")
    except ImportError:
        other = ", or pass float32" if type_name == "bfloat16" else ""
        message = f"{owner} is {type_name}, which NumPy lacks: install ml_dtypes{other}"
        raise TypeError(message) from None
    dtype: np.dtype[Any] = np.dtype(getattr(module, type_name))
    return dtype


def refuse_masked(name: str, *values: Any) -> None:
    if any(np.ma.is_masked(value) for value in values):
        raise ValueError(
            f"{name} has masked values, but only those of an x that is one masked array count "
            "as padding: fill them in with numpy.ma.filled"
        )


def as_input(name: str, value: object) -> Array:
    if type(value) is np.ndarray:
        return value
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        return from_dlpack(name, value, is_written=False)
    array = np.asanyarray(value)  # which loses the masks of a list's rows
    refuse_masked(name, array, *(value if isinstance(value, list | tuple) else ()))
    return np.asarray(array)


def as_output(name: str, value: Output) -> Array:
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray:
            refuse_masked(name, value)
        return value
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"{name} is written in place, so it must be a NumPy array or offer DLPack")
    return from_dlpack(name, value, is_written=True)
