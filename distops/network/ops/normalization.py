"""The normalization layer: layer, instance and group normalization."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from distops.arguments import as_float, as_int
from distops.arrays import Array, Shape
from distops.kernels.floats import check_float
from distops.kernels.rows import normalization
from distops.kernels.shapes import DYNAMIC
from distops.network.ops.axes import Axes, as_axis_tuple, as_mask_or_tuple, show_axes
from distops.network.ops.base import Converter, Kernel, Op, Setting
from distops.network.spec import Spec


def _as_epsilon(value: Any, argument: str) -> float:
    epsilon = as_float(value, argument)
    if not 0 <= epsilon < math.inf:
        raise ValueError(f"{argument} is {value!r}. Pass a finite number, 0 or more.")
    return epsilon


def _as_group_count(value: Any, argument: str) -> int:
    count = as_int(value, argument)
    if count < 1:
        raise ValueError(f"{argument} is {count}. Pass 1 or more.")
    return count


@dataclass(frozen=True)
class Normalization(Op):
    """Its inputs are the input, the scale and the bias."""

    axes: Axes
    epsilon: float = 1e-5
    num_groups: int = 1
    is_v2: bool = False  # whether groups have a scale and bias for each channel, or one in all

    kind = "normalization"
    attributes: ClassVar[Mapping[str, Converter]] = {
        "axes": as_mask_or_tuple,
        "epsilon": _as_epsilon,
        "num_groups": _as_group_count,
    }

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        x, scale, bias = inputs
        check_float(x.dtype, self.kind)
        if not as_axis_tuple(self.axes, len(x.shape)) and self.num_groups == 1:
            raise ValueError(
                f"axes is {self.axes}, which names no axis. Pass those to take the mean over, "
                "such as (-1,)."
            )
        if self.num_groups > 1:
            self._check_groups(x.shape)
        self._check_factor(scale, "scale", x)
        self._check_factor(bias, "bias", x)
        return (Spec(x.dtype, x.shape),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        dtype, shape = inputs[0].port
        axes = tuple(sorted(as_axis_tuple(self.axes, len(shape))))
        shapes = tuple(spec.shape for spec in inputs)
        if self.num_groups == 1:
            return normalization(setting.arrays, dtype, shapes, axes, self.epsilon)

        shapes = tuple(self._grouped(each, len(shape)) for each in shapes)
        axes = (*(axis for axis in axes if axis < 1), 2, *(axis + 1 for axis in axes if axis > 1))
        kernel = normalization(setting.arrays, dtype, shapes, axes, self.epsilon)

        def in_groups(x: Array, scale: Array, bias: Array, out: Array) -> None:
            whole, scales, biases = shapes
            kernel(
                x.reshape(whole), scale.reshape(scales), bias.reshape(biases), out.reshape(whole)
            )

        return in_groups

    def _grouped(self, shape: Shape, ndim: int) -> Shape:
        """Return an operand's shape with axis 1 split into the groups and their channels."""
        batch, channels, *rest = (1,) * (ndim - len(shape)) + shape
        groups = 1 if channels == 1 else self.num_groups
        return (batch, groups, channels // groups, *rest)

    def _check_groups(self, shape: Shape) -> None:
        if len(shape) < 2 or (shape[1] != DYNAMIC and shape[1] % self.num_groups):
            raise ValueError(
                f"num_groups is {self.num_groups}, but input has shape {shape}. Groups split the "
                "channels on axis 1 evenly: pass a divisor of their number."
            )

    def _check_factor(self, factor: Spec, argument: str, x: Spec) -> None:
        if factor.dtype != x.dtype:
            raise TypeError(
                f"{argument} has dtype {factor.dtype}, but input has dtype {x.dtype}. Cast one "
                "of them."
            )
        full, advice = x.shape, ""
        if self.num_groups > 1 and self.is_v2:
            advice = " For a value a group, use add_normalization."
        elif self.num_groups > 1:
            full = (x.shape[0], self.num_groups, *x.shape[2:])
            advice = " For a value a channel, use add_normalization_v2."
        pairs = zip(reversed(factor.shape), reversed(full), strict=False)
        if len(factor.shape) > len(full) or not all(
            given in (1, wanted) or DYNAMIC in (given, wanted) for given, wanted in pairs
        ):
            raise ValueError(
                f"{argument} has shape {factor.shape}, which does not broadcast to {full}. Counted "
                f"from the last, each length must be the same or 1.{advice}"
            )

    def __str__(self) -> str:
        groups = f" num_groups={self.num_groups}" * (self.num_groups > 1)
        return f"normalization {show_axes(self.axes)} epsilon={self.epsilon:g}{groups}"
