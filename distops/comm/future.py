"""The Future of a submitted call. The first `submit` imports this, and with it `logging`."""

import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import _base
from types import BuiltinMethodType, MethodType
from typing import Any

from distops import _core
from distops.comm import messages, shutdown
from distops.waits import own, watch

shutdown.finish_at_exit()

_TICK_SECONDS, _POLL_SECONDS = 0.02, 0.002


class _WatchedEvent:
    """Stands in for the event that `wait` or `as_completed` blocks on, to show its futures."""

    def __init__(self, waiter: Any) -> None:
        self._event: threading.Event = waiter.event
        self.set, self.clear = self._event.set, self._event.clear
        self._needs_all = not getattr(waiter, "stop_on_exception", True)
        self.requests: list[weakref.ref[Request]] = []

    def wait(self, timeout: float | None = None) -> bool:
        start, thread = time.monotonic(), threading.get_ident()
        end = math.inf if timeout is None else start + timeout
        if self._event.wait(min(_TICK_SECONDS, end - start)):
            return True
        requests = [request for each in self.requests if (request := each())]
        numbers = [id(self if self._needs_all else request) for request in requests]
        is_bounded = timeout is not None and thread not in own.bounded
        try:
            own.bounded.update([thread] * is_bounded)
            for request, number in zip(requests, numbers, strict=True):
                request._show_waiter(number)
            while (now := time.monotonic()) < end:
                watch.tick(now - start)
                if self._event.wait(min(_TICK_SECONDS, end - now)):
                    return True
            return False
        finally:
            for request, number in zip(requests, numbers, strict=True):
                request._show_waiter(-number)
            own.bounded.difference_update([thread] * is_bounded)


class _Waiters(list[Any]):
    """Those who wait through `concurrent.futures`. A receive's deadline runs while any does."""

    def __init__(self, request: "Request") -> None:
        self._reference = weakref.ref(request)

    def append(self, waiter: Any) -> None:
        super().append(waiter)
        self._watch(1)
        if not isinstance(waiter.event, _WatchedEvent):
            waiter.event = _WatchedEvent(waiter)
        waiter.event.requests.append(self._reference)

    def remove(self, waiter: Any) -> None:
        super().remove(waiter)
        self._watch(-1)

    def _watch(self, change: int) -> None:
        if request := self._reference():  # the collector may have it, and an `as_completed` of it
            request._watch(change)


class _Field:
    """One that is made on first use. A `__getattr__` would slow the call of every method."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, request: "Request | None", owner: type) -> Any:
        if request is None:
            return self
        request._make_fields()
        return vars(request)[self._name]


class Request(_core.Request, futures.Future[Any]):
    """`src` and `tag` are those of a finished receive's message.

    A stock Future's lock costs more than a small call. `wait` and `as_completed` need it, and
    Future's private fields too, so those are made when first asked for. The conformance suite fails
    if a Python uses them otherwise.
    """

    _lock: threading.Condition
    _state: Any = _Field()
    _waiters: Any = _Field()

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        self._add_callback(fn)

    def running(self) -> bool:
        return not self.done()

    def __repr__(self) -> str:
        outcome = f"raised {type(self._error).__name__}" if self._error else "finished"
        state = "cancelled" if self.cancelled() else outcome if self._is_done else "running"
        return f"<distops future, {state}>"

    @property
    def _condition(self) -> threading.Condition:  # type: ignore[override]
        return self._make_fields()

    @property
    def _exception(self) -> BaseException | None:  # type: ignore[override]
        return self._error and self.exception()

    def _make_fields(self) -> threading.Condition:
        fields = vars(self)
        if "_lock" not in fields:
            fields.setdefault("_state", _base.RUNNING)
            fields.setdefault("_waiters", _Waiters(self))
            fields.setdefault("_lock", threading.Condition())
        self._share()
        self._announce()
        lock: threading.Condition = fields["_lock"]
        return lock

    def _announce(self) -> None:
        """`wait` counts on the state changing only under the lock."""
        if not self._is_done:
            return
        with self._lock:
            if self._state == _base.RUNNING:
                self._state = _base.CANCELLED_AND_NOTIFIED if self.cancelled() else _base.FINISHED
                for waiter in self._waiters:
                    if self.cancelled():
                        waiter.add_cancelled(self)
                    else:
                        (waiter.add_exception if self._error else waiter.add_result)(self)
                self._lock.notify_all()


def wait_at_most(request: Request, timeout: float | None = None) -> None:
    """Leave the work to the helper, since a call that has begun cannot be left at a deadline."""
    if timeout is not None and not request._is_done and futures.wait([request], timeout).not_done:
        raise TimeoutError(f"the call has not finished within {timeout:g} s. It goes on.")


def wait_for_any(requests: Sequence[Request]) -> None:
    """Move them in this thread for a while, and then look at them less and less often."""
    start = ticked_at = time.monotonic()
    for request in requests:
        request._watch(1)
        request._show_waiter(id(request))
    try:
        while not any(request.done() for request in requests):
            if (now := time.monotonic()) > ticked_at + _TICK_SECONDS:
                watch.tick((ticked_at := now) - start)
                is_alone = not own.has_other_threads()
                if all(request._is_hopeless(is_alone) for request in requests):
                    requests[0].exception()
            if now < start + _POLL_SECONDS:
                _core.yield_core()
            else:
                time.sleep(min((now - start) / 50, _TICK_SECONDS / 4))
    finally:
        for request in requests:
            request._watch(-1)
            request._show_waiter(-id(request))


def call_back(function: Callable[[Any], object], request: Request) -> None:
    try:
        if background := request._background:
            background.call_back(lambda: function(request), request._result)
        else:
            function(request)
    except Exception:
        logging.getLogger("concurrent.futures").exception("a callback of %r raised", request)


def start_helper(name: str, run: Callable[[], None]) -> threading.Thread:
    thread = own.LibraryThread(target=run, name=name, daemon=True)
    thread.start()
    return thread


def communicator_of(method: Any, comm: _core.Communicator) -> _core.Communicator | None:
    """Return the other communicator in whose order a method that is not `comm`'s own must run."""
    owner = getattr(method, "__self__", None)
    is_a_communicators = isinstance(owner, _core.Communicator)
    if not isinstance(
        method, (MethodType, BuiltinMethodType) if is_a_communicators else MethodType
    ):
        raise messages.not_a_bound_method(method)
    if is_a_communicators and owner is not comm:
        raise ValueError(
            f"method is {method.__name__} of another communicator. Use that one's submit."
        )
    other = getattr(owner, "_takes_turns_in", None)
    return other if isinstance(other, _core.Communicator) and other is not comm else None
