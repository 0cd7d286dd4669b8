"""Every collective over MPI, by the general route: the same bits as on one host."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from distops import _core, dtypes
from distops.arrays import Array
from distops.enums import ReduceOperation
from distops.errors import DistopsError
from distops.transport import failures, mpi_library, mpi_wire
from distops.transport.contract import Counts, Transport
from distops.transport.mpi_context import Context, Retirement
from distops.transport.mpi_express import MpiExpress
from distops.transport.mpi_folds import MpiFolds
from distops.transport.mpi_mailbox import MpiMailbox
from distops.transport.mpi_watch import Watch
from distops.transport.mpi_wire import Wire
from distops.transport.pieces import as_bytes, cut

Hosts = Sequence[str]  # each member's host


class Setting(NamedTuple):
    """What a transport is made from, beside its wire."""

    key: str
    hosts: Hosts
    form_group: Callable[[Watch, Sequence[int], str, Hosts], Transport]  # parent, members, key


class Mpi:
    name = "mpi"

    def __init__(self, wire: Wire, setting: Setting) -> None:
        self._wire, self._watch, self._setting = wire, wire.watch, setting
        self.key, self.rank, self.size = setting.key, wire.rank, wire.size
        here = setting.hosts[self.rank]
        self._neighbours = [rank for rank, host in enumerate(setting.hosts) if host == here]
        self.local_rank, self.local_size = self._neighbours.index(self.rank), len(self._neighbours)
        self.sharers: Sequence[int] = [self.rank]
        self._folds = MpiFolds(wire, range(self.size))
        self._groups_made: Counter[tuple[int, ...]] = Counter()
        self._watch.exchanges += 1
        duplicate, request = wire.comm.Idup()
        wire.finish(request)
        self._transfers = Context(duplicate)
        retirement = Retirement(wire.retire(self._transfers), wire.context, self._transfers)
        self._release = weakref.finalize(self, _release, self._watch, retirement)

    @property
    def timeout(self) -> float:
        return self._watch.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._watch.timeout = seconds

    def express(self, gate: _core.Gate) -> Any:
        return MpiExpress(self, gate)

    def mailbox(self) -> MpiMailbox:
        return MpiMailbox(self._transfers, self._watch)

    def enter(self, call: str) -> None:
        self._watch.enter(call)

    def agree(self, signature: bytes, note: bytes) -> list[bytes] | None:
        return self._wire.agree(signature, note)

    def allreduce(self, signature: bytes, src: Array, dst: Array, op: ReduceOperation) -> bool:
        if self._rides_on_agreement(src):
            if notes := self._wire.agree(signature, src.tobytes()):
                sources = [np.frombuffer(note, np.uint8) for note in notes]
                _core.fold(sources, dst, dtypes.code(src.dtype), op)
            return bool(notes)
        if agreed := self._agreed(signature):
            self._folds.allreduce(as_bytes(src), as_bytes(dst), src.dtype, op)
        return agreed

    def scan(
        self, signature: bytes, src: Array, dst: Array, op: ReduceOperation, exclusive: bool
    ) -> bool:
        if agreed := self._agreed(signature):
            self._folds.scan(as_bytes(src), as_bytes(dst), src.dtype, op, exclusive)
        return agreed

    def reduce_scatter(
        self, signature: bytes, src: Array, dst: Array, op: ReduceOperation, counts: Counts
    ) -> bool:
        if agreed := self._agreed(signature):
            self._folds.reduce_scatter(cut(as_bytes(src), counts), as_bytes(dst), src.dtype, op)
        return agreed

    def allgather(
        self, signature: bytes, src: Array, dst: Array | None, counts: Counts, root: int | None
    ) -> bool:
        if not self._agreed(signature):
            return False
        if dst is not None and root is None:
            self._wire.allgather(as_bytes(src), as_bytes(dst), counts)
        else:
            pieces = [as_bytes(src)[: src.nbytes * (rank == root)] for rank in range(self.size)]
            self._swap(pieces, dst, counts)
        return True

    def broadcast(self, signature: bytes, src: Array | None, dst: Array, root: int) -> bool:
        if agreed := self._agreed(signature):
            if src is not None:
                as_bytes(dst)[:] = as_bytes(src)
            self._wire.broadcast(as_bytes(dst), root)
        return agreed

    def alltoall(
        self, signature: bytes, src: Array | None, sent: Counts, dst: Array, received: Counts
    ) -> bool:
        if agreed := self._agreed(signature):
            self._swap(cut(as_bytes(src), sent), dst, received)
        return agreed

    def subgroup(self, members: Sequence[int]) -> Transport:
        self._watch.check()
        members = tuple(members)
        self._groups_made[members] += 1
        key = f"{_core.digest(f'{self.key}/{members}#{self._groups_made[members]}'.encode()):x}"
        hosts = [self._setting.hosts[rank] for rank in members]
        return self._setting.form_group(self._watch, members, key, hosts)

    def shrink(self, is_busy: Callable[[], bool]) -> NoReturn:
        raise DistopsError(
            "only a job that is wholly on shared memory can shrink, since MPI does not outlive a "
            "rank. Restart it from a checkpoint, for instance with `distops run --restarts`."
        )

    def abandon(self, *, aborting: bool = False) -> None:
        self._watch.fail((failures.aborted if aborting else failures.abandoned)([self.rank]))

    def look_out(self, peers: Iterable[int]) -> None:
        if mpi_library.is_running() and self._takes_threads():
            self._watch.post.collect()
        self._watch.check()

    def give_up(self) -> None:
        self._watch.fail(failures.timed_out([], self.timeout))

    def close(self) -> None:
        self._release()

    def _takes_threads(self) -> bool:
        return bool(self._wire.mpi.Query_thread() >= self._wire.mpi.THREAD_MULTIPLE)

    def _agreed(self, signature: bytes) -> bool:
        return self._wire.agree(signature) is not None

    def _rides_on_agreement(self, src: Array) -> bool:
        return src.nbytes <= mpi_wire.SHORT_NOTE_BYTES and self.size <= mpi_wire.FEW_RANKS

    def _swap(self, pieces: Sequence[Array], dst: Array | None, counts: Counts) -> None:
        rooms = {} if dst is None else dict(enumerate(cut(as_bytes(dst), counts)))
        sends = dict(enumerate(pieces))
        own = sends.pop(self.rank)
        if rooms:
            rooms.pop(self.rank)[:] = own
        self._wire.swap(sends, rooms)


def _release(watch: Watch, retirement: Retirement) -> None:
    if mpi_library.is_running():
        watch.close()
        retirement.begin()
