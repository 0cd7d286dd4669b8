"""What the launcher hears from a job's ranks."""

import signal
from typing import NamedTuple


def exit_code(status: int) -> int:
    """Return the code that a shell gives for `status`: an exit code, or minus a signal."""
    return status if status >= 0 else 128 - status


class Exited(NamedTuple):
    rank: int
    status: int  # the exit code, or minus the signal

    def describe(self) -> str:
        if self.status >= 0:
            return f"exited with code {self.status}"
        names = {sig.value: sig.name for sig in signal.Signals}
        return f"was killed by {names.get(-self.status, f'signal {-self.status}')}"


class Lost(NamedTuple):
    """`rank` saw `peers` go, so a failure of its own is secondary."""

    rank: int
    peers: list[int]


class Late(NamedTuple):
    """`rank` gave up waiting for `peers`."""

    rank: int
    peers: list[int]


class Recovered(NamedTuple):
    """`rank` has shrunk a communicator."""

    rank: int


class Aborted(NamedTuple):
    rank: int
    code: int

    def describe(self) -> str:
        return f"called abort({self.code})"


class Raised(NamedTuple):
    """An uncaught exception is ending `rank`, which has not printed it."""

    rank: int
    traceback: str
    kind: str  # the name of its class
    is_secondary: bool  # as `errors.is_secondary` says


class Message(NamedTuple):
    rank: int
    body: bytearray


class Stopped(NamedTuple):
    """A signal such as SIGSTOP has stopped `rank`, or it goes on again."""

    rank: int
    is_stopped: bool


class Dumped(NamedTuple):
    """`rank` has written more of its stacks."""

    rank: int
    text: str


class StartedMpi(NamedTuple):
    """`rank` has entered MPI_Init, which waits for all ranks."""

    rank: int


class Finishing(NamedTuple):
    """The program of `rank` has ended with `status`, and MPI_Finalize waits for all ranks."""

    rank: int
    status: int


class Deserted(NamedTuple):
    """`rank` exited with 0, but without the call of MPI that the others wait for."""

    rank: int
    call: str


class Vanished(NamedTuple):
    """Nothing more will be heard of `rank`, which is on another host."""

    rank: int
    fate: str


class Signalled(NamedTuple):
    """The launcher of another node has got a signal that is meant for the whole job."""

    node: int
    sig: int


class Collapsed(NamedTuple):
    """mpiexec has ended before the ranks."""

    reason: str
    status: int


RankEvent = (
    Exited
    | Lost
    | Late
    | Recovered
    | Aborted
    | Raised
    | Message
    | Stopped
    | Dumped
    | StartedMpi
    | Finishing
    | Deserted
    | Vanished
)
Event = RankEvent | Collapsed | Signalled


def from_report(rank: int, report: bytes) -> RankEvent:
    """Return what `rank` said through one of `Job.report_*`."""
    word, *words = report.split()
    numbers = list(map(int, words))
    match word:
        case b"lost":
            return Lost(rank, numbers)
        case b"late":
            return Late(rank, numbers)
        case b"abort":
            return Aborted(rank, *numbers)
        case b"starting":
            return StartedMpi(rank)
        case b"finishing":
            return Finishing(rank, *numbers)
    return Recovered(rank)
