"""A collective's inputs, as the ranks describe them to each other."""

from typing import Any, NamedTuple

import numpy as np

from distops import cuda, dtypes
from distops._core import StandardFloatMode
from distops.arguments import as_int
from distops.arrays import GPU_KINDS, Array, Kind, Shape, as_array
from distops.comm.call import Call
from distops.dtypes import DType

_NUMBER = "int64 or float64 ()"


class Layout(NamedTuple):
    """All that is needed to make a result."""

    dtype: DType
    shape: Shape
    kind: Kind

    def encode(self) -> Any:
        return dtypes.encode(self.dtype), self.shape, self.kind

    @classmethod
    def decode(cls, data: Any) -> "Layout":
        return cls(dtypes.decode(data[0]), *data[1:])

    @property
    def on_gpu(self) -> bool:
        return self.kind in GPU_KINDS

    def empty(self) -> Array:
        empty = cuda.load().empty if self.kind in GPU_KINDS else np.empty
        return empty(self.shape, self.dtype)

    def along(self, axis: int, length: int) -> "Layout":
        """Return this layout with another length on one axis."""
        return self._replace(shape=(*self.shape[:axis], length, *self.shape[axis + 1 :]))

    def nbytes(self, axis: int, lengths: list[int]) -> list[int]:
        """Return the sizes of pieces that have these lengths on one axis."""
        unit = self.dtype.itemsize
        for length in self.along(axis, 1).shape:
            unit *= length
        return [unit * length for length in lengths]


class Operand(NamedTuple):
    array: Array
    kind: Kind

    @classmethod
    def of(cls, value: Any, argument: str = "x") -> "Operand":
        return cls(*as_array(value, argument))

    @property
    def layout(self) -> Layout:
        return Layout(dtypes.native(self.array.dtype), self.array.shape, self.kind)

    @property
    def is_number(self) -> bool:
        """Whether a peer's Python int or float could stand opposite it."""
        array = self.array
        return (
            array.ndim == 0 and array.dtype.str[1:] in ("i8", "f8") and self.kind not in GPU_KINDS
        )

    def describe(self, free_axis: int | None = None) -> str:
        """Return what must be equal on all ranks, which leaves out the length of `free_axis`."""
        if self.is_number:
            return _NUMBER
        shape = str(self.array.shape)
        if free_axis is not None:
            shape = str(self.layout.along(free_axis, -1).shape)
        place = " on a GPU" if self.kind in GPU_KINDS else ""
        return f"{dtypes.encode(self.array.dtype)} {shape}{place}"


def mix_numbers(call: Call, operands: list[Operand], *, as_float: bool = False) -> list[Operand]:
    """Turn Python ints into floats where a peer has a float, or everywhere with `as_float`."""
    places = [place for place, operand in enumerate(operands) if operand.is_number]
    if not places:
        return operands
    mixed = list(operands)
    own = [_number_type(operands[place]) for place in places]
    for place, types in zip(places, zip(*call.agree(own), strict=True), strict=True):
        if "float64" in types or (as_float and "int" in types):
            if "int64" in types:
                call.disagree(dtypes=", ".join(own))
            array, kind = operands[place]
            with StandardFloatMode():  # an int beyond 2**53 is rounded
                mixed[place] = Operand(array.astype(np.float64), kind)
    return mixed


def _number_type(operand: Operand) -> str:
    if operand.array.dtype.kind == "f":
        return "float64"
    return "int" if operand.kind == "number" else "int64"


def piece_lengths(counts: Any, shape: Shape, axis: int, size: int) -> list[int]:
    """Return each rank's length along `axis`: `counts`, or else those of numpy.array_split."""
    each, extra = divmod(shape[axis], size)
    even = [each + (rank < extra) for rank in range(size)]
    if counts is None:
        return even
    if not np.iterable(counts):
        raise TypeError(f"counts is {counts!r}. Pass a sequence with a length for each rank.")
    lengths = [as_int(count, f"counts[{rank}]") for rank, count in enumerate(counts)]
    if len(lengths) != size:
        problem = f"has {len(lengths)} entries, but there are {size} ranks"
    elif min(lengths) < 0:
        problem = "has a negative entry"
    elif sum(lengths) != shape[axis]:
        problem = f"adds up to {sum(lengths)}, but axis {axis} of x has length {shape[axis]}"
    else:
        return lengths
    raise ValueError(f"counts {lengths} {problem}. Leave counts out to cut x into {even}.")
