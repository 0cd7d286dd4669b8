"""NumPy's functions of floats for GPU arrays. CuPy's own take float32 denormals for 0."""

from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np

from distops import cuda
from distops.arrays import Array, on_gpu
from distops.kernels.cuda import catalog
from distops.kernels.cuda.pointwise import apply, empty, name_of

_ARITHMETIC = {
    "add": "SUM",
    "subtract": "SUB",
    "multiply": "PROD",
    "divide": "DIV",
    "maximum": "MAX",
    "minimum": "MIN",
    "fmod": "FMOD",
    "remainder": "REMAINDER",
}


def _unary(name: str, x: Array, out: Array | None = None) -> Array:
    out = empty(x.shape, x.dtype) if out is None else out
    if x.dtype == np.float32:
        apply(catalog.unary(name), x, None, out)
    else:  # float64 and integers, of which CuPy flushes nothing
        module = import_module("cupyx.scipy.special") if name.startswith("erf") else cuda.load()
        getattr(module, name)(x, out=out)
    return out


def _binary(op: str, a: Array, b: Any, out: Array | None = None) -> Array:
    """`b` may be a number. Without `out`, it must broadcast to the shape of `a`."""
    out = empty(a.shape, a.dtype) if out is None else out
    apply(catalog.combiner(name_of(a), op), a, _operand(b, a), out)
    return out


def _compare(op: str, is_swapped: bool, a: Array, b: Any) -> Array:
    out, b = empty(a.shape, np.bool_), _operand(b, a)
    first, second = (b, a) if is_swapped else (a, b)
    apply(catalog.combiner(name_of(a), op), first, second, out)
    return out


def _operand(value: Any, other: Array) -> Any:
    is_number = isinstance(value, int | float) or not on_gpu(value)
    return np.array(value, other.dtype) if is_number else value


_less = partial(_compare, "GREATER", True)

UFUNCS = SimpleNamespace(
    **{name: partial(_unary, name) for name in catalog.UNARY},
    **{name: partial(_binary, op) for name, op in _ARITHMETIC.items()},
    greater=partial(_compare, "GREATER", False),
    less=_less,
    less_equal=lambda a, b: _less(a, b) | _compare("EQUAL", False, a, b),
    where=lambda *arguments: cuda.load().where(*arguments),  # which only moves bits
)
