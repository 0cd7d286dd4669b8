"""What is known of a tensor before it has values."""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from distops.arguments import as_int
from distops.arrays import Array, Shape
from distops.dtypes import DType
from distops.kernels.shapes import DYNAMIC

_MOST_TRACKED = 64  # elements: enough for any shape, as NumPy has no more dimensions
_LIKELY_LENGTH = 16


class Port(NamedTuple):
    """An input or output of an engine. The shape has -1 where a length is dynamic."""

    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


class Spec(NamedTuple):
    """A dtype, and a shape with -1 for each length that is known only at run time.

    A small tensor that follows from shapes and constants also has its values, in `data`, except
    at the flat positions in `unknown`.
    """

    dtype: DType
    shape: Shape
    data: bytes | None = None
    unknown: tuple[int, ...] = ()

    @classmethod
    def holding(cls, array: Array, unknown: tuple[int, ...] = ()) -> "Spec":
        return cls(array.dtype, array.shape, array.tobytes(), unknown)

    @property
    def port(self) -> Port:
        return Port(self.dtype, self.shape)

    @property
    def is_static(self) -> bool:
        return DYNAMIC not in self.shape

    @property
    def is_small(self) -> bool:
        """Whether its values are worth tracking."""
        return self.is_static and prod(self.shape) <= _MOST_TRACKED

    @property
    def is_known(self) -> bool:
        return self.data is not None and not self.unknown

    @property
    def nbytes(self) -> int:
        """The size of a tensor whose shape is static."""
        return prod(self.shape) * self.dtype.itemsize

    @property
    def likely_nbytes(self) -> int:
        """A guess at the size, for choices that affect only speed."""
        lengths = (_LIKELY_LENGTH if length == DYNAMIC else length for length in self.shape)
        return prod(lengths) * self.dtype.itemsize

    def array(self) -> Array:
        """Return the values, read-only. Those that are unknown are arbitrary."""
        if self.data is None:
            return np.zeros(self.shape, self.dtype)
        return np.ndarray(self.shape, self.dtype, self.data)

    def numbers(self, argument: str) -> tuple[Any, ...]:
        """Return the values as flat Python numbers, with None for each that is unknown."""
        if not self.is_static:
            raise ValueError(
                f"{argument} has shape {self.shape}, but its length must be known at build. "
                "Give it a fixed shape."
            )
        if self.data is None:
            return (None,) * prod(self.shape)
        values = self.array().ravel().tolist()
        return tuple(None if at in self.unknown else value for at, value in enumerate(values))

    def __str__(self) -> str:
        return str(self.port)


@lru_cache(maxsize=256)
def can_be_equal(*shapes: Shape) -> bool:
    """Return whether some choice of the dynamic lengths makes the shapes equal."""
    return len(set(map(len, shapes))) == 1 and all(
        len(set(lengths) - {DYNAMIC}) <= 1 for lengths in zip(*shapes, strict=True)
    )


def as_ints(value: Any, argument: str) -> tuple[int, ...]:
    """Return the integers of an ordered collection."""
    if isinstance(value, str | bytes | set | frozenset | dict) or not hasattr(value, "__iter__"):
        raise TypeError(f"{argument} is {value!r}, but it must be a list or tuple of integers.")
    return tuple(as_int(item, f"{argument}[{at}]") for at, item in enumerate(value))


def as_shape(value: Any, argument: str = "shape") -> Shape:
    shape = as_ints(value, argument)
    if any(length < DYNAMIC for length in shape):
        raise ValueError(f"{argument} is {shape}. Each length must be 0 or more, or -1 if dynamic.")
    return shape
