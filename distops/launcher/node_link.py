"""How the launchers of `--nnodes` stay in touch: a communicator of theirs, in a thread.

They make rounds of one allgather, in which each passes on what it has been given since the last.
So every launcher is always waited for, and the loss of any is noticed by all.
"""

import itertools
import os
import threading
from collections import Counter, defaultdict, deque
from contextlib import suppress
from pathlib import Path
from statistics import median_low
from time import monotonic, monotonic_ns
from typing import TYPE_CHECKING, Any, NamedTuple

import distops
from distops.errors import DistopsError, PeerLostError
from distops.launcher.writer import start_helper

if TYPE_CHECKING:
    from distops.comm.communicator import Communicator

_THREAD_NAME = "distops nodes"
_ROUND_SECONDS = 0.05  # between rounds, which is how late news may be
_LEAST_TIMEOUT_SECONDS = 30.0  # a short timeout for the ranks is not meant for a busy launcher
_CLOCK_ROUNDS = 15  # whose ends compare the hosts' clocks

_Numbered = list[tuple[int, object]]


class Gone(NamedTuple):
    """The last message from a node that has died, left or been cut off."""


class _Round(NamedTuple):
    messages: _Numbered
    is_done: bool
    last_end: int  # of the round before, by the sender's monotonic clock


def is_launcher(pid: int) -> bool:
    """Tell whether a process has joined only other launchers, and so is no rank."""
    for thread in Path(f"/proc/{pid}/task").glob("*/comm"):
        with suppress(OSError):  # it has ended
            if thread.read_bytes().strip() == _THREAD_NAME.encode():
                return True
    return False


class Link:
    """Nothing here blocks but `finish` and `leave`. `descriptor` is readable if there is news."""

    def __init__(self, address: str, node: int, count: int) -> None:
        self.descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.has_met = False
        self.hint = ""  # why they have not, if that is known
        self.heard_at = monotonic()  # the end of the last round, in which all that are left spoke
        self.error: Exception | None = None  # that kept the launchers from meeting
        self._node, self._others = node, set(range(count)) - {node}
        self._inbox: deque[tuple[int, object]] = deque()
        self._outbox: deque[tuple[int, object]] = deque()
        self._numbers = itertools.count(1)
        self._heard: Counter[int] = Counter()  # the number of each node's last message
        self._leads: dict[int, deque[int]] = defaultdict(lambda: deque(maxlen=_CLOCK_ROUNDS))
        self._is_due = threading.Event()
        self._is_done = self._is_leaving = False
        self._parcel: object = None
        self._parcels: dict[int, Any] = {}
        self._thread = start_helper(lambda: self._work(address, count))

    def post(self, message: object) -> None:
        """Send `message` to all other launchers. Each gets a sender's messages once, in order."""
        self._outbox.append((next(self._numbers), message))
        self._is_due.set()

    def take(self) -> list[tuple[int, object]]:
        """Return the messages that have come, each with its node."""
        with suppress(BlockingIOError):
            os.eventfd_read(self.descriptor)
        return [self._inbox.popleft() for _ in range(len(self._inbox))]

    def finish(self, parcel: object, seconds: float) -> dict[int, Any]:
        """End together with the others. Return their parcels on the first node that is left."""
        self._parcel, self._is_done = parcel, True
        self._wait(seconds)
        return self._parcels

    def leave(self, seconds: float) -> None:
        """Deliver what has been posted, and end. The others go on."""
        self._is_leaving = True
        self._wait(seconds if self.has_met else 0)

    def lead_of(self, node: int) -> int:
        """Return the nanoseconds by which the monotonic clock of `node` is ahead of this one's."""
        return median_low(self._leads[node] or [0])

    def _wait(self, seconds: float) -> None:
        self._is_due.set()
        self._thread.join(seconds)

    def _work(self, address: str, count: int) -> None:
        try:
            comm = self._connect(address, count)
        except Exception as error:
            self.error = error
        else:
            with suppress(OSError):
                Path("/proc/thread-self/comm").write_text(_THREAD_NAME)
            self.has_met = True
            with suppress(DistopsError):  # a frozen launcher, which no shrink can leave out
                self._make_rounds(comm)
        finally:
            self._lose(self._others)

    def _connect(self, address: str, count: int) -> "Communicator":
        # These load NumPy, for which the launcher's main thread does not wait.
        from distops.comm.timeouts import default_timeout
        from distops.transport.fabric import rendezvous

        rendezvous.hint_listener.set(lambda hint: setattr(self, "hint", hint))
        timeout = max(default_timeout(), _LEAST_TIMEOUT_SECONDS)
        return distops.connect(address, self._node, count, timeout=timeout)

    def _make_rounds(self, comm: "Communicator") -> None:
        unsent: _Numbered = []
        sent: _Numbered = []
        last_end = 0
        while True:
            self._is_due.clear()
            is_leaving, is_done = self._is_leaving, self._is_done
            unsent += [self._outbox.popleft() for _ in range(len(self._outbox))]
            try:
                rounds = comm.allgather_object(_Round(unsent, is_done, last_end))
            except PeerLostError:
                if is_leaving:
                    raise
                # A round that ended well here may have failed elsewhere, but no earlier one.
                unsent, sent, last_end = sent + unsent, [], 0
                comm = comm.shrink()
                self._lose(self._others.difference(comm.world_ranks))
                continue
            self.heard_at = monotonic()
            own_end, last_end, sent, unsent = last_end, monotonic_ns(), unsent, []
            for node, theirs in zip(comm.world_ranks, rounds, strict=True):
                if node != self._node:
                    self._receive(node, theirs, own_end)
            if all(each.is_done for each in rounds):
                self._gather(comm)
            elif not is_leaving:
                self._is_due.wait(_ROUND_SECONDS)
                continue
            comm.close()
            return

    def _receive(self, node: int, theirs: _Round, own_end: int) -> None:
        if own_end and theirs.last_end:  # a round ends on all hosts at nearly the same time
            self._leads[node].append(theirs.last_end - own_end)
        for number, message in theirs.messages:
            if number > self._heard[node]:
                self._heard[node] = number
                self._inbox.append((node, message))
                os.eventfd_write(self.descriptor, 1)

    def _gather(self, comm: "Communicator") -> None:
        if comm.rank == 0:  # even if the others' never come
            self._parcels = {self._node: self._parcel}
        if parcels := comm.gather_object(self._parcel):
            self._parcels = dict(zip(comm.world_ranks, parcels, strict=True))

    def _lose(self, nodes: set[int]) -> None:
        self._inbox += ((node, Gone()) for node in sorted(nodes))
        self._others = self._others - nodes
        os.eventfd_write(self.descriptor, 1)
