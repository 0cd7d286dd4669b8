"""The words for a broken transport."""

import marshal
from collections.abc import Mapping, Sequence

from distops._core import Channel, Fault, Presence
from distops.errors import CollectiveTimeout, DeadlockError, DistopsError, PeerLostError, name_ranks
from distops.transport.mpi import library

_BROKEN = "The communicator is broken"
_LONGEST_REPORT = 24_000  # characters, which fit kReportBytes in csrc/shm/segment.h

_FATES = {
    Presence.EXPECTED: "left before joining",
    Presence.ATTACHED: "is exiting",
    Presence.CLOSED: "closed the communicator or exited",
    Presence.DEAD: "died or exited",
}


def of(fault: Fault, ranks: Sequence[int], seconds: float) -> PeerLostError | CollectiveTimeout:
    if fault is Fault.TIMEOUT:
        return timed_out(ranks, seconds)
    if fault is Fault.LOST:
        return lost(dict.fromkeys(ranks, Presence.CLOSED))
    return aborted(ranks) if fault is Fault.ABORTED else abandoned(ranks)


def lost(presences: Mapping[int, Presence]) -> PeerLostError:
    fates = "; ".join(f"rank {rank} {_FATES[presence]}" for rank, presence in presences.items())
    return PeerLostError(f"{fates}. {_BROKEN}: look there for the cause.", presences)


def cut_off(ranks: Sequence[int]) -> PeerLostError:
    fates = "; ".join(f"rank {rank} {_FATES[Presence.DEAD]}" for rank in ranks)
    return PeerLostError(
        f"{fates}, or the link to that host is down. {_BROKEN}: look there for the cause.", ranks
    )


def unreachable(rank: int, peer: int, cause: str) -> PeerLostError:
    return PeerLostError(
        f"rank {rank} cannot reach rank {peer}: {cause}. {_BROKEN}. Check the network between "
        "their hosts.",
        [peer],
    )


def forked() -> DistopsError:
    return DistopsError(
        "this process is a forked child of the rank, and cannot use its communicator. Make the "
        "call in the parent."
    )


def abandoned(ranks: Sequence[int]) -> PeerLostError:
    return PeerLostError(f"{name_ranks(ranks)} was interrupted in a call. {_BROKEN}.", ranks)


def shrinking(ranks: Sequence[int]) -> PeerLostError:
    return PeerLostError(
        f"{name_ranks(ranks)} has lost a peer, and is shrinking a communicator that this group was "
        "made from. The group is broken: call shrink() on that communicator too.",
        ranks,
    )


def none_lost() -> DistopsError:
    return DistopsError("no rank has been lost. Call shrink() after a PeerLostError.")


def aborted(ranks: Sequence[int]) -> PeerLostError:
    return PeerLostError(f"{name_ranks(ranks)} aborted the job.", ranks)


def timed_out(ranks: Sequence[int], seconds: float) -> CollectiveTimeout:
    """For a wait that the ranks cannot be asked about. A join then words it again."""
    library.note_failure()  # on any transport: a frozen rank would never reach MPI_Finalize
    return CollectiveTimeout(
        f"{_somebody(ranks)} did not arrive within {seconds:g} s. "
        f"{_BROKEN}. Check that every rank makes the call, or raise the timeout.",
        ranks,
    )


def encode(error: PeerLostError | CollectiveTimeout) -> bytes:
    """Return it for the other members, within the room that shared memory has."""
    facts = type(error).__name__, str(error)[:_LONGEST_REPORT], error.ranks
    return marshal.dumps((*facts, getattr(error, "held_up_by", None)), 2)


def decode(report: bytes) -> PeerLostError | CollectiveTimeout:
    name, message, ranks, held_up_by = marshal.loads(report)
    if name == PeerLostError.__name__:
        return PeerLostError(message, ranks)
    error = (DeadlockError if name == DeadlockError.__name__ else CollectiveTimeout)(message, ranks)
    error.held_up_by = held_up_by
    if not isinstance(error, DeadlockError):
        library.note_failure()
    return error


def last_call(channel: Channel | None, rank: int) -> str:
    """Say what a member last did. Shared memory tells even of one that is frozen."""
    if channel is None:
        return ""
    activity = channel.activity(rank)
    if not activity.call:
        return "joined, and has made no call"
    return f"last entered {activity.call}, {activity.seconds_ago:.1f} s ago"


def _somebody(ranks: Sequence[int]) -> str:
    """Over MPI and NCCL it may not be known who."""
    return name_ranks(ranks) if ranks else "a rank or its data"


def no_group(
    error: PeerLostError | CollectiveTimeout, members: Sequence[int], seconds: float
) -> PeerLostError | CollectiveTimeout:
    """Restate a failure to form a group in its parent's ranks."""
    if isinstance(error, CollectiveTimeout) and error.held_up_by is not None:
        return error  # the join has worded it
    ranks = [members[rank] for rank in error.ranks]
    if isinstance(error, PeerLostError):
        return PeerLostError(f"{name_ranks(ranks)} left before joining {list(members)}.", ranks)
    return CollectiveTimeout(
        f"{_somebody(ranks)} did not join {list(members)} within {seconds:g} s. Every member must "
        "pass the same ranks in the same order.",
        ranks,
    )
