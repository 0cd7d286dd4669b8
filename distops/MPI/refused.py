"""The parts of mpi4py that need a real MPI. They can be named, as annotations do, but not used."""

from collections.abc import Callable
from typing import ClassVar, NoReturn

from distops.MPI.errors import refusal
from distops.MPI.handles import Handle, predefine

__all__ = [
    "FILE_NULL", "SESSION_NULL", "WIN_NULL", "Close_port", "File", "Get_abi_fortran_info",
    "Get_abi_info", "Get_abi_version", "Get_hw_resource_info", "Lookup_name", "Open_port",
    "Publish_name", "Register_datarep", "Session", "Unpublish_name", "Win",
]  # fmt: skip


def refuser(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise refusal(what)

    return refuse


class _Refusing(type):
    """Gives a class each of MPI's methods, whose names are capitalised, as one that raises."""

    _what: str

    def __getattr__(cls, name: str) -> Callable[..., NoReturn]:
        if not name[:1].isupper():
            raise AttributeError(f"type object {cls.__name__!r} has no attribute {name!r}")
        return refuser(f"{cls._what}, which {cls.__name__}.{name} needs")


class _Null(metaclass=_Refusing):
    """The only handles of these classes are null."""

    _what: ClassVar[str]
    _fields: ClassVar[tuple[str, ...]] = ("_object",)

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name[:1].islower():  # a property
            raise refusal(f"{self._what}, which {type(self).__name__}.{name} needs")
        method: Callable[..., NoReturn] = getattr(type(self), name)
        return method


class Win(_Null, Handle):
    _what = "windows for one-sided communication"


class File(_Null, Handle):
    _what = "MPI's parallel files"


class Session(_Null, Handle):
    _what = "sessions"


WIN_NULL = predefine(Win(), "WIN_NULL")
FILE_NULL = predefine(File(), "FILE_NULL")
SESSION_NULL = predefine(Session(), "SESSION_NULL")

Open_port = Close_port = refuser("ports, by which separate jobs connect")
Publish_name = Unpublish_name = Lookup_name = refuser("service names, by which jobs find ports")
Register_datarep = refuser("MPI's parallel files, which Register_datarep is for")
Get_abi_version = Get_abi_info = Get_abi_fortran_info = refuser("an ABI for C or Fortran code")
Get_hw_resource_info = refuser("Get_hw_resource_info")
