"""The words for a broken transport."""

from collections.abc import Mapping, Sequence

from distops._core import Activity, Fault, Presence
from distops.errors import CollectiveTimeout, DistopsError, PeerLostError, name_ranks
from distops.transport.mpi import library

_BROKEN = "The communicator is broken"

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


def timed_out(
    ranks: Sequence[int], seconds: float, doings: Sequence[str] = ()
) -> CollectiveTimeout:
    """`doings` says what each rank last did, where that is known."""
    library.note_failure()  # on any transport: a frozen rank would never reach MPI_Finalize
    ranks_by_doing: dict[str, list[int]] = {}
    for rank, doing in enumerate(doings):
        ranks_by_doing.setdefault(doing, []).append(rank)
    lines = "".join(f"\n  {name_ranks(each)}: {doing}" for doing, each in ranks_by_doing.items())
    return CollectiveTimeout(
        f"{_somebody(ranks)} did not arrive within {seconds:g} s.{lines}\n"
        f"{_BROKEN}. Check that every rank makes the call, or raise the timeout.",
        ranks,
    )


def describe_doing(presence: Presence, activity: Activity, *, late: bool) -> str:
    if presence is Presence.EXPECTED:
        return "has not joined"
    return describe_call(activity.call, activity.seconds_ago, late=late)


def describe_call(call: str, seconds_ago: float, *, late: bool) -> str:
    if not call:
        return "joined, and has made no call"
    return f"last entered {call}, {seconds_ago:.1f} s ago" if late else f"waiting in {call}"


def _somebody(ranks: Sequence[int]) -> str:
    """Over MPI and NCCL it may not be known who."""
    return name_ranks(ranks) if ranks else "a rank or its data"


def no_group(
    error: PeerLostError | CollectiveTimeout, members: Sequence[int], seconds: float
) -> PeerLostError | CollectiveTimeout:
    """Restate a failure to form a group in its parent's ranks."""
    ranks = [members[rank] for rank in error.ranks]
    if isinstance(error, PeerLostError):
        return PeerLostError(f"{name_ranks(ranks)} left before joining {list(members)}.", ranks)
    return CollectiveTimeout(
        f"{_somebody(ranks)} did not join {list(members)} within {seconds:g} s. Every member must "
        "pass the same ranks in the same order.",
        ranks,
    )
