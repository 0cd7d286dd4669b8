"""Joining and leaving on shared memory, and the words for its failures."""

import marshal
import os
from collections.abc import Callable, Collection, Iterable, Sequence

from distops._core import Channel, Failure, Fault, Presence, digest
from distops.errors import CollectiveTimeout, DistopsError, PeerLostError
from distops.system.cores import cpu_quota
from distops.transport import failures
from distops.transport.contract import share, within
from distops.transport.engine import NativeEngine
from distops.transport.family import Family
from distops.transport.shm import survivors
from distops.transport.shm.bootstrap import Bootstrap, join_group
from distops.waits import watch


class _ParentBroken(DistopsError):
    """Carries the parent's own error out of a group's joining."""


class SharedMemory(NativeEngine):
    """A `Transport`."""

    name, only_thread, network = "shm", 0, None

    def __init__(self, channel: Channel, key: str) -> None:
        self.channel = self._native = channel
        self.key = key
        self.rank = self.local_rank = channel.rank
        self.size = self.local_size = channel.size
        self.neighbours: Sequence[int] = range(self.size)
        self.local_peers: Sequence[int] = self.neighbours
        self._groups_made: dict[str, int] = {}
        self.family = Family()

    @classmethod
    def join(cls, bootstrap: Bootstrap, *, oversubscribed: bool = False) -> "SharedMemory":
        """`oversubscribed` says that ranks outside it compete for the members' cores."""
        self = cls(bootstrap.join(), bootstrap.key)
        # Launchers pin ranks, so one rank's affinity does not tell how many cores the job has.
        notes = share(self, marshal.dumps((os.sched_getaffinity(0), watch.address())))
        masks, addresses = zip(*map(marshal.loads, notes), strict=True)
        watch.meet(addresses)
        cores = len(set().union(*masks))
        self.channel.oversubscribed = oversubscribed or self.size > min(cores, cpu_quota())
        return self

    @property
    def timeout(self) -> float:
        return self.channel.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self.channel.timeout = seconds

    def poll(self, peers: Iterable[int]) -> dict[int, Presence]:
        self._raise_failure()
        gone = {}
        for rank in peers:
            if survivors.is_gone(self.channel, rank):
                gone[rank] = self.channel.presence(rank)
            elif survivors.is_shrinking(self.channel, rank):
                gone[rank] = Presence.SHRINKING
        return gone

    def subgroup(self, members: Sequence[int], label: str = "") -> "SharedMemory":
        self._raise_failure()
        members = tuple(members)
        name = f"{members}{label}"
        self._groups_made[name] = count = self._groups_made.get(name, 0) + 1
        key = f"{self.key}/{name}#{count}"
        channel = self.channel.group(members, digest(key.encode()))
        if channel is None or channel.absent():
            channel = self._await_members(channel, members, key)
        group = SharedMemory(channel, key)
        self.family.adopt(group)
        return group

    def shrink(self, is_busy: Callable[[], bool]) -> tuple["SharedMemory", list[int]]:
        self._check_process()
        # The loss may have been seen only on another communicator.
        if gone := self._gone(range(self.size)):
            self.channel.fail(Fault.LOST, gone)
        if self.channel.failure() is None:
            raise failures.none_lost()
        left = [rank for rank in range(self.size) if rank not in gone]
        with watch.Joining("shrink", f"{self.key}/survivors", self.key, left, self.timeout):
            successor, members = survivors.regroup(
                self.channel, self.size, self._join_survivors, self.family, is_busy
            )
        self.family.hand_over(successor)
        return successor, members

    def fail(
        self, fault: Fault, ranks: Sequence[int], error: CollectiveTimeout | None = None
    ) -> None:
        self.channel.fail(fault, ranks, failures.encode(error) if error else b"")

    def close(self) -> None:
        self.channel.close()

    def hold_back(self) -> None:
        survivors.hold_back(self.channel)

    def resume(self) -> None:
        survivors.resume(self.channel)

    def _await_members(self, group: Channel | None, members: Sequence[int], key: str) -> Channel:
        left_among = within(members, self._left_before_joining)
        try:
            with watch.joining_group(key, self.key, members, self.timeout):
                try:
                    return join_group(self.channel, group, members, key, left_among)
                except (PeerLostError, CollectiveTimeout) as error:
                    raise failures.no_group(error, members, self.timeout) from None
        except _ParentBroken as broken:
            raise broken.__cause__ or broken from None

    def _join_survivors(self, members: Sequence[int], attempt: int) -> "SharedMemory":
        bootstrap = Bootstrap(
            key=f"{self.key}/survivors#{attempt}",
            rank=members.index(self.rank),
            size=len(members),
            timeout=self.timeout,
            left_among=within(members, self._gone),
        )
        try:
            return SharedMemory.join(bootstrap, oversubscribed=self.channel.oversubscribed)
        except (PeerLostError, CollectiveTimeout) as error:
            raise failures.no_group(error, members, self.timeout) from None

    def _left_before_joining(self, ranks: Collection[int]) -> list[int]:
        if shrinking := [rank for rank in ranks if survivors.is_shrinking(self.channel, rank)]:
            self.channel.fail(Fault.ABANDONED, shrinking[:1])
        if error := self._failure():  # the missing members will raise it too, and not come
            raise _ParentBroken from error
        return self._gone(ranks)

    def _gone(self, ranks: Iterable[int]) -> list[int]:
        return [rank for rank in ranks if survivors.is_gone(self.channel, rank)]

    def _raise_failure(self) -> None:
        if not self.channel.usable() and (error := self._failure()):
            raise error

    def _check_process(self) -> None:
        if self.channel.inherited_by_fork():
            raise failures.forked()

    def _failure(self) -> DistopsError | None:
        self._check_process()
        failure = self.channel.failure()
        return watch.own_error(self.key, self._error_of(failure)) if failure else None

    def _error_of(self, failure: Failure) -> DistopsError:
        channel = self.channel
        fault, culprits = failure.fault, failure.culprits
        if failure.report:
            return failures.decode(failure.report)
        if fault is Fault.ABANDONED and survivors.went_to_shrink(channel, culprits[0]):
            return failures.shrinking(culprits)
        if fault is Fault.LOST:
            return failures.lost({rank: channel.presence(rank) for rank in culprits})
        return failures.of(fault, culprits, failure.waited)
