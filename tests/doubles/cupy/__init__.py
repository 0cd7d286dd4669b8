"""A test double of CuPy, which keeps its "device" memory on the host.

It has only names that CuPy has, apart from `rig`, the tests' controls. It refuses what CuPy
refuses, and also what CuPy lets by with an undefined result.
"""

import numpy

from cupy import _functions, cuda
from cupy._array import ndarray
from cupy._transfer import (
    array,
    asarray,
    ascontiguousarray,
    asnumpy,
    atleast_1d,
    copyto,
    empty,
    empty_like,
    from_dlpack,
    get_array_module,
    may_share_memory,
    shares_memory,
)

__version__ = "14.0.0"
__all__ = [
    "array",
    "asarray",
    "ascontiguousarray",
    "asnumpy",
    "atleast_1d",
    "copyto",
    "cuda",
    "empty",
    "empty_like",
    "from_dlpack",
    "get_array_module",
    "may_share_memory",
    "ndarray",
    "shares_memory",
]

_FROM_NUMPY = """bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 intp float16 float32
    float64 complex64 complex128 dtype finfo iinfo inf nan pi newaxis broadcast_shapes"""
globals().update({name: getattr(numpy, name) for name in _FROM_NUMPY.split()})
globals().update(_functions.BY_NAME)


def __getattr__(name):
    if name in ("RawKernel", "RawModule"):
        from cupy import _rawkernel

        return getattr(_rawkernel, name)
    raise AttributeError(f"the test double of CuPy has no attribute {name!r}")
