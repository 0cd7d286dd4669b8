"""Error classes, `MPI.Exception` and error handlers."""

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, SupportsIndex

from distops import errors as native
from distops.MPI.handles import Handle, as_int, predefine
from distops.MPI.handles import refusal as refusal

_classes: dict[int, int] = {}  # by error code
_strings: dict[int, str] = {}


def _define(code: int, words: str) -> int:
    _classes[code], _strings[code] = code, words
    return code


SUCCESS = _define(0, "No MPI error")
ERR_BUFFER = _define(1, "Invalid buffer")
ERR_COUNT = _define(2, "Invalid count")
ERR_TYPE = _define(3, "Invalid datatype")
ERR_TAG = _define(4, "Invalid tag")
ERR_COMM = _define(5, "Invalid communicator")
ERR_RANK = _define(6, "Invalid rank")
ERR_ROOT = _define(7, "Invalid root")
ERR_GROUP = _define(8, "Invalid group")
ERR_OP = _define(9, "Invalid operation")
ERR_TOPOLOGY = _define(10, "Invalid topology")
ERR_DIMS = _define(11, "Invalid dimensions")
ERR_ARG = _define(12, "Invalid argument")
ERR_UNKNOWN = _define(13, "Unknown error")
ERR_TRUNCATE = _define(14, "Message truncated")
ERR_OTHER = _define(15, "Other MPI error")
ERR_INTERN = _define(16, "Internal error")
ERR_IN_STATUS = _define(17, "The error is in a status")
ERR_PENDING = _define(18, "Pending request")
ERR_REQUEST = _define(19, "Invalid request")
ERR_ACCESS = _define(20, "Access denied")
ERR_AMODE = _define(21, "Invalid access mode")
ERR_BAD_FILE = _define(22, "Invalid file name")
ERR_CONVERSION = _define(23, "Data conversion failed")
ERR_DUP_DATAREP = _define(24, "Data representation already registered")
ERR_FILE_EXISTS = _define(25, "File exists")
ERR_FILE_IN_USE = _define(26, "File in use")
ERR_FILE = _define(27, "Invalid file")
ERR_INFO = _define(28, "Invalid info object")
ERR_INFO_KEY = _define(29, "Invalid info key")
ERR_INFO_VALUE = _define(30, "Invalid info value")
ERR_INFO_NOKEY = _define(31, "No such info key")
ERR_IO = _define(32, "Input or output failed")
ERR_NAME = _define(33, "No such service name")
ERR_NO_MEM = _define(34, "Out of memory")
ERR_NOT_SAME = _define(35, "The ranks made different calls")
ERR_NO_SPACE = _define(36, "No space left")
ERR_NO_SUCH_FILE = _define(37, "No such file")
ERR_PORT = _define(38, "Invalid port")
ERR_QUOTA = _define(39, "Quota exceeded")
ERR_READ_ONLY = _define(40, "Read-only file")
ERR_SERVICE = _define(41, "Invalid service name")
ERR_SPAWN = _define(42, "Spawning failed")
ERR_UNSUPPORTED_DATAREP = _define(43, "Unsupported data representation")
ERR_UNSUPPORTED_OPERATION = _define(44, "Unsupported operation")
ERR_WIN = _define(45, "Invalid window")
ERR_BASE = _define(46, "Invalid base address")
ERR_LOCKTYPE = _define(47, "Invalid lock type")
ERR_KEYVAL = _define(48, "Invalid keyval")
ERR_RMA_CONFLICT = _define(49, "Conflicting accesses to a window")
ERR_RMA_SYNC = _define(50, "Wrong synchronisation of a window")
ERR_SIZE = _define(51, "Invalid size")
ERR_DISP = _define(52, "Invalid displacement")
ERR_ASSERT = _define(53, "Invalid assertion")
ERR_RMA_RANGE = _define(55, "Access outside a window")
ERR_RMA_ATTACH = _define(56, "Memory cannot be attached")
ERR_RMA_SHARED = _define(57, "Memory cannot be shared")
ERR_RMA_FLAVOR = _define(58, "Wrong flavor of window")
ERR_SESSION = _define(75, "Invalid session")
ERR_PROC_ABORTED = _define(76, "A peer was lost")
ERR_VALUE_TOO_LARGE = _define(77, "Value too large")
ERR_ERRHANDLER = _define(80, "Invalid error handler")
ERR_LASTCODE = _define(2**30 - 1, "Last predefined error code")
# What mpi4py gives for the classes that MPICH lacks.
ERR_PROC_FAILED = ERR_PROC_FAILED_PENDING = ERR_REVOKED = ERR_UNKNOWN
ERR_ABI = ERR_LASTCODE


class Exception(native.DistopsError, RuntimeError):
    """An error with an MPI error code, as which it compares."""

    error_code: int = ERR_OTHER
    error_class: int = ERR_OTHER

    def __init__(self, ierr: SupportsIndex = SUCCESS, words: str | None = None, /) -> None:
        code = operator.index(ierr)
        self.error_code = code = ERR_UNKNOWN if code < SUCCESS else code
        self.error_class = _classes.get(code, ERR_UNKNOWN)
        self.args = (_strings.get(code, f"Error code {code}") if words is None else words,)

    def Get_error_code(self) -> int:
        return self.error_code

    def Get_error_class(self) -> int:
        return self.error_class

    def Get_error_string(self) -> str:
        return str(self)

    error_string = property(Get_error_string)

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else _strings[self.error_class]

    def __repr__(self) -> str:
        if type(self) is Exception and str(self) == _strings.get(self.error_code):
            return f"MPI.Exception({self.error_code})"
        if type(self) is Exception:
            return f"MPI.Exception({self.error_code}, {str(self)!r})"
        return f"{type(self).__name__}({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (type(self), self.args), self.__dict__

    def __int__(self) -> int:
        return self.error_code

    def __bool__(self) -> bool:
        return self.error_code != SUCCESS

    def __hash__(self) -> int:
        return hash(self.error_code)

    def __eq__(self, other: object) -> bool:
        return self.error_code == other

    def __lt__(self, other: int) -> bool:
        return self.error_code < other

    def __le__(self, other: int) -> bool:
        return self.error_code <= other

    def __gt__(self, other: int) -> bool:
        return self.error_code > other

    def __ge__(self, other: int) -> bool:
        return self.error_code >= other


def _unpickle(cls: type[Exception], args: tuple[Any, ...]) -> Exception:
    # A timeout has OSError's layout, which the __new__ that it inherits from RuntimeError refuses.
    error = (OSError if issubclass(cls, OSError) else RuntimeError).__new__(cls)
    error.args = args
    return error


class MismatchError(Exception, native.MismatchError):
    error_code = error_class = ERR_NOT_SAME
    __init__ = native.MismatchError.__init__


class PeerLostError(Exception, native.PeerLostError):
    error_code = error_class = ERR_PROC_ABORTED

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        self.args, self.ranks = (message,), list(ranks)


class CollectiveTimeout(Exception, native.CollectiveTimeout):
    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        self.args, self.ranks = (message,), list(ranks)


class DeadlockError(CollectiveTimeout, native.DeadlockError):
    pass


_MPI_CLASSES: dict[type, type[Exception]] = {
    native.DistopsError: Exception,
    native.MismatchError: MismatchError,
    native.PeerLostError: PeerLostError,
    native.CollectiveTimeout: CollectiveTimeout,
    native.DeadlockError: DeadlockError,
}


def retype(error: BaseException) -> None:
    """Make an error of distops an `MPI.Exception` too. In place, so that it keeps its traceback."""
    if cls := _MPI_CLASSES.get(type(error)):
        error.__class__ = cls


def at_least(least: int, value: SupportsIndex, call: str, argument: str, code: int) -> int:
    """Return the integer `value`, or raise an error of class `code` if it is too small."""
    if (number := as_int(value)) < least:
        raise Exception(code, f"{call}: {argument} is {number}. Pass {least} or more.")
    return number


def null_handle(code: int, call: str, handle: Handle) -> Exception:
    """Return the error for using a handle that is null."""
    kind = handle._family.__name__
    return Exception(
        code, f"{call}: the {kind} is null. It was freed, or never made: pass one that is in use."
    )


def not_freeable(code: int, handle: Handle) -> Exception:
    """Return the error for `Free` of a handle that is null or predefined."""
    return Exception(
        code,
        f"{handle._family.__name__}.Free: {handle._constant_name()} is predefined, and cannot be "
        "freed. Call free(), which passes over null and predefined handles.",
    )


def Get_error_class(errorcode: int) -> int:
    return _classes[_known(errorcode, "Get_error_class")]


def Get_error_string(errorcode: int) -> str:
    return _strings.get(_known(errorcode, "Get_error_string"), "")


def last_used_code() -> int:
    return max(_classes.values())


def Add_error_class() -> int:
    code = max(_classes) + 1
    _classes[code] = code
    return code


def Add_error_code(errorclass: int) -> int:
    code = max(_classes) + 1
    _classes[code] = _classes[_known(errorclass, "Add_error_code")]
    return code


def Add_error_string(errorcode: int, string: str) -> None:
    if not isinstance(string, str):
        raise TypeError(f"Add_error_string: string is {string!r}. Pass a str.")
    _strings[_added(errorcode, "Add_error_string")] = string


def Remove_error_string(errorcode: int) -> None:
    if _strings.pop(_added(errorcode, "Remove_error_string"), None) is None:
        raise Exception(ERR_OTHER, f"Remove_error_string: code {errorcode} has no string.")


def Remove_error_code(errorcode: int) -> None:
    _remove(errorcode, "Remove_error_code", is_class=False)


def Remove_error_class(errorclass: int) -> None:
    _remove(errorclass, "Remove_error_class", is_class=True)


def _remove(code: int, call: str, is_class: bool) -> None:
    if (_classes[_added(code, call)] == code) != is_class:
        kind = "code" if is_class else "class"
        raise Exception(ERR_ARG, f"{call}: {code} is an error {kind}. Call Remove_error_{kind}.")
    if code in _strings or list(_classes.values()).count(code) > 1:
        raise Exception(
            ERR_OTHER, f"{call}: {code} still has a string or codes. Remove them first."
        )
    del _classes[code]


def _known(code: int, call: str) -> int:
    if (code := operator.index(code)) not in _classes:
        raise Exception(
            ERR_ARG, f"{call}: {code} is no error code. Pass an ERR_ constant, or an added code."
        )
    return code


def _added(code: int, call: str) -> int:
    if (code := _known(code, call)) <= ERR_LASTCODE:
        raise Exception(ERR_ARG, f"{call}: {code} is predefined. Pass a code of Add_error_code.")
    return code


class Errhandler(Handle):
    """What a communicator does with an error."""

    _fields = ("_action",)
    _action: str | None

    def Free(self) -> None:
        if not self:
            raise not_freeable(ERR_ERRHANDLER, self)
        self.free()


def _errhandler(name: str) -> Errhandler:
    handler = Errhandler()
    handler._action = name
    return predefine(handler, name)


ERRHANDLER_NULL = predefine(Errhandler(), "ERRHANDLER_NULL")
ERRORS_RETURN = _errhandler("ERRORS_RETURN")
ERRORS_ABORT = _errhandler("ERRORS_ABORT")
ERRORS_ARE_FATAL = _errhandler("ERRORS_ARE_FATAL")

if not TYPE_CHECKING:  # a checker cannot compute this, and without it sees every public name
    __all__ = [name for name in dir() if name.startswith(("ERR", "Add_", "Get_", "Remove_"))]
    __all__ += ["SUCCESS", "Errhandler", "Exception"]
