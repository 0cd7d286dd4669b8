"""Requests, which hold the communicator's futures."""

import builtins
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Self

from distops import _core
from distops.comm.future import wait_for_any
from distops.MPI import complaints
from distops.MPI.constants import ANY_SOURCE, ANY_TAG, PROC_NULL, UNDEFINED
from distops.MPI.errors import ERR_OTHER, ERR_REQUEST, SUCCESS, Exception, null_handle, refusal
from distops.MPI.handles import Handle, predefine
from distops.MPI.status import Status

__all__ = ["REQUEST_NULL", "Grequest", "Prequest", "Request"]

Statuses = list[Status] | None
Requests = Sequence["Request"]


@dataclass(eq=False)
class Outcome:
    """Stands for a future that is done. It also shows what a request needs of one."""

    src: int | None = None
    tag: int | None = None
    _nbytes: int = 0
    value: Any = None

    def done(self) -> bool:
        return True

    def result(self) -> Any:
        return self.value

    def cancelled(self) -> bool:
        return False

    def cancel(self) -> bool:
        return False

    def awaited(self) -> Any:
        """Return the communicator's future that one which is not done is waiting for."""


_SENT, _FROM_NOBODY = Outcome(), Outcome(PROC_NULL, ANY_TAG)


class Request(Handle, _core.MpiRequest):
    """The core has `Wait` and `Waitall`, and leaves to this class those that want statuses."""

    __slots__ = ("__weakref__",)
    _fields = ("_future", "_plan", "_loads")

    @classmethod
    def _of(cls, future: Any, loads: Any = None) -> Self:
        self = cls.__new__(cls)
        self._future, self._loads = future, loads
        return self

    def _identity(self) -> object:
        return self._plan or (self if isinstance(self._future, bool) else self._future)

    def _active(self) -> Any:
        future = self._future
        return _SENT if future is True else _FROM_NOBODY if future is False else future

    def _is_done(self) -> bool:
        future = self._active()
        return future is None or future.done()

    def _describe(self, status: Status | None) -> None:
        if status is None:
            return
        if not isinstance(status, Status):
            raise complaints.no_status(status)
        future: Any = self._active() or _SENT
        source, tag = (ANY_SOURCE, ANY_TAG) if future.src is None else (future.src, future.tag)
        status._fill(source, tag, future._nbytes, future.cancelled())
        status.error = SUCCESS

    def _finish(self, status: Status | None) -> Any:
        """Wait, and return the pickle that came, if any."""
        future = self._active() or _SENT
        self._describe(status)
        try:
            result = None if future.cancelled() else future.result()
        except builtins.Exception as error:
            if future.done():
                self._describe(status)
                self._future = None
            if status is not None:
                status.error = getattr(error, "error_code", ERR_OTHER)
            raise
        self._describe(status)
        self._future = None
        return result

    def _object(self, result: Any) -> Any:
        return self._loads(result[0]) if result and self._loads else None

    def _wait(self, status: Status | None = None) -> Literal[True]:
        self._finish(status)
        return True

    def wait(self, status: Status | None = None) -> Any:
        return self._object(self._finish(status))

    def Get_status(self, status: Status | None = None) -> bool:
        if not self._is_done():
            _core.yield_core()
            return False
        self._describe(status)
        return True

    def Test(self, status: Status | None = None) -> bool:
        return self.Get_status() and self._wait(status)

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        return (True, self.wait(status)) if self.Get_status() else (False, None)

    @classmethod
    def _wait_all(cls, requests: Requests, statuses: Statuses = None) -> Literal[True]:
        _finish_each(requests, range(len(requests)), statuses)
        return True

    @classmethod
    def waitall(cls, requests: Requests, statuses: Statuses = None) -> list[Any]:
        return _objects(requests, range(len(requests)), statuses)

    @classmethod
    def Get_status_all(cls, requests: Requests, statuses: Statuses = None) -> bool:
        if not all(request.Get_status() for request in _checked(requests)):
            return False
        _describe_each(requests, range(len(requests)), statuses)
        return True

    @classmethod
    def Testall(cls, requests: Requests, statuses: Statuses = None) -> bool:
        return cls.Get_status_all(requests) and cls._wait_all(requests, statuses)

    @classmethod
    def testall(
        cls, requests: Requests, statuses: Statuses = None
    ) -> tuple[bool, list[Any] | None]:
        if not cls.Get_status_all(requests):
            return False, None
        return True, cls.waitall(requests, statuses)

    @classmethod
    def Get_status_any(cls, requests: Requests, status: Status | None = None) -> tuple[int, bool]:
        index, first = _first_done(requests, waits=False)
        if first is not None:
            first._describe(status)
        return index, first is not None

    @classmethod
    def Waitany(cls, requests: Requests, status: Status | None = None) -> int:
        index, first = _first_done(requests, waits=True)
        assert first is not None
        first._finish(status)
        return index

    @classmethod
    def waitany(cls, requests: Requests, status: Status | None = None) -> tuple[int, Any]:
        index, first = _first_done(requests, waits=True)
        assert first is not None
        return index, first.wait(status)

    @classmethod
    def Testany(cls, requests: Requests, status: Status | None = None) -> tuple[int, bool]:
        index, first = _first_done(requests, waits=False)
        return index, first is not None and first._wait(status)

    @classmethod
    def testany(cls, requests: Requests, status: Status | None = None) -> tuple[int, bool, Any]:
        index, first = _first_done(requests, waits=False)
        return (index, False, None) if first is None else (index, True, first.wait(status))

    @classmethod
    def Get_status_some(cls, requests: Requests, statuses: Statuses = None) -> list[int] | None:
        _describe_each(requests, (indices := _done(requests, waits=False)) or (), statuses)
        return indices

    @classmethod
    def Waitsome(cls, requests: Requests, statuses: Statuses = None) -> list[int] | None:
        _finish_each(requests, (indices := _done(requests, waits=True)) or (), statuses)
        return indices

    @classmethod
    def Testsome(cls, requests: Requests, statuses: Statuses = None) -> list[int] | None:
        _finish_each(requests, (indices := _done(requests, waits=False)) or (), statuses)
        return indices

    @classmethod
    def waitsome(cls, requests: Requests, statuses: Statuses = None) -> tuple[Any, Any]:
        indices = _done(requests, waits=True)
        return indices, None if indices is None else _objects(requests, indices, statuses)

    @classmethod
    def testsome(cls, requests: Requests, statuses: Statuses = None) -> tuple[Any, Any]:
        indices = _done(requests, waits=False)
        return indices, None if indices is None else _objects(requests, indices, statuses)

    def Cancel(self) -> None:
        """Only a receive that no message has matched is cancelled, as in MPICH."""
        if (future := self._active()) is None:
            raise null_handle(ERR_REQUEST, "Request.Cancel", self)
        if getattr(future, "_is_collective", False):
            raise Exception(ERR_REQUEST, "Cancel: the request is a collective's. Wait for it.")
        future.cancel()

    def Free(self) -> None:
        """Its call goes on."""
        if not self:
            raise null_handle(ERR_REQUEST, "Request.Free", self)
        self._become(None)

    cancel, get_status = Cancel, Get_status
    get_status_any, get_status_all = Get_status_any, Get_status_all
    get_status_some = Get_status_some


class Prequest(Request):
    __slots__ = ()

    Start = _core.MpiRequest._start
    Startall = staticmethod(_core.MpiRequest._start_all)

    def Pready(self, *partitions: object) -> NoReturn:
        raise refusal("partitioned transfers")

    Pready_range = Pready_list = Parrived = Pready


class Grequest(Request):
    __slots__ = ()

    def __new__(cls, request: Request | None = None) -> Self:
        if request:
            raise TypeError(f"Grequest: {request!r} is no generalised request.")
        return super().__new__(cls)

    @classmethod
    def Start(cls, *args: object, **kwargs: object) -> NoReturn:
        raise refusal("generalised requests")

    Complete = complete = Start


REQUEST_NULL = predefine(Request(), "REQUEST_NULL")


def _checked(requests: Requests) -> Requests:
    if not all(isinstance(requests[at], Request) for at in range(len(requests))):
        raise complaints.no_requests(requests)
    return requests


def _done(requests: Requests, *, waits: bool, most: int | None = None) -> list[int] | None:
    """Return the indices of the active requests that are done, or None if none is active."""
    try:
        active = [at for at, request in enumerate(requests) if request._future is not None]
    except AttributeError:
        raise complaints.no_requests(requests) from None
    while active:
        done = []
        for at in active:
            if requests[at]._is_done():
                done.append(at)
                if len(done) == most:
                    break
        if done:
            return done
        if not waits:
            _core.yield_core()
            return done
        futures = [requests[at]._active() for at in active]
        wait_for_any([each.awaited() if isinstance(each, Outcome) else each for each in futures])
    return None


def _first_done(requests: Requests, *, waits: bool) -> tuple[int, Request | None]:
    indices = _done(requests, waits=waits, most=1)
    if indices is None:
        return UNDEFINED, REQUEST_NULL
    return (indices[0], requests[indices[0]]) if indices else (UNDEFINED, None)


def _statuses(statuses: Statuses, count: int) -> list[Status | None]:
    """A list grows to hold them."""
    if isinstance(statuses, list):
        statuses += [Status() for _ in range(count - len(statuses))]
    return [*(statuses or ()), *[None] * count][:count]


def _describe_each(requests: Requests, indices: Sequence[int], statuses: Statuses) -> None:
    for at, status in zip(indices, _statuses(statuses, len(indices)), strict=True):
        requests[at]._describe(status)


def _finish_each(requests: Requests, indices: Sequence[int], statuses: Statuses) -> list[Any]:
    pairs = zip(indices, _statuses(statuses, len(indices)), strict=True)
    _checked(requests)
    return [requests[at]._finish(status) for at, status in pairs]


def _objects(requests: Requests, indices: Sequence[int], statuses: Statuses) -> list[Any]:
    results = _finish_each(requests, indices, statuses)
    return [requests[at]._object(result) for at, result in zip(indices, results, strict=True)]
