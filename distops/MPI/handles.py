"""What mpi4py's handle classes share: copies, equality, pickling, and the lack of a C handle."""

import operator
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, Self, TypeVar

import numpy as np

__all__ = ["_addressof", "_handleof", "_sizeof"]


class _Absent(NotImplementedError, AttributeError):
    """Of a property, so that `hasattr`, `inspect` and `mock` can pass over it."""


def refusal(what: str) -> NotImplementedError:
    """Return the error for a part of mpi4py that cannot work here."""
    return NotImplementedError(
        f"distops does not have {what}. To use a real MPI, run it with `distops run --mpi`."
    )


class Handle:
    """A reference to an object that its copies share, as `Group(group)` does.

    `_fields` names the attributes that a copy takes over. All are None in a null handle, and the
    first is the object itself. A class that holds it otherwise overrides `_identity` and `_become`.
    """

    __slots__ = ()
    _fields: ClassVar[tuple[str, ...]] = ()
    _family: ClassVar[type["Handle"]]  # the direct subclass, whose instances can be equal
    _constants: ClassVar[dict[str, "Handle"]]  # the family's predefined handles

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if Handle in cls.__bases__:
            cls._family, cls._constants = cls, {}

    # Not __init__: subclasses that were written for mpi4py need not call it.
    def __new__(cls, other: "Handle | None" = None, /, **named: "Handle | None") -> Self:
        if named:
            other = named.pop(cls._family.__name__.lower(), other)
            if named:
                raise TypeError(f"{cls.__name__}() has no argument {next(iter(named))!r}.")
        if other is not None:
            expect(cls._family, other, cls.__name__)
        self = super().__new__(cls)
        self._become(other)
        return self

    def _identity(self) -> object:
        return getattr(self, self._fields[0])

    def _become(self, other: Any) -> None:
        """Refer to what `other` does, or with None to nothing."""
        for field in self._fields:
            setattr(self, field, None if other is None else getattr(other, field))

    def _constant_name(self) -> str | None:
        """Return the name of the predefined handle that this one equals, if any."""
        identity = self._identity()
        for name, constant in self._constants.items():
            if constant._identity() is identity:
                return name
        return None

    def _is_constant(self) -> bool:
        """Tell whether this is a predefined handle itself, which must never become null."""
        return any(self is constant for constant in self._constants.values())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, self._family):
            return NotImplemented
        return self._identity() is other._identity()

    __hash__: ClassVar[None] = None  # type: ignore[assignment]  # as in mpi4py: Free changes it

    def __bool__(self) -> bool:
        return self._identity() is not None

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = self._constant_name()
        if name is None:
            raise ValueError(
                f"cannot serialize this {type(self).__name__}, which exists only in this process. "
                "Send what it was made from, and make it again."
            )
        if self is self._constants[name]:
            return _constant, (self._family, name)
        return _copy, (type(self), self._constants[name])

    def free(self) -> None:
        """Call `Free`, unless the handle is null or predefined."""
        if self._constant_name() is None:
            if self and hasattr(self, "Free"):
                self.Free()
        elif not self._is_constant():
            self._become(None)

    # A made-up number would reach a real MPI, and crash there.
    @classmethod
    def _no_handle(cls, call: str) -> NotImplementedError:
        return refusal(f"handles for C or Fortran code, which {cls.__name__}.{call} needs")

    @property
    def handle(self) -> NoReturn:
        raise _Absent(*self._no_handle("handle").args)

    def toint(self) -> NoReturn:
        raise self._no_handle("toint")

    def py2f(self) -> NoReturn:
        raise self._no_handle("py2f")

    @classmethod
    def fromhandle(cls, handle: int) -> NoReturn:
        raise cls._no_handle("fromhandle")

    @classmethod
    def fromint(cls, arg: int, /) -> NoReturn:
        raise cls._no_handle("fromint")

    @classmethod
    def f2py(cls, arg: int) -> NoReturn:
        raise cls._no_handle("f2py")


H = TypeVar("H", bound=Handle)
T = TypeVar("T")


def predefine(handle: H, name: str) -> H:
    """Return `handle`, which from now on pickles as `name` and survives `free()`."""
    handle._constants.setdefault(name, handle)
    return handle


def expect(cls: type[T], value: object, call: str) -> T:
    """Return `value`, or raise mpi4py's error for an argument of another class."""
    if not isinstance(value, cls):
        raise TypeError(f"{call}: {value!r} is no {cls.__name__}. Pass an MPI.{cls.__name__}.")
    return value


def as_int(value: Any) -> int:
    """Return a lone integer argument. mpi4py truncates a float there, as of `n / 2`."""
    return (
        int(value) if isinstance(value, float | np.floating | np.bool_) else operator.index(value)
    )


def as_text(value: str | bytes, call: str) -> str:
    if not isinstance(value, str | bytes):
        raise TypeError(f"{call}: {value!r} is no string. Convert it with str().")
    return value if isinstance(value, str) else value.decode()


def _constant(family: type[Handle], name: str) -> Handle:
    return family._constants[name]


def _copy(cls: type[H], original: Handle) -> H:
    new: Callable[..., H] = cls.__new__
    return new(cls, original)


def _handleof(arg: Any) -> NoReturn:
    raise _handle_class(type(arg), "_handleof")._no_handle("handle")


def _addressof(arg: Any) -> int:
    """Return a number for an operation, by which py-pde tells them apart. Nothing else has one."""
    cls = _handle_class(type(arg), "_addressof")
    if cls._family.__name__ != "Op":
        raise refusal(f"handles for C or Fortran code, which _addressof({cls.__name__}) needs")
    return id(arg)


def _sizeof(arg: Any) -> int:
    """Return the size of MPICH's handle, by which bindings choose a C type as they are imported."""
    cls = arg if isinstance(arg, type) else type(arg)
    if hasattr(cls, "Get_elements"):  # a Status, which is five ints
        return 20
    return 8 if _handle_class(cls, "_sizeof")._family.__name__ == "File" else 4


def _handle_class(cls: type, call: str) -> type[Handle]:
    if hasattr(cls, "Get_elements"):
        raise refusal(f"statuses for C or Fortran code, which {call} needs")
    if not issubclass(cls, Handle):
        raise TypeError(f"{call}: a {cls.__name__} is no MPI object. Pass one, such as MPI.SUM.")
    return cls
