"""The select layer."""

from collections.abc import Sequence
from dataclasses import dataclass

from distops.arrays import Array
from distops.kernels.shapes import broadcast
from distops.network.ops.base import Kernel, Op, Setting
from distops.network.spec import Spec


@dataclass(frozen=True)
class Select(Op):
    kind = "select"
    is_pointwise = True

    def moved_inputs(self, count: int) -> Sequence[int]:
        return (1, 2)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        condition, then, otherwise = inputs
        if condition.dtype.kind != "b":
            raise TypeError(
                f"condition has dtype {condition.dtype}, not bool. Convert it with add_cast."
            )
        if then.dtype != otherwise.dtype:
            raise TypeError(
                f"then_input has dtype {then.dtype}, but else_input has dtype {otherwise.dtype}. "
                "Convert one with add_cast."
            )
        shape = broadcast(then.shape, otherwise.shape)
        if shape is None or (shape := broadcast(condition.shape, shape)) is None:
            raise ValueError(
                f"condition, then_input and else_input have shapes {condition.shape}, {then.shape} "
                f"and {otherwise.shape}, which do not broadcast. Counted from the last, their "
                "lengths must be equal or 1."
            )
        return (Spec(then.dtype, shape),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        where = setting.arrays.where

        def select(condition: Array, then: Array, otherwise: Array, out: Array) -> None:
            out[...] = where(condition, then, otherwise)

        return select
