"""Checks of plain arguments. `errors.in_call` adds the call and the rank to what they raise."""

import operator
from typing import Any

import numpy as np

from distops.enums import ReduceOperation


def as_int(value: Any, argument: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{argument} is {value!r}, but it must be an integer.")
    return operator.index(value)


def as_float(value: Any, argument: str) -> float:
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__float__") or np.ndim(value):
        raise TypeError(f"{argument} is {value!r}, but it must be a real number.")
    if value != value:
        raise ValueError(f"{argument} is NaN. Pass a number.")
    return float(value)


def as_flag(value: Any, argument: str) -> bool:
    if not isinstance(value, (int, np.bool_)):
        raise TypeError(f"{argument} is {value!r}, but it must be True or False.")
    return bool(value)


def as_axis(value: Any, ndim: int, argument: str = "axis", array: str = "the array") -> int:
    """Return an axis of an array of `ndim` dimensions, counted from the front."""
    if isinstance(value, ReduceOperation):  # which has a number, and so would pass for an axis
        raise TypeError(f"{argument} is {value.name}, which is no axis. Pass it as op.")
    axis = as_int(value, argument)
    if not -ndim <= axis < ndim:
        valid = f"Use {-ndim} to {ndim - 1}." if ndim else "Pass an array with a dimension."
        raise ValueError(f"{argument} is {axis}, but {array} has {ndim} dimensions. {valid}")
    return axis % ndim


def as_rank(value: Any, size: int, argument: str = "root") -> int:
    rank = value if type(value) is int else as_int(value, argument)
    if not 0 <= rank < size:
        raise ValueError(
            f"{argument} is {rank}, but this communicator has only ranks 0 to {size - 1}. "
            "Use a rank of the communicator that the call is made on."
        )
    return rank


def as_tag(value: Any) -> int:
    if (tag := as_int(value, "tag")) < 0:
        raise ValueError(f"tag is {tag}. Pass an integer that is 0 or more.")
    return tag


def as_counts(counts: Any, whole: int, axis: int, size: int) -> list[int]:
    """Return each rank's length along an `axis` of length `whole`."""
    if not np.iterable(counts):
        raise TypeError(f"counts is {counts!r}. Pass a sequence with a length for each rank.")
    lengths = [as_int(count, f"counts[{rank}]") for rank, count in enumerate(counts)]
    if len(lengths) != size:
        problem = f"has {len(lengths)} entries, but there are {size} ranks"
    elif min(lengths) < 0:
        problem = "has a negative entry"
    elif sum(lengths) != whole:
        problem = f"adds up to {sum(lengths)}, but axis {axis} of x has length {whole}"
    else:
        return lengths
    raise ValueError(f"counts {lengths} {problem}. Leave counts out to cut x evenly.")
