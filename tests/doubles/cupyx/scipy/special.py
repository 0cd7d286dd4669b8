"""The error functions."""

import math

import numpy
from cupy import _array, _denormals


def _ufunc(name):
    function = numpy.frompyfunc(getattr(math, name), 1, 1)

    @_denormals.flushing
    def compute(x, out=None):
        return function(x, numpy.empty_like(x) if out is None else out, casting="unsafe")

    def ufunc(*args, out=None):
        return _array.run_kernel(compute, *args, **({} if out is None else {"out": out}))

    return ufunc


erf, erfc = _ufunc("erf"), _ufunc("erfc")
