"""The shuffle layer: a transpose, a reshape and another transpose."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import ClassVar

from distops.arguments import as_flag
from distops.arrays import Shape
from distops.kernels.shapes import DYNAMIC
from distops.network.ops.base import Converter, Kernel, Op, Setting
from distops.network.ops.integers import Integers, as_ints_or_none, integers
from distops.network.spec import Spec


@dataclass(frozen=True)
class Shuffle(Op):
    first_transpose: tuple[int, ...] | None = None
    reshape_dims: tuple[int, ...] | None = None
    second_transpose: tuple[int, ...] | None = None
    zero_is_placeholder: bool = True

    kind = "shuffle"
    attributes: ClassVar[Mapping[str, Converter]] = {
        "first_transpose": as_ints_or_none,
        "reshape_dims": as_ints_or_none,
        "second_transpose": as_ints_or_none,
        "zero_is_placeholder": as_flag,
    }
    optional_inputs: ClassVar[Mapping[int, str]] = {1: "reshape_dims"}

    @property
    def is_view(self) -> bool:
        return True

    def moved_inputs(self, count: int) -> Sequence[int]:
        return (0,)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        shape = _transposed(self._middle(inputs), self.second_transpose, "second_transpose")
        return (Spec(inputs[0].dtype, shape),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        first, shape, second = self.first_transpose, self._middle(inputs), self.second_transpose
        if first and second:
            return lambda x, *_: x.transpose(first).reshape(shape).transpose(second)
        if first:
            return lambda x, *_: x.transpose(first).reshape(shape)
        if second:
            return lambda x, *_: x.reshape(shape).transpose(second)
        return lambda x, *_: x.reshape(shape)

    def _middle(self, inputs: Sequence[Spec]) -> Shape:
        """Return the shape between the two transposes."""
        shape = _transposed(inputs[0].shape, self.first_transpose, "first_transpose")
        dims = integers(inputs[1], "reshape_dims") if self.connected else self.reshape_dims
        return shape if dims is None else reshaped(shape, dims, self.zero_is_placeholder)

    def __str__(self) -> str:
        parts = {
            "transpose": self.first_transpose,
            "reshape": "?" if self.connected else self.reshape_dims,
            "then transpose": self.second_transpose,
        }
        return " ".join(["shuffle", *(f"{k} {v}" for k, v in parts.items() if v is not None)])


def reshaped(shape: Shape, dims: Integers, zero_is_placeholder: bool) -> Shape:
    """Return the shape that `dims` asks for, with its -1 and its placeholders worked out."""
    if dims.count(-1) > 1 or any(length is not None and length < -1 for length in dims):
        raise ValueError(
            f"reshape_dims is {dims}. Lengths must be 0 or more, apart from one -1 for the rest."
        )
    copied = {at for at, length in enumerate(dims) if length == 0 and zero_is_placeholder}
    if copied and max(copied) >= len(shape):
        raise ValueError(
            f"reshape_dims is {dims}, where a 0 copies the length of axis {max(copied)}, but the "
            f"input has shape {shape}. For a length of 0, set zero_is_placeholder to False."
        )
    result = [
        shape[at] if at in copied else DYNAMIC if length is None else length
        for at, length in enumerate(dims)
    ]
    # Copied lengths cancel, so the rest can be known though they are not.
    rest = [length for at, length in enumerate(shape) if at not in copied]
    if DYNAMIC in rest or None in dims:
        return tuple(result)
    have = prod(rest)
    want = prod(result[at] for at, length in enumerate(dims) if at not in copied and length != -1)
    if -1 in dims:
        fits = want > 0 and have % want == 0
        result[dims.index(-1)] = have // max(want, 1)
    else:
        fits = have == want or any(shape[at] in (0, DYNAMIC) for at in copied)
    if not fits:
        raise ValueError(
            f"reshape_dims is {dims}, which does not fit shape {shape}. Both must hold equally "
            "many elements, and a -1 must stand for exactly one length."
        )
    return tuple(result)


def _transposed(shape: Shape, order: tuple[int, ...] | None, argument: str) -> Shape:
    if order is None:
        return shape
    if sorted(order) != list(range(len(shape))):
        raise ValueError(
            f"{argument} is {order}, but the tensor that it applies to has shape {shape}. "
            f"List each of its {len(shape)} axes once, counted from 0."
        )
    return tuple(shape[axis] for axis in order)
