"""Joining and leaving between hosts, and the words for its failures."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Protocol

from distops import _core
from distops._core import Fault, HostNetwork, Presence
from distops.errors import CollectiveTimeout, DistopsError, PeerLostError
from distops.transport import failures
from distops.transport.contract import LeftAmong, within
from distops.transport.engine import NativeEngine
from distops.transport.family import Family
from distops.transport.hosts import survivors
from distops.transport.hosts.monitor import Monitor
from distops.transport.shm.transport import SharedMemory
from distops.waits import watch

Places = Sequence[str]  # each member's host


class Maker(Protocol):
    @property
    def oversubscribed(self) -> bool: ...

    def make(self, monitor: Monitor, places: Places) -> "MultiHost | SharedMemory": ...


class MultiHost(NativeEngine):
    """A `Transport`. If it is flat it has no `local`, and to the core each rank is a host."""

    channel = None

    def __init__(
        self,
        monitor: Monitor,
        key: str,
        places: Places,
        local: SharedMemory | None,
        maker: Maker,
        few_hosts: int,
    ) -> None:
        self._monitor, self._places, self._local, self._maker = monitor, places, local, maker
        self.key = monitor.owner = key
        self.rank, self.size = monitor.rank, monitor.size
        self.name = "shm+" * bool(local) + monitor.control.name
        self.only_thread = monitor.control.only_thread
        self.neighbours: Sequence[int] = neighbours_in(places, self.rank)
        self.local_rank, self.local_size = self.neighbours.index(self.rank), len(self.neighbours)
        self.local_peers: Sequence[int] = self.neighbours if local else [self.rank]
        self.family = Family()
        self._groups_made: Counter[str] = Counter()
        channel = local.channel if local and local.size > 1 else None
        if channel:
            channel.timeout = math.inf  # the monitor keeps the deadline
        hosts = numbered(places) if local else list(range(self.size))
        self.network = self._native = HostNetwork(
            monitor.open_wire(), self.rank, hosts, channel, not local, few_hosts, monitor.look
        )
        self.network.set_oversubscribed(maker.oversubscribed)
        monitor.serve(self.network, channel, self.neighbours)
        self._release = weakref.finalize(self, _release, monitor, local)
        self._release.atexit = False  # messages may still have to leave then

    @property
    def timeout(self) -> float:
        return self._monitor.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._monitor.timeout = seconds

    def poll(self, peers: Iterable[int]) -> dict[int, Presence]:
        self._check_process()
        gone = self._monitor.gone(list(peers))
        self._monitor.check()
        return gone

    def subgroup(self, members: Sequence[int], label: str = "") -> "MultiHost | SharedMemory":
        self._raise_failure()
        self._groups_made[name := f"{tuple(members)}{label}"] += 1
        key = f"{_core.digest(f'{self.key}/{name}#{self._groups_made[name]}'.encode()):x}"
        with watch.joining_group(key, self.key, members, self.timeout):
            try:
                group = self._form(key, members, self._left_before_joining)
            except (PeerLostError, CollectiveTimeout) as error:
                self._monitor.check()  # the missing members raise this too, and do not come
                raise failures.no_group(error, members, self.timeout) from None
        self.family.adopt(group)
        return group

    def shrink(self, is_busy: Callable[[], bool]) -> tuple["MultiHost | SharedMemory", list[int]]:
        self._check_process()
        if not self._monitor.control.outlives_a_rank:
            raise DistopsError(
                "a job whose hosts are joined by MPI cannot shrink, since MPI does not outlive a "
                "rank. Start it with `distops run --nnodes` in place of mpiexec, or restart it "
                "from a checkpoint, for instance with `distops run --restarts`."
            )
        successor, members = survivors.regroup(self._monitor, self._form, self.family, is_busy)
        self.family.hand_over(successor)
        return successor, members

    def fail(
        self, fault: Fault, ranks: Sequence[int], error: CollectiveTimeout | None = None
    ) -> None:
        how = {self._monitor.presence(rank) for rank in ranks}
        if fault is Fault.LOST and Presence.DEAD in how:
            self._monitor.fail(failures.cut_off(ranks))
        elif fault is Fault.ABANDONED and Presence.SHRINKING in how:
            self._monitor.fail(failures.shrinking(ranks))
        else:
            self._monitor.fail(error or failures.of(fault, ranks, self.timeout))

    def close(self) -> None:
        if registered := self._release.detach():  # calling it does nothing late in the exit
            _release(*registered[2])

    def hold_back(self) -> None:
        self._monitor.hold_back()

    def resume(self) -> None:
        self._monitor.resume()

    def _form(
        self, key: str, members: Sequence[int], left_among: LeftAmong
    ) -> "MultiHost | SharedMemory":
        """`left_among` picks from this transport's ranks. Errors count in the new one's."""
        parent = self._monitor
        monitor = Monitor(parent.control, key, [parent.members[r] for r in members], self.timeout)
        try:
            monitor.gather(None, within(members, left_among))
            watch.note_all_have_come()
            return self._maker.make(monitor, [self._places[rank] for rank in members])
        except BaseException:
            monitor.close()
            raise

    def _left_before_joining(self, ranks: Collection[int]) -> Iterable[int]:
        gone = self.poll(ranks)
        if shrinking := [rank for rank in gone if gone[rank] is Presence.SHRINKING]:
            self.fail(Fault.ABANDONED, shrinking)
        return gone

    def _raise_failure(self) -> None:
        self._check_process()
        self._monitor.check()

    def _check_process(self) -> None:
        if self.network.inherited_by_fork():
            raise failures.forked()


def neighbours_in(places: Places, rank: int) -> list[int]:
    return [each for each, place in enumerate(places) if place == places[rank]]


def numbered(places: Places) -> list[int]:
    numbers: dict[str, int] = {}
    return [numbers.setdefault(place, len(numbers)) for place in places]


def _release(monitor: Monitor, local: SharedMemory | None) -> None:
    monitor.close()
    if local:
        local.close()
