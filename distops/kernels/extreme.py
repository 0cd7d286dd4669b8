"""The search for the first smallest or largest element along a dimension."""

from typing import Any, TypeVar, cast

import numpy as np

from distops import dtypes
from distops.arguments import as_axis, as_flag
from distops.arrays import GPU_KINDS, Array, Kind, as_array, as_kind
from distops.enums import ReduceExtremeOperation as Extreme
from distops.enums import ReduceOperation, as_member
from distops.errors import DistopsError, in_call
from distops.kernels.placement import one_gpu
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
    except (TypeError, ValueError, DistopsError) as error:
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
    if kind in GPU_KINDS:
        return _search_on_gpu(array, kind, dim, op, largest, keepdims)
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


def _search_on_gpu(
    array: Array, kind: Kind, dim: int, op: Extreme, largest: bool, keepdims: bool
) -> Any:
    import distops.kernels.cuda as cuda

    shape = reduced_shape(array.shape, [dim], keepdims)
    with one_gpu(kind, x=array):
        indices = cuda.empty(shape, np.int32)
        values = cuda.empty(shape, array.dtype) if op in (Extreme.MIN, Extreme.MAX) else None
        if array.size:
            cuda.search(array, dim, largest, values, indices)
        found = as_kind(indices, kind)
        return found if values is None else (as_kind(values, kind), found)
