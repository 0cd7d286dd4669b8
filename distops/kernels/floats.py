"""What the functions of floats share: they compute in float32 or float64."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from distops.arrays import Array, on_gpu
from distops.dtypes import DType

FLOATS = ("float16", "bfloat16", "float32", "float64")

# Takes its inputs, and then a contiguous output to fill.
Function = Callable[..., Any]


@cache  # a dtype takes microseconds to give its name, and shapes may change with every run
def check_float(dtype: DType, function: str) -> None:
    if dtype.name not in FLOATS:
        raise TypeError(
            f"input has dtype {dtype}, which {function} does not take. Cast it to one of: "
            f"{', '.join(FLOATS)}."
        )


@cache
def working_dtype(dtype: DType) -> DType:
    return np.dtype(np.float32) if dtype.name in FLOATS[:2] else dtype


def ufuncs(arrays: Any) -> Any:
    """Return the functions to compute with. On a GPU, operators such as `*` flush denormals."""
    if arrays is np:
        return np
    from distops.kernels import cuda

    return cuda.UFUNCS


def assign(x: Array, out: Array) -> None:
    """Convert `x` into `out`. On a GPU, plain assignment would flush denormals."""
    if on_gpu(out):
        from distops.kernels import cuda

        cuda.assign(x, out)
    else:
        out[...] = x


def converted(arrays: Any, x: Array, dtype: Any) -> Array:
    """Return `x` if it has `dtype`, or else a contiguous copy that has."""
    if x.dtype == dtype:
        return x
    result: Array = arrays.empty(x.shape, dtype)
    assign(x, result)
    return result


def widening(function: Function, arrays: Any, dtype: DType) -> Function:
    """Adapt a function of the working dtype to `dtype`, rounding once."""
    working = working_dtype(dtype)
    if working == dtype:
        return function

    def widened(*operands: Array) -> None:
        *inputs, out = operands
        result = arrays.empty(out.shape, working)
        function(*(converted(arrays, x, working) for x in inputs), result)
        assign(result, out)

    return widened


def contiguously(function: Function, arrays: Any) -> Function:
    """Keep strides from a function of one input: NumPy rounds differently for some of them."""
    if arrays is not np:
        return function
    return lambda x, out: function(np.asarray(x, order="C"), out)
