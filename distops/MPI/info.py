"""Hints, as pairs of strings."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

from distops.MPI.constants import MAX_INFO_KEY, MAX_INFO_VAL
from distops.MPI.errors import (
    ERR_ARG,
    ERR_INFO,
    ERR_INFO_KEY,
    ERR_INFO_NOKEY,
    ERR_INFO_VALUE,
    Exception,
    not_freeable,
    null_handle,
)
from distops.MPI.handles import Handle, as_text, predefine

__all__ = ["INFO_ENV", "INFO_NULL", "Info"]

_Items: TypeAlias = "Info | Mapping[str, str] | Iterable[tuple[str, str]]"


class Info(Handle):
    """MPI's calls raise on a null one, which to the methods of a dict is empty."""

    _fields = ("_hints",)
    _hints: dict[str, str] | None

    def _live(self, call: str) -> dict[str, str]:
        if self._hints is None:
            raise null_handle(ERR_ARG, f"Info.{call}", self)
        return self._hints

    @classmethod
    def Create(cls, items: "_Items | None" = None) -> Self:
        self = cls.__new__(cls)
        self._hints = {}
        self.update(() if items is None else items)
        return self

    @classmethod
    def Create_env(cls, args: Sequence[str] | None = None) -> Self:
        words = [as_text(word, "Info.Create_env") for word in args or ()]
        hints = {"command": " ".join(words[:1]), "argv": " ".join(words[1:])}
        return cls.Create({key: value for key, value in hints.items() if value})

    def Free(self) -> None:
        if self._constant_name():
            raise not_freeable(ERR_INFO, self)
        self._become(None)

    def Dup(self) -> Self:
        return self.Create(self._live("Dup"))

    def Get(self, key: str) -> str | None:
        return self._live("Get").get(_key(key, "Info.Get"))

    def Set(self, key: str, value: str) -> None:
        hints, value = self._live("Set"), as_text(value, "Info.Set")
        if len(value) > MAX_INFO_VAL:
            raise Exception(
                ERR_INFO_VALUE,
                f"Info.Set: the value has {len(value)} characters. Pass at most {MAX_INFO_VAL}.",
            )
        hints[_key(key, "Info.Set")] = value

    def Delete(self, key: str) -> None:
        if self._live("Delete").pop(_key(key, "Info.Delete"), None) is None:
            raise Exception(ERR_INFO_NOKEY, f"Info.Delete: {key!r} is not among {self.keys()}.")

    def Get_nkeys(self) -> int:
        return len(self._live("Get_nkeys"))

    def Get_nthkey(self, n: int) -> str:
        keys = list(self._live("Get_nthkey"))
        if not 0 <= operator.index(n) < len(keys):
            raise Exception(ERR_ARG, f"Info.Get_nthkey: n is {n}, but there are {len(keys)} keys.")
        return keys[n]

    def __reduce__(self) -> str | tuple[Any, ...]:
        return super().__reduce__() if self._constant_name() else (self.Create, (self.items(),))

    def __len__(self) -> int:
        return len(self._hints or ())

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def __getitem__(self, key: str) -> str:
        if (value := self.get(key)) is None:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: str) -> None:
        self.update([(key, value)])

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def get(self, key: str, default: str | None = None) -> str | None:
        value = self.Get(key) if self else None
        return default if value is None else value

    def keys(self) -> list[str]:
        return list(self._hints or ())

    def values(self) -> list[str]:
        return list((self._hints or {}).values())

    def items(self) -> list[tuple[str, str]]:
        return list((self._hints or {}).items())

    def update(self, items: _Items = (), **kwds: str) -> None:
        if not self:
            raise KeyError("The Info is null, and takes no keys. Make one with Info.Create().")
        for key, value in dict(items, **kwds).items():
            self.Set(key, value)

    def pop(self, key: str, *default: str) -> str:
        if default and key not in self:
            (value,) = default
        else:
            value = self[key]
            self.Delete(key)
        return value

    def popitem(self) -> tuple[str, str]:
        return (self._hints or {}).popitem()

    def copy(self) -> Self:
        return self.Dup() if self else self.__new__(type(self))

    def clear(self) -> None:
        if self._hints:
            self._hints.clear()


def _key(key: str, call: str) -> str:
    if not 0 < len(key := as_text(key, call)) <= MAX_INFO_KEY:
        raise Exception(
            ERR_INFO_KEY, f"{call}: the key is {key!r}. Pass 1 to {MAX_INFO_KEY} characters."
        )
    return key


INFO_NULL = predefine(Info(), "INFO_NULL")
INFO_ENV = predefine(Info.Create(), "INFO_ENV")
