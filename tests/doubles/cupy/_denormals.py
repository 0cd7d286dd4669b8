"""CuPy compiles its kernels with -ftz=true: float32 arithmetic reads and gives denormals as 0."""

import numpy

_TINY = numpy.finfo(numpy.float32).tiny


def flushed(value):
    """`value`, or a copy of it if it has denormals. bfloat16 is computed on as float32."""
    is_array = isinstance(value, numpy.ndarray | numpy.generic)
    if not is_array or (value.dtype.char not in "fF" and value.dtype.name != "bfloat16"):
        return value
    copy = numpy.array(value)
    has_any = False
    for part in (copy.real, copy.imag) if copy.dtype.kind == "c" else (copy,):
        is_denormal = (abs(part) < _TINY) & (part != 0)
        numpy.multiply(part, part.dtype.type(0), out=part, where=is_denormal)
        has_any |= is_denormal.any()
    return copy if has_any else value


def flushing(function, in_place=False):
    """Make a NumPy function flush. With `in_place` it writes to its first argument."""

    def flush(*args, **kwargs):
        result = function(*map(flushed, args), **kwargs)
        if (target := args[0] if in_place else kwargs.get("out")) is None:
            return flushed(result)
        target[...] = flushed(result)
        return target

    return flush


def converted(values, dtype):
    """A conversion is arithmetic too, where a copy is not."""
    return values.copy("K") if values.dtype == dtype else flushed(flushed(values).astype(dtype))
