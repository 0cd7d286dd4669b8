"""Who belongs to a new communicator, and in which order."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from distops._core import InnerCalls
from distops.arguments import as_int, as_rank


def split(call: InnerCalls, color: Any, key: Any) -> list[int] | None:
    """Return the ranks of this one's color."""
    color = None if color is None else as_int(color, "color")
    choices = call.agree((color, as_int(key, "key")))
    call.finish()
    if color is None:
        return None
    alike = sorted((key, rank) for rank, (theirs, key) in enumerate(choices) if theirs == color)
    return [rank for _, rank in alike]


def as_members(ranks: Iterable[int], own: int, size: int) -> list[int]:
    if not np.iterable(ranks):
        raise TypeError(f"ranks is {ranks!r}. Pass a list of this communicator's ranks.")
    members = [as_rank(rank, size, f"ranks[{at}]") for at, rank in enumerate(ranks)]
    if len(set(members)) < len(members):
        raise ValueError(f"ranks {members} names a rank twice. List each member once.")
    if own not in members:
        raise ValueError(f"ranks {members} leaves this rank out. Only members call group().")
    return members
