"""Saying where an error arose, to the user and to the launcher."""

from collections.abc import Callable, Sequence

from distops import job
from distops.comm import respawn
from distops.errors import CollectiveTimeout, DistopsError, PeerLostError, in_call, name_ranks


def attribute(
    error: Exception,
    call: str,
    rank: int,
    world_ranks: Sequence[int],
    explain: Callable[[Exception], None] = lambda error: None,
) -> None:
    """Name the call and the rank in `error`, and tell the launcher if a peer is its cause."""
    explain(error)
    in_call(error, call, rank)
    if type(error) is DistopsError:  # as are all that a rank's child gets
        respawn.watch(error)
    elif isinstance(error, PeerLostError | CollectiveTimeout):
        culprits = [world_ranks[peer] for peer in error.ranks]
        if culprits != error.ranks:
            error.add_note(f"In the whole job, that is {name_ranks(culprits)}.")
        if place := job.launched():
            (place.report_lost if isinstance(error, PeerLostError) else place.report_late)(culprits)
