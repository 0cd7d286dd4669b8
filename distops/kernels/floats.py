"""What the functions of floats share: they compute in float32 or float64."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from distops.arrays import Array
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


def widening(function: Function, arrays: Any, dtype: DType) -> Function:
    """Adapt a function of the working dtype to `dtype`, rounding once."""
    working = working_dtype(dtype)
    if working == dtype:
        return function

    def widened(*operands: Array) -> None:
        *inputs, out = operands
        result = arrays.empty(out.shape, working)
        function(*(x.astype(working, "C") for x in inputs), result)
        out[...] = result

    return widened


def contiguously(function: Function, arrays: Any) -> Function:
    """Keep strides from a function of one input: NumPy rounds differently for some of them."""
    if arrays is not np:
        return function
    return lambda x, out: function(np.asarray(x, order="C"), out)
