"""The array functions that are NumPy's own under CuPy's parameters, which are often fewer."""

from inspect import Parameter, Signature

import numpy

from cupy._array import SCALARS, ndarray, run_kernel, unwrap, wrap
from cupy._denormals import flushing

# Names, and the parameters that they share.
_CREATORS = {
    "zeros ones": "shape dtype order",
    "full": "shape fill_value dtype order",
    "arange": "start stop step dtype",
    "linspace": "start stop num endpoint",
    "eye": "N M k dtype",
}
_VIEWS = {
    "transpose": "a axes",
    "moveaxis": "a source destination",
    "swapaxes": "a axis1 axis2",
    "squeeze expand_dims flip": "a axis",
    "broadcast_to": "array shape",
    "split array_split": "ary indices_or_sections axis",
    "diagonal": "a offset axis1 axis2",
    "real imag": "val",
}
_KERNELS = {
    "all any max min amax amin": "a axis out keepdims",
    "sum prod mean argmax argmin": "a axis dtype out keepdims",
    "var std": "a axis dtype out ddof keepdims",
    "cumsum cumprod": "a axis dtype out",
    "count_nonzero sort argsort": "a axis",
    "take": "a indices axis out",
    "take_along_axis": "a indices axis",
    "put_along_axis": "arr indices values axis",
    "where": "condition x y",
    "clip": "a a_min a_max out",
    "concatenate stack": "tup axis out * dtype casting",
    "reshape": "a shape order",
    "ravel copy": "a order",
    "zeros_like ones_like": "a dtype",
    "full_like": "a fill_value dtype",
    "roll": "a shift axis",
    "tile": "A reps",
    "repeat": "a repeats axis",
    "pad": "array pad_width mode",
    "tril triu": "m k",
    "dot outer": "a b out",
    "tensordot": "a b axes",
    "searchsorted": "a v side",
    "isclose allclose": "a b rtol atol equal_nan",
    "array_equal": "a1 a2 equal_nan",
    "around round": "a decimals out",
}
_SYNCHRONOUS = {  # the result's shape depends on the values
    "nonzero flatnonzero argwhere": "a",
    "unique": "ar return_index return_inverse return_counts",
    "bincount": "x weights minlength",
}
_UFUNCS = """abs absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and
    bitwise_or bitwise_xor ceil conj conjugate copysign cos cosh divide equal exp exp2 expm1 floor
    floor_divide fmax fmin fmod greater greater_equal invert isfinite isinf isnan left_shift less
    less_equal log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor matmul
    maximum minimum mod multiply negative not_equal positive power reciprocal remainder right_shift
    rint sign signbit sin sinh sqrt square subtract tan tanh true_divide trunc"""
_METHODS = "all any max min sum prod mean var std cumsum cumprod argsort take repeat dot round"

_ARITHMETIC = """all any max min amax amin sum prod mean argmax argmin var std cumsum cumprod
    count_nonzero clip dot outer isclose allclose array_equal around round nonzero"""

_UNLIKE_NUMPY = {
    "take": lambda a, indices, axis=None, out=None: numpy.take(a, indices, axis, out, "wrap"),
    "argsort": lambda a, axis=-1: numpy.argsort(a, axis, stable=True),
}


def _view(function, array, *args, **kwargs):
    return wrap(function(unwrap(array, []), *args, **kwargs), [array])


def _synchronous(function, array, *args, **kwargs):
    array._wait(function.__name__)
    return run_kernel(function, array, *args, **kwargs)


def _function(name, parameters, run):
    either, _, keywords = parameters.partition("*")
    signature = Signature(
        [Parameter(word, Parameter.POSITIONAL_OR_KEYWORD) for word in either.split()]
        + [Parameter(word, Parameter.KEYWORD_ONLY) for word in keywords.split()]
    )
    needs_array = name not in " ".join(_CREATORS).split()
    numpys = _UNLIKE_NUMPY.get(name) or getattr(numpy, name)
    if name in _ARITHMETIC.split():
        numpys = flushing(numpys)

    def function(*args, **kwargs):
        first, *rest = signature.bind_partial(*args, **kwargs).arguments.items()
        arrays = first[1] if first[0] == "tup" else [first[1]]
        if needs_array and not all(isinstance(array, ndarray) for array in arrays):
            raise TypeError(f"Unsupported type {type(first[1])}")
        if name in ("where", "dot", "arange"):  # NumPy takes their operands by position only
            return run(numpys, *args, **kwargs)
        given = {key: value for key, value in rest if value is not None or key == "axis"}
        return run(numpys, first[1], **given)

    function.__name__, function.__signature__ = name, signature
    return function


def _check_grid(a, b):
    """CuPy's kernel for integers puts blocks of 128 rows along a grid's second dimension."""
    if numpy.result_type(a.dtype, b.dtype).kind in "biu" and a.shape[-2:-1] > (128 * 65535,):
        raise RuntimeError("CUDA_ERROR_INVALID_VALUE: invalid argument")


def _ufunc(name):
    def ufunc(*args, out=None, dtype=None, casting="same_kind"):
        for operand in args:
            if not isinstance(operand, (ndarray, *SCALARS)):
                raise TypeError(f"Unsupported type {type(operand)}")
        function = flushing(getattr(numpy, name))
        if name == "matmul":
            _check_grid(*args)
            a, b = args[:2]
            if not (a.ndim == b.ndim == 2 and len(a) == b.shape[1] == 1):
                function = numpy.matmul  # cuBLAS, where one dot product is CuPy's own kernel
        options = {} if out is None else {"out": out}
        return run_kernel(function, *args, dtype=dtype, casting=casting, **options)

    ufunc.__name__ = name
    return ufunc


_TABLES = (
    (_CREATORS, run_kernel),
    (_VIEWS, _view),
    (_KERNELS, run_kernel),
    (_SYNCHRONOUS, _synchronous),
)
BY_NAME = {name: _ufunc(name) for name in _UFUNCS.split()} | {
    name: _function(name, parameters, run)
    for table, run in _TABLES
    for names, parameters in table.items()
    for name in names.split()
}


def _einsum(subscripts, *operands, optimize=False):
    if not all(isinstance(operand, ndarray) for operand in operands):
        raise TypeError("Unsupported type of operand")
    return run_kernel(flushing(lambda *xs: numpy.einsum(subscripts, *xs).copy()), *operands)


BY_NAME["einsum"] = _einsum

for _name in _METHODS.split():
    _, *_parameters = BY_NAME[_name].__signature__.parameters
    setattr(ndarray, _name, _function(_name, " ".join(["self", *_parameters]), run_kernel))
for _name in ("argmax", "argmin"):  # as methods, these have out before dtype
    setattr(ndarray, _name, _function(_name, "self axis out dtype keepdims", run_kernel))
