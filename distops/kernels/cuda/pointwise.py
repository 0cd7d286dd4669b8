"""Elementwise operations and copies. CuPy's own would flush denormals, or compute otherwise."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from distops import cuda, dtypes
from distops.arrays import Array, Shape, address, may_overlap, on_gpu
from distops.enums import ElementWiseOperation
from distops.kernels.cuda import catalog
from distops.kernels.cuda.catalog import Kernel
from distops.kernels.cuda.layout import THREADS, Dim, Launch, holds_packs, launch_over, merged

_CONSTANT_BYTES = 16


def combine(a: Array, b: Array, op: ElementWiseOperation, out: Array) -> None:
    """One operand may be a number: a host array of no dimensions."""
    if op is ElementWiseOperation.LESS:
        a, b, op = b, a, ElementWiseOperation.GREATER
    apply(catalog.combiner(name_of(a), op.name), a, b, out)


def apply(kernel: Kernel, a: Array, b: Array | None, out: Array) -> None:
    """Run an elementwise kernel, whatever the arrays' alignment and overlap."""
    if not out.size:
        return
    target = out if is_aligned(out) else empty(out.shape, out.dtype)
    _run(kernel, _readable(a, target), b if b is None else _readable(b, target), target)
    if target is not out:
        copy(target, out)


def convert(x: Array, dtype: Any) -> Array:
    """Return a copy of `x` as `dtype`, in the same order of strides."""
    result: Array = cuda.load().empty_like(x, dtype)
    assign(x, result)
    return result


def assign(x: Array, out: Array) -> None:
    """Do `out[...] = x`, and keep denormals. bfloat16 keeps them only to and from float32."""
    if (pair := (name_of(x), name_of(out))) in catalog.CONVERSIONS:
        apply(catalog.converter(*pair), x, None, out)
    elif out.dtype.kind == "c" and x.dtype.kind in "fc" and x.dtype != out.dtype:
        assign(x.real, out.real)
        assign(x.imag, out.imag)
    else:
        out[...] = x


def copy(source: Array, out: Array) -> None:
    """Copy or broadcast between arrays of one dtype that are apart, whatever their alignment."""
    word = math.gcd(8, out.itemsize, address(source), address(out), *source.strides, *out.strides)
    kernel = catalog.converter(f"uint{8 * word}", f"uint{8 * word}")
    shape, still = (*out.shape, out.itemsize // word), (0,) * (out.ndim + 1)
    steps = (*_steps(source, out.shape), word), still, (*out.strides, word)
    _plan(kernel, shape, steps, (word,) * 3, b"").run(source, None, out)


def fill(out: Array, value: float) -> None:
    if out.size:
        source = empty((), out.dtype)
        source.fill(out.dtype.type(value))
        copy(source, out)


def empty(shape: Shape, dtype: Any) -> Array:
    array: Array = cuda.load().empty(shape, dtype)
    return array


def name_of(x: Array) -> str:
    return dtypes.ARITHMETIC[dtypes.code(x.dtype)]  # dtype.name takes microseconds


def is_aligned(x: Any) -> bool:
    """A GPU that reads an element at another address stops, and the process cannot use it again."""
    return not math.gcd(x.data.ptr, *x.strides) % x.itemsize


def aligned(x: Array) -> Array:
    return x if is_aligned(x) else _copy_of(x)


def _copy_of(x: Array) -> Array:
    result = empty(x.shape, x.dtype)
    copy(x, result)
    return result


def _readable(x: Array, out: Array) -> Array:
    """Threads run in any order, so each may overwrite only the elements that it reads itself."""
    if not on_gpu(x):
        return x.astype(dtypes.native(x.dtype))
    if x is out:
        return x
    if may_overlap(x, out) and _placement(x, out.shape) != _placement(out, out.shape):
        return _copy_of(x)
    return aligned(x)


def _placement(x: Array, shape: Shape) -> tuple[int, ...]:
    return address(x), x.itemsize, *_steps(x, shape)


def _steps(x: Array | None, shape: Shape) -> Shape:
    """Return the strides of `x` once it is broadcast."""
    return (0,) * len(shape) if x is None else _broadcast_steps(x.shape, x.strides, len(shape))


@lru_cache(maxsize=1024)
def _broadcast_steps(shape: Shape, strides: Shape, ndim: int) -> Shape:
    own = (step * (n > 1) for n, step in zip(shape, strides, strict=True))
    return (0,) * (ndim - len(shape)) + tuple(own)


def _run(kernel: Kernel, a: Array, b: Array | None, out: Array) -> None:
    """A host array's one element travels in the plan."""
    first: Array | None = a
    second, constant = b, b""
    if not on_gpu(a):
        first, constant = None, a.tobytes()
    elif b is not None and not on_gpu(b):
        second, constant = None, b.tobytes()
    shape = out.shape
    steps = _steps(a, shape), _steps(b, shape), out.strides
    launch = _plan(kernel, shape, steps, (a.itemsize, a.itemsize, out.itemsize), constant)
    launch.run(first, second, out)


@lru_cache(maxsize=1024)
def _plan(
    kernel: Kernel, shape: Shape, steps: tuple[Shape, ...], itemsizes: Shape, constant: bytes
) -> Launch:
    """`steps` and `itemsizes` are those of a, b and out."""
    dims = merged(map(Dim, shape, zip(*steps, strict=True)), space=2)
    header = np.frombuffer(constant.ljust(_CONSTANT_BYTES, b"\0"), np.int64).tolist()
    spread = bool(dims) and not all(
        not dims[0].steps[space] or holds_packs(dims, space, itemsize, kernel.lanes)
        for space, itemsize in enumerate(itemsizes)
    )
    return launch_over(kernel, header, dims, spread, THREADS)
