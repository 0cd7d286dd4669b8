"""Our own definitions of the operators whose function bodies overflow or cancel in any float.

They take the place of those bodies: their floats are float32 or float64, their attributes have the
defaults of the model's opset, and their results are rounded afterwards.
"""

from collections.abc import Callable
from functools import partial
from math import pi

import numpy as np

from distops.enums import ReduceOperation
from distops.network.handles import Tensor
from distops.network.onnx import normalizing
from distops.network.onnx.computing import activation, reduction
from distops.network.onnx.context import Context, Converter, only
from distops.network.onnx.model import dtype_of
from distops.network.onnx.moving import gather, gather_elements
from distops.network.onnx.ops.arithmetic import NearZero
from distops.network.onnx.ops.filling import Range
from distops.network.onnx.ops.views import Expand, Squeeze, Unsqueeze
from distops.network.onnx.stable import Along, log_sum_of_shifted, over, rescaled, squares

_DOUBLE = np.dtype(np.float64)


def selu(on: Context, x: Tensor, *, alpha: float, gamma: float = 1) -> Tensor:
    layer = on.net.add_activation(x, "SELU")
    layer.alpha, layer.beta = alpha, gamma
    return only(layer)


def celu(on: Context, x: Tensor, *, alpha: float) -> Tensor:
    negative = on.binary(on.add(NearZero("expm1"), on.binary(x, alpha, "DIV")), alpha, "PROD")
    return on.select(on.binary(x, 0, "LESS"), negative, x)


def hard_swish(on: Context, x: Tensor) -> Tensor:
    gate = on.binary(on.binary(on.binary(x, 3, "SUM"), 0, "MAX"), 6, "MIN")
    return on.binary(x, on.binary(gate, 6, "DIV"), "PROD")


def shrink(on: Context, x: Tensor, *, bias: float, lambd: float) -> Tensor:
    """The body casts both numbers to x's type, which for integers loses fractions and signs."""
    real, shift = x, np.array(bias)
    if x.dtype.kind in "iu":
        real = on.cast(x, _DOUBLE)
        if bias.is_integer():  # then stay with integers, which a double may not hold
            shift = np.array(int(bias) % 2**64, np.uint64)
        else:
            x = real
    offset, zero = on.constant(shift.astype(x.dtype), x.dtype), on.constant(0, x.dtype)
    high = on.select(on.binary(real, lambd, "GREATER"), on.binary(x, offset, "SUB"), zero)
    return on.select(on.binary(real, -lambd, "LESS"), on.binary(x, offset, "SUM"), high)


def reduced_by(
    formula: Callable[[Context, Tensor, Along], Tensor],
    on: Context,
    x: Tensor,
    axes: Tensor | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int,
) -> Tensor:
    def along(terms: Tensor, op: str, keepdims: int = 1) -> Tensor:
        settings = {"keepdims": keepdims, "noop_with_empty_axes": noop_with_empty_axes}
        return reduction(ReduceOperation[op], on, terms, axes, axes=(), **settings)

    y = formula(on, x, along)
    return y if keepdims else along(y, "MAX", 0)  # of one element, which drops the axes


def sum_square(on: Context, x: Tensor, along: Along) -> Tensor:
    if x.dtype.kind in "iu":
        return along(squares(on, x), "SUM")
    scaled, unit = rescaled(on, x, along)
    return on.binary(on.binary(along(squares(on, scaled), "SUM"), unit, "PROD"), unit, "PROD")


def l2(on: Context, x: Tensor, along: Along) -> Tensor:
    scaled, unit = rescaled(on, on.cast(x, _DOUBLE) if x.dtype.kind in "iu" else x, along)
    return on.binary(on.unary(along(squares(on, scaled), "SUM"), "SQRT"), unit, "PROD")


def log_sum(on: Context, x: Tensor, along: Along) -> Tensor:
    """Only huge terms are scaled, since the unit's logarithm would cancel for a sum near 1."""
    x = on.cast(x, _DOUBLE)
    is_huge = on.binary(along(on.unary(x, "ABS"), "MAX"), 2.0**960, "GREATER")
    unit = on.select(is_huge, 2.0**64, on.constant(1, _DOUBLE))
    total = along(on.binary(x, unit, "DIV"), "SUM")
    return on.binary(on.unary(total, "LOG"), on.unary(unit, "LOG"), "SUM")


def log_sum_exp(on: Context, x: Tensor, along: Along) -> Tensor:
    """In float64, as the two parts cancel for log-probabilities, whose result is near 0."""
    x = on.cast(x, _DOUBLE)
    largest = along(x, "MAX")
    rest = log_sum_of_shifted(on, on.binary(x, largest, "SUB"), along)
    is_infinite = on.binary(on.unary(largest, "ABS"), np.inf, "EQUAL")
    return on.select(is_infinite, largest, on.binary(largest, rest, "SUM"))


def negative_log_likelihood(
    on: Context,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction is {reduction!r}, but it must be 'none', 'sum' or 'mean'.")
    target, second = on.cast(target, np.dtype(np.int64)), on.constant([1])
    is_ignored = on.constant(False, bool)
    if ignore_index is not None:
        is_ignored = on.binary(target, ignore_index, "EQUAL")
    target = on.select(is_ignored, 0, target)
    picked = gather_elements(on, x, on.add(Unsqueeze(), target, second), axis=1)
    losses = on.select(is_ignored, 0, on.unary(on.add(Squeeze(), picked, second), "NEG"))
    ones = on.add(Expand(), on.constant(1, x.dtype), on.lengths(target))
    weights = on.select(is_ignored, 0, ones if weight is None else gather(on, weight, target))
    if reduction == "none":
        return on.binary(losses, weights, "PROD")
    along = over(on, range(len(target.shape)))
    losses, weights = on.cast(losses, _DOUBLE), on.cast(weights, _DOUBLE)
    if reduction == "sum":
        return on.reshape(along(on.binary(losses, weights, "PROD"), "SUM"), ())
    (losses, unit), (weights, _) = rescaled(on, losses, along), rescaled(on, weights, along)
    mean = on.binary(along(on.binary(losses, weights, "PROD"), "SUM"), along(weights, "SUM"), "DIV")
    return on.reshape(on.binary(mean, unit, "PROD"), ())


def window(
    terms: tuple[float, ...], on: Context, size: Tensor, *, periodic: int, output_datatype: int
) -> Tensor:
    """A polynomial in sin(pi n / N)^2, highest term first. In cosines it cancels at both ends."""
    count = on.cast(size, _DOUBLE)
    period = count if periodic else on.binary(count, 1, "SUB")
    n = on.add(Range(), on.constant(0, _DOUBLE), count, on.constant(1, _DOUBLE))
    from_end = on.binary(n, on.binary(period, n, "SUB"), "MIN")
    angle = on.binary(on.binary(from_end, period, "DIV"), pi, "PROD")
    sines, y = squares(on, on.unary(angle, "SIN")), on.constant(terms[0], _DOUBLE)
    for term in terms[1:]:
        y = on.binary(on.binary(y, sines, "PROD"), term, "SUM")
    return on.cast(y, dtype_of(output_datatype))


def hamming_window(
    on: Context, size: Tensor, *, alpha: float = 25 / 46, beta: float = 21 / 46, **settings: int
) -> Tensor:
    return window((2 * beta, alpha - beta), on, size, **settings)


FORMULAS: dict[str, Converter] = {
    "BlackmanWindow": partial(window, (0.64, 0.36, 0)),
    "Celu": celu,
    "Elu": selu,
    "GroupNormalization": normalizing.group_normalization,
    "HammingWindow": hamming_window,
    "HannWindow": partial(window, (1, 0)),
    "HardSwish": hard_swish,
    "MeanVarianceNormalization": normalizing.mean_variance_normalization,
    "NegativeLogLikelihoodLoss": negative_log_likelihood,
    "ReduceL2": partial(reduced_by, l2),
    "ReduceLogSum": partial(reduced_by, log_sum),
    "ReduceLogSumExp": partial(reduced_by, log_sum_exp),
    "ReduceSumSquare": partial(reduced_by, sum_square),
    "RMSNormalization": normalizing.rms_normalization,
    "Selu": selu,
    "Shrink": shrink,
    "Softsign": partial(activation, "SOFTSIGN"),
}
