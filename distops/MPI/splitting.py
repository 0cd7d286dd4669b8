"""The exchange in which the ranks of new communicators find each other.

Libraries make and free thousands, and a new one costs more than all else in a `Split`. So a rank
keeps the last few that were freed, and one serves again if all its members still have it.
"""

from collections.abc import Callable, Sequence

from distops._core import InnerCalls
from distops.comm import extension
from distops.comm.communicator import Communicator
from distops.comm.groups import members_of
from distops.MPI.constants import UNDEFINED
from distops.MPI.errors import ERR_ARG, Exception
from distops.MPI.handles import as_int

Choose = Callable[[InnerCalls], tuple[int, int]]  # gives this rank's color and key

_MOST_SPARES = 3

_spares: dict[int, Communicator] = {}  # by their marks, the oldest first


def retire(native: Communicator) -> None:
    if native.size == 1 or (mark := extension.mark_if_blank(native)) is None:
        extension.let_go(native)
    else:
        _spares[mark] = native
    for mark in list(_spares)[:-_MOST_SPARES]:
        if oldest := _spares.pop(mark, None):
            extension.let_go(oldest)


def split(
    call: InnerCalls, choose: Choose, world_ranks: Sequence[int]
) -> Communicator | list[int] | None:
    """Return the communicator, or else its members if it has yet to be made."""
    global _spares
    color, key = choose(call)
    if (color := as_int(color)) < 0 and color != UNDEFINED:
        raise Exception(ERR_ARG, f"color is {color}. Pass 0 or more, or MPI.UNDEFINED.")
    spares, _spares = _spares, {}  # or another thread could offer the same
    try:
        choices = call.agree((color, as_int(key), *spares))
        call.finish()
        if color == UNDEFINED:
            return None
        members = members_of(color, choices)
        for mark in sorted(spares):
            theirs = [world_ranks[rank] for rank in members if mark in choices[rank][2:]]
            if len(theirs) == len(members) and theirs == spares[mark].world_ranks:
                return spares.pop(mark)
        return members
    finally:
        _spares.update(spares)
