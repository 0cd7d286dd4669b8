"""What the launcher hears from a job's ranks."""

import signal
from typing import NamedTuple


class Exited(NamedTuple):
    rank: int
    status: int  # the exit code, or minus the signal

    def describe(self) -> str:
        if self.status >= 0:
            return f"exited with code {self.status}"
        names = {sig.value: sig.name for sig in signal.Signals}
        return f"was killed by {names.get(-self.status, f'signal {-self.status}')}"


class Lost(NamedTuple):
    """`rank` saw `peers` go, so a failure of its own is only an echo."""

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

    @property
    def kind(self) -> str:
        """The class of the exception, without its module."""
        lines = self.traceback.rpartition("Traceback (most recent call last):\n")[2].splitlines()
        line = next((line for line in lines if not line.startswith(" ")), "")
        return line.partition(":")[0].rpartition(".")[2]

    @property
    def is_echo(self) -> bool:
        """Whether another rank may be the cause, and this one has no error of its own to show."""
        is_alone = "During handling of the above exception" not in self.traceback
        return is_alone and self.kind in ("PeerLostError", "MismatchError")


class Message(NamedTuple):
    rank: int
    body: bytearray


Event = Exited | Lost | Late | Recovered | Aborted | Raised | Message
