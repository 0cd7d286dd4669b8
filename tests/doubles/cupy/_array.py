"""The array: a NumPy array in a wrapper that shows only what CuPy's has."""

import math
import operator
from typing import NamedTuple

import numpy

from cupy import _memory, _streams
from cupy._denormals import converted, flushing

SCALARS = (bool, int, float, complex, numpy.generic)
_DLPACK_CUDA = 2


class Flags(NamedTuple):
    c_contiguous: bool
    f_contiguous: bool
    owndata: bool

    def __getitem__(self, name):
        return {key.upper(): value for key, value in self._asdict().items()}[name]


def checked_dtype(dtype):
    dtype = numpy.dtype(dtype)
    if not (dtype.isnative and (dtype.char in "?bhilqBHILQefdFD" or dtype.name == "bfloat16")):
        raise ValueError(f"Unsupported dtype {dtype}")
    return dtype


def upload(host, order="C"):
    """A new device array with these values."""
    array = ndarray(host.shape, host.dtype, order=order)
    array._host[...] = host
    return array


def wrap(result, sources=()):
    """Make what NumPy returned a view of one of `sources` if it is one, or else a new array."""
    if isinstance(result, list | tuple):
        parts = [wrap(part, sources) for part in result]
        return parts if isinstance(result, list) else tuple(parts)
    result = numpy.asarray(result)
    for source in sources:
        if result is source._host:
            return source
        if result.base is not None and result.base is source._host.base:
            view = object.__new__(ndarray)
            view._host, view.base = result, source if source.base is None else source.base
            offset = result.ctypes.data - source._host.ctypes.data if result.size else 0
            view.data = source.data + offset
            if not result.dtype.name.startswith("float8"):  # which CuPy only views
                checked_dtype(result.dtype)
            return view
    return upload(result)


def unwrap(value, found):
    """Put NumPy arrays in place of the device arrays in an argument, and add those to `found`."""
    if isinstance(value, ndarray):
        found.append(value)
        return value._host
    if isinstance(value, numpy.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if type(value) in (list, tuple):
        return type(value)(unwrap(part, found) for part in value)
    return value


def run_kernel(function, *args, **kwargs):
    """Call a NumPy function as if it were a kernel on the current stream."""
    arrays = []
    args = unwrap(args, arrays)
    kwargs = {name: unwrap(value, arrays) for name, value in kwargs.items()}
    _streams.launch(*arrays)
    if not all(array._host.flags.aligned for array in arrays):
        raise RuntimeError("cudaErrorMisalignedAddress: misaligned address")
    with numpy.errstate(all="ignore"):
        result = function(*args, **kwargs)
    return None if result is None else wrap(result, arrays)


def assign(destination, source):
    """Copy between device arrays, which CuPy does with memcpy if it can."""
    to, values = destination._host, source._host
    if not (to.flags.c_contiguous and values.flags.c_contiguous):
        checked_dtype(to.dtype)
    if to.ctypes.data != values.ctypes.data and numpy.shares_memory(to, values):
        raise ValueError("a copy between overlapping device arrays has no defined result")
    with destination.device, numpy.errstate(all="ignore"):
        _streams.launch()
        to[...] = values if values.dtype == to.dtype else converted(values, to.dtype)


def _wrapped(parts, shape):
    """Where NumPy raises for an array's index that is out of range, CuPy wraps it around."""
    parts = [numpy.asarray(part) if isinstance(part, list) else part for part in parts]
    kinds = [part.dtype.kind if isinstance(part, numpy.ndarray) else "" for part in parts]
    spans = [
        part.ndim if kind == "b" else int(part is not None and part is not ...)
        for part, kind in zip(parts, kinds, strict=True)
    ]
    axis = 0
    for at, part in enumerate(parts):
        if kinds[at] in ("i", "u") and shape[axis]:
            parts[at] = part.astype(numpy.int64) % shape[axis]
        axis += len(shape) - sum(spans) if part is ... else spans[at]
    return tuple(parts)


class ndarray:
    __slots__ = ("__weakref__", "_host", "base", "data")
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        dtype = checked_dtype(dtype)
        shape = tuple(shape) if numpy.iterable(shape) else (shape,)
        if memptr is None:
            memptr = _memory.alloc(max(0, math.prod(shape)) * dtype.itemsize)
        offset = memptr.ptr - memptr.mem.ptr
        whole = _memory.bytes_of(memptr.mem)
        self._host = numpy.ndarray(shape, dtype, whole, offset, strides, order)
        self.data, self.base = memptr, None

    shape = property(lambda self: self._host.shape)
    strides = property(lambda self: self._host.strides)
    dtype = property(lambda self: self._host.dtype)
    ndim = property(lambda self: self._host.ndim)
    size = property(lambda self: self._host.size)
    itemsize = property(lambda self: self._host.itemsize)
    nbytes = property(lambda self: self._host.nbytes)
    device = property(lambda self: self.data.device)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))
    real = property(lambda self: wrap(self._host.real, [self]))
    imag = property(lambda self: wrap(self._host.imag, [self]))

    @property
    def flags(self):
        flags = self._host.flags
        return Flags(flags.c_contiguous, flags.f_contiguous, self.base is None)

    def view(self, dtype=None, type=None):
        return wrap(self._host.view(self.dtype if dtype is None else dtype), [self])

    def transpose(self, *axes):
        return wrap(self._host.transpose(*axes), [self])

    def swapaxes(self, axis1, axis2):
        return wrap(self._host.swapaxes(axis1, axis2), [self])

    def squeeze(self, axis=None):
        return wrap(self._host.squeeze(axis), [self])

    def reshape(self, *shape, order="C"):
        result = self._host.reshape(*shape, order=order)
        if result.base is self._host.base:
            return wrap(result, [self])
        return self.copy(order).reshape(*shape, order=order)

    def ravel(self, order="C"):
        is_view = self._host.flags[f"{order}_CONTIGUOUS"]
        return (self if is_view else self.copy(order)).reshape(-1, order=order)

    def flatten(self, order="C"):
        return self.copy(order).ravel(order)

    def copy(self, order="C"):
        """On the current device, wherever the array is."""
        _streams.launch()
        return upload(self._host, self._order(order))

    def _order(self, order):
        return order if order in "CF" else "F" if self._host.flags.fnc else "C"

    def astype(self, dtype, order="K", casting=None, subok=None, copy=True):
        if casting is not None or subok is not None:
            raise TypeError("casting and subok are not supported yet")
        is_in_order = order in "KA" or self._host.flags[f"{order}_CONTIGUOUS"]
        if not copy and is_in_order and self.dtype == dtype:
            return self
        _streams.launch(self)
        with numpy.errstate(all="ignore"):
            return upload(converted(self._host, dtype), self._order(order))

    def fill(self, value):
        if isinstance(value, numpy.ndarray):
            if value.size != 1:
                raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
            value = value.reshape(())[()]
        run_kernel(numpy.ndarray.fill, self, value)

    def _index(self, key):
        """The key for NumPy, and whether it selects a view."""
        parts = key if isinstance(key, tuple) else (key,)
        is_view = not any(isinstance(part, ndarray | numpy.ndarray | list) for part in parts)
        if is_view:
            return parts if any(part is ... for part in parts) else (*parts, ...), True
        on_device = [part for part in parts if isinstance(part, ndarray)]
        _streams.launch(self, *on_device)
        if any(part.dtype == bool for part in on_device):
            self._wait("a mask")
        parts = [part._host if isinstance(part, ndarray) else part for part in parts]
        return _wrapped(parts, self.shape), False

    def __getitem__(self, key):
        return wrap(self._host[self._index(key)[0]], [self])

    def __setitem__(self, key, value):
        key, is_view = self._index(key)
        if not is_view:
            self._host[key] = value._host if isinstance(value, ndarray) else value
        elif isinstance(value, ndarray):
            _streams.launch(self)
            assign(self[key], value)
        else:
            self[key].fill(value)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[row] for row in range(len(self)))

    def _wait(self, cause, stream=None):
        with self.device:
            _streams.synchronize(cause, (stream or _streams.get_current_stream())._ahead())
        return self._host

    def get(self, stream=None, order="C", out=None, blocking=True):
        wanted = order if out is None else "C" if out.flags.c_contiguous else "F"
        if not (self._host.flags.forc if wanted == "A" else self.flags[f"{wanted}_CONTIGUOUS"]):
            # CuPy packs the array within `with stream`, which forgets a stream chosen with use().
            with self.device:
                stream = stream or _streams.get_current_stream()
                with stream:
                    pass
        if out is None:
            return self._wait("ndarray.get", stream).copy(order)
        self._check_host(out)
        if not (out.flags.c_contiguous or out.flags.f_contiguous):
            raise RuntimeError("`out` cannot be specified when copying to non-contiguous ndarray")
        if blocking:
            out[...] = self._wait("ndarray.get", stream)
        else:
            with self.device:
                key = (stream or _streams.get_current_stream())._key()
            _streams.enqueue(lambda: numpy.copyto(out, self._host), key)
        return out

    def set(self, arr, stream=None):
        self._check_host(arr)
        if not self._host.flags.forc:
            raise RuntimeError("Cannot set to non-contiguous array")
        with self.device:
            current = _streams.get_current_stream()
            with stream or current:
                _streams.launch()
                self._host[...] = arr
            current.use()

    def _check_host(self, array):
        if not isinstance(array, numpy.ndarray):
            raise TypeError("Only numpy.ndarray can be copied to or from cupy.ndarray")
        if array.dtype != self.dtype:
            raise TypeError(f"dtype mismatch: {array.dtype} on the host, and {self.dtype}")
        if array.shape != self.shape:
            raise ValueError(f"Shape mismatch: {array.shape} on the host, and {self.shape}")

    def item(self):
        return self._wait("ndarray.item").item()

    def tolist(self):
        return self.get().tolist()

    def tobytes(self, order="C"):
        return self.get().tobytes(order)

    def __bool__(self):
        return bool(self._wait("bool"))

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __complex__(self):
        return complex(self.get())

    def __repr__(self):
        return repr(self.get())

    def __reduce__(self):
        return upload, (self.get(order="A"),)

    def __array__(self, dtype=None, copy=None):
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed. "
            "Please use `.get()` to construct a NumPy array explicitly."
        )

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if method != "__call__":
            return NotImplemented
        if "out" in kwargs:
            (kwargs["out"],) = kwargs["out"]
        return self.__array_function__(ufunc, (), inputs, kwargs)

    def __array_function__(self, func, types, args, kwargs):
        import cupy

        ours = getattr(cupy, func.__name__, func)
        return NotImplemented if ours is func else ours(*args, **kwargs)

    @property
    def __cuda_array_interface__(self):
        return {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "data": (self.data.ptr if self.size else 0, False),
            "strides": None if self.flags.c_contiguous else self.strides,
            "stream": _streams.get_current_stream().ptr or 1,
            "version": 3,
        }

    def __dlpack_device__(self):
        return _DLPACK_CUDA, self.data.device_id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        return self._host.__dlpack__(max_version=max_version)


def _add_operator(name, function):
    if "matmul" not in name:  # which is cuBLAS
        function = flushing(function, in_place=name[0] == "i" and name != "invert")

    def method(self, *others):
        if not all(isinstance(other, (ndarray, numpy.ndarray, *SCALARS)) for other in others):
            return NotImplemented
        return run_kernel(function, self, *others)

    setattr(ndarray, f"__{name}__", method)


for _name in ("neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
    _add_operator(_name, getattr(operator, _name))
for _name in "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
    for _form in (_name, f"r{_name}", f"i{_name}"):
        _add_operator(_form, getattr(numpy.ndarray, f"__{_form}__"))
