"""What is known of a tensor before it has values."""

from typing import Any, NamedTuple

from distops.arrays import Shape, as_int
from distops.dtypes import DType
from distops.kernels.shapes import DYNAMIC


class Spec(NamedTuple):
    """A dtype, and a shape with -1 for each length that is known only at run time."""

    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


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
