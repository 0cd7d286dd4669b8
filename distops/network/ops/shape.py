"""The shape layer."""

from dataclasses import dataclass

import numpy as np

from distops.kernels.shapes import DYNAMIC
from distops.network.ops.base import Kernel, Op, Setting
from distops.network.ops.copy import copy_into
from distops.network.spec import Spec


@dataclass(frozen=True)
class ShapeOf(Op):
    kind = "shape"

    @property
    def reads_only_shapes(self) -> bool:
        return True

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        shape = inputs[0].shape
        unknown = tuple(axis for axis, length in enumerate(shape) if length == DYNAMIC)
        return (Spec.holding(np.array(shape, np.int64), unknown),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        lengths = setting.arrays.asarray(np.array(inputs[0].shape, np.int64))
        return lambda x, out: copy_into(lengths, out)
