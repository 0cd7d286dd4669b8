"""Softmax and normalization, for NumPy and CuPy. A row is the elements that are taken together."""

from functools import partial
from itertools import dropwhile
from math import prod
from typing import Any

import numpy as np

from distops import _core
from distops.arrays import Array, Shape
from distops.dtypes import DType
from distops.kernels.floats import Function, assign, converted, ufuncs, widening
from distops.kernels.reduce import reduce


def softmax(arrays: Any, dtype: DType, shape: Shape, axis: int) -> Function:
    if 0 in shape:
        return _nothing

    def on_gpu(x: Array, out: Array) -> None:
        xp = ufuncs(arrays)
        xp.exp(xp.subtract(x, reduce(x, "max", axis, keepdims=True), out=out), out=out)
        xp.divide(out, reduce(out, "sum", axis, keepdims=True), out=out)

    on_host = _along(partial(_core.softmax, shape[axis]), shape, (axis,))
    return widening(on_host if arrays is np else on_gpu, arrays, dtype)


def normalization(
    arrays: Any, dtype: DType, shapes: tuple[Shape, ...], axes: Shape, epsilon: float
) -> Function:
    """`shapes` are those of the input, and of a scale and bias that broadcast to it."""
    shape, *factors = shapes
    if 0 in shape:
        return _nothing
    width = prod(shape[axis] for axis in axes)
    native = partial(_core.normalize, width, epsilon)
    if arrays is np and _are_last(shape, axes) and all(_is_row(f, shape, width) for f in factors):
        return widening(native, np, dtype)

    def on_gpu(x: Array, out: Array) -> None:
        wide = converted(arrays, x, np.float64)  # as in the core
        wide = wide - wide.mean(axes, keepdims=True)
        wide /= arrays.sqrt((wide * wide).mean(axes, keepdims=True) + epsilon)
        assign(wide, out)

    on_host = _along(lambda x, out: native(x, None, None, out), shape, axes)
    standardize, xp = on_host if arrays is np else on_gpu, ufuncs(arrays)

    def in_steps(x: Array, scale: Array, bias: Array, out: Array) -> None:
        standardize(x, out)
        xp.add(xp.multiply(out, scale, out=out), bias, out=out)

    return widening(in_steps, arrays, dtype)


def _nothing(*_: Array) -> None:
    pass


def _are_last(shape: Shape, axes: Shape) -> bool:
    """Return whether each row lies in one piece."""
    return all(axis in axes or shape[axis] == 1 for axis in range(min(axes), len(shape)))


def _is_row(factor: Shape, shape: Shape, width: int) -> bool:
    """Return whether `factor` spans the last `width` elements of `shape`, and no others."""
    spanned = tuple(dropwhile(lambda length: length == 1, factor))
    return prod(spanned) == width and spanned == shape[len(shape) - len(spanned) :]


def _along(function: Function, shape: Shape, axes: Shape) -> Function:
    """Adapt a function of rows that lie last to rows along `axes`."""
    if _are_last(shape, axes):
        return function
    order = (*(axis for axis in range(len(shape)) if axis not in axes), *axes)

    def transposed(x: Array, out: Array) -> None:
        rows = x.transpose(order).copy()
        function(rows, rows)
        out.transpose(order)[...] = rows

    return transposed
