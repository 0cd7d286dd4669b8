"""The one door for arrays: inputs become NumPy or CuPy views, and results go back in kind."""

import ctypes
import sys
from functools import cache
from typing import Any, Literal

import numpy as np

from distops import cuda, dtypes
from distops.dtypes import DType

Array = np.ndarray[Any, Any]  # for the GPU kinds a cupy.ndarray, which has most of its interface
Shape = tuple[int, ...]
# A scalar is NumPy's, and a number is Python's.
Kind = Literal["numpy", "torch", "scalar", "number", "cupy", "torch-cuda"]
GPU_KINDS = ("cupy", "torch-cuda")

_NUMPY_TYPES = (np.ndarray, np.generic)
_DLPACK_HOST_DEVICES = (1, 3)  # the CPU, and pinned host memory
_DLPACK_CUDA_DEVICES = (2, 13)  # device memory, and managed memory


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
    if kind in ("torch", "torch-cuda"):
        return _to_torch(array)
    if kind in ("numpy", "cupy") or array.ndim:
        return array
    return array[()] if kind == "scalar" else array.item()


def on_gpu(array: Any) -> bool:
    """Whether a view that `as_array` gave is CuPy's."""
    return not isinstance(array, _NUMPY_TYPES)


def on_host(array: Any) -> Array:
    """Return `array`, or a copy of it if it is on a GPU, which waits for the current stream."""
    return np.asarray(array.get() if on_gpu(array) else array)


def module_of(array: Array) -> Any:
    return cuda.load() if on_gpu(array) else np


def module_for(kind: Kind) -> Any:
    return cuda.load() if kind in GPU_KINDS else np


def address(array: Any) -> int:
    return int(array.data.ptr if on_gpu(array) else array.ctypes.data)


def may_overlap(a: Array, b: Array) -> bool:
    """Whether the spans of memory that two arrays lie in meet."""
    if not (on_gpu(a) or on_gpu(b)):
        return np.may_share_memory(a, b)
    if not (on_gpu(a) and on_gpu(b) and a.size and b.size):
        return False
    # CuPy's own check says no for two slices of one tensor, which it takes for two allocations.
    (a_start, a_stop), (b_start, b_stop) = span(a), span(b)
    return a_start < b_stop and b_start < a_stop


def span(array: Array) -> tuple[int, int]:
    """Return the address of the lowest byte of an array with elements, and that past its last."""
    reaches = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
    start = address(array) + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize


def plain(array: Array) -> Array:
    """Return `array` contiguous, aligned and in native byte order, copying only if it is not."""
    if is_plain(array):
        return array
    return array.astype(dtypes.native(array.dtype), order="C")


def usable(array: Array, order: Literal["C", "K"] = "K") -> Array:
    """Return a host array if it is aligned and in native byte order, or else a copy that is.

    The layout that `order` gives the copy can change how a matrix product rounds.
    """
    if array.flags.aligned and array.dtype.isnative:
        return array
    return array.astype(dtypes.native(array.dtype), order=order)


def is_plain(array: Array) -> bool:
    flags = array.flags
    if on_gpu(array):  # CuPy has neither other byte orders nor unaligned elements
        return flags.c_contiguous
    return flags.c_contiguous and flags.aligned and array.dtype == dtypes.native(array.dtype)


def as_out(out: Any, shape: Shape, dtype: DType, argument: str = "out", gpu: bool = False) -> Array:
    """Return a writable view of `out`, which must have the result's shape, dtype and place."""
    array, kind = as_array(out, argument)
    if kind in ("scalar", "number"):
        raise TypeError(
            f"{argument} is the number {out!r}, which cannot be written. Pass an array."
        )
    if gpu != (kind in GPU_KINDS):
        raise TypeError(
            f"{argument} is {place_name(not gpu)}, but the result is {place_name(gpu)}. "
            "Pass an array that is there, or leave it out."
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
    is_tensor = kind in ("torch", "torch-cuda")
    if not (gpu or array.flags.writeable) or (is_tensor and (out.is_conj() or out.is_neg())):
        raise ValueError(f"{argument} is read-only. Pass a writable array, or leave it out.")
    if array.size and any(n > 1 and not step for n, step in zip(shape, array.strides, strict=True)):
        raise ValueError(
            f"{argument} is a broadcast view, with strides {array.strides}, so its elements share "
            "memory. Pass an array of its own, or leave it out."
        )
    if is_tensor:  # so that autograd refuses a backward pass that needs the old values
        sys.modules["torch"].autograd.graph.increment_version(out)
    return array


def place_name(gpu: bool) -> str:
    return "on a GPU" if gpu else "in host memory"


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
        return _from_torch(torch, value, argument), "torch-cuda" if value.is_cuda else "torch"
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(value, cupy.ndarray):
        cuda.load(f"{argument}, a GPU array,")
        return value, "cupy"
    if hasattr(value, "__dlpack__"):
        device = value.__dlpack_device__()[0]
        if device in _DLPACK_CUDA_DEVICES:
            return cuda.load(f"{argument}, a GPU array,").from_dlpack(value), "cupy"
        if device not in _DLPACK_HOST_DEVICES:
            raise _elsewhere(argument, f"a device of DLPack type {int(device)}")
        return np.from_dlpack(value), "numpy"
    if hasattr(value, "__cuda_array_interface__"):
        return cuda.load(f"{argument}, a GPU array,").asarray(value), "cupy"
    try:
        return np.asarray(memoryview(value)), "numpy"
    except TypeError:
        raise TypeError(
            f"{argument} is of type {type(value).__name__}, not an array or a number. Convert it "
            "with numpy.asarray, or use broadcast_object or allgather_object."
        ) from None


def _elsewhere(argument: str, device: object) -> TypeError:
    return TypeError(f"{argument} is on {device}. Move it to the CPU or to a CUDA GPU.")


def _from_torch(torch: Any, tensor: Any, argument: str) -> Any:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise _elsewhere(argument, f"the device {tensor.device}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{argument} has layout {tensor.layout}. Pass {argument}.to_dense().")
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_floating_point() and tensor.itemsize <= 2 and tensor.dtype != torch.float16:
        # PyTorch exports bfloat16 and the 8-bit floats only as their bits.
        bits = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8)
        return _from_torch(torch, bits, argument).view(dtype_of_tensor(tensor.dtype))
    if tensor.is_cuda:
        # A capsule carries no stream, so nothing waits: the work goes on PyTorch's own stream.
        return cuda.load(f"{argument}, a CUDA tensor,").from_dlpack(torch.to_dlpack(tensor))
    return view_of_tensor(tensor, dtype_of_tensor(tensor.dtype))


@cache
def dtype_of_tensor(dtype: Any) -> DType:
    try:
        return dtypes.as_dtype(str(dtype).removeprefix("torch."))
    except (TypeError, ValueError):
        raise TypeError(
            f"tensors of {dtype} are not supported. Convert it, or view it as integers."
        ) from None


class _Memory(ctypes.Array[ctypes.c_char]):
    """All memory from a tensor's first element on. It keeps the tensor alive for its array."""

    _type_, _length_ = ctypes.c_char, sys.maxsize // 2
    tensor: Any


def view_of_tensor(tensor: Any, dtype: DType) -> Array:
    """Like `Tensor.numpy()`, but that forbids resizing the storage for good, as FSDP must."""
    if not (start := tensor.data_ptr()):
        if tensor.numel():
            kind = type(tensor).__name__
            raise TypeError(f"this {kind} has no memory of its own. Pass a plain tensor.")
        return np.empty(tensor.shape, dtype)
    memory: Any = _Memory.from_address(start)
    memory.tensor = tensor
    if tensor.is_contiguous():
        return np.ndarray(tensor.shape, dtype, memory)
    strides = [step * dtype.itemsize for step in tensor.stride()]
    return np.ndarray(tensor.shape, dtype, memory, strides=strides)


def _to_torch(array: Array) -> Any:
    import torch

    if array.dtype.type.__module__ == "ml_dtypes":
        return _to_torch(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_dlpack(array) if on_gpu(array) else torch.from_numpy(array)
