"""Joining and leaving on shared memory, and the words for its failures."""

import marshal
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from weakref import WeakSet

import numpy as np

from distops import dtypes
from distops._core import Channel, Failure, Fault, Presence, digest
from distops.arrays import Array
from distops.enums import Reduction
from distops.errors import CollectiveTimeout, DistopsError, PeerLostError
from distops.system.cores import cpu_quota
from distops.transport import failures
from distops.transport.contract import Counts, share
from distops.transport.shm import survivors
from distops.transport.shm.bootstrap import Bootstrap, join_group
from distops.waits import watch

_family_lock = threading.Lock()  # one thread may make a group while another shrinks


class _ParentBroken(DistopsError):
    """Carries the parent's own error out of a group's joining."""


class SharedMemory:
    """A `Transport`. It is an `Engine` too, for the transports that are built on it."""

    name = "shm"
    only_thread = short_bytes = 0

    def __init__(self, channel: Channel, key: str) -> None:
        self.channel, self.key = channel, key
        self.rank = self.local_rank = channel.rank
        self.size = self.local_size = channel.size
        self.neighbours: Sequence[int] = range(self.size)
        self.local_peers: Sequence[int] = self.neighbours
        self._groups_made: dict[str, int] = {}
        # The groups made from this transport at any remove, and those sets of its forebears.
        self._groups: WeakSet[SharedMemory] | None = None
        self._forebears: tuple[WeakSet[SharedMemory], ...] = ()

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

    def exchange(self, record: bytes) -> bytes:
        records = np.empty(len(record) * self.size, np.uint8)
        self.allgather(np.frombuffer(record, np.uint8), records, [len(record)] * self.size)
        return records.tobytes()

    def allreduce(self, src: Array, dst: Array, op: Reduction) -> None:
        self._check(self.channel.allreduce(src, None, dst, None, _codes(src, op), False))

    def scan(self, src: Array, dst: Array, op: Reduction, exclusive: bool) -> None:
        self._check(self.channel.scan(src, None, dst, None, _codes(src, op), exclusive))

    def reduce_scatter(self, src: Array, dst: Array, op: Reduction, counts: Counts) -> None:
        self._check(self.channel.reduce_scatter(src, counts, dst, None, _codes(src, op), False))

    def allgather(
        self,
        src: Array,
        dst: Array,
        counts: Counts,
        sender: int | None = None,
        receiver: int | None = None,
    ) -> None:
        self._check(self.channel.allgather(src, None, dst, counts, None, False))

    def alltoall(self, src: Array, sent: Counts, dst: Array, received: Counts) -> None:
        self._check(self.channel.alltoall(src, sent, dst, received, None, False))

    def poll(self, peers: Iterable[int]) -> dict[int, Presence]:
        self._check(self.channel.usable())
        gone = {}
        for rank in peers:
            if survivors.is_gone(self.channel, rank):
                gone[rank] = self.channel.presence(rank)
            elif survivors.is_shrinking(self.channel, rank):
                gone[rank] = Presence.SHRINKING
        return gone

    def subgroup(self, members: Sequence[int], label: str = "") -> "SharedMemory":
        self._check(self.channel.usable())
        members = tuple(members)
        name = f"{members}{label}"
        self._groups_made[name] = count = self._groups_made.get(name, 0) + 1
        key = f"{self.key}/{name}#{count}"
        channel = self.channel.group(members, digest(key.encode()))
        if channel is None or channel.absent():
            channel = self._await_members(channel, members, key)
        group = SharedMemory(channel, key)
        group._descend_from(*self._forebears, self._own_groups())
        return group

    def shrink(self, is_busy: Callable[[], bool]) -> tuple["SharedMemory", list[int]]:
        self._check_process()
        # The loss may have been seen only on another communicator.
        if gone := [rank for rank in range(self.size) if survivors.is_gone(self.channel, rank)]:
            self.channel.fail(Fault.LOST, gone)
        if self.channel.failure() is None:
            raise failures.none_lost()
        left = [rank for rank in range(self.size) if rank not in gone]
        with watch.Joining("shrink", f"{self.key}/survivors", self.key, left, self.timeout):
            successor, members = survivors.regroup(
                self.channel, self.size, self._join_survivors, self._open_groups, is_busy
            )
        successor._groups = self._groups  # the program may go on using them
        successor._descend_from(*self._forebears)
        return successor, members

    def fail(
        self, fault: Fault, ranks: Sequence[int], error: CollectiveTimeout | None = None
    ) -> None:
        self.channel.fail(fault, ranks, failures.encode(error) if error else b"")

    def close(self) -> None:
        self.channel.close()

    def _await_members(self, group: Channel | None, members: Sequence[int], key: str) -> Channel:
        try:
            with watch.joining_group(key, self.key, members, self.timeout):
                try:
                    return join_group(self.channel, group, members, key, self._has_left)
                except (PeerLostError, CollectiveTimeout) as error:
                    raise failures.no_group(error, members, self.timeout) from None
        except _ParentBroken as broken:
            raise broken.__cause__ or broken from None

    def _own_groups(self) -> "WeakSet[SharedMemory]":
        with _family_lock:
            if self._groups is None:
                self._groups = WeakSet()
            return self._groups

    def _descend_from(self, *forebears: "WeakSet[SharedMemory]") -> None:
        self._forebears = forebears
        with _family_lock:
            for groups in forebears:
                groups.add(self)

    def _open_groups(self) -> list[tuple[Channel, int, int]]:
        with _family_lock:
            groups = [(group.channel, group.rank, group.size) for group in self._groups or ()]
        return [group for group in groups if not survivors.is_gone(*group[:2])]

    def _join_survivors(self, members: Sequence[int], attempt: int) -> "SharedMemory":
        is_gone = partial(survivors.is_gone, self.channel)
        bootstrap = Bootstrap(
            key=f"{self.key}/survivors#{attempt}",
            rank=members.index(self.rank),
            size=len(members),
            timeout=self.timeout,
            has_left=lambda rank: is_gone(members[rank]),
        )
        try:
            return SharedMemory.join(bootstrap, oversubscribed=self.channel.oversubscribed)
        except (PeerLostError, CollectiveTimeout) as error:
            raise failures.no_group(error, members, self.timeout) from None

    def _has_left(self, rank: int) -> bool:
        if survivors.is_shrinking(self.channel, rank):
            self.channel.fail(Fault.ABANDONED, [rank])
        if error := self._failure():  # the missing members will raise it too, and not come
            raise _ParentBroken from error
        return survivors.is_gone(self.channel, rank)

    def _check(self, is_well: bool) -> None:
        if not is_well and (error := self._failure()):
            raise error

    def _check_process(self) -> None:
        if self.channel.inherited_by_fork():
            raise DistopsError(
                "this process is a forked child of the rank, and cannot use its communicator. "
                "Make the call in the parent."
            )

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


def _codes(src: Array, op: Reduction) -> tuple[int, int]:
    return dtypes.code(src.dtype), op
