"""An operation on the matching elements of two broadcast arrays."""

import math
import sys
from functools import cache
from typing import Any

import numpy as np

from distops import _core, dtypes
from distops.arrays import GPU_KINDS, Array, Kind, Shape, as_array, as_kind, as_out, on_gpu
from distops.dtypes import DType
from distops.enums import ElementWiseOperation, as_member, spellings
from distops.errors import DistopsError, in_call
from distops.kernels.elementwise_overlap import make_safe
from distops.kernels.placement import one_gpu
from distops.kernels.shapes import broadcast

_Op = ElementWiseOperation
_LOGICAL = (_Op.AND, _Op.OR, _Op.XOR)
_COMPARISONS = (_Op.EQUAL, _Op.GREATER, _Op.LESS)
_NEED_ORDER = (_Op.MAX, _Op.MIN, _Op.FLOOR_DIV, _Op.GREATER, _Op.LESS)
_NUMBERS = (bool, int, float, complex)  # each fits where a later one does
# The later decides the result's.
_KINDS: tuple[Kind, ...] = ("number", "scalar", "numpy", "torch", "cupy", "torch-cuda")

_run = _core.Elementwise(spellings(ElementWiseOperation)).run


def elementwise(a: Any, b: Any, op: ElementWiseOperation | str, *, out: Any = None) -> Any:
    """Return `op` of each pair of elements, broadcasting as NumPy does.

    `a` and `b` have one dtype; a Python number takes the other's, and must fit it. AND, OR and XOR
    take only bool, and the rest anything but bool. Comparisons give bool. Integers wrap, DIV
    truncates them, and dividing them by zero gives 0. Nothing traps or warns.
    """
    result = _run(a, b, op, out, None)
    if result is not NotImplemented:
        return result
    try:
        return _convert_and_run(a, b, op, out)
    except (TypeError, ValueError, DistopsError) as error:
        raise in_call(error, "elementwise") from None


@cache
def result_dtype(a: DType, b: DType, op: ElementWiseOperation) -> DType:
    """Return the dtype of the result, or raise TypeError if `op` does not take these."""
    dtypes.check_arithmetic(a, "a")
    dtypes.check_arithmetic(b, "b")
    a, b = dtypes.native(a), dtypes.native(b)
    if a != b:
        raise TypeError(
            f"a has dtype {a} and b has dtype {b}, but they must have one dtype. "
            "Convert one of them."
        )
    if op in _LOGICAL and a.kind != "b":
        raise TypeError(
            f"the operands are {a}, but {op.name} takes only bool. Compare them with 0 first."
        )
    if op not in _LOGICAL and a.kind == "b":
        raise TypeError(
            f"the operands are bool, which {op.name} does not take. Use AND, OR or XOR, or convert "
            "them to an integer dtype."
        )
    if op in _NEED_ORDER and a.kind == "c":
        raise TypeError(
            f"the operands are {a}, which has no order and so no {op.name}. Use the real parts or "
            "the magnitudes."
        )
    return np.dtype(bool) if op in _COMPARISONS else a


def _result_shape(a: Shape, b: Shape) -> Shape:
    shape = broadcast(a, b)
    if shape is None:
        raise ValueError(
            f"a has shape {a} and b has shape {b}, which do not broadcast. Counted from the end, "
            "lengths must be equal, or one of them 1."
        )
    return shape


def _convert_and_run(a: Any, b: Any, op: Any, out: Any) -> Any:
    if type(a) is np.ndarray and type(b) in _NUMBERS:  # common enough to spare it the checks below
        result = _run(a, _number_as(b, a.dtype, "b", "a"), op, out, None)
        if result is not NotImplemented:
            return result
    op = as_member(ElementWiseOperation, op, "op")
    left, right, kind = _operands(a, b)
    dtype = result_dtype(left.dtype, right.dtype, op)
    shape = _result_shape(left.shape, right.shape)
    if kind in GPU_KINDS:
        return _run_on_gpu(left, right, kind, op, shape, dtype, out)
    if out is None:
        return as_kind(_run(left, right, op, None, None), kind)
    target = as_out(out, shape, dtype)
    if target.size:
        (left, right), order = make_safe((left, right), target)
        _run(left, right, op, target, order)
    return out


def _run_on_gpu(
    a: Array, b: Array, kind: Kind, op: ElementWiseOperation, shape: Shape, dtype: DType, out: Any
) -> Any:
    import distops.kernels.cuda as cuda

    target = None if out is None else as_out(out, shape, dtype, gpu=True)
    # A single number travels with the launch, so it may be on the host.
    a_there, b_there = (a if on_gpu(a) or a.ndim else None), (b if on_gpu(b) or b.ndim else None)
    with one_gpu(kind, a=a_there, b=b_there, out=target):
        result = cuda.empty(shape, dtype) if target is None else target
        cuda.combine(a, b, op, result)
        return as_kind(result, kind) if out is None else out


def _operands(a: Any, b: Any) -> tuple[Array, Array, Kind]:
    if _is_number(a) and _is_number(b):
        dtype = np.dtype(_NUMBERS[max(_rank(a), _rank(b))])
        return _number_as(a, dtype, "a", "b"), _number_as(b, dtype, "b", "a"), "number"
    if _is_number(a):
        right, kind = as_array(b, "b")
        return _number_as(a, right.dtype, "a", "b"), right, kind
    left, kind = as_array(a, "a")
    if _is_number(b):
        return left, _number_as(b, left.dtype, "b", "a"), kind
    right, other_kind = as_array(b, "b")
    return left, right, kind if kind == other_kind else max(kind, other_kind, key=_KINDS.index)


def _is_number(value: Any) -> bool:
    # numpy.float64 is a float too, but has a dtype of its own.
    return isinstance(value, _NUMBERS) and not isinstance(value, np.generic)


def _rank(number: complex) -> int:
    return next(rank for rank, kind in enumerate(_NUMBERS) if isinstance(number, kind))


def _number_as(number: Any, dtype: DType, argument: str, other: str) -> Array:
    """Return a Python number as an array of the other operand's dtype, which it must fit."""
    dtype, takes, lowest, highest = _capacity(dtype, other)
    if type(number) is takes[-1] is not complex and lowest <= number <= highest:
        return np.array(number, dtype)
    if not isinstance(number, takes):
        raise TypeError(
            f"{argument} is the {type(number).__name__} {number!r}, which does not fit {dtype}. "
            f"Pass a Python {takes[-1].__name__}, or convert {other} to another dtype."
        )
    parts: Any = (number.real, number.imag) if isinstance(number, complex) else (number,)
    for part in parts:
        if (part < lowest or part > highest) and not _rounds_into(part, dtype):
            raise ValueError(
                f"{argument} is {number!r}, which does not fit {dtype}. Pass a number from "
                f"{lowest} to {highest}, or convert {other} to a wider dtype."
            )
    # As a float, since bfloat16 takes no int beyond 64 bits.
    return np.array(float(number) if takes[-1] is float else number, dtype)


def _rounds_into(number: float, dtype: DType) -> bool:
    """Floats take infinity, and their largest value as it is printed, which is a little more."""
    if dtype.kind in "biu" or isinstance(number, int):
        return False
    with np.errstate(over="ignore"):
        return math.isinf(number) or bool(np.isfinite(np.array(number, dtype)))


@cache
def _capacity(dtype: DType, argument: str) -> tuple[DType, tuple[type[Any], ...], float, float]:
    """Return the native dtype, the types of number that it takes, and its finite range."""
    dtypes.check_arithmetic(dtype, argument)
    dtype = dtypes.native(dtype)
    if dtype.kind == "b":
        return dtype, _NUMBERS[:1], False, True
    if dtype.kind in "iu":
        return dtype, _NUMBERS[:2], np.iinfo(dtype).min, np.iinfo(dtype).max
    finfo = sys.modules["ml_dtypes"].finfo if dtype.name == "bfloat16" else np.finfo
    highest = float(finfo(dtype).max)
    return dtype, _NUMBERS if dtype.kind == "c" else _NUMBERS[:3], -highest, highest
