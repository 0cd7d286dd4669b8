"""Converting arrays: inputs become NumPy or CuPy views, and results go back in kind."""

import sys
from functools import cache, lru_cache
from typing import Any, Literal, NoReturn, get_args

import numpy as np

from distops import cuda, dtypes
from distops._core import array_at, check_out
from distops.dtypes import Array as Array
from distops.dtypes import DType

Shape = tuple[int, ...]
# A scalar is NumPy's, and a number is Python's.
Kind = Literal["numpy", "scalar", "number", "torch", "cupy", "torch-cuda"]
KINDS = get_args(Kind)
GPU_KINDS = ("cupy", "torch-cuda")

_NUMPY_TYPES = (np.ndarray, np.generic)
_NUMBERS = (int, float, complex)
_NUMBER, _PLACE, _DTYPE, _SHAPE, _READ_ONLY, _BROADCAST = range(1, 7)
_PLAIN_ARITHMETIC = np.ndarray.__array_ufunc__
DLPACK_HOST_DEVICES = (1, 3)  # the CPU, and pinned host memory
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


def as_operand(value: Any, argument: str = "x") -> tuple[Array, Kind]:
    """As `as_array`, for a reduction between ranks, which sees only the bare numbers."""
    if isinstance(value, np.ndarray) and type(value).__array_ufunc__ is not _PLAIN_ARITHMETIC:
        raise TypeError(
            f"{argument} is a {type(value).__name__}, which has arithmetic of its own, such as "
            f"units. Convert it on every rank alike, and pass numpy.asarray({argument})."
        )
    return as_array(value, argument)


def describe(value: Any, free_axis: int | None = None) -> str:
    """Return the dtype, the shape and the place. The length of `free_axis` is shown as -1."""
    array, kind = as_array(value)
    shape = tuple(-1 if axis == free_axis else n for axis, n in enumerate(array.shape))
    return f"{dtypes.encode(array.dtype)} {shape}" + " on a GPU" * (kind in GPU_KINDS)


def empty_on_gpu(shape: Shape, dtype: DType) -> Any:
    if _is_only_bytes_to_cupy(dtype):
        return cuda.load().empty(shape, np.uint8).view(dtype)
    return cuda.load().empty(shape, dtype)


def copy_on_gpu(array: Array) -> Any:
    """Return a contiguous copy, on the current device."""
    copy(fresh := empty_on_gpu(array.shape, array.dtype), array)
    return fresh


def copy(dst: Array, src: Any) -> None:
    src = as_array(src)[0]
    if on_gpu(dst) and _is_only_bytes_to_cupy(dst.dtype):
        dst, src = dst.view(np.uint8), src.view(np.uint8)
    module_of(dst).copyto(dst, src)


def _is_only_bytes_to_cupy(dtype: DType) -> bool:
    """It views memory as an 8-bit float, but neither allocates nor copies one."""
    return dtype.itemsize == 1 and dtype.type.__module__ == "ml_dtypes"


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


def module_of(array: Array) -> Any:
    return cuda.load() if on_gpu(array) else np


def module_for(kind: Kind) -> Any:
    return cuda.load() if kind in GPU_KINDS else np


def address(array: Any) -> int:
    start: int = array.data.ptr if on_gpu(array) else array.ctypes.data
    return start


def may_overlap(a: Array, b: Array) -> bool:
    """Whether the spans of memory that two arrays lie in meet."""
    if (is_on_gpu := on_gpu(a)) != on_gpu(b):
        return False
    if not is_on_gpu:
        return np.may_share_memory(a, b)
    if not (a.size and b.size):
        return False
    # CuPy's own check says no for two slices of one tensor, which it takes for two allocations.
    (a_start, a_stop), (b_start, b_stop) = span(a), span(b)
    return a_start < b_stop and b_start < a_stop


def span(array: Array) -> tuple[int, int]:
    """Return the address of the lowest byte of an array with elements, and that past its last."""
    (below, above), start = _reach(array.shape, array.strides), address(array)
    return start + below, start + above + array.itemsize


@lru_cache(maxsize=1024)
def _reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    reaches = [(n - 1) * step for n, step in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)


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
    check_out(out, array, kind, shape, dtypes.native(dtype), argument, gpu)
    return array


def refuse_out(
    reason: int, out: Any, shape: Shape, dtype: DType, argument: str, gpu: bool
) -> NoReturn:
    """Word the core's `Unfit`: see csrc/comm/buffer.h."""
    array = as_array(out, argument)[0]
    if reason == _NUMBER:
        raise TypeError(
            f"{argument} is the number {out!r}, which cannot be written. Pass an array."
        )
    problem, cure = {
        _PLACE: (f"is {place_name(not gpu)}, but the result is {place_name(gpu)}", "that is there"),
        _DTYPE: (f"has dtype {array.dtype}, but the result has dtype {dtype}", "of that dtype"),
        _SHAPE: (f"has shape {array.shape}, but the result has shape {shape}", "of that shape"),
        _READ_ONLY: ("is read-only", "that is writable"),
        _BROADCAST: (
            f"is a broadcast view, with strides {array.strides}, so its elements share memory",
            "of its own",
        ),
    }[reason]
    kind = TypeError if reason in (_PLACE, _DTYPE) else ValueError
    raise kind(f"{argument} {problem}. Pass an array {cure}, or leave it out.")


def place_name(gpu: bool) -> str:
    return "on a GPU" if gpu else "in host memory"


def _convert(value: Any, argument: str) -> tuple[Array, Kind]:
    if isinstance(value, np.generic):
        return np.asarray(value), "scalar"
    if isinstance(value, _NUMBERS):
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise ValueError(
                f"{argument} is {value}, but Python ints are held as int64. "
                "Pass a float or a numpy.uint64."
            )
        return np.asarray(value), "number"
    if isinstance(value, np.ndarray):
        if hasattr(type(value), "mask"):
            plain = "data" if argument.startswith("out") else "filled(...)"
            raise TypeError(f"{argument} is a masked array. Pass {argument}.{plain} instead.")
        return np.asarray(value), "numpy"
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(value, cupy.ndarray):
        cuda.load(f"{argument}, a GPU array,")
        return value, "cupy"
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _from_torch(torch, value, argument), "torch-cuda" if value.is_cuda else "torch"
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{argument} is a JAX tracer, which has no values yet. Make the call outside jit, grad "
            "and vmap, or through jax.experimental.io_callback with ordered=True."
        )
    if hasattr(value, "__dlpack__"):
        device = value.__dlpack_device__()[0]
        if device in _DLPACK_CUDA_DEVICES:
            return cuda.load(f"{argument}, a GPU array,").from_dlpack(value), "cupy"
        if device not in DLPACK_HOST_DEVICES:
            raise _elsewhere(argument, f"a device of DLPack type {int(device)}")
        try:
            return np.from_dlpack(value), "numpy"
        except (BufferError, RuntimeError):  # NumPy's DLPack has no bfloat16 or 8-bit floats
            if not hasattr(value, "__array__"):
                raise
            return np.asarray(value), "numpy"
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


def view_of_tensor(tensor: Any, dtype: DType) -> Array:
    """Like `Tensor.numpy()`, but that forbids resizing the storage for good, as FSDP must."""
    if not (start := tensor.data_ptr()):
        if tensor.numel():
            kind = type(tensor).__name__
            raise TypeError(f"this {kind} has no memory of its own. Pass a plain tensor.")
        return np.empty(tensor.shape, dtype)
    strides = [step * dtype.itemsize for step in tensor.stride()]
    return array_at(start, dtype, tensor.shape, strides, tensor)


def _to_torch(array: Array) -> Any:
    import torch

    if on_gpu(array) and (memory := cuda.tensor_under(array)) is not None:
        # On the very storage, which PyTorch can then resize, count and record on other streams.
        tensor = torch.empty(0, dtype=getattr(torch, array.dtype.name), device=memory.device)
        start = (address(array) - memory.data_ptr()) // array.itemsize if array.size else 0
        strides = [stride // array.itemsize for stride in array.strides]
        return tensor.set_(memory.untyped_storage(), start, array.shape, strides)
    if array.dtype.type.__module__ == "ml_dtypes":
        return _to_torch(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_dlpack(array) if on_gpu(array) else torch.from_numpy(array)
