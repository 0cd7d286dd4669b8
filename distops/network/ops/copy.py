"""The step that plans use where a tensor passes through."""

from collections.abc import Sequence

from distops.arrays import Array
from distops.network.ops.base import Kernel, Op, Setting
from distops.network.spec import Spec


def copy_into(x: Array, out: Array) -> None:
    out[...] = x


class Copy(Op):
    kind = "copy"

    def moved_inputs(self, count: int) -> Sequence[int]:
        return (0,)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return inputs

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        return copy_into
