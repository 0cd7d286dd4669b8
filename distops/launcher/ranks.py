"""A job's processes, seen from the launcher: hear from them, signal them, stop them.

`local_ranks.py` starts them itself, `mpi_ranks.py` through mpiexec, and `node_ranks.py` together
with other hosts' launchers.
"""

import math
import os
import resource
import selectors
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Self

from distops.errors import DistopsError
from distops.launcher import diagnostics
from distops.launcher.events import Dumped, Event, Exited, Stopped

STEP_SECONDS = 1.0  # between the steps of a stop
SILENCE_SECONDS = 5.0  # after SIGKILL, until another host is taken to be cut off

_LONGEST_WAIT_SECONDS = 3600.0  # epoll refuses very long ones
_LONGEST_DUMP = 1 << 20

Handler = Callable[[], Iterable[Event] | None]


def allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = count + len(os.listdir("/proc/self/fd")) + 16
    if needed > hard:
        raise DistopsError(
            f"this job needs {needed} open files and the limit is {hard}. "
            "Use fewer ranks, or raise `ulimit -Hn`."
        )
    if needed > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


class Ranks(ABC):
    """Nothing here waits for a rank but `poll` and `close`, which kills what is left of them."""

    def __init__(self, size: int, nonce: str) -> None:
        self.size, self.nonce = size, nonce
        self.running = set(range(size))
        self.stopped: set[int] = set()  # by a signal such as SIGSTOP
        self.is_stopping = False
        self._dumps: dict[int, str] = {}
        self._timers: list[tuple[float, Handler]] = []
        self._steps: list[Handler] = []
        self._resources = ExitStack()
        self._selector = self._resources.enter_context(selectors.DefaultSelector())

    @abstractmethod
    def send(self, message: bytes) -> None:
        """Send `message` to every rank. What does not fit at once goes during `poll`."""

    @abstractmethod
    def signal(self, sig: int, ranks: Iterable[int]) -> None:
        """Send `sig` to those of `ranks` that are running."""

    @abstractmethod
    def pause_output(self, is_paused: bool) -> None:
        """Leave what running ranks print in their pipes, where it holds them up."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    def stop(self, first: int | None = None, delay: float = 0.0) -> None:
        """Send the signal `first`, then SIGTERM and SIGKILL, a step apart."""
        self.is_stopping = True
        steps = [first, signal.SIGTERM, signal.SIGKILL]
        for step, sig in enumerate(steps[first == signal.SIGTERM :]):
            if sig is not None:
                self._steps.append(partial(self.signal, sig, self.running))
                self._later(delay + step * STEP_SECONDS, self._steps[-1])

    def interrupt(self, sig: int) -> None:
        """Send `sig` in place of what is left of a `stop`. The caller decides when to kill."""
        self.is_stopping = True
        self._timers = [timer for timer in self._timers if timer[1] not in self._steps]
        self.signal(sig, self.running)

    def ask_for_stacks(self, ranks: list[int]) -> None:
        """Have `ranks` write their Python stacks, which `dump` returns after a little `poll`."""
        self._dumps |= dict.fromkeys(self.running.intersection(ranks), "")
        self.signal(diagnostics.STACK_SIGNAL, ranks)

    def dump(self, rank: int) -> str:
        """Return the stacks that `rank` wrote when it was last asked, or as it crashed."""
        return self._dumps.get(rank, "")

    def watch(self, descriptor: int, handler: Handler, events: int = selectors.EVENT_READ) -> None:
        """Have `poll` call `handler` when `descriptor` is ready for `events`, which may be none."""
        if descriptor not in self._selector.get_map():
            if events:
                self._selector.register(descriptor, events, handler)
        elif events:
            self._selector.modify(descriptor, events, handler)
        else:
            self._selector.unregister(descriptor)

    def unwatch(self, descriptor: int) -> None:
        self.watch(descriptor, list, 0)

    def fileno(self) -> int:
        """Return a descriptor that is readable when `poll` has something to read."""
        return self._selector.fileno()

    def poll(self, seconds: float) -> list[Event]:
        """Wait at most `seconds` for something to happen, and pass output to the sink.

        A rank's messages and its `Exited` come after all that it printed before.
        """
        next_timer = min((when for when, _ in self._timers), default=math.inf)
        wait = min(seconds, next_timer - time.monotonic(), _LONGEST_WAIT_SECONDS)
        events: list[Event] = []
        for key, _ in self._selector.select(wait):
            if key.fd in self._selector.get_map():  # an earlier handler may have closed it
                events += self._record(key.data() or ())
        now = time.monotonic()
        due = sorted((timer for timer in self._timers if timer[0] <= now), key=lambda t: t[0])
        self._timers = [timer for timer in self._timers if timer[0] > now]
        for _, handler in due:
            events += self._record(handler() or ())
        return events

    def _later(self, seconds: float, handler: Handler) -> None:
        self._timers.append((time.monotonic() + seconds, handler))

    def _record(self, events: Iterable[Event]) -> list[Event]:
        recorded = []
        for event in events:
            recorded.append(event)
            match event:
                case Exited(rank):
                    self.running.discard(rank)
                case Stopped(rank, is_stopped):
                    (self.stopped.add if is_stopped else self.stopped.discard)(rank)
                case Dumped(rank, text):
                    self._dumps[rank] = (self.dump(rank) + text)[-_LONGEST_DUMP:]
        return recorded
