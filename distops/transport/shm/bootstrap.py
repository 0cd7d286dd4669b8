"""How the ranks of one host come to share a segment.

The first member makes a memfd and hands it out over an abstract Unix socket. So there is no port,
no file, and nothing left after `kill -9`.
"""

import marshal
import os
import select
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from distops._core import Channel, Fault, Presence, digest, new_memfd, segment_bytes
from distops.errors import MismatchError
from distops.system.credentials import is_same_user
from distops.transport import failures
from distops.transport.contract import LeftAmong
from distops.waits import watch

_TICK = 0.02  # seconds between looks for lost members


class Bootstrap(NamedTuple):
    key: str  # equal on all members, and used once
    rank: int
    size: int
    timeout: float
    left_among: LeftAmong

    def join(self) -> Channel:
        """Return this member's channel. It is broken if some member did not join."""
        return (self._host if self.rank == 0 else self._visit)(time.monotonic())

    @property
    def _address(self) -> str:
        return f"\0distops-{digest(self.key.encode()):x}"

    def _attach(self, fd: int) -> Channel:
        channel = Channel.of_all(fd, self.rank, self.size)
        channel.timeout = self.timeout
        return channel

    def _lost(self) -> list[int]:
        return list(self.left_among([rank for rank in range(self.size) if rank != self.rank]))

    def _host(self, start: float) -> Channel:
        with ExitStack() as stack:
            fd = new_memfd("distops")
            stack.callback(os.close, fd)
            os.ftruncate(fd, segment_bytes(self.size))
            channel = self._attach(fd)
            if self.size > 1:
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(self._address)
                listener.listen(self.size)
                try:
                    self._hand_out(fd, listener, channel, start)
                except BaseException:
                    channel.fail(Fault.ABANDONED, [self.rank])
                    raise
            return channel

    def _hand_out(self, fd: int, listener: socket.socket, channel: Channel, start: float) -> None:
        awaited = list(range(1, self.size))
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        while awaited and not channel.failure():
            channel.enter("")  # a sign of life, for the members that are already in
            if poller.poll(_TICK * 1000):
                with listener.accept()[0] as visitor, suppress(ConnectionError, TimeoutError):
                    if is_same_user(visitor):
                        visitor.settimeout(_TICK)
                        socket.send_fds(visitor, [b"!"], [fd], socket.MSG_NOSIGNAL)
                        visitor.recv(1)  # it hangs up once it has attached
            elif lost := self._lost():
                channel.fail(Fault.LOST, lost)
            elif time.monotonic() > start + self.timeout:
                channel.fail(Fault.TIMEOUT, awaited)
            else:
                watch.tick_since(start, self.timeout)
            awaited = [rank for rank in awaited if channel.presence(rank) is Presence.EXPECTED]

    def _visit(self, start: float) -> Channel:
        pause = _TICK / 256
        while True:
            with socket.socket(socket.AF_UNIX) as host:
                if host.connect_ex(self._address) == 0 and is_same_user(host):
                    for fd in self._receive(host, start):
                        try:
                            return self._attach(fd)
                        finally:
                            os.close(fd)
            self._check_hope(start)
            time.sleep(pause)
            pause = min(pause * 1.2, _TICK)

    def _receive(self, host: socket.socket, start: float) -> list[int]:
        host.settimeout(_TICK)
        while True:
            try:
                return socket.recv_fds(host, 1, 1)[1]
            except ConnectionError:
                return []
            except TimeoutError:
                pass
            self._check_hope(start)

    def _check_hope(self, start: float) -> None:
        if lost := self._lost():
            raise failures.lost(dict.fromkeys(lost, Presence.EXPECTED))
        if time.monotonic() > start + self.timeout:
            raise failures.timed_out([0], self.timeout)
        watch.tick_since(start, self.timeout)


def join_group(
    parent: Channel,
    group: Channel | None,
    members: Sequence[int],
    key: str,
    left_among: LeftAmong,
) -> Channel:
    """Return the channel of some of `parent`'s ranks, in its file. Errors count within the group.

    `group` is what a first try gave.
    """
    number, start, pause = digest(key.encode()), time.monotonic(), _TICK / 256
    absent = list(range(len(members)))
    while True:
        try:
            # Asked first, since a member may join and then leave.
            lost = list(left_among(absent)) if pause > _TICK / 256 else []
            group = group or parent.group(members, number)
            if group and not (absent := group.absent()):
                return group
            if group and (failure := group.failure()):
                raise failures.of(failure.fault, failure.culprits, failure.waited)
            if (
                lost := [rank for rank in lost if rank in absent]
            ) or time.monotonic() > start + parent.timeout:
                fault, culprits = Fault.LOST if lost else Fault.TIMEOUT, lost or absent
                if group:
                    group.fail(fault, culprits)
                raise failures.of(fault, culprits if group or lost else [0], parent.timeout)
            watch.tick_since(start, parent.timeout)
            time.sleep(pause)
            pause = min(pause * 1.2, _TICK)
        except BaseException:
            if group:
                group.fail(Fault.ABANDONED, [group.rank])
            raise


def agree_on_settings(
    share: Callable[[bytes], list[bytes]], transport: str, exact_order: bool, note: bytes = b""
) -> list[bytes]:
    """Return every rank's note, or raise on all ranks if their arguments to init() differ."""
    own = f"transport={transport!r} and exact_order={exact_order}"
    notes = share(marshal.dumps((own, note), 2))
    settings, carried = zip(*map(marshal.loads, notes), strict=True)
    for peer, theirs in enumerate(settings):
        if theirs != own:
            raise MismatchError(
                f"this rank has {own}, but rank {peer} has {theirs}. Pass the same on all ranks, "
                "and give them the same DISTOPS_TRANSPORT."
            )
    return list(carried)
