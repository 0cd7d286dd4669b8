"""The words for a broken transport."""

from collections.abc import Mapping, Sequence

from distops._core import Presence
from distops.errors import CollectiveTimeout, PeerLostError, name_ranks

_BROKEN = "The communicator is broken"

_FATES = {
    Presence.EXPECTED: "left before joining",
    Presence.ATTACHED: "is exiting",
    Presence.CLOSED: "closed the communicator or exited",
    Presence.DEAD: "died or exited",
}


def lost(presences: Mapping[int, Presence]) -> PeerLostError:
    fates = "; ".join(f"rank {rank} {_FATES[presence]}" for rank, presence in presences.items())
    return PeerLostError(f"{fates}. {_BROKEN}: look there for the cause.", presences)


def abandoned(ranks: Sequence[int]) -> PeerLostError:
    return PeerLostError(f"{name_ranks(ranks)} was interrupted in a call. {_BROKEN}.", ranks)


def timed_out(ranks: Sequence[int], seconds: float) -> CollectiveTimeout:
    return CollectiveTimeout(
        f"{name_ranks(ranks)} did not arrive within {seconds:g} s. {_BROKEN}. Check that every "
        "rank makes the call, or raise the timeout.",
        ranks,
    )


def no_group(
    error: PeerLostError | CollectiveTimeout, members: Sequence[int], seconds: float
) -> PeerLostError | CollectiveTimeout:
    """Restate a failure to form a group in its parent's ranks."""
    ranks = [members[rank] for rank in error.ranks]
    if isinstance(error, PeerLostError):
        return PeerLostError(f"{name_ranks(ranks)} left before joining {list(members)}.", ranks)
    return CollectiveTimeout(
        f"{name_ranks(ranks)} did not join {list(members)} within {seconds:g} s. Every member must "
        "pass the same ranks in the same order.",
        ranks,
    )
