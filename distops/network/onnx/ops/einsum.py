"""Sums of products, written as an equation."""

import re
from dataclasses import dataclass

import numpy as np

from distops.arrays import Array, Shape
from distops.kernels.floats import assign, converted, working_dtype
from distops.kernels.matmul import product_dtype
from distops.kernels.shapes import broadcast
from distops.network.onnx.ops.contraction import Labels, contract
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
        arrays, wide = setting.arrays, working_dtype(inputs[0].dtype)

        def on_cpu(*tensors: Array) -> None:
            operands = (x.astype(wide, copy=False) for x in tensors[:-1])
            tensors[-1][...] = np.einsum(self.equation, *operands, optimize=True)

        if arrays is np:
            return on_cpu
        written = self.equation.partition("->")[0].split(",")
        terms = [_labels(term, len(spec.shape)) for term, spec in zip(written, inputs, strict=True)]
        kept = _labels(self._kept(), len(self.infer(*inputs)[0].shape))

        def on_gpu(*tensors: Array) -> None:
            operands = [converted(arrays, x, wide) for x in tensors[:-1]]
            assign(contract(operands, terms, kept), tensors[-1].reshape(-1))

        return on_gpu

    def _kept(self) -> str:
        """Return the result's term. Without an arrow, it has the labels that appear once."""
        left, arrow, right = self.equation.partition("->")
        once = sorted(label for label in left if label.isalpha() and left.count(label) == 1)
        return right if arrow else "".join(["...", *once])

    def _result_shape(self, shapes: list[Shape]) -> Shape | None:
        left, _, right = self.equation.partition("->")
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
        kept = re.findall(_LABEL, self._kept())
        if len(lengths.keys() & kept) != len(kept):
            return None
        return tuple(length for label in kept for length in lengths[label])

    def __str__(self) -> str:
        return f"einsum {self.equation}"


def _labels(term: str, ndim: int) -> Labels:
    """Return a label for each axis. Those under the dots count from the last, as they broadcast."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - ndim, 0), *after]
