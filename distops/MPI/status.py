"""What a receive or a probe learned of its message."""

import operator
from typing import Any, NoReturn, Self

from distops.MPI.constants import ANY_SOURCE, ANY_TAG, UNDEFINED
from distops.MPI.datatypes import BYTE, Datatype, definition_of
from distops.MPI.errors import ERR_COUNT, SUCCESS, at_least, refusal
from distops.MPI.handles import expect

__all__ = ["Status"]


class Status:
    """A message's `source`, `tag` and `error`, its `count` of bytes, and `cancelled`."""

    # Plain attributes, which a program reads once for each message.
    source: int = ANY_SOURCE
    tag: int = ANY_TAG
    error: int = SUCCESS
    count: int = 0
    cancelled: bool = False

    def __new__(cls, status: "Status | None" = None) -> Self:
        self = super().__new__(cls)
        if status is not None:
            self.__setstate__(expect(Status, status, "Status").__getstate__())
        return self

    def _fill(self, source: int, tag: int, nbytes: int, cancelled: bool) -> None:
        self.source = source
        self.tag = tag
        self.count = nbytes
        self.cancelled = cancelled

    def __getstate__(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("source", "tag", "error", "count", "cancelled")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Status):
            return NotImplemented
        return self.__getstate__() == other.__getstate__()

    def Get_source(self) -> int:
        return self.source

    def Set_source(self, source: int) -> None:
        self.source = operator.index(source)

    def Get_tag(self) -> int:
        return self.tag

    def Set_tag(self, tag: int) -> None:
        self.tag = operator.index(tag)

    def Get_error(self) -> int:
        return self.error

    def Set_error(self, error: int) -> None:
        self.error = operator.index(error)

    def Is_cancelled(self) -> bool:
        return bool(self.cancelled)

    def Set_cancelled(self, flag: bool) -> None:
        self.cancelled = bool(flag)

    def Get_count(self, datatype: Datatype = BYTE) -> int:
        """Return how many of `datatype` came, or UNDEFINED if the last is incomplete."""
        size = definition_of(datatype, "Status.Get_count").layout.size
        if size == 0:
            return UNDEFINED if self.count else 0
        return UNDEFINED if self.count % size else self.count // size

    def Get_elements(self, datatype: Datatype) -> int:
        """Return how many basic elements came, or UNDEFINED if the last is incomplete."""
        return definition_of(datatype, "Status.Get_elements").layout.elements.count_in(self.count)

    def Set_elements(self, datatype: Datatype, count: int) -> None:
        size = definition_of(datatype, "Status.Set_elements").layout.size  # of whole ones, as MPICH
        self.count = size * at_least(0, count, "Status.Set_elements", "count", ERR_COUNT)

    def py2f(self) -> NoReturn:
        raise refusal("statuses for Fortran code, which Status.py2f makes")

    @classmethod
    def f2py(cls, arg: list[int]) -> NoReturn:
        raise refusal("statuses for Fortran code, which Status.f2py reads")

    def tomemory(self) -> NoReturn:
        raise refusal("statuses for C code, which Status.tomemory shows")
