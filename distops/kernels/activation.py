"""The functions of ActivationType, for NumPy and CuPy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from distops import _core
from distops.arrays import Array
from distops.dtypes import DType
from distops.enums import ActivationType
from distops.kernels.floats import Function, contiguously, ufuncs, widening, working_dtype

_Type = ActivationType

# The customary alpha and beta of the types that have them.
USUAL_PARAMETERS: dict[ActivationType, tuple[float, ...]] = {
    _Type.LEAKY_RELU: (0.01,),
    _Type.ELU: (1.0,),
    _Type.SELU: (1.6732632423543772, 1.0507009873554805),
    _Type.SOFTPLUS: (1.0, 1.0),
    _Type.CLIP: (-math.inf, math.inf),
    _Type.HARD_SIGMOID: (0.2, 0.5),
    _Type.SCALED_TANH: (1.0, 1.0),
    _Type.THRESHOLDED_RELU: (1.0,),
}

_NATIVE = {_Type.GELU_ERF: _core.gelu_erf, _Type.GELU_TANH: _core.gelu_tanh}

# Below this, either GELU is -0.0 in every dtype. Stopping here spares -inf a product with 0.
_GELU_FLOOR = -40.0


def activation(
    arrays: Any, dtype: DType, kind: ActivationType, parameters: tuple[float, ...]
) -> Function:
    if arrays is np and kind in _NATIVE:
        return widening(_NATIVE[kind], np, dtype)
    formula, xp = _FORMULAS[kind], ufuncs(arrays)
    with np.errstate(over="ignore"):
        numbers = tuple(map(working_dtype(dtype).type, parameters))
    function = contiguously(lambda x, out: formula(xp, x, out, *numbers), arrays)
    return widening(function, arrays, dtype)


def _relu(xp: Any, x: Array, out: Array) -> None:
    xp.maximum(x, 0, out=out)


def _sigmoid(xp: Any, x: Array, out: Array) -> None:
    xp.exp(xp.negative(x, out=out), out=out)
    xp.add(out, 1, out=out)
    xp.reciprocal(out, out=out)


def _tanh(xp: Any, x: Array, out: Array) -> None:
    xp.tanh(x, out=out)


def _leaky_relu(xp: Any, x: Array, out: Array, alpha: float) -> None:
    out[...] = xp.where(xp.less(x, 0), xp.multiply(x, alpha), x)


def _elu(xp: Any, x: Array, out: Array, alpha: float) -> None:
    out[...] = xp.where(xp.less(x, 0), xp.multiply(xp.expm1(x), alpha), x)


def _selu(xp: Any, x: Array, out: Array, alpha: float, beta: float) -> None:
    _elu(xp, x, out, alpha)
    xp.multiply(out, beta, out=out)


def _softsign(xp: Any, x: Array, out: Array) -> None:
    largest = np.finfo(x.dtype).max
    _clip(xp, x, out, -largest, largest)  # inf / inf would be NaN
    xp.divide(out, xp.add(xp.abs(out), 1), out=out)


def _softplus(xp: Any, x: Array, out: Array, alpha: float, beta: float) -> None:
    scaled = xp.multiply(x, beta)
    is_linear = xp.greater(scaled, 40)  # to the last bit of float64, and exp would soon overflow
    curved = xp.multiply(xp.log1p(xp.exp(scaled)), alpha)
    out[...] = xp.where(is_linear, xp.multiply(x, alpha * beta), curved)


def _clip(xp: Any, x: Array, out: Array, alpha: float, beta: float) -> None:
    xp.maximum(xp.minimum(x, beta, out=out), alpha, out=out)


def _hard_sigmoid(xp: Any, x: Array, out: Array, alpha: float, beta: float) -> None:
    xp.multiply(x, alpha, out=out)
    xp.add(out, beta, out=out)
    _clip(xp, out, out, 0, 1)


def _scaled_tanh(xp: Any, x: Array, out: Array, alpha: float, beta: float) -> None:
    xp.tanh(xp.multiply(x, beta, out=out), out=out)
    xp.multiply(out, alpha, out=out)


def _thresholded_relu(xp: Any, x: Array, out: Array, alpha: float) -> None:
    out[...] = xp.where(xp.less_equal(x, alpha), 0, x)


def _gelu_erf(xp: Any, x: Array, out: Array) -> None:
    xp.maximum(x, _GELU_FLOOR, out=out)
    share = xp.multiply(xp.erfc(xp.multiply(out, -math.sqrt(0.5))), 0.5)
    xp.multiply(out, share, out=out)


def _gelu_tanh(xp: Any, x: Array, out: Array) -> None:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel where u is negative.
    xp.maximum(x, _GELU_FLOOR, out=out)
    cubic = xp.multiply(xp.add(xp.multiply(xp.multiply(out, out), 0.044715), 1), out)
    xp.divide(out, xp.add(xp.exp(xp.multiply(cubic, -math.sqrt(8 / math.pi))), 1), out=out)


_FORMULAS: dict[ActivationType, Callable[..., None]] = {
    _Type.RELU: _relu,
    _Type.SIGMOID: _sigmoid,
    _Type.TANH: _tanh,
    _Type.LEAKY_RELU: _leaky_relu,
    _Type.ELU: _elu,
    _Type.SELU: _selu,
    _Type.SOFTSIGN: _softsign,
    _Type.SOFTPLUS: _softplus,
    _Type.CLIP: _clip,
    _Type.HARD_SIGMOID: _hard_sigmoid,
    _Type.SCALED_TANH: _scaled_tanh,
    _Type.THRESHOLDED_RELU: _thresholded_relu,
    _Type.GELU_ERF: _gelu_erf,
    _Type.GELU_TANH: _gelu_tanh,
}
