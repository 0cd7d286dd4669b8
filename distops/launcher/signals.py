"""The signals that `distops run` and `spawn` take, to pass them on to the ranks."""

import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from distops.job import ENDING

PASSED_ON = (*ENDING, signal.SIGUSR1, signal.SIGUSR2)  # the last two may mean "save and go on"

# timeout(1), or a parent that forwards what the terminal also sent, delivers one signal twice.
_REPEAT_SECONDS = 0.02
_COPY_SECONDS = 2.0  # within which a scheduler signals all of a job's launchers


class Signals:
    """Takes over the process's handlers. `descriptor` is readable when `take` has something."""

    def __init__(self) -> None:
        self.descriptor, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for sig in PASSED_ON:
            if signal.getsignal(sig) != signal.SIG_IGN:  # as under nohup
                signal.signal(sig, lambda *_: None)

    def take(self) -> list[signal.Signals]:
        """Return those that have come since the last call, each once."""
        if numbers := self._read():
            time.sleep(_REPEAT_SECONDS)
            numbers += self._read()
        return [signal.Signals(number) for number in dict.fromkeys(numbers) if number in PASSED_ON]

    def _read(self) -> bytes:
        with suppress(BlockingIOError):
            return os.read(self.descriptor, 1 << 16)
        return b""


class Copies:
    """Tells a new signal from the copy of one that several of a job's launchers were sent."""

    def __init__(self) -> None:
        self._recent: list[tuple[float, int, int]] = []

    def is_new(self, sig: int, node: int) -> bool:
        now = time.monotonic()
        self._recent = [each for each in self._recent if now - each[0] < _COPY_SECONDS]
        counts = Counter(source for _, number, source in self._recent if number == sig)
        self._recent.append((now, sig, node))
        return counts[node] == max(counts.values(), default=0)


class _Signalled(BaseException):
    """Holds the number of a signal that would have killed the process."""


@contextmanager
def deferred() -> Iterator[None]:
    """Unwind this block before the process dies of a signal that it does not handle."""

    def unwind(sig: int, _: object) -> NoReturn:
        raise _Signalled(sig)

    is_main = threading.current_thread() is threading.main_thread()
    fatal = [sig for sig in ENDING if is_main and signal.getsignal(sig) == signal.SIG_DFL]
    try:
        try:
            for sig in fatal:
                signal.signal(sig, unwind)
            yield
        finally:
            for sig in fatal:
                signal.signal(sig, signal.SIG_DFL)
    except _Signalled as signalled:
        signal.raise_signal(*signalled.args)
        raise SystemExit(128 + signalled.args[0]) from None  # a container's first process lives on


def behind(error: BaseException) -> int:
    """Return the signal that tells the ranks of `error` in their launcher."""
    if isinstance(error, _Signalled):
        return int(error.args[0])
    return signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM
