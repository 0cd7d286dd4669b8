"""Checks of plain arguments. `errors.in_call` adds the call and the rank to what they raise."""

import operator
from typing import Any

import numpy as np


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
    if not isinstance(value, int | np.bool_):
        raise TypeError(f"{argument} is {value!r}, but it must be True or False.")
    return bool(value)


def as_axis(value: Any, ndim: int, argument: str = "axis") -> int:
    """Return an axis of an array of `ndim` dimensions, counted from the front."""
    axis = as_int(value, argument)
    if not -ndim <= axis < ndim:
        valid = f"Use {-ndim} to {ndim - 1}." if ndim else "Pass an array with a dimension."
        raise ValueError(f"{argument} is {axis}, but the array has {ndim} dimensions. {valid}")
    return axis % ndim
