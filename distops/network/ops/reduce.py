"""The reduce layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from distops.arrays import Array, as_flag, as_int
from distops.comm.communicator import Communicator
from distops.dtypes import check_reducible
from distops.enums import ReduceOperation, as_reduction
from distops.kernels.reduce import as_axes, reduce, reduced_shape
from distops.network.ops.base import Converter, Op
from distops.network.spec import Spec, as_ints

Axes = int | tuple[int, ...]  # an integer is a bitmask


def _as_mask_or_tuple(value: Any, argument: str) -> Axes:
    if np.iterable(value):
        return as_ints(value, argument)
    mask = as_int(value, argument)
    if mask < 0:
        raise ValueError(
            f"{argument} is {mask}, but an integer is a bitmask. Pass ({mask},) for that axis."
        )
    return mask


@dataclass(frozen=True)
class Reduce(Op):
    op: ReduceOperation
    axes: Axes
    keep_dims: bool

    kind = "reduce"
    attributes: ClassVar[Mapping[str, Converter]] = {
        "op": as_reduction,
        "axes": _as_mask_or_tuple,
        "keep_dims": as_flag,
    }

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        ((dtype, shape),) = inputs
        check_reducible(dtype, self.op, "input")
        return (Spec(dtype, reduced_shape(shape, self._axes(len(shape)), self.keep_dims)),)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], comm: Communicator) -> None:
        (x,), (out,) = inputs, outputs
        reduce(x, self.op, self._axes(x.ndim), keepdims=self.keep_dims, out=out)

    def __str__(self) -> str:
        axes = bin(self.axes) if isinstance(self.axes, int) else self.axes
        return f"reduce {self.op.name} axes={axes}" + " keep_dims" * self.keep_dims

    def _axes(self, ndim: int) -> tuple[int, ...]:
        if isinstance(self.axes, tuple):
            return as_axes(self.axes, ndim, "axes")
        if self.axes >> ndim:
            raise ValueError(
                f"axes is the bitmask {self.axes:#b}, which names axis "
                f"{self.axes.bit_length() - 1}, but the input has {ndim} dimensions. Pass "
                "1 << axis, or a tuple of axes."
            )
        return tuple(axis for axis in range(ndim) if self.axes >> axis & 1)
