"""The outcome of a step of a transfer or a launch, which any thread may give or follow.

A stock Future would do, but Ctrl-C can leave its Condition held, and so stop the next thread.
"""

import logging
import threading
from collections.abc import Callable
from typing import Any, Protocol


class Awaited(Protocol):
    """A promise, or the future of a control message."""

    def add_done_callback(self, fn: Callable[[Any], object], /) -> None: ...

    def exception(self) -> BaseException | None: ...

    def result(self) -> Any: ...


class Promise:
    """Nothing here waits: `result` and `exception` are for its callbacks."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._callbacks: list[Callable[[Any], object]] | None = []  # until it is done
        self._result: Any = None
        self._error: BaseException | None = None

    def finish(self, result: Any = None, error: BaseException | None = None) -> None:
        with self._lock:
            self._result, self._error = result, error
            callbacks, self._callbacks = self._callbacks, None
        for callback in callbacks or ():
            try:
                callback(self)
            except Exception:
                logging.getLogger("distops").exception("distops: the end of a GPU transfer raised")

    def add_done_callback(self, fn: Callable[[Any], object], /) -> None:
        with self._lock:
            if self._callbacks is not None:
                self._callbacks.append(fn)
                return
        fn(self)

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> Any:
        if self._error:
            raise self._error
        return self._result
