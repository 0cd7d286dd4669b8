"""Sums of products, written as an equation."""

import re
from dataclasses import dataclass

from distops.arrays import Array, Shape
from distops.kernels.matmul import product_dtype
from distops.kernels.shapes import broadcast
from distops.network.ops.base import Kernel, Op, Setting
from distops.network.spec import Spec

_LABEL = r"[a-zA-Z]|\.\.\."
_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


@dataclass(frozen=True)
class Einsum(Op):
    equation: str  # without spaces

    kind = "einsum"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        for spec in inputs:
            dtype = product_dtype(inputs[0].dtype, spec.dtype)
        if (shape := self._result_shape([spec.shape for spec in inputs])) is None:
            shapes = ", ".join(str(spec.shape) for spec in inputs)
            raise ValueError(f"the equation {self.equation!r} does not fit the shapes {shapes}.")
        return (Spec(dtype, shape),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        einsum, equation, dtype = setting.arrays.einsum, self.equation, inputs[0].dtype
        wide = "float32" if dtype.name in ("float16", "bfloat16") else dtype

        def contract(*arrays: Array) -> None:
            operands = (x.astype(wide, copy=False) for x in arrays[:-1])
            arrays[-1][...] = einsum(equation, *operands, optimize=True)

        return contract

    def _result_shape(self, shapes: list[Shape]) -> Shape | None:
        left, arrow, right = self.equation.partition("->")
        terms = left.split(",")
        if len(terms) != len(shapes) or not all(re.fullmatch(_TERM, t) for t in (*terms, right)):
            return None
        lengths: dict[str, Shape] = {"...": ()}  # one for a letter, and any number for the dots
        for term, shape in zip(terms, shapes, strict=True):
            for label in re.findall(_LABEL, term):
                count = max(len(shape) - len(term.partition("...")[2]), 0) if label == "..." else 1
                joint = broadcast(lengths.get(label, ()), shape[:count])
                if joint is None or len(shape) < count:
                    return None
                lengths[label], shape = joint, shape[count:]
            if shape:
                return None
        once = sorted(label for label in lengths if label != "..." and left.count(label) == 1)
        kept = re.findall(_LABEL, right) if arrow else ["...", *once]
        if len(lengths.keys() & kept) != len(kept):
            return None
        return tuple(length for label in kept for length in lengths[label])

    def __str__(self) -> str:
        return f"einsum {self.equation}"
