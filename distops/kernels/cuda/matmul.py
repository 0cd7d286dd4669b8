"""Matrix products on cupy.matmul, which is cuBLAS for floats."""

import math
import os

import numpy as np

from distops import cuda
from distops.arrays import Array
from distops.enums import MatrixOperation
from distops.kernels.cuda.pointwise import aligned, convert, copy, empty, fill

_INT_MAX = 2**31 - 1
# CuPy's integer kernel lays blocks of 128 rows along a grid's second dimension, which is short.
_MOST_INTEGER_ROWS = 128 * 65535


def multiply(
    a: Array,
    op_a: MatrixOperation,
    b: Array,
    op_b: MatrixOperation,
    shape: tuple[int, ...],
    out: Array | None,
) -> Array:
    """Return the product, which has `shape`, in `out` or else in a new array."""
    if not (a.size and b.size):
        out = empty(shape, a.dtype) if out is None else out
        fill(out, 0)
        return out
    product = _product(_matrices(a, op_a, -2), _matrices(b, op_b, -1)).reshape(shape)
    if out is None:
        return product
    copy(product, out)
    return out


def _matrices(x: Array, op: MatrixOperation, new_axis: int) -> Array:
    x = aligned(x)
    if op is MatrixOperation.VECTOR:
        return x[..., None] if new_axis == -1 else x[..., None, :]
    return x.swapaxes(-1, -2) if op is MatrixOperation.TRANSPOSE else x


def _product(a: Array, b: Array) -> Array:
    _check_size(a, b)
    if a.dtype.kind == "i":  # the same bits, and in CuPy's C++ only unsigned overflow is defined
        unsigned = f"u{a.itemsize}"
        return _product(a.view(unsigned), b.view(unsigned)).view(a.dtype)
    if a.itemsize == 2 and a.dtype.kind != "u":  # cuBLAS may round their partial sums to 16 bits
        return convert(_product(convert(a, np.float32), convert(b, np.float32)), a.dtype)
    if a.dtype.kind in "bu" and a.shape[-2] > _MOST_INTEGER_ROWS:  # so the columns are few
        transposed = _product(b.swapaxes(-1, -2), a.swapaxes(-1, -2))
        return transposed.swapaxes(-1, -2).copy()
    # Of two plain matrices CuPy may take a TF32 product, or a dot product that flushes denormals.
    # Its route for batches does neither, but copies an operand that is transposed.
    if a.ndim == b.ndim == 2 and (len(a) == b.shape[1] == 1 or "CUPY_TF32" in os.environ):
        a = a[None]
    product: Array = cuda.load().matmul(a, b)
    return product


def _check_size(a: Array, b: Array) -> None:
    (rows, inner), columns = a.shape[-2:], b.shape[-1]
    batches = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    sizes = [batches, rows, inner, columns]
    if a.dtype.kind in "biu":  # CuPy's own kernel counts elements in an int
        sizes += [batches * rows * inner, batches * inner * columns, batches * rows * columns]
    if max(sizes) > _INT_MAX:
        raise ValueError(
            f"matrices of shapes {a.shape} and {b.shape} need an index of {max(sizes)}, but a "
            f"GPU's {a.dtype} product allows {_INT_MAX}. Multiply them in parts."
        )
