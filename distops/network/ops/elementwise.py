"""The elementwise layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from distops.enums import ElementWiseOperation, as_member
from distops.kernels.elementwise import elementwise, result_dtype
from distops.kernels.shapes import broadcast
from distops.network.ops.base import Converter, Kernel, Op, Setting
from distops.network.spec import Spec


@dataclass(frozen=True)
class ElementWise(Op):
    op: ElementWiseOperation

    kind = "elementwise"
    is_pointwise = True
    works_in_place = True
    attributes: ClassVar[Mapping[str, Converter]] = {"op": partial(as_member, ElementWiseOperation)}

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        a, b = inputs
        dtype, shape = result_dtype(a.dtype, b.dtype, self.op), broadcast(a.shape, b.shape)
        if shape is None:
            raise ValueError(
                f"input1 has shape {a.shape} and input2 has shape {b.shape}, which do not "
                "broadcast. Counted from the last, each pair of lengths must be equal or hold a 1."
            )
        return (Spec(dtype, shape),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        op = self.op
        return lambda a, b, out: elementwise(a, b, op, out=out)

    def __str__(self) -> str:
        return f"elementwise {self.op.name}"
