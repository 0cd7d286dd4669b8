"""The softmax layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from distops.kernels.floats import check_float
from distops.kernels.rows import softmax
from distops.network.ops.axes import (
    Axes,
    as_axis_tuple,
    as_mask_or_tuple,
    default_axis,
    show_axes,
)
from distops.network.ops.base import Converter, Kernel, Op, Setting
from distops.network.spec import Spec


@dataclass(frozen=True)
class Softmax(Op):
    axes: Axes | None = None  # None stands for TensorRT's default, which depends on the input

    kind = "softmax"
    attributes: ClassVar[Mapping[str, Converter]] = {"axes": as_mask_or_tuple}

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        dtype, shape = inputs[0].port
        check_float(dtype, self.kind)
        self._axis(len(shape))
        return (Spec(dtype, shape),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        dtype, shape = inputs[0].port
        return softmax(setting.arrays, dtype, shape, self._axis(len(shape)))

    def _axis(self, ndim: int) -> int:
        if not ndim:
            raise ValueError("input has shape (), but softmax needs an axis. Reshape it to (1,).")
        if self.axes is None:
            return default_axis(ndim)
        axes = as_axis_tuple(self.axes, ndim)
        if len(axes) != 1:
            raise ValueError(
                f"axes is {self.axes}, which names {len(axes)} axes, but softmax takes one. Pass "
                "1 << axis, or (axis,)."
            )
        return axes[0]

    def __str__(self) -> str:
        if self.axes is None:
            return self.kind
        return f"softmax {show_axes(self.axes)}"
