"""The concatenation layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from distops.arguments import as_axis, as_int
from distops.kernels.shapes import DYNAMIC
from distops.network.ops.base import Converter, Kernel, Op, Setting
from distops.network.spec import Spec, can_be_equal


@dataclass(frozen=True)
class Concatenation(Op):
    axis: int

    kind = "concatenation"
    attributes: ClassVar[Mapping[str, Converter]] = {"axis": as_int}

    def moved_inputs(self, count: int) -> Sequence[int]:
        return range(count)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        check_joinable(inputs)
        shapes = [spec.shape for spec in inputs]
        axis = as_axis(self.axis, len(shapes[0]))
        if not can_be_equal(*(shape[:axis] + shape[axis + 1 :] for shape in shapes)):
            raise ValueError(
                f"the inputs have shapes {', '.join(map(str, shapes))}, which may differ only "
                f"along axis {axis}. To join along another, set layer.axis."
            )
        result = [max(lengths) for lengths in zip(*shapes, strict=True)]
        joined = [shape[axis] for shape in shapes]
        result[axis] = DYNAMIC if DYNAMIC in joined else sum(joined)
        return (Spec(inputs[0].dtype, tuple(result)),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        concatenate, axis = setting.arrays.concatenate, self.axis
        return lambda *arrays: concatenate(arrays[:-1], axis, arrays[-1])

    def __str__(self) -> str:
        return f"concatenation axis={self.axis}"


def check_joinable(inputs: Sequence[Spec]) -> None:
    """Raise for inputs that no axis could join."""
    first = inputs[0]
    for at, spec in enumerate(inputs):
        if spec.dtype != first.dtype:
            raise TypeError(
                f"inputs[{at}] has dtype {spec.dtype}, but inputs[0] has dtype {first.dtype}. "
                "Convert one with add_cast."
            )
        if not spec.shape or len(spec.shape) != len(first.shape):
            raise ValueError(
                f"inputs[{at}] has shape {spec.shape}, but all inputs must have equally many "
                "dimensions, and at least one. Reshape it with add_shuffle."
            )
