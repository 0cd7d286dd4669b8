"""The signals that `distops run` takes, to pass them on to its ranks."""

import os
import signal
import time
from contextlib import suppress

ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
PASSED_ON = (*ENDING, signal.SIGUSR1, signal.SIGUSR2)  # the last two may mean "save and go on"

# timeout(1), or a parent that forwards what the terminal also sent, delivers one signal twice.
_REPEAT_SECONDS = 0.02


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
