"""The one door for arrays: inputs become NumPy views here, and results go back in their kind."""

import operator
import sys
from typing import Any, Literal

import numpy as np

from distops import dtypes
from distops.dtypes import DType
from distops.errors import BackendUnavailable

Array = np.ndarray[Any, Any]
Shape = tuple[int, ...]
Kind = Literal["numpy", "torch", "scalar", "number"]  # a scalar is NumPy's, a number Python's

_DLPACK_HOST_DEVICES = (1, 3)  # the CPU, and pinned host memory


def as_array(value: Any, argument: str = "x") -> tuple[Array, Kind]:
    """Return a view of `value` in its own layout, and the kind that results should have."""
    kind: Kind
    array, kind = (value, "numpy") if type(value) is np.ndarray else _convert(value, argument)
    if array.dtype.hasobject:
        raise TypeError(
            f"{argument} has dtype {array.dtype}, which holds Python objects. Convert it to a "
            "numeric dtype, or use broadcast_object or allgather_object."
        )
    return array, kind


def as_kind(array: Array, kind: Kind) -> Any:
    """Return a fresh result in the form of the input that it came from."""
    if kind == "torch":
        return _to_torch(array)
    if kind == "numpy" or array.ndim:
        return array
    return array[()] if kind == "scalar" else array.item()


def plain(array: Array) -> Array:
    """Return `array` contiguous, aligned and in native byte order, copying only if it is not."""
    if is_plain(array):
        return array
    return array.astype(dtypes.native(array.dtype), order="C")


def is_plain(array: Array) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype == dtypes.native(array.dtype)


def as_out(out: Any, shape: Shape, dtype: DType, argument: str = "out") -> Array:
    """Return a writable view of `out`, which must have the result's shape and dtype."""
    array, kind = as_array(out, argument)
    if kind in ("scalar", "number"):
        raise TypeError(
            f"{argument} is the number {out!r}, which cannot be written. Pass an array."
        )
    if dtypes.native(array.dtype) != dtypes.native(dtype):
        raise TypeError(
            f"{argument} has dtype {array.dtype}, but the result has dtype {dtypes.native(dtype)}. "
            "Pass an array of that dtype, or leave it out."
        )
    if array.shape != shape:
        raise ValueError(
            f"{argument} has shape {array.shape}, but the result has shape {shape}. "
            "Pass an array of that shape, or leave it out."
        )
    if not array.flags.writeable or (kind == "torch" and (out.is_conj() or out.is_neg())):
        raise ValueError(f"{argument} is read-only. Pass a writable array, or leave it out.")
    if array.size and any(n > 1 and not step for n, step in zip(shape, array.strides, strict=True)):
        raise ValueError(
            f"{argument} is a broadcast view, with strides {array.strides}, so its elements share "
            "memory. Pass an array of its own, or leave it out."
        )
    if kind == "torch":  # so that autograd refuses a backward pass that needs the old values
        sys.modules["torch"].autograd.graph.increment_version(out)
    return array


def as_int(value: Any, argument: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{argument} is {value!r}, but it must be an integer.")
    return operator.index(value)


def as_flag(value: Any, argument: str) -> bool:
    if not isinstance(value, int | np.bool_):
        raise TypeError(f"{argument} is {value!r}, but it must be True or False.")
    return bool(value)


def as_axis(value: Any, ndim: int, argument: str = "axis") -> int:
    """Return an axis of an array of `ndim` dimensions, counted from the front."""
    axis = as_int(value, argument)
    if not -ndim <= axis < ndim:
        valid = f"Use {-ndim} to {ndim - 1}." if ndim else "Pass an array with a dimension."
        raise ValueError(f"{argument} is {axis}, but the array has {ndim} dimensions. {valid}")
    return axis % ndim


def _convert(value: Any, argument: str) -> tuple[Array, Kind]:
    if isinstance(value, np.generic):
        return np.asarray(value), "scalar"
    if isinstance(value, int | float | complex):
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise ValueError(
                f"{argument} is {value}, but Python ints are held as int64. "
                "Pass a float or a numpy.uint64."
            )
        return np.asarray(value), "number"
    if isinstance(value, np.ndarray):
        if hasattr(type(value), "mask"):
            raise TypeError(f"{argument} is a masked array. Pass {argument}.filled(...) instead.")
        return np.asarray(value), "numpy"
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _from_torch(torch, value, argument), "torch"
    if hasattr(value, "__dlpack__"):
        if value.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES:
            raise _not_on_host(argument)
        return np.from_dlpack(value), "numpy"
    try:
        return np.asarray(memoryview(value)), "numpy"
    except TypeError:
        raise TypeError(
            f"{argument} is of type {type(value).__name__}, not an array or a number. Convert it "
            "with numpy.asarray, or use broadcast_object or allgather_object."
        ) from None


def _not_on_host(argument: str) -> BackendUnavailable:
    return BackendUnavailable(
        f"{argument} is not in host memory, and distops has no GPU transport. Copy it to the host."
    )


def _from_torch(torch: Any, tensor: Any, argument: str) -> Array:
    if not tensor.is_cpu:
        raise _not_on_host(argument)
    if tensor.layout != torch.strided:
        raise TypeError(f"{argument} has layout {tensor.layout}. Pass {argument}.to_dense().")
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_floating_point() and tensor.itemsize <= 2 and tensor.dtype != torch.float16:
        # PyTorch exports bfloat16 and the 8-bit floats only as their bits.
        bits = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8)
        return np.asarray(bits.numpy()).view(
            dtypes.as_dtype(str(tensor.dtype).removeprefix("torch."))
        )
    return np.asarray(tensor.numpy())


def _to_torch(array: Array) -> Any:
    import torch

    if array.dtype.type.__module__ == "ml_dtypes":
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)
