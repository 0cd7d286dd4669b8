"""Killing, freezing or delaying a rank at a chosen call."""

import math
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from distops import job
from distops.arguments import as_float, as_int, as_rank
from distops.comm import extension
from distops.comm.communicator import Communicator
from distops.comm.observers import COLLECTIVES, TRANSFERS
from distops.errors import in_call

_THAW_CHECK_SECONDS = 0.02

# For the pytest plugin, which must tell a planned loss from a crash, and a recovery from a test in
# which nothing went wrong.
pending: "list[Fault]" = []
before_loss: list[Callable[[], None]] = []


def kill(comm: Communicator, rank: int, *, call: str | None = None, after: int = 0) -> None:
    """Let `rank` make `after` more calls on `comm`, and kill it with SIGKILL as it begins the next.

    `call` names the one call that counts, such as "allreduce" or "send". By default every
    collective counts, and no transfer.
    """
    _plan("kill", _die, comm, rank, call, after)


def freeze(comm: Communicator, rank: int, *, call: str | None = None, after: int = 0) -> None:
    """As `kill`, but the rank stays alive and never makes the call, so that its peers time out.

    It dies once the rest of the job has ended.
    """
    _plan("freeze", _freeze, comm, rank, call, after)


def delay(
    comm: Communicator, rank: int, seconds: float, *, call: str | None = None, after: int = 0
) -> None:
    """As `kill`, but the rank sleeps for `seconds` and then makes the call."""
    try:
        if not 0 <= (seconds := as_float(seconds, "seconds")) < math.inf:
            raise ValueError(
                f"seconds is {seconds}. Pass a finite number, 0 or more, or use freeze."
            )
    except (TypeError, ValueError) as error:
        raise in_call(error, "delay", getattr(comm, "rank", None)) from None
    _plan("delay", lambda: time.sleep(seconds), comm, rank, call, after)


class Fault:
    def __init__(
        self, kind: str, strike: Callable[[], None], rank: int, call: str | None, after: int
    ) -> None:
        self._title = f"{kind} of rank {rank}"
        self._strike, self._call, self._after = strike, call, after
        self._made = 0

    def __call__(self, name: str, first: Any) -> None:
        __tracebackhide__ = True
        if self in pending and (name == self._call if self._call else name in COLLECTIVES):
            self._made += 1
            if self._made > self._after:
                pending.remove(self)
                print(f"distops.testing: {self._title} at {name}", file=sys.stderr, flush=True)
                self._strike()

    def explain_absence(self) -> str:
        return (
            f"the {self._title} never happened: it was due at {self._call or 'collective'} call "
            f"{self._after + 1} on its communicator, and the rank made {self._made}."
        )


def check_communicator(comm: object) -> None:
    if not isinstance(comm, Communicator):
        raise TypeError(f"comm is of type {type(comm).__name__}. Pass the communicator first.")


def _plan(
    kind: str, strike: Callable[[], None], comm: Communicator, rank: int, call: Any, after: int
) -> None:
    try:
        check_communicator(comm)
        rank = as_rank(rank, comm.size, "rank")
        if call is not None and call not in (names := COLLECTIVES + TRANSFERS):
            raise ValueError(f"call is {call!r}. Use one of the names: {', '.join(names)}.")
        if as_int(after, "after") < 0:
            raise ValueError(f"after is {after}. Pass the number of calls to let by, 0 or more.")
    except (TypeError, ValueError) as error:
        raise in_call(error, kind, getattr(comm, "rank", None)) from None
    if rank == comm.rank:
        pending.append(Fault(kind, strike, rank, call, after))
        extension.observe(comm, pending[-1])


def _announce_loss() -> None:
    sys.stdout.flush()
    for listener in before_loss:
        listener()


def _die() -> None:
    _announce_loss()
    signal.raise_signal(signal.SIGKILL)


def _freeze() -> None:
    """Sleep until the others have gone. After a SIGSTOP, a job that recovers would never end."""
    _announce_loss()
    place = job.current()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sign:
        sign.bind(_frozen_sign(place, place.rank))  # or frozen ranks would wait for each other
        for peer in range(place.size):
            while not (_is_frozen(place, peer) or place.has_exited(peer)):
                time.sleep(_THAW_CHECK_SECONDS)
        signal.raise_signal(signal.SIGKILL)


def _frozen_sign(place: job.Job, rank: int) -> str:
    return f"{place.liveness_socket(rank)}-frozen"


def _is_frozen(place: job.Job, rank: int) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(_frozen_sign(place, rank)) == 0
