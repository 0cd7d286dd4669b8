"""The reduce layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from distops.arguments import as_flag
from distops.dtypes import check_reducible
from distops.enums import ReduceOperation, as_reduction
from distops.kernels.reduce import reduce, reduced_shape
from distops.network.ops.axes import Axes, as_axis_tuple, as_mask_or_tuple, show_axes
from distops.network.ops.base import Converter, Kernel, Op, Setting
from distops.network.spec import Spec


@dataclass(frozen=True)
class Reduce(Op):
    op: ReduceOperation
    axes: Axes
    keep_dims: bool

    kind = "reduce"
    attributes: ClassVar[Mapping[str, Converter]] = {
        "op": as_reduction,
        "axes": as_mask_or_tuple,
        "keep_dims": as_flag,
    }

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        dtype, shape = inputs[0].port
        check_reducible(dtype, self.op, "input")
        return (
            Spec(dtype, reduced_shape(shape, as_axis_tuple(self.axes, len(shape)), self.keep_dims)),
        )

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        op, axes, keep = self.op, as_axis_tuple(self.axes, len(inputs[0].shape)), self.keep_dims
        return lambda x, out: reduce(x, op, axes, keepdims=keep, out=out)

    def __str__(self) -> str:
        return f"reduce {self.op.name} {show_axes(self.axes)}" + " keep_dims" * self.keep_dims
