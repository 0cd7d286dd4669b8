"""The names with which programs annotate mpi4py's arguments."""

from collections.abc import Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias, TypeVar

from distops.MPI import BottomType, Datatype, InPlaceType

S = TypeVar("S")
T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")


class SupportsBuffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class SupportsDLPack(Protocol):
    def __dlpack__(self, /, *, stream: Any = None) -> object: ...

    def __dlpack_device__(self) -> tuple[int, int]: ...


class SupportsCAI(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


Buffer: TypeAlias = SupportsBuffer | SupportsDLPack | SupportsCAI
Bottom: TypeAlias = BottomType | None
InPlace: TypeAlias = InPlaceType | None
TypeSpec: TypeAlias = Datatype | str

Aint: TypeAlias = SupportsIndex
Count: TypeAlias = SupportsIndex
Displ: TypeAlias = SupportsIndex
Offset: TypeAlias = SupportsIndex

# A buffer with counts, displacements and datatypes, whose forms are checked in the call.
BufSpecW: TypeAlias = Sequence[Any]
BufSpec: TypeAlias = Buffer | Sequence[Any]
BufSpecB: TypeAlias = BufSpec
BufSpecV: TypeAlias = BufSpec
TargetSpec: TypeAlias = Displ | Sequence[Any]
