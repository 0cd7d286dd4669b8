"""What the functions of floats share: they compute on contiguous float32 or float64."""

from collections.abc import Callable
from typing import Any

import numpy as np

from distops.arrays import Array
from distops.dtypes import DType

FLOATS = ("float16", "bfloat16", "float32", "float64")

# Takes an array and fills another of its shape.
Function = Callable[[Array, Array], Any]


def check_float(dtype: DType, function: str) -> None:
    if dtype.name not in FLOATS:
        raise TypeError(
            f"input has dtype {dtype}, which {function} does not take. Cast it to one of: "
            f"{', '.join(FLOATS)}."
        )


def working_dtype(dtype: DType) -> DType:
    return np.dtype(np.float32) if dtype.name in FLOATS[:2] else dtype


def for_any_layout(function: Function, arrays: Any, dtype: DType) -> Function:
    """Adapt a function of contiguous arrays of the working dtype to any strides and to `dtype`.

    NumPy would take the strides itself, but gives some of them to loops that round differently.
    """
    working, asarray = working_dtype(dtype), arrays.asarray
    if working == dtype:
        return lambda x, out: function(asarray(x, order="C"), out)

    def widened(x: Array, out: Array) -> None:
        result = arrays.empty(x.shape, working)
        function(asarray(x, working, order="C"), result)
        arrays.copyto(out, result, casting="unsafe")

    return widened
