"""The groups that were made from a transport, at any remove, while its survivors gather.

A survivor may not know of the loss, because it waits in a group for a rank that is gathering. That
group is then broken, which brings it too. Groups in which nobody waits are kept.
"""

import threading
import time
from collections.abc import Callable
from typing import Protocol, TypeVar
from weakref import WeakSet

T = TypeVar("T")

_PAUSE_SECONDS = 0.005
_lock = threading.Lock()  # one thread may make a group while another shrinks


class Member(Protocol):
    family: "Family"

    def hold_back(self) -> None:
        """This rank is gathering. See to it that any peer that waits for it here finds out."""

    def resume(self) -> None: ...


class Family:
    def __init__(self) -> None:
        self._groups: WeakSet[Member] | None = None
        self._forebears: tuple[WeakSet[Member], ...] = ()

    def adopt(self, group: Member) -> None:
        with _lock:
            if self._groups is None:
                self._groups = WeakSet()
        _enter(group, (*self._forebears, self._groups))

    def hand_over(self, successor: Member) -> None:
        successor.family._groups = self._groups  # the program may go on using them
        _enter(successor, self._forebears)

    def gather(
        self, is_busy: Callable[[], bool], hold_round: Callable[[Callable[[], None]], T]
    ) -> T:
        """Once this rank is not busy, hold a round. That calls its argument while it waits."""
        try:
            while is_busy():
                self._hold_back()
                time.sleep(_PAUSE_SECONDS)
            outcome = hold_round(self._hold_back)
            self._hold_back()  # or a call that a peer has submitted would meet some later one
            return outcome
        finally:
            # No rank can return and use a group again before this one answers the next round.
            for group in self._members():
                group.resume()

    def _hold_back(self) -> None:
        for group in self._members():
            group.hold_back()

    def _members(self) -> list[Member]:
        with _lock:
            return list(self._groups or ())


def _enter(member: Member, forebears: tuple[WeakSet[Member], ...]) -> None:
    member.family._forebears = forebears
    with _lock:
        for groups in forebears:
            groups.add(member)
