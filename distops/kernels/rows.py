"""Softmax and normalization, for NumPy and CuPy. A row is the elements that are taken together."""

from collections.abc import Callable
from typing import Any

from distops.arrays import Array, Shape
from distops.dtypes import DType
from distops.kernels.floats import Function, for_any_layout, working_dtype

# Takes the input, the scale, the bias and the output.
Normalizer = Callable[[Array, Array, Array, Array], Any]


def softmax(arrays: Any, dtype: DType, shape: Shape, axis: int) -> Function:
    if 0 in shape:
        return lambda x, out: None

    def compute(x: Array, out: Array) -> None:
        arrays.exp(arrays.subtract(x, x.max(axis, keepdims=True), out=out), out=out)
        out /= out.sum(axis, keepdims=True)

    return for_any_layout(compute, arrays, dtype)


def normalization(
    arrays: Any, dtype: DType, shapes: tuple[Shape, ...], axes: Shape, epsilon: float
) -> Normalizer:
    """`shapes` are those of the input, and of the scale and bias, which broadcast to it."""
    if 0 in shapes[0]:
        return lambda x, scale, bias, out: None
    working = working_dtype(dtype)

    def compute(x: Array, scale: Array, bias: Array, out: Array) -> None:
        wide = x.astype("float64")
        wide -= wide.mean(axes, keepdims=True)
        wide /= arrays.sqrt((wide * wide).mean(axes, keepdims=True) + epsilon)
        result = wide.astype(working) * scale.astype(working) + bias.astype(working)
        out[...] = result

    return compute
