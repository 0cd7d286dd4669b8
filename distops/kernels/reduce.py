"""The local reduce."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distops import _core, dtypes
from distops.arguments import as_axis, as_flag
from distops.arrays import GPU_KINDS, Array, Kind, Shape, as_array, as_kind, as_out
from distops.enums import ReduceExtremeOperation, ReduceOperation, as_reduction, spellings
from distops.errors import DistopsError, in_call
from distops.kernels.descriptor import ReduceDescriptor
from distops.kernels.placement import one_gpu

_EXACT = (ReduceOperation.SUM, ReduceOperation.AVG)

native = _core.Reductions(
    spellings(ReduceOperation, but=ReduceOperation.NONE), spellings(ReduceExtremeOperation)
)


def reduce(
    x: Any,
    op: ReduceOperation | str | ReduceDescriptor = "sum",
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    scale: float | None = None,
    exact: bool = False,
    out: Any = None,
) -> Any:
    """Reduce `x` along `axis`, or as a `ReduceDescriptor` says. The result has the dtype of `x`.

    With `scale`, int8 data is quantized: it is reduced in float32, then rounded and saturated.
    With `exact`, a SUM or an AVG is the exact one, rounded once.
    """
    if scale is None and type(exact) is bool:
        result = native.reduce(x, op, axis, keepdims, 0.0, exact, out)
        if result is not NotImplemented:
            return result
    try:
        return _reduce(x, op, axis, keepdims, scale, exact, out)
    except (TypeError, ValueError, DistopsError) as error:
        raise in_call(error, "reduce") from None


def as_exact_reduction(value: Any) -> ReduceOperation:
    try:
        op = as_reduction(value)
    except (TypeError, ValueError):
        op = ReduceOperation.NONE
    if op not in _EXACT:
        raise ValueError(
            f"op is {value!r}, but an exact reduction is a SUM or an AVG. Use one of those, or a "
            "plain reduction: MAX and MIN never round."
        )
    return op


def as_axes(axis: Any, ndim: int, argument: str = "axis") -> tuple[int, ...]:
    """Return distinct axes, counted from the front. None means all."""
    if axis is None:
        return tuple(range(ndim))
    if isinstance(axis, int):
        return (as_axis(axis, ndim, argument),)
    several = np.iterable(axis) and not isinstance(axis, str | bytes)
    axes = tuple(as_axis(each, ndim, argument) for each in (axis if several else [axis]))
    if len(set(axes)) < len(axes):
        raise ValueError(f"{argument} is {axis}, which repeats an axis. Name each axis once.")
    return axes


def reduced_shape(shape: Shape, axes: Sequence[int], keepdims: bool) -> Shape:
    return tuple(
        [1 if dim in axes else n for dim, n in enumerate(shape) if keepdims or dim not in axes]
    )


def _reduce(x: Any, op: Any, axis: Any, keepdims: Any, scale: Any, exact: Any, out: Any) -> Any:
    array, kind = as_array(x)
    descriptor = op if isinstance(op, ReduceDescriptor) else None
    if descriptor is not None:
        if axis is not None or keepdims:
            raise ValueError(
                f"axis is {axis!r} and keepdims is {keepdims!r}, but a ReduceDescriptor has its "
                "own. Set its axes and keep_dims instead."
            )
        op, axis, keepdims = descriptor.op, descriptor.axes or None, descriptor.keep_dims
    exact = as_flag(exact, "exact")
    op, axes = as_exact_reduction(op) if exact else as_reduction(op), as_axes(axis, array.ndim)
    if exact and scale is not None:
        raise ValueError(
            f"scale is {scale!r}, which reduces in float32, but exact is True. Leave one out."
        )
    dtype = dtypes.native(array.dtype)
    dtypes.check_reducible(dtype, op)
    step = 0.0 if scale is None else _as_scale(scale, array)
    keepdims = as_flag(keepdims, "keepdims")
    reduced = reduced_shape(array.shape, axes, keepdims)
    shape = reduced or ((1,) if descriptor else ())
    if kind in GPU_KINDS:
        return _reduce_on_gpu(array, kind, op, axes, step, exact, shape, out)

    result = np.empty(shape, dtype) if out is None else as_out(out, shape, dtype)
    target = result if shape == reduced else result.reshape(reduced)
    if array.size == 0:
        target.fill(_empty_value(dtype, op, step))
    elif np.may_share_memory(array, target):
        target[...] = native.reduce(array, op, axes, keepdims, step, exact, None)
    else:
        native.reduce(array, op, axes, keepdims, step, exact, target)
    return out if out is not None else as_kind(result, "scalar" if kind == "numpy" else kind)


def _reduce_on_gpu(
    array: Array,
    kind: Kind,
    op: ReduceOperation,
    axes: Shape,
    scale: float,
    exact: bool,
    shape: Shape,
    out: Any,
) -> Any:
    import distops.kernels.cuda as cuda

    target = None if out is None else as_out(out, shape, array.dtype, gpu=True)
    with one_gpu(kind, x=array, out=target):
        result = cuda.empty(shape, array.dtype) if target is None else target
        if not array.size:
            cuda.fill(result, _empty_value(array.dtype, op, scale))
        elif exact and array.dtype.kind not in "biu":
            cuda.reduce_exact(array, op, axes, result)
        else:
            cuda.reduce(array, op, axes, scale, result)
        return as_kind(result, kind) if out is None else out


def _empty_value(dtype: dtypes.DType, op: ReduceOperation, scale: float) -> float:
    if scale:
        return int(native.quantize(dtypes.empty_value(np.dtype(np.float32), op), scale))
    return dtypes.empty_value(dtype, op)


def _as_scale(scale: Any, array: Array) -> float:
    if array.dtype != np.int8:
        raise TypeError(f"scale is {scale!r}, but x has dtype {array.dtype}. Only int8 takes one.")
    if isinstance(scale, bool | np.bool_) or not hasattr(scale, "__float__") or np.ndim(scale):
        raise TypeError(f"scale is {scale!r}. Pass a positive number.")
    limits = np.finfo(np.float32)
    value = scale if isinstance(scale, int) else float(scale)  # an int may be beyond any float
    if not float(limits.smallest_subnormal) <= value <= float(limits.max):
        raise ValueError(f"scale is {scale!r}. Pass a positive number that float32 can hold.")
    return float(scale)
