"""Futures that are made of other futures."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from itertools import count
from typing import Any

__all__ = ["collect", "compose"]

Hook = Callable[[Any], Any] | None


def collect(fs: Iterable[Future[Any]]) -> Future[list[Any]]:
    """Return a future of the list of all results. The first failure is its own."""
    parts, finished = list(fs), count(1)
    whole = _following(parts)

    def note(part: Future[Any]) -> None:
        with suppress(InvalidStateError):  # an earlier part has failed
            if part.cancelled():
                whole.cancel()
            elif (error := part.exception()) is not None:
                whole.set_exception(error)
            elif next(finished) == len(parts):
                whole.set_result([each.result() for each in parts])

    for part in parts:
        part.add_done_callback(note)
    if not parts:
        whole.set_result([])
    return whole


def compose(future: Future[Any], resulthook: Hook = None, excepthook: Hook = None) -> Future[Any]:
    """Return a future of what a hook makes of the result, or of the error."""
    composed = _following([future])

    def outcome() -> Any:
        if (error := future.exception()) is None:
            return resulthook(future.result()) if resulthook else future.result()
        if isinstance(answer := excepthook(error) if excepthook else error, BaseException):
            raise answer
        return answer

    def note(_: object) -> None:
        if future.cancelled():
            composed.cancel()
            return
        with suppress(InvalidStateError):  # it was cancelled
            try:
                result = outcome()
            except BaseException as error:
                composed.set_exception(error)
            else:
                composed.set_result(result)

    future.add_done_callback(note)
    return composed


def _following(sources: Sequence[Future[Any]]) -> Future[Any]:
    """Return a new future, whose end cancels what is left of `sources`."""

    def release(future: Future[Any]) -> None:
        if future.cancelled():
            future.set_running_or_notify_cancel()  # or wait() would never see it
        for source in sources:
            source.cancel()

    new: Future[Any] = Future()
    new.add_done_callback(release)
    return new
