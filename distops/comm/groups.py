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
    return None if color is None else members_of(color, choices)


def members_of(color: int, choices: list[Any]) -> list[int]:
    """Each rank's choice begins with its color and its key."""
    alike = sorted([(its[1], rank) for rank, its in enumerate(choices) if its[0] == color])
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
