"""The matrix_multiply layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from distops.enums import MatrixOperation, as_member
from distops.kernels.matmul import matrix_multiply, product_dtype, product_shape
from distops.network.ops.base import Converter, Kernel, Op, Setting
from distops.network.spec import Spec

_NAMES = ("input0", "input1")


@dataclass(frozen=True)
class MatrixMultiply(Op):
    op0: MatrixOperation
    op1: MatrixOperation

    kind = "matrix_multiply"
    attributes: ClassVar[Mapping[str, Converter]] = dict.fromkeys(
        ("op0", "op1"), partial(as_member, MatrixOperation)
    )

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        a, b = inputs
        shape = product_shape(a.shape, self.op0, b.shape, self.op1, _NAMES)
        return (Spec(product_dtype(a.dtype, b.dtype, _NAMES), shape),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        op0, op1 = self.op0, self.op1
        return lambda a, b, out: matrix_multiply(a, b, op0, op1, out=out)

    def __str__(self) -> str:
        return f"matrix_multiply {self.op0.name} {self.op1.name}"
