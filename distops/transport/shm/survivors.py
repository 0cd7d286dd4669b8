"""How the ranks that are left after a loss agree on who they are.

They hold rounds in the broken segment. A round ends when each rank has answered it or is
gone without having answered. Neither fact can change later, so all ranks read the same list.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from distops._core import Channel, Fault, Presence
from distops.errors import PeerLostError
from distops.transport import failures
from distops.transport.family import Family
from distops.waits import watch

T = TypeVar("T")

_LONGEST_PAUSE = 0.02
# What a rank's groups show as its call during the first round, and after it.
_SHRINKING, _SHRINK = "shrinking", "shrink"


def is_gone(channel: Channel, rank: int) -> bool:
    return channel.presence(rank) in (Presence.CLOSED, Presence.DEAD)


def is_shrinking(group: Channel, rank: int) -> bool:
    """Whether a member of `group` waits for this rank in a forebear's first round."""
    return group.activity(rank).call == _SHRINKING


def went_to_shrink(group: Channel, rank: int) -> bool:
    return group.activity(rank).call in (_SHRINKING, _SHRINK)


def hold_back(group: Channel) -> None:
    if not is_gone(group, group.rank):
        group.enter(_SHRINKING)  # for those who wait for a transfer, or to form a group
        if max(map(group.steps, range(group.size))) > group.steps(group.rank):
            group.fail(Fault.ABANDONED, [group.rank])


def resume(group: Channel) -> None:
    if not is_gone(group, group.rank):
        group.enter(_SHRINK)


def regroup(
    channel: Channel,
    size: int,
    join: Callable[[list[int], int], T],
    family: Family,
    is_busy: Callable[[], bool],
) -> tuple[T, list[int]]:
    """Return what `join(members, attempt)` made, and the members.

    An attempt fails only if a member goes before it has joined, and that member misses the next
    round. So that round tells every rank alike whether the attempt stands.
    """
    try:
        attempt = 1
        members = family.gather(is_busy, partial(_round, channel, list(range(size)), 1))
        while True:
            joined = None
            with suppress(PeerLostError):
                joined = join(members, attempt)
            attempt += 1
            present = _round(channel, members, attempt)
            if joined is not None and present == members:
                return joined, members
            members = present
    except BaseException:
        channel.close()  # or the others would wait for this rank's next answer
        raise


def _round(
    channel: Channel, ranks: list[int], number: int, meanwhile: Callable[[], None] = lambda: None
) -> list[int]:
    channel.answer_round(number)
    start = time.monotonic()
    pause = _LONGEST_PAUSE / 128
    while silent := [
        rank for rank in ranks if not is_gone(channel, rank) and channel.round(rank) < number
    ]:
        if time.monotonic() > start + channel.timeout:
            raise failures.timed_out(silent, channel.timeout)
        meanwhile()
        watch.tick_since(start, channel.timeout)
        time.sleep(pause)
        pause = min(pause * 1.2, _LONGEST_PAUSE)
    return [rank for rank in ranks if channel.round(rank) >= number]
