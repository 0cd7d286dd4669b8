"""How the ranks that are left after a loss agree on who they are.

They hold roll calls in the broken segment. A roll call ends when each rank has answered it or is
gone without having answered. Neither fact can change later, so all ranks read the same list.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from distops._core import Channel, Presence
from distops.errors import PeerLostError
from distops.transport import failures

T = TypeVar("T")

_LONGEST_PAUSE = 0.02


def is_gone(channel: Channel, rank: int) -> bool:
    return channel.presence(rank) in (Presence.CLOSED, Presence.DEAD)


def regroup(
    channel: Channel, size: int, join: Callable[[list[int], int], T]
) -> tuple[T, list[int]]:
    """Return what `join(members, attempt)` made, and the members.

    An attempt fails only if a member goes before it has joined, and that member misses the next
    roll call. So that roll call tells every rank alike whether the attempt stands.
    """
    try:
        attempt = 1
        members = _roll_call(channel, list(range(size)), attempt)
        while True:
            joined = None
            with suppress(PeerLostError):
                joined = join(members, attempt)
            attempt += 1
            present = _roll_call(channel, members, attempt)
            if joined is not None and present == members:
                return joined, members
            members = present
    except BaseException:
        channel.close()  # or the others would wait for this rank's next answer
        raise


def _roll_call(channel: Channel, ranks: list[int], number: int) -> list[int]:
    channel.answer_roll_call(number)
    deadline = time.monotonic() + channel.timeout
    pause = _LONGEST_PAUSE / 128
    while silent := [
        rank for rank in ranks if not is_gone(channel, rank) and channel.roll_call(rank) < number
    ]:
        if time.monotonic() > deadline:
            raise failures.timed_out(silent, channel.timeout)
        time.sleep(pause)
        pause = min(pause * 1.2, _LONGEST_PAUSE)
    return [rank for rank in ranks if channel.roll_call(rank) >= number]
