"""Arm NN's way of describing a reduction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distops.arguments import as_flag, as_int
from distops.enums import ReduceOperation, as_member
from distops.errors import in_call


def _other_name(field: str) -> Any:
    return property(lambda self: getattr(self, field), lambda self, to: setattr(self, field, to))


@dataclass(slots=True)
class ReduceDescriptor:
    """What `reduce(x, descriptor)` does. No `axes` means all of them."""

    op: ReduceOperation | str = ReduceOperation.SUM
    axes: Sequence[int] = ()
    keep_dims: bool = False

    m_ReduceOperation = _other_name("op")
    m_vAxis = _other_name("axes")
    m_KeepDims = _other_name("keep_dims")

    def __setattr__(self, name: str, value: Any) -> None:
        # One form for each field, so that equal descriptions compare equal.
        try:
            if name == "op":
                value = as_member(ReduceOperation, value, name)
            elif name == "axes":
                axes = value if np.iterable(value) else (value,)
                value = tuple(as_int(axis, "an axis") for axis in axes)
            elif name == "keep_dims":
                value = as_flag(value, name)
        except (TypeError, ValueError) as error:
            raise in_call(error, "ReduceDescriptor") from None
        object.__setattr__(self, name, value)
