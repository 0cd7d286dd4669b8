"""Values that libraries keep on communicators and datatypes, under keys with callbacks."""

import builtins
import itertools
import operator
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from distops import job
from distops.MPI import constants
from distops.MPI.errors import ERR_KEYVAL, ERR_OTHER, Exception, last_used_code

__all__: list[str] = []

Callback = Callable[[Any, int, Any], Any]

_PREDEFINED: dict[int, Callable[[], int]] = {
    constants.TAG_UB: lambda: 2**31 - 1,
    constants.HOST: lambda: constants.PROC_NULL,
    constants.IO: lambda: constants.ANY_SOURCE,
    constants.WTIME_IS_GLOBAL: lambda: 0,
    constants.APPNUM: lambda: 0,
    constants.UNIVERSE_SIZE: lambda: job.current().size,
    constants.LASTUSEDCODE: last_used_code,
}


class _Key(NamedTuple):
    kind: str  # the class that it is for
    copy_fn: Callback | bool | None
    delete_fn: Callback | bool | None
    integers: bool


_keys: dict[int, _Key] = {}
_numbers = itertools.count(constants.KEYVAL_INVALID + 1)


def create_keyval(
    copy_fn: Callback | bool | None = None,
    delete_fn: Callback | bool | None = None,
    nopython: bool = False,
    kind: str = "Comm",
) -> int:
    """Return a new key. A `copy_fn` of True hands a duplicate the value itself."""
    for function in (copy_fn, delete_fn):
        if not (function is None or isinstance(function, bool) or callable(function)):
            raise TypeError(f"{kind}.Create_keyval: {function!r} is no function. Pass one or None.")
    keyval = next(_numbers)
    _keys[keyval] = _Key(kind, copy_fn, delete_fn, bool(nopython))
    return keyval


def free_keyval(keyval: int, kind: str = "Comm") -> int:
    """Forget a key, and return KEYVAL_INVALID. Its values keep their callbacks."""
    _key(keyval, kind, "Free_keyval")
    del _keys[keyval]
    return constants.KEYVAL_INVALID


def _key(keyval: int, kind: str, call: str) -> _Key:
    key = _keys.get(operator.index(keyval))
    if key is None or key.kind != kind:
        state = "predefined" if keyval in _PREDEFINED else f"no key for a {kind}, or was freed"
        raise Exception(
            ERR_KEYVAL, f"{kind}.{call}: {keyval} is {state}. Pass a key of {kind}.Create_keyval."
        )
    return key


def _call(function: Callback, owner: object, keyval: int, value: object) -> object:
    try:
        return function(owner, keyval, value)
    except Exception:
        raise
    except builtins.Exception as error:
        traceback.print_exception(error)  # as mpi4py does, for programs that catch what follows
        words = f"The callback of attribute {keyval} raised {error!r}."
        raise Exception(ERR_OTHER, words) from error


class Attributes:
    """The attributes of one object of the class `kind`, in the order in which they were set."""

    def __init__(self, kind: str = "Comm") -> None:
        self._kind = kind
        self._values: dict[int, tuple[_Key, Any]] = {}

    def get(self, keyval: int) -> Any:
        if keyval in self._values:
            return self._values[keyval][1]
        if keyval in _PREDEFINED and self._kind == "Comm":
            return _PREDEFINED[keyval]()
        _key(keyval, self._kind, "Get_attr")
        return None

    def set(self, owner: object, keyval: int, value: Any) -> None:
        key = _key(keyval, self._kind, "Set_attr")
        value = operator.index(value) if key.integers else value
        self.delete(owner, keyval)
        self._values[keyval] = key, value

    def delete(self, owner: object, keyval: int) -> None:
        if keyval not in self._values:
            _key(keyval, self._kind, "Delete_attr")
            return
        key, value = self._values[keyval]
        try:
            if callable(key.delete_fn):
                _call(key.delete_fn, owner, keyval, value)
        finally:
            self._values.pop(keyval, None)

    def copy(self, owner: object) -> "Attributes":
        """Return the attributes of a duplicate of `owner`."""
        copied = Attributes(self._kind)
        for keyval, (key, value) in list(self._values.items()):
            if callable(key.copy_fn):
                value = _call(key.copy_fn, owner, keyval, value)
            if key.copy_fn and value is not NotImplemented:
                copied._values[keyval] = key, value
        return copied

    def clear(self, owner: object) -> None:
        while self._values:
            self.delete(owner, next(reversed(self._values)))
