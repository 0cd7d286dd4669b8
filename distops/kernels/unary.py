"""The functions of UnaryOperation, for NumPy and CuPy."""

from typing import Any

import numpy as np

from distops import _core
from distops.dtypes import DType
from distops.enums import UnaryOperation
from distops.kernels.floats import Function, check_float, contiguously, ufuncs, widening

_Op = UnaryOperation
_ON_INTEGERS = (_Op.ABS, _Op.NEG, _Op.SIGN)
_TESTS = (_Op.ISINF, _Op.ISNAN)
# The others have their own names.
_UFUNC_NAMES = {
    _Op.RECIP: "reciprocal",
    _Op.NEG: "negative",
    _Op.ASIN: "arcsin",
    _Op.ACOS: "arccos",
    _Op.ATAN: "arctan",
    _Op.ASINH: "arcsinh",
    _Op.ACOSH: "arccosh",
    _Op.ATANH: "arctanh",
    _Op.NOT: "logical_not",
    _Op.ROUND: "rint",
}


def result_dtype(dtype: DType, op: UnaryOperation) -> DType:
    """Return the dtype of the result, or raise TypeError if `op` does not take `dtype`."""
    if op is _Op.NOT:
        if dtype.kind != "b":
            raise TypeError(f"input has dtype {dtype}, but NOT takes only bool. Cast it first.")
    elif op not in _ON_INTEGERS or dtype.kind not in "iu":
        check_float(dtype, op.name)
    return np.dtype(bool) if op in _TESTS else dtype


def unary(arrays: Any, dtype: DType, op: UnaryOperation) -> Function:
    if op is _Op.ERF and arrays is np:
        return widening(_core.erf, np, dtype)
    name = _UFUNC_NAMES.get(op, op.name.lower())
    if op in _TESTS or op is _Op.NOT:
        test: Function = getattr(arrays, name)
        return test
    return widening(contiguously(getattr(ufuncs(arrays), name), arrays), arrays, dtype)
