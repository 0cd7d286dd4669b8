"""Who belongs to a new communicator, and in which order."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from distops.arguments import as_int
from distops.comm.call import Call, Deliver, as_rank


def split(call: Call, color: Any, key: Any) -> Deliver:
    """Deliver the ranks of this one's color, or None."""
    color = None if color is None else as_int(color, "color")
    key = as_int(key, "key")
    call.sign({})
    choices = call.agree((color, key))
    alike = [rank for rank, (theirs, _) in enumerate(choices) if theirs == color]
    return lambda: None if color is None else sorted(alike, key=lambda rank: choices[rank][1])


def as_members(ranks: Iterable[int], own: int, size: int) -> list[int]:
    if not np.iterable(ranks):
        raise TypeError(f"ranks is {ranks!r}. Pass a list of this communicator's ranks.")
    members = [as_rank(rank, size, f"ranks[{at}]") for at, rank in enumerate(ranks)]
    if len(set(members)) < len(members):
        raise ValueError(f"ranks {members} names a rank twice. List each member once.")
    if own not in members:
        raise ValueError(f"ranks {members} leaves this rank out. Only members call group().")
    return members
