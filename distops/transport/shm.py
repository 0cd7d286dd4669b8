"""The ranks of one host, over shared memory. The protocol is in csrc/shm."""

import marshal
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from weakref import WeakSet

from distops import dtypes
from distops._core import Channel, Express, Fault, Gate, Presence
from distops.arrays import Array
from distops.cores import cpu_quota
from distops.enums import ReduceOperation, spellings
from distops.errors import CollectiveTimeout, DistopsError, PeerLostError
from distops.transport import failures, survivors
from distops.transport.contract import Counts
from distops.transport.rendezvous import Meeting
from distops.transport.shm_mailbox import ShmMailbox

_EXPRESS_OPS = spellings(ReduceOperation, but=ReduceOperation.NONE)

_family_lock = threading.Lock()  # one thread may make a group while another shrinks


class _ParentBroken(Exception):
    """Carries the parent's own error out of a group's meeting."""


class SharedMemory:
    name = "shm"

    def __init__(self, meeting: Meeting, *, crowded: bool = False) -> None:
        """Join `meeting`. `crowded` says that ranks outside it compete for the members' cores."""
        self.rank = self.local_rank = meeting.rank
        self.size = self.local_size = meeting.size
        self.sharers: Sequence[int] = range(self.size)
        self.key = meeting.key
        self._groups_made: Counter[tuple[int, ...]] = Counter()
        # The groups made from this transport at any remove, and those sets of its forebears.
        self._groups: WeakSet[SharedMemory] = WeakSet()
        self._forebears: tuple[WeakSet[SharedMemory], ...] = ()
        self._channel = meeting.join()
        # Launchers pin ranks, so one rank's affinity does not tell how many cores the job has.
        masks = self.agree(b"", marshal.dumps(os.sched_getaffinity(0))) or []
        cores = len({core for mask in masks for core in marshal.loads(mask)})
        self._channel.crowded = crowded or self.size > min(cores, cpu_quota())

    @property
    def timeout(self) -> float:
        return self._channel.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._channel.timeout = seconds

    def express(self, gate: Gate) -> Express:
        return Express(self._channel, gate, _EXPRESS_OPS)

    def mailbox(self) -> ShmMailbox:
        return ShmMailbox(self._channel, self._failure)

    def enter(self, call: str) -> None:
        self._channel.enter(call)

    def agree(self, signature: bytes, note: bytes) -> list[bytes] | None:
        notes: list[bytes] = []
        return notes if self._agreed(self._channel.agree(signature, note, notes)) else None

    def allreduce(self, signature: bytes, src: Array, dst: Array, op: ReduceOperation) -> bool:
        dtype = dtypes.code(src.dtype)
        return self._agreed(self._channel.allreduce(signature, src, dst, dtype, op))

    def scan(
        self, signature: bytes, src: Array, dst: Array, op: ReduceOperation, exclusive: bool
    ) -> bool:
        dtype, ranks = dtypes.code(src.dtype), self.rank + (not exclusive)
        return self._agreed(self._channel.scan(signature, src, dst, dtype, op, ranks))

    def reduce_scatter(
        self, signature: bytes, src: Array, dst: Array, op: ReduceOperation, counts: Counts
    ) -> bool:
        dtype = dtypes.code(src.dtype)
        return self._agreed(self._channel.reduce_scatter(signature, src, dst, dtype, op, counts))

    def allgather(
        self, signature: bytes, src: Array, dst: Array | None, counts: Counts, root: int | None
    ) -> bool:
        return self._agreed(self._channel.allgather(signature, src, dst, counts))

    def broadcast(self, signature: bytes, src: Array | None, dst: Array, root: int) -> bool:
        counts = [dst.nbytes * (rank == root) for rank in range(self.size)]
        return self._agreed(self._channel.allgather(signature, src, dst, counts))

    def alltoall(
        self, signature: bytes, src: Array | None, sent: Counts, dst: Array, received: Counts
    ) -> bool:
        return self._agreed(self._channel.alltoall(signature, src, sent, dst, received))

    def subgroup(self, members: Sequence[int]) -> "SharedMemory":
        if error := self._failure():
            raise error
        members = tuple(members)
        self._groups_made[members] += 1
        try:
            group = self._join(members, f"{members}#{self._groups_made[members]}", self._has_left)
        except _ParentBroken as broken:
            raise broken.__cause__ or broken from None
        group._descend_from(*self._forebears, self._groups)
        return group

    def shrink(self, is_busy: Callable[[], bool]) -> tuple["SharedMemory", list[int]]:
        self._check_process()
        # The loss may have been seen only on another communicator.
        if gone := [rank for rank in range(self.size) if survivors.is_gone(self._channel, rank)]:
            self._channel.fail(Fault.LOST, gone)
        if self._channel.failure() is None:
            raise failures.none_lost()
        is_gone = partial(survivors.is_gone, self._channel)
        successor, members = survivors.regroup(
            self._channel,
            self.size,
            lambda members, attempt: self._join(members, f"survivors#{attempt}", is_gone),
            self._open_groups,
            is_busy,
        )
        successor._groups = self._groups  # the program may go on using them
        successor._descend_from(*self._forebears)
        return successor, members

    def abandon(self, *, aborting: bool = False) -> None:
        self._channel.fail(Fault.ABORTED if aborting else Fault.ABANDONED, [self.rank])

    def look_out(self, peers: Iterable[int]) -> None:
        if dead := [rank for rank in peers if self._channel.presence(rank) is Presence.DEAD]:
            self._channel.fail(Fault.LOST, sorted(dead))
        if error := self._failure():
            raise error

    def give_up(self) -> None:
        self._channel.fail(Fault.TIMEOUT, [])

    def close(self) -> None:
        self._channel.close()

    def _descend_from(self, *forebears: "WeakSet[SharedMemory]") -> None:
        self._forebears = forebears
        with _family_lock:
            for groups in forebears:
                groups.add(self)

    def _open_groups(self) -> list[tuple[Channel, int, int]]:
        with _family_lock:
            groups = [(group._channel, group.rank, group.size) for group in self._groups]
        return [group for group in groups if not survivors.is_gone(*group[:2])]

    def _join(
        self, members: Sequence[int], name: str, has_left: Callable[[int], bool]
    ) -> "SharedMemory":
        meeting = Meeting(
            key=f"{self.key}/{name}",
            rank=members.index(self.rank),
            size=len(members),
            timeout=self.timeout,
            has_left=lambda rank: has_left(members[rank]),
        )
        try:
            return SharedMemory(meeting, crowded=self._channel.crowded)
        except (PeerLostError, CollectiveTimeout) as error:
            raise failures.no_group(error, members, self.timeout) from None

    def _has_left(self, rank: int) -> bool:
        if survivors.is_shrinking(self._channel, rank):
            self._channel.fail(Fault.ABANDONED, [rank])
        if error := self._failure():  # the missing members will raise it too, and not come
            raise _ParentBroken from error
        return survivors.is_gone(self._channel, rank)

    def _agreed(self, verdict: bool | None) -> bool:
        if verdict is None and (error := self._failure()):
            raise error
        return bool(verdict)

    def _check_process(self) -> None:
        if self._channel.inherited_by_fork():
            raise DistopsError(
                "this process is a forked child of the rank, and cannot use its communicator. "
                "Make the call in the parent."
            )

    def _failure(self) -> DistopsError | None:
        self._check_process()
        channel = self._channel
        failure = channel.failure()
        if failure is None:
            return None
        if failure.fault is Fault.TIMEOUT:
            if not failure.culprits:
                return failures.timed_out([], failure.waited)
            doings = [
                failures.describe_doing(
                    channel.presence(rank), channel.activity(rank), late=rank in failure.culprits
                )
                for rank in range(self.size)
            ]
            return failures.timed_out(failure.culprits, failure.waited, doings)
        if failure.fault is Fault.ABORTED:
            return failures.aborted(failure.culprits)
        if failure.fault is Fault.ABANDONED:
            if survivors.went_to_shrink(channel, failure.culprits[0]):
                return failures.shrinking(failure.culprits)
            return failures.abandoned(failure.culprits)
        return failures.lost({rank: self._channel.presence(rank) for rank in failure.culprits})
