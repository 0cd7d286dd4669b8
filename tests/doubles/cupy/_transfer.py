"""Making arrays, and moving them to, from and between devices."""

import sys
from types import SimpleNamespace

import numpy
from numpy.lib.array_utils import byte_bounds

from cupy import _devices, _memory, _streams
from cupy._array import SCALARS, assign, ndarray, run_kernel, upload

_DLPACK_CPU = 1


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def empty_like(prototype, dtype=None, order="K", subok=None, shape=None):
    shape = prototype.shape if shape is None else shape
    return empty(shape, prototype.dtype if dtype is None else dtype, prototype._order(order))


def _adopt(host, owner, device_id=-1):
    """A view of another library's device memory."""
    if not host.size:
        return empty(host.shape, host.dtype)
    low, high = byte_bounds(host)
    memory = _memory.UnownedMemory(low, high - low, owner, device_id)
    pointer = _memory.MemoryPointer(memory, host.ctypes.data - low)
    return ndarray(host.shape, host.dtype, pointer, host.strides)


def from_dlpack(array, *, device=None, copy=None):
    if isinstance(array, ndarray):
        return array.view()
    capsule, device_id = array, -1
    if hasattr(array, "__dlpack_device__"):
        kind, device_id = array.__dlpack_device__()
        if kind == _DLPACK_CPU:
            raise BufferError("CPU arrays cannot be directly imported to CuPy. Use `cupy.array`.")
        stream = _streams.get_current_stream().ptr or 1
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    host = numpy.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    return _adopt(host, host, device_id)


def array(obj, dtype=None, copy=True, order="K", subok=False, ndmin=0, *, blocking=False):
    if not isinstance(obj, ndarray) and hasattr(obj, "__cuda_array_interface__"):
        interface = dict(obj.__cuda_array_interface__, version=3)
        if interface.pop("stream", None) is not None:
            _streams.get_current_stream().synchronize()
        obj = _adopt(numpy.asarray(SimpleNamespace(__array_interface__=interface)), obj)
    if isinstance(obj, list | tuple) and obj and all(isinstance(row, ndarray) for row in obj):
        obj = run_kernel(numpy.stack, obj)
    if isinstance(obj, ndarray):
        here = obj if obj.data.device_id == _devices.current() else obj.copy("K")
        result = here.astype(obj.dtype if dtype is None else dtype, order or "K", copy=bool(copy))
    else:
        host = numpy.asarray(obj, dtype)
        _streams.launch()
        is_fortran = order == "F" or (order != "C" and host.flags.fnc)
        native = host.astype(host.dtype.newbyteorder("="), copy=False)
        result = upload(native, "F" if is_fortran else "C")
    return result[(None,) * (ndmin - result.ndim)] if ndmin > result.ndim else result


def asarray(a, dtype=None, order=None, *, blocking=False):
    return array(a, dtype, copy=False, order=order)


def ascontiguousarray(a, dtype=None):
    if not isinstance(a, ndarray):
        raise TypeError(f"Argument 'a' has incorrect type (expected ndarray, got {type(a)})")
    result = a.astype(a.dtype if dtype is None else dtype, "C", copy=False)
    return result if result.ndim else result.reshape(1)


def atleast_1d(*arys):
    (only,) = arys
    return only if only.ndim else only.reshape(1)


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    if hasattr(a, "__cuda_array_interface__"):
        return (a if isinstance(a, ndarray) else array(a)).get(stream, order, out, blocking)
    return numpy.asarray(a, order=order)


def copyto(dst, src, casting="same_kind", where=None):
    if not (isinstance(dst, ndarray) and isinstance(src, (ndarray, *SCALARS))):
        raise TypeError(f"copyto cannot copy from {type(src)} to {type(dst)}")
    if where is not None or not isinstance(src, ndarray):
        run_kernel(numpy.copyto, dst, src, casting, where=True if where is None else where)
    elif numpy.can_cast(src.dtype, dst.dtype, casting):
        assign(dst, src)
    else:
        raise TypeError(f"Cannot cast {src.dtype} to {dst.dtype} in {casting} casting mode")


def may_share_memory(a, b, max_work=None):
    return numpy.may_share_memory(a._host, b._host)


def shares_memory(a, b, max_work=None):
    a._wait("shares_memory")
    return numpy.shares_memory(a._host, b._host)


def get_array_module(*args):
    return sys.modules["cupy"] if any(isinstance(arg, ndarray) for arg in args) else numpy
