"""Sums whose terms neither overflow nor vanish, for float32 and float64."""

from collections.abc import Callable, Iterable

import numpy as np

from distops.network.handles import Tensor
from distops.network.onnx.context import Context, only
from distops.network.onnx.ops.arithmetic import NearZero, PowerOfTwo

# Reduces a tensor by the op of a name, and keeps the axes.
Along = Callable[[Tensor, str], Tensor]


def over(on: Context, axes: Iterable[int]) -> Along:
    chosen = tuple(axes)
    return lambda x, op: only(on.net.add_reduce(x, op, chosen, True))


def rescaled(on: Context, x: Tensor, along: Along, least: float = 0) -> tuple[Tensor, Tensor]:
    """Return x / unit, which lies within 2 of 0, and the unit, which is above `least` / 2.

    The unit is a power of two, so dividing by it and multiplying by it round nothing.
    """
    limits = np.finfo(x.dtype)
    largest = on.binary(along(on.unary(x, "ABS"), "MAX"), max(least, float(limits.tiny)), "MAX")
    unit = on.add(PowerOfTwo(), on.binary(largest, float(limits.max), "MIN"))
    return on.binary(x, unit, "DIV"), unit


def squares(on: Context, x: Tensor) -> Tensor:
    return on.binary(x, x, "PROD")


def log_sum_of_shifted(on: Context, shifted: Tensor, along: Along) -> Tensor:
    """Return log(sum(exp(shifted))), where the largest element is 0.

    That element's 1 is kept out of the sum, where it would round the small terms away.
    """
    is_largest = on.binary(shifted, 0, "EQUAL")
    ties = on.binary(along(on.cast(is_largest, shifted.dtype), "SUM"), 1, "SUB")
    smaller = along(on.select(is_largest, 0, on.unary(shifted, "EXP")), "SUM")
    return on.add(NearZero("log1p"), on.binary(smaller, ties, "SUM"))
