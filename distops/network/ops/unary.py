"""The unary layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from distops.enums import UnaryOperation, as_member
from distops.kernels.unary import result_dtype, unary
from distops.network.ops.base import Converter, Kernel, Op, Setting
from distops.network.spec import Spec


@dataclass(frozen=True)
class Unary(Op):
    op: UnaryOperation

    kind = "unary"
    is_pointwise = True
    attributes: ClassVar[Mapping[str, Converter]] = {"op": partial(as_member, UnaryOperation)}

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec(result_dtype(inputs[0].dtype, self.op), inputs[0].shape),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        return unary(setting.arrays, inputs[0].dtype, self.op)

    def __str__(self) -> str:
        return f"unary {self.op.name}"
