"""Saying where an error arose, to the user and to the launcher."""

from collections.abc import Callable, Sequence

from distops import job
from distops.comm import respawn
from distops.errors import CollectiveTimeout, DistopsError, PeerLostError, in_call, name_ranks
from distops.waits import watch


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
        holding_up = None
        if isinstance(error, CollectiveTimeout):
            holding_up = error.held_up_by
            watch.note_timeout()
        if holding_up is None and culprits != error.ranks:
            error.add_note(f"In the whole job, that is {name_ranks(culprits)}.")
        elif holding_up is not None and (culprits != error.ranks or world_ranks[rank] != rank):
            own = world_ranks[rank]
            error.add_note(
                f"The report numbers ranks as the whole job does. There this is rank {own}."
            )
        if (place := job.launched()) and isinstance(error, PeerLostError):
            place.report_lost(culprits)
        elif place:
            place.report_late(culprits if holding_up is None else holding_up)
