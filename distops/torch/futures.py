"""PyTorch's future of a submitted call, and waiting for such futures.

Its callbacks run in the communicator's turn, so the collectives that they make, as PowerSGD's do,
come in one order on all ranks. A callback that waits must therefore run the later calls itself.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from distops.comm import extension
from distops.comm.communicator import Communicator


class _Thread(threading.local):
    inside: tuple["Completion", ...] = ()  # whose callbacks it is running, the innermost last


_this_thread = _Thread()
_unfinished: dict["Completion", Any] = {}  # each with the future that it is to complete


class Completion:
    """Completes `ended` once `request` is done. `turn` is None for a transfer."""

    def __init__(self, request: Future[Any], turn: Communicator | None, ended: Any) -> None:
        self._request, self._turn, self._over = request, turn, threading.Event()
        self._maker = _this_thread.inside[-1:]
        _unfinished[self] = ended
        request.add_done_callback(self._complete)

    def finish(self) -> None:
        """Return once the future is done and its callbacks have run, unless this is one of them."""
        self._request.exception()
        if self._is_held_up_by_this_thread():
            self._complete()
        else:
            self._over.wait()

    def _is_held_up_by_this_thread(self) -> bool:
        if self._turn is None:
            return any(each._turn is None for each in _this_thread.inside)
        return self in _this_thread.inside or extension.has_turn(self._turn)

    def _complete(self, request: object = None) -> None:
        if (ended := _unfinished.pop(self, None)) is None:
            return
        outer, _this_thread.inside = _this_thread.inside, (*_this_thread.inside, self)
        try:
            ended.set_result(None)
        finally:
            _this_thread.inside, self._maker = outer, ()
            self._over.set()


def approach(future: Any) -> None:
    """Return once any future of PyTorch's is done, if it might depend on one of ours."""
    if not _unfinished or future.done():
        return
    if callback := _this_thread.inside[-1:]:
        # Its own calls first: which later ones exist by now differs between the ranks.
        _finish_until(future, lambda each: each._maker == callback)
        _finish_until(future, lambda each: bool(each._turn) and each._is_held_up_by_this_thread())
    done = threading.Event()  # unlike PyTorch's own wait, it lets signals in
    future.add_done_callback(lambda _: done.set())
    done.wait()


def _finish_until(future: Any, is_chosen: Callable[[Completion], bool]) -> None:
    while not future.done() and (first := next(filter(is_chosen, list(_unfinished)), None)):
        first.finish()
