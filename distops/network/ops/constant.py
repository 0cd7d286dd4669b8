"""The constant layer."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from distops.arrays import Array, Shape, as_array
from distops.cuda import to_host
from distops.dtypes import native
from distops.kernels.shapes import DYNAMIC
from distops.network.ops.base import Converter, Kernel, Op, Setting
from distops.network.ops.copy import copy_into
from distops.network.pages import empty_on_huge_pages
from distops.network.spec import Spec, as_shape


def as_weights(value: Any, argument: str = "weights") -> Array:
    """Return a read-only copy, which every engine of the network can share."""
    array, _ = as_array(value, argument)
    weights = empty_on_huge_pages(array.shape, native(array.dtype))
    weights[...] = to_host(array)
    weights.flags.writeable = False
    return weights


@dataclass(frozen=True, eq=False)
class Constant(Op):
    shape: Shape
    weights: Array

    kind = "constant"
    attributes: ClassVar[Mapping[str, Converter]] = {"shape": as_shape, "weights": as_weights}

    @property
    def value(self) -> Array:
        return self.weights.reshape(self.shape)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        if DYNAMIC in self.shape:
            raise ValueError(
                f"shape is {self.shape}, but a constant has no dynamic lengths. Pass weights.shape."
            )
        if math.prod(self.shape) != self.weights.size:
            raise ValueError(
                f"shape {self.shape} holds {math.prod(self.shape)} elements, but weights has "
                f"{self.weights.size}, in shape {self.weights.shape}. Pass weights.shape."
            )
        return (Spec(self.weights.dtype, self.shape),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        return partial(copy_into, setting.arrays.asarray(self.value))
