"""The test double of CuPy's pinned host arrays."""

import numpy
from cupy import _memory


def empty_pinned(shape, dtype=float, order="C"):
    array = numpy.empty(shape, dtype, order)
    array.ravel("K").view(numpy.uint8).fill(_memory.POISON)
    return array


def empty_like_pinned(a, dtype=None, order="K", subok=None, shape=None):
    dtype = a.dtype if dtype is None else dtype
    return empty_pinned(a.shape if shape is None else shape, dtype, "F" if order == "F" else "C")
