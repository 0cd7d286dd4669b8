"""What the communicator needs of a way of moving bytes: fourteen methods.

Every transport is a `Transport`, with five. The other nine move the data, and the core has them
(csrc/transport/transport.h): for shared memory, for several hosts and for a lone rank.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from distops._core import Channel, Fault, HostNetwork, Presence
from distops.arrays import Array
from distops.enums import Reduction
from distops.errors import CollectiveTimeout
from distops.transport import failures
from distops.transport.pieces import cut
from distops.waits import watch

Counts = Sequence[int]
# Gives those of some ranks that will never come to a join. Between hosts each asking has a cost.
LeftAmong = Callable[[Collection[int]], Iterable[int]]


class Transport(Protocol):
    """A set of ranks. Once it is broken, for all of them, `poll` and every exchange say why."""

    name: str
    key: str  # equal on all members, and on no other transport of the job
    rank: int
    size: int
    local_rank: int  # among the members on this host
    local_size: int
    neighbours: Sequence[int]  # the members on this rank's host, itself too
    local_peers: Sequence[int]  # those of them with which the transport shares memory
    timeout: float
    only_thread: int  # the one that may make transfers, or 0 for any

    @property
    def channel(self) -> Channel | None:
        """The core's own, if it is wholly on shared memory."""

    @property
    def network(self) -> HostNetwork | None:
        """The core's own, if it is between hosts. With neither it is alone, or refuses all."""

    def poll(self, peers: Iterable[int]) -> Mapping[int, Presence]:
        """Raise if it is broken. Return those of `peers` that will send nothing more.

        It never waits, and any thread may ask.
        """

    def subgroup(self, members: Sequence[int], label: str = "") -> "Transport":
        """Join the given ranks, in that order. Only they call it. A `label` tells two apart."""

    def shrink(self, is_busy: Callable[[], bool]) -> tuple["Transport", list[int]]:
        """Join the ranks that are left after a loss. Return their transport and their old ranks.

        This rank joins once it is not busy. Until all have come, it breaks any group that was made
        from this transport in which one of them waits for it.
        """

    def fail(
        self, fault: Fault, ranks: Sequence[int], error: CollectiveTimeout | None = None
    ) -> None:
        """Break it for all, unless it is broken already. `error` is what they then raise."""

    def close(self) -> None:
        """Leave without waiting for any peer."""


class Engine(Protocol):
    """Moves the data of calls that the ranks have agreed on.

    Arrays are contiguous, and may be empty. Counts are in bytes, by rank. A rank's own piece of
    `dst` is either its own piece of `src` or apart from `src`.
    """

    def allreduce(self, src: Array, dst: Array, op: Reduction) -> None: ...

    def scan(self, src: Array, dst: Array, op: Reduction, exclusive: bool) -> None:
        """An exclusive scan leaves rank 0's `dst` alone."""

    def reduce_scatter(self, src: Array, dst: Array, op: Reduction, counts: Counts) -> None:
        """With one count that is not 0, this is reduce."""

    def allgather(
        self, src: Array, dst: Array, counts: Counts, sender: int | None, receiver: int | None
    ) -> None:
        """With a `sender` this is broadcast. With a `receiver`, which alone has counts, gather."""

    def alltoall(self, src: Array, sent: Counts, dst: Array, received: Counts) -> None:
        """With `src` on one rank only, this is scatter."""


class Agreeing(Engine, Protocol):
    size: int


def share(among: Agreeing, data: bytes) -> list[bytes]:
    """Return every rank's `data`, while they join or start something together."""
    length, lengths = np.array([len(data)], np.int64), np.empty(among.size, np.int64)
    among.allgather(length, lengths, [length.nbytes] * among.size, None, None)
    joined = np.empty(lengths.sum(), np.uint8)
    among.allgather(np.frombuffer(data, np.uint8), joined, counts := lengths.tolist(), None, None)
    return [piece.tobytes() for piece in cut(joined, counts)]


def none_left(ranks: Collection[int]) -> Iterable[int]:
    """The `LeftAmong` of ranks that nobody watches."""
    return ()


def within(members: Sequence[int], left_among: LeftAmong) -> LeftAmong:
    """Return it for a group, whose ranks are places in `members`."""
    return lambda ranks: map(members.index, left_among([members[rank] for rank in ranks]))


def abort(transport: Transport) -> None:
    """Break it for all, since this rank leaves a call half-way."""
    transport.fail(Fault.ABANDONED, [transport.rank])


def check(transport: Transport, peers: Iterable[int] = ()) -> None:
    """Raise if it is broken, or one of `peers` has died. One that has closed did its part first."""
    gone = transport.poll(peers)
    blame(transport, gone, [rank for rank in gone if gone[rank] is Presence.DEAD])


def blame(transport: Transport, gone: Mapping[int, Presence], needed: Iterable[int]) -> None:
    """Break it and raise, if a rank that is `needed` is among those that `poll` gave."""
    if missing := sorted(gone.keys() & needed):
        lost = [rank for rank in missing if gone[rank] is not Presence.SHRINKING]
        transport.fail(Fault.LOST if lost else Fault.ABANDONED, lost or missing)
        transport.poll(())


def time_out_call(transport: Transport, late: Sequence[int]) -> None:
    """Break it, since the `late` ranks have not come to this thread's collective."""
    error = watch.time_out(transport.timeout, late, partial(failures.last_call, transport.channel))
    transport.fail(Fault.TIMEOUT, error.ranks if error else late, error)


def time_out_transfer(transport: Transport) -> None:
    """Break it and raise, unless the overdue transfers finish while the ranks are asked."""
    last_call = partial(failures.last_call, transport.channel)
    if error := watch.time_out(transport.timeout, None, last_call, transfers_of=transport):
        transport.fail(Fault.TIMEOUT, error.ranks, error)
    transport.poll(())
