"""Every call over MPI, with the same bits as on one host."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from distops import _core
from distops._core import Fault, Presence
from distops.arrays import Array
from distops.enums import Reduction
from distops.errors import CollectiveTimeout, DistopsError
from distops.transport import failures
from distops.transport.contract import Counts, Transport
from distops.transport.mpi import library
from distops.transport.mpi.channel import Channel
from distops.transport.mpi.contexts import Context, Retirement
from distops.transport.mpi.folds import MpiFolds
from distops.transport.mpi.mailbox import MpiMailbox
from distops.transport.mpi.monitor import Monitor
from distops.transport.pieces import as_bytes, cut

T = TypeVar("T")
Hosts = Sequence[str]  # each member's host


class Setting(NamedTuple):
    """What a transport is made from, beside its channel."""

    key: str
    hosts: Hosts
    form_group: Callable[[Monitor, Sequence[int], str, Hosts], Transport]  # parent, members, key


class Mpi:
    """A `Carrier`."""

    name = "mpi"
    channel = None

    def __init__(self, channel: Channel, setting: Setting) -> None:
        self.over, self._monitor, self._setting = channel, channel.monitor, setting
        self.key, self.rank, self.size = setting.key, channel.rank, channel.size
        self._monitor.owner = self.key
        here = setting.hosts[self.rank]
        self.neighbours: Sequence[int] = [
            rank for rank, host in enumerate(setting.hosts) if host == here
        ]
        self.local_rank, self.local_size = self.neighbours.index(self.rank), len(self.neighbours)
        self.local_peers: Sequence[int] = [self.rank]
        self._folds = MpiFolds(channel, range(self.size))
        self._groups_made: Counter[str] = Counter()
        self._monitor.exchanges += 1
        duplicate, request = channel.comm.Idup()
        channel.finish(request)
        self._transfers = Context(duplicate)
        self._mailbox = MpiMailbox(self._transfers, channel.mpi)
        self.short_bytes, self.exchange = channel.short_bytes, channel.exchange
        self.only_thread = self._monitor.control.only_thread
        retirement = Retirement(channel.retire(self._transfers), channel.context, self._transfers)
        self._release = weakref.finalize(self, _release, self._monitor, retirement)
        self._release.atexit = False  # messages may still have to leave then

    @property
    def timeout(self) -> float:
        return self._monitor.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._monitor.timeout = seconds

    def allreduce(self, src: Array, dst: Array, op: Reduction) -> None:
        self._folds.allreduce(as_bytes(src), as_bytes(dst), src.dtype, op)

    def scan(self, src: Array, dst: Array, op: Reduction, exclusive: bool) -> None:
        self._folds.scan(as_bytes(src), as_bytes(dst), src.dtype, op, exclusive)

    def reduce_scatter(self, src: Array, dst: Array, op: Reduction, counts: Counts) -> None:
        self._folds.reduce_scatter(cut(as_bytes(src), counts), as_bytes(dst), src.dtype, op)

    def allgather(
        self, src: Array, dst: Array, counts: Counts, sender: int | None, receiver: int | None
    ) -> None:
        self.over.allgather(as_bytes(src), as_bytes(dst), counts, sender, receiver)

    def alltoall(self, src: Array, sent: Counts, dst: Array, received: Counts) -> None:
        sends = dict(enumerate(cut(as_bytes(src), sent)))
        receives = dict(enumerate(cut(as_bytes(dst), received)))
        receives.pop(self.rank)[:] = sends.pop(self.rank)
        self.over.swap(sends, receives)

    def try_send(self, peer: int, envelope: bytes, data: Array) -> int:
        return self._transfer(self._mailbox.try_send, peer, envelope, data)

    def probe(self, peer: int) -> bytes | None:
        return self._transfer(self._mailbox.probe, peer)

    def try_recv(self, peer: int, data: Array) -> int:
        return self._transfer(self._mailbox.try_recv, peer, data)

    def poll(self, peers: Iterable[int]) -> dict[int, Presence]:
        may_ask = library.is_running() and self._monitor.control.takes_this_thread()
        gone = self._monitor.gone(peers) if may_ask else []
        self._monitor.check()
        return dict.fromkeys(gone, Presence.CLOSED)

    def subgroup(self, members: Sequence[int], label: str = "") -> Transport:
        self._monitor.check()
        self._groups_made[name := f"{tuple(members)}{label}"] += 1
        key = f"{_core.digest(f'{self.key}/{name}#{self._groups_made[name]}'.encode()):x}"
        hosts = [self._setting.hosts[rank] for rank in members]
        return self._setting.form_group(self._monitor, members, key, hosts)

    def shrink(self, is_busy: Callable[[], bool]) -> NoReturn:
        raise DistopsError(
            "only a job that is wholly on shared memory can shrink, since MPI does not outlive a "
            "rank. Restart it from a checkpoint, for instance with `distops run --restarts`."
        )

    def fail(
        self, fault: Fault, ranks: Sequence[int], error: CollectiveTimeout | None = None
    ) -> None:
        if library.is_running():
            self._monitor.fail(error or failures.of(fault, ranks, self.timeout))

    def close(self) -> None:
        if registered := self._release.detach():  # calling it does nothing late in the exit
            _release(*registered[2])

    def _transfer(self, move: Callable[..., T], peer: int, *arguments: Any) -> T:
        library.check_running()
        self._monitor.check()
        try:
            return move(peer, *arguments)
        except self.over.mpi.Exception as error:
            self._monitor.fail_in_mpi(error, [peer])


def _release(monitor: Monitor, retirement: Retirement) -> None:
    # The collector may run in any thread. What is left here is given back at exit.
    if library.is_running() and monitor.control.takes_this_thread():
        monitor.close()
        retirement.begin()
