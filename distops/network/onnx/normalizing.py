"""The converters of the operators that divide by a deviation.

A `stash_type` is taken as the least precision to work in.
"""

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

import numpy as np

from distops.arguments import as_axis
from distops.kernels.floats import check_float, working_dtype
from distops.kernels.shapes import DYNAMIC
from distops.network.handles import Tensor
from distops.network.onnx.context import Context, only
from distops.network.onnx.model import dtype_of
from distops.network.onnx.ops.views import Unsqueeze
from distops.network.onnx.stable import Along, over, rescaled, squares


class _Standardized(NamedTuple):
    values: Tensor
    # These two are in multiples of the unit.
    mean: Tensor
    deviation: Tensor
    unit: Tensor


def layer_normalization(
    on: Context,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Sequence[Tensor]:
    axes = _last_axes(x, axis)
    bias = on.constant(0, x.dtype) if bias is None else bias
    # The layer works in float64, which holds the square of any float but its own.
    if x.dtype == np.float64:
        y = _standardized(on, x, over(on, axes), epsilon).values
        y = on.binary(on.binary(y, scale, "PROD"), bias, "SUM")
    else:
        layer = on.net.add_normalization_v2(x, scale, bias, axes)
        layer.epsilon = epsilon
        y = only(layer)
    if on.output_count == 1:
        return [y]
    wide = on.cast(x, working_dtype(x.dtype))
    _, mean, deviation, unit = _standardized(
        on, _stashed(on, wide, stash_type), over(on, axes), epsilon
    )
    # With equal elements, the deviation in units may have been too small to hold.
    deviation = on.binary(on.binary(deviation, unit, "PROD"), sqrt(epsilon), "MAX")
    statistics = on.binary(mean, unit, "PROD"), on.unary(deviation, "RECIP")
    return [y, *(on.cast(each, dtype_of(stash_type)) for each in statistics)]


def rms_normalization(
    on: Context, x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int
) -> Tensor:
    along = over(on, _last_axes(x, axis))
    scaled, unit = rescaled(on, _stashed(on, x, stash_type), along, sqrt(epsilon))
    y = _divided(on, scaled, _root_mean_square(on, scaled, unit, along, epsilon), epsilon)
    return on.binary(on.cast(y, scale.dtype), scale, "PROD")


def group_normalization(
    on: Context,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float,
    stash_type: int,
) -> Tensor:
    if len(x.shape) < 2 or num_groups < 1 or (x.shape[1] != DYNAMIC and x.shape[1] % num_groups):
        raise ValueError(f"num_groups is {num_groups}, which does not divide axis 1 of {x.shape}.")
    groups = on.reshape(_stashed(on, x, stash_type), (0, num_groups, -1))
    layer = on.net.add_shuffle(_standardized(on, groups, over(on, [2]), epsilon).values)
    layer.set_input(1, on.lengths(x))
    others = on.constant(range(1, len(x.shape) - 1))
    scale, bias = (on.add(Unsqueeze(), factor, others) for factor in (scale, bias))
    return on.binary(on.binary(on.cast(only(layer), x.dtype), scale, "PROD"), bias, "SUM")


def mean_variance_normalization(
    on: Context, x: Tensor, *, axes: Sequence[int], epsilon: float = 1e-9
) -> Tensor:
    """Its epsilon is added to the deviation, not to the variance."""
    along = over(on, axes or range(len(x.shape)))
    scaled, unit = rescaled(on, x, along, epsilon)
    centred, _ = _centred(on, scaled, along)
    deviation = on.unary(along(squares(on, centred), "AVG"), "SQRT")
    margin = on.binary(on.constant(epsilon, x.dtype), unit, "DIV")
    return _divided(on, centred, on.binary(deviation, margin, "SUM"), epsilon)


def _last_axes(x: Tensor, axis: int) -> range:
    check_float(x.dtype, "normalization")
    return range(as_axis(axis, len(x.shape)), len(x.shape))


def _stashed(on: Context, x: Tensor, stash_type: int) -> Tensor:
    check_float(x.dtype, "normalization")
    return on.cast(x, np.dtype(np.float64)) if dtype_of(stash_type) == np.float64 else x


def _standardized(on: Context, x: Tensor, along: Along, epsilon: float) -> _Standardized:
    scaled, unit = rescaled(on, x, along, sqrt(epsilon))
    centred, mean = _centred(on, scaled, along)
    deviation = _root_mean_square(on, centred, unit, along, epsilon)
    return _Standardized(_divided(on, centred, deviation, epsilon), mean, deviation, unit)


def _centred(on: Context, x: Tensor, along: Along) -> tuple[Tensor, Tensor]:
    """Return x less its mean, and the mean. Far from 0, its rounding needs a second pass."""
    mean = along(x, "AVG")
    rough = on.binary(x, mean, "SUB")
    return on.binary(rough, along(rough, "AVG"), "SUB"), mean


def _root_mean_square(on: Context, x: Tensor, unit: Tensor, along: Along, epsilon: float) -> Tensor:
    margin = on.binary(on.binary(on.constant(epsilon, x.dtype), unit, "DIV"), unit, "DIV")
    return on.unary(on.binary(along(squares(on, x), "AVG"), margin, "SUM"), "SQRT")


def _divided(on: Context, x: Tensor, deviation: Tensor, epsilon: float) -> Tensor:
    """In large units epsilon vanishes, but equal elements must still give 0, and not 0 / 0."""
    least = float(np.finfo(x.dtype).tiny) if epsilon else 0
    return on.binary(x, on.binary(deviation, least, "MAX"), "DIV")
