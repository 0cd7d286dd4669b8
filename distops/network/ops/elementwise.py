"""The elementwise layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from distops.arrays import Array
from distops.comm.communicator import Communicator
from distops.enums import ElementWiseOperation, as_member
from distops.kernels.elementwise import elementwise, result_dtype
from distops.kernels.shapes import broadcast
from distops.network.ops.base import Converter, Op
from distops.network.spec import Spec


@dataclass(frozen=True)
class ElementWise(Op):
    op: ElementWiseOperation

    kind = "elementwise"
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

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], comm: Communicator) -> None:
        (a, b), (out,) = inputs, outputs
        elementwise(a, b, self.op, out=out)

    def __str__(self) -> str:
        return f"elementwise {self.op.name}"
