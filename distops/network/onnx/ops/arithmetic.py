"""Ops that compute."""

from dataclasses import dataclass
from math import prod

import numpy as np

from distops.arguments import as_axis
from distops.arrays import Array
from distops.dtypes import check_reducible
from distops.enums import ElementWiseOperation, ReduceExtremeOperation, ReduceOperation
from distops.kernels.extreme import reduce_extreme
from distops.kernels.floats import assign, check_float, converted, ufuncs, widening, working_dtype
from distops.kernels.reduce import reduce, reduced_shape
from distops.kernels.shapes import DYNAMIC
from distops.network.onnx.ops.base import Steered, known_axes
from distops.network.ops.base import Kernel, Op, Setting
from distops.network.ops.copy import copy_into
from distops.network.ops.elementwise import ElementWise
from distops.network.ops.integers import integers
from distops.network.spec import Spec


@dataclass(frozen=True)
class ReduceAlong(Steered):
    """A reduction whose axes come with the run."""

    op: ReduceOperation
    keep_dims: bool

    kind = "reduce"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        dtype, shape = inputs[0].port
        check_reducible(dtype, self.op, "data")
        if (axes := known_axes(inputs[1], len(shape))) is not None:
            return (Spec(dtype, reduced_shape(shape, axes, self.keep_dims)),)
        dropped = 0 if self.keep_dims else prod(inputs[1].shape)
        return (Spec(dtype, (DYNAMIC,) * (len(shape) - dropped)),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        op, axes, keep = self.op, known_axes(inputs[1], len(inputs[0].shape)), self.keep_dims
        return lambda x, _, out: reduce(x, op, axes, keepdims=keep, out=out)

    def __str__(self) -> str:
        return f"reduce {self.op.name}" + " keep_dims" * self.keep_dims


@dataclass(frozen=True)
class ArgExtreme(Op):
    op: ReduceExtremeOperation
    axis: int
    keep_dims: bool
    takes_last: bool  # of equal elements

    kind = "arg_extreme"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        shape = inputs[0].shape
        if shape[self.axis] == 0:
            raise ValueError(f"axis {self.axis} of shape {shape} is empty: it has no extreme.")
        return (Spec(np.dtype(np.int64), reduced_shape(shape, [self.axis], self.keep_dims)),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        op, axis, keep = self.op, self.axis, self.keep_dims
        if not self.takes_last:
            return lambda x, out: copy_into(reduce_extreme(x, axis, op, keepdims=keep), out)
        last, backwards = inputs[0].shape[axis] - 1, _along(axis, slice(None, None, -1))
        return lambda x, out: copy_into(
            last - reduce_extreme(x[backwards], axis, op, keepdims=keep), out
        )

    def __str__(self) -> str:
        return f"{self.op.name} axis={self.axis}"


@dataclass(frozen=True)
class CumSum(Steered):
    is_exclusive: bool
    is_reversed: bool

    kind = "cumsum"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        dtype, shape = inputs[0].port
        if len(axes := integers(inputs[1], "axis")) != 1:
            raise ValueError(f"axis is {list(axes)}, but it must be one number.")
        known_axes(inputs[1], len(shape))
        return (Spec(dtype, shape),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        (dtype, shape), arrays = inputs[0].port, setting.arrays
        axis = as_axis(integers(inputs[1], "axis")[0], len(shape))
        order = _along(axis, slice(None, None, -1 if self.is_reversed else 1))
        skipped = int(self.is_exclusive)
        terms = _along(axis, slice(shape[axis] - skipped))
        zeros, sums = _along(axis, slice(skipped)), _along(axis, slice(skipped, None))
        wide = working_dtype(dtype)  # a 16-bit total would stop growing after a few thousand terms
        # CuPy flushes the denormals of float32, which are normal numbers in float64.
        summed = np.float64 if arrays is not np and wide == np.float32 else wide

        def accumulate(x: Array, _: Array, out: Array) -> None:
            out[order][zeros] = 0
            addends = converted(arrays, converted(arrays, x[order][terms], wide), summed)
            totals = arrays.cumsum(addends, axis, summed)
            assign(converted(arrays, totals, wide), out[order][sums])

        return accumulate


@dataclass(frozen=True)
class Mod(Op):
    has_dividends_sign: bool  # as in C, or else the divisor's, as in Python

    kind = "mod"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return ElementWise(ElementWiseOperation.FLOOR_DIV).infer(*inputs)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        xp = ufuncs(setting.arrays)
        remainder = xp.fmod if self.has_dividends_sign else xp.remainder
        return lambda a, b, out: remainder(a, b, out=out)


@dataclass(frozen=True)
class NearZero(Op):
    """A function that keeps the precision of small numbers: log1p or expm1."""

    function: str

    kind = "near_zero"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        check_float(inputs[0].dtype, self.function)
        return (Spec(*inputs[0].port),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        function = getattr(ufuncs(setting.arrays), self.function)
        return widening(function, setting.arrays, inputs[0].dtype)

    def __str__(self) -> str:
        return self.function


class PowerOfTwo(Op):
    """The largest power of two up to each element, of normal float32 or float64 numbers."""

    kind = "power_of_two"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec(*inputs[0].port),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        dtype, bitwise_and = inputs[0].dtype, setting.arrays.bitwise_and
        bits = f"i{dtype.itemsize}"
        exponent = int(np.array(np.inf, dtype).view(bits))  # just those bits are set in infinity
        return lambda x, out: bitwise_and(x.view(bits), exponent, out=out.view(bits))


def _along(axis: int, cut: slice) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, cut)
