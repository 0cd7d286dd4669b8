"""What the communicator needs from a way of moving bytes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from distops._core import Gate
from distops.arrays import Array
from distops.enums import ReduceOperation

Counts = Sequence[int]
Ranks = Callable[
    [], list[int]
]  # asked anew each time, since a rank that has done its part may leave


class Mailbox(Protocol):
    """Carries letters to other ranks, in order for each pair and apart from the collectives.

    `send`, `open` and `receive` move what they can and never wait. One thread at a time calls them,
    and repeats a call until it succeeds before it makes the next for that peer and direction.
    """

    def send(self, dst: int, label: bytes, data: Array, /) -> bool:
        """Return whether the letter has left, so that `data` may change."""

    def open(self, src: int, /) -> bytes | None:
        """Return the label of the next letter, once it has come."""

    def receive(self, src: int, data: Array, /) -> bool:
        """Return whether `data`, which has the size of the opened letter's, is filled."""

    def express(self, label_for: Callable[..., bytes], room_for: Callable[..., Any]) -> Any:
        """Return a shortcut for whole letters of NumPy arrays, like `NoExpressLetters`.

        `label_for(tag, dtype, shape)` gives their label. `room_for(label, tag)` gives a fresh array
        for such a letter, and None for any other.
        """

    def check(self) -> None:
        """Raise PeerLostError or CollectiveTimeout if the transport is broken."""

    def check_threads(self) -> None:
        """Raise DistopsError unless several threads may use the transport at once."""

    def wait(self, done: Callable[[], bool], peers: Ranks, needed: Ranks) -> None:
        """Call `done` whenever letters may be able to move, until it is true.

        Raise as `check` does, after breaking the transport if the timeout passes, which `peers` are
        blamed for, or if a rank that is `needed` is lost. Any number of threads may wait.
        """


class Transport(Protocol):
    """Sees only checked, contiguous arrays in native order. Counts are in bytes, by rank.

    Every exchange first compares the ranks' signatures. If they differ, it returns False (or None)
    on all ranks, whatever exchange each was in, with nothing written. It raises PeerLostError or
    CollectiveTimeout once the transport is broken. `dst` is either `src` or apart from it.
    """

    name: str
    key: str  # equal on all members, and on no other transport of the job
    rank: int
    size: int
    local_rank: int  # among the members on this host
    local_size: int
    sharers: Sequence[int]  # the members that this rank reaches through shared memory, itself too
    timeout: float

    def express(self, gate: Gate) -> Any:
        """Return a shortcut for whole collectives, with the methods of `NoExpress`."""

    def mailbox(self) -> Mailbox | None:
        """Every member calls this once, straight after the transport is made.

        None is for an engine's transport, which makes only blocking collectives.
        """

    def enter(self, call: str) -> None:
        """Record that a call begins, for the report of a timeout."""

    def agree(self, signature: bytes, note: bytes) -> list[bytes] | None:
        """Return every rank's note. This is also the barrier."""

    def allreduce(self, signature: bytes, src: Array, dst: Array, op: ReduceOperation) -> bool: ...

    def scan(
        self, signature: bytes, src: Array, dst: Array, op: ReduceOperation, exclusive: bool
    ) -> bool:
        """An exclusive scan leaves rank 0's `dst` alone."""

    def reduce_scatter(
        self, signature: bytes, src: Array, dst: Array, op: ReduceOperation, counts: Counts
    ) -> bool:
        """With one count that is not 0, this is reduce."""

    def allgather(
        self, signature: bytes, src: Array, dst: Array | None, counts: Counts, root: int | None
    ) -> bool:
        """With a `root`, which alone has a `dst`, this is gather."""

    def broadcast(self, signature: bytes, src: Array | None, dst: Array, root: int) -> bool: ...

    def alltoall(
        self, signature: bytes, src: Array | None, sent: Counts, dst: Array, received: Counts
    ) -> bool:
        """With `src` on one rank only, this is scatter."""

    def subgroup(self, members: Sequence[int]) -> "Transport":
        """Join the given ranks, in that order. Only they call it."""

    def shrink(self, is_busy: Callable[[], bool]) -> tuple["Transport", list[int]]:
        """Join the ranks that are left after a loss. Return their transport and their old ranks.

        This rank joins once it is not busy. Until all have come, it breaks any group that was made
        from this transport in which one of them waits for it.
        """

    def abandon(self, *, aborting: bool = False) -> None:
        """Break the transport for all: this rank left an exchange half-way, or ends the job."""

    def look_out(self, peers: Iterable[int]) -> None:
        """Raise if the transport is broken or one of `peers` is known to have died. Never wait.

        A rank that has closed is not missed: it finished its part first. Any thread may ask.
        """

    def give_up(self) -> None:
        """Break the transport for all, because work that the ranks agreed on has timed out."""

    def close(self) -> None:
        """Leave without waiting for any peer."""


class NoExpress:
    """Declines every collective, which sends it by the general route."""

    def _decline(self, *arguments: object) -> Any:
        return NotImplemented

    allreduce = reduce = reduce_scatter = scan = barrier = _decline
    allgather = gather = broadcast = scatter = alltoall = _decline


class NoExpressLetters:
    """Declines every letter. The arguments are the user's, unchecked."""

    allowed = True  # False while earlier transfers are unfinished, which must not be overtaken

    def send(self, x: Any, dst: Any, src: Any, tag: Any) -> bool:
        return False

    def recv(self, src: Any, tag: Any, out: Any) -> Any:
        return NotImplemented
