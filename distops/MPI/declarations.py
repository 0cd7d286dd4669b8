"""Declaring the methods whose calls the core takes. See csrc/mpi4py/declared.h."""

from collections.abc import Callable
from enum import IntEnum
from functools import wraps
from types import FunctionType
from typing import Any, ParamSpec, TypeVar, cast

from distops._core import declare_mpi_method
from distops.MPI.requests import Prequest, Request

Method = TypeVar("Method", bound=Callable[..., Any])
P = ParamSpec("P")


class Verb(IntEnum):
    BARRIER, BCAST, GATHER, SCATTER, ALLGATHER, ALLTOALL = range(6)
    REDUCE, ALLREDUCE, REDUCE_SCATTER_BLOCK, REDUCE_SCATTER, SCAN, EXSCAN = range(6, 12)
    SEND, BSEND, SSEND, RECV, SENDRECV, SENDRECV_REPLACE, PROBE, MPROBE = range(12, 20)


class Timing(IntEnum):
    BLOCKING, IMMEDIATE, PERSISTENT = range(3)


class Form(IntEnum):
    """How the side that has a block for each rank is given: as in Gather, or a v or a w form."""

    EVEN, VECTOR, TYPED = range(1, 4)


_declared: dict[object, tuple[Verb, Form]] = {}


def native(
    verb: Verb, form: Form = Form.EVEN, timing: Timing = Timing.BLOCKING
) -> Callable[[Method], Method]:
    """The body never runs. A method with a lower-case name pickles."""

    def declare(method: Method) -> Method:
        return cast(Method, _declare(method, method.__name__, verb, form, timing))

    return declare


def renamed(method: Method, name: str) -> Method:
    return cast(Method, _variant(method, name, Timing.BLOCKING))


def immediate(method: Callable[P, Any], name: str = "") -> Callable[P, Request]:
    """Return the non-blocking form, which has the same parameters."""
    own = method.__name__
    name = name or ("i" if own.islower() else "I") + own.lower()
    return _variant(method, name, Timing.IMMEDIATE)


def persistent(method: Callable[P, Any], name: str = "") -> Callable[P, Prequest]:
    return _variant(method, name or f"{method.__name__}_init", Timing.PERSISTENT)


def persistent_collective(method: Callable[..., Any]) -> Callable[..., Prequest]:
    """These also take an `info`, whose hints MPI may always pass over."""
    plan = persistent(method)
    arity = cast(Any, method).__wrapped__.__code__.co_argcount

    @wraps(plan)
    def init(*args: Any, info: object = None, **kwargs: Any) -> Prequest:
        return plan(*args[:arity], *args[arity + 1 :], **kwargs)

    return init


def _variant(method: Any, name: str, timing: Timing) -> Callable[..., Any]:
    return _declare(method.__wrapped__, name, *_declared[method], timing)


def _declare(model: Any, name: str, verb: Verb, form: Form, timing: Timing) -> Callable[..., Any]:
    function = FunctionType(model.__code__, model.__globals__, name, model.__defaults__)
    function.__qualname__, function.__annotations__ = f"Comm.{name}", model.__annotations__
    method: Callable[..., Any] = declare_mpi_method(function, verb, timing, form, name.islower())
    _declared[method] = verb, form
    return method
