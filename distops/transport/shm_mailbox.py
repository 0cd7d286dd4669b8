"""Letters between the ranks of one host. The rings are in csrc/shm/mailbox.h."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from distops._core import Channel, ExpressLetters, Fault, Rings
from distops.errors import DistopsError
from distops.transport import survivors
from distops.transport.contract import Ranks

_LOOK_SECONDS = 0.01  # between looks for lost peers


class ShmMailbox:
    def __init__(self, channel: Channel, failure: Callable[[], DistopsError | None]) -> None:
        self._channel, self._failure = channel, failure
        self._rings = rings = Rings(channel)
        self.send, self.open, self.receive = rings.send, rings.open, rings.receive

    def express(self, label_for: Any, room_for: Any) -> ExpressLetters:
        return ExpressLetters(self._channel, self._rings, label_for, room_for)

    def check(self) -> None:
        if not self._channel.usable() and (error := self._failure()):
            raise error

    def check_threads(self) -> None:
        """The rings take any threads."""

    def wait(self, done: Callable[[], bool], peers: Ranks, needed: Ranks) -> None:
        channel, rings = self._channel, self._rings
        start = looked = monotonic()
        chimed = True
        while True:
            self.check()
            heard = rings.chimes()
            if done():
                return
            now = monotonic()
            if now - looked >= _LOOK_SECONDS:
                looked, gone = now, self._gone(needed())
                away = [peer for peer in peers() if survivors.is_shrinking(channel, peer)]
                # A peer may have finished its part and then left.
                if (gone or away) and done():
                    return
                if gone := [peer for peer in needed() if peer in gone]:
                    channel.fail(Fault.LOST, gone)
                if away := [peer for peer in peers() if peer in away]:
                    channel.fail(Fault.ABANDONED, away)
            if now - start >= channel.timeout and (late := peers()):
                channel.fail(Fault.TIMEOUT, late)
            chimed = rings.wait(heard, chimed)

    def _gone(self, peers: list[int]) -> list[int]:
        return [peer for peer in peers if survivors.is_gone(self._channel, peer)]
