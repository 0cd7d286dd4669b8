"""The search for the first smallest or largest element along a dimension."""

from typing import Any, TypeVar, cast

import numpy as np

from distops import dtypes
from distops.arrays import as_array, as_axis, as_flag, as_kind
from distops.enums import ReduceExtremeOperation as Extreme
from distops.enums import ReduceOperation, as_member
from distops.errors import in_call
from distops.kernels.reduce import native, reduced_shape

Function = TypeVar("Function")

_LONGEST = 2**31 - 1


def _with_native_front(function: Function) -> Function:
    """See `front` in csrc/python/reduce.cpp, which also holds the docstring."""
    front = native.in_front_of(function)
    front.__module__ = __name__  # where pickle will look for it
    return cast(Function, front)


@_with_native_front
def reduce_extreme(x: Any, dim: int, op: Extreme | str, *, keepdims: bool = False) -> Any:
    if (result := native.extreme(x, dim, op, keepdims)) is not NotImplemented:
        return result
    try:
        return _reduce_extreme(x, dim, op, keepdims)
    except (TypeError, ValueError) as error:
        raise in_call(error, "reduce_extreme") from None


def _reduce_extreme(x: Any, dim: Any, op: Any, keepdims: Any) -> Any:
    array, kind = as_array(x)
    op, dim = as_member(Extreme, op, "op"), as_axis(dim, array.ndim, "dim")
    keepdims, dtype = as_flag(keepdims, "keepdims"), dtypes.native(array.dtype)
    largest = op in (Extreme.ARGMAX, Extreme.MAX)
    dtypes.check_reducible(dtype, ReduceOperation.MAX if largest else ReduceOperation.MIN)
    if array.shape[dim] == 0:
        raise ValueError(f"dim {dim} of shape {array.shape} is empty, so it has no {op.name}.")
    if array.shape[dim] > _LONGEST:
        raise ValueError(
            f"dim {dim} has length {array.shape[dim]}, but indices are int32, which allows "
            f"{_LONGEST}. Search it in parts."
        )
    if array.size:
        found = native.extreme(array, dim, op, keepdims)
    else:
        shape = reduced_shape(array.shape, [dim], keepdims)
        found = np.empty(shape, np.int32)
        if op in (Extreme.MIN, Extreme.MAX):
            found = np.empty(shape, dtype), found
    kind = "scalar" if kind == "numpy" else kind
    if isinstance(found, tuple):
        return tuple(as_kind(np.asarray(part), kind) for part in found)
    return as_kind(np.asarray(found), kind)
