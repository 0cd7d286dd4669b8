"""Recording a process's collectives for `distops run --trace`, and reading the record back.

A call is written to the file as it starts and again as it ends, with no buffer, so a rank that is
killed or stuck loses nothing. The launcher imports this module, which therefore needs no NumPy.
"""

import itertools
import json
import os
import struct
import threading
from collections.abc import Callable, Hashable
from functools import cache, partial
from pathlib import Path
from time import monotonic_ns
from typing import TYPE_CHECKING, Any, NamedTuple

from distops import job
from distops.comm.callsite import call_site
from distops.comm.intercept import Intercepted, intercept

if TYPE_CHECKING:
    from distops.comm.communicator import Communicator

KEPT_CALLS = 50_000  # by each process; later calls overwrite the oldest

_RECORD = struct.Struct("<8q")  # an Entry, with line numbers of the notes for its texts


class Membership(NamedTuple):
    comm: str
    world_ranks: tuple[int, ...]
    rank: int  # this process's, in the job


class Entry(NamedTuple):
    """One rank's part in one call."""

    member: Membership
    order: int  # among the communicator's calls
    name: str
    site: str
    thread: int
    nbytes: int  # of the input, if it is one array
    start: int  # in nanoseconds of the monotonic clock, which a host's processes share
    end: int | None  # None if the process ended inside the call
    error: str


def attach(comm: "Communicator") -> None:
    """Record `comm`'s collectives in the folder that DISTOPS_TRACE names."""
    tracer = _Tracer(comm, _writer(os.environ["DISTOPS_TRACE"], os.getpid()))
    intercept(comm, tracer.around)
    # A refusal meets a collective of the peers, so it has a place in the order of calls.
    vars(comm)["_refuse"] = Intercepted(comm, tracer.around, "refusal", comm._refuse)
    general = comm._general

    def as_one_call(name: str, route: Callable[..., Any], /, *arguments: Any) -> Any:
        return Intercepted(comm, tracer.around, name, route)(*arguments)

    def traced_general(collective: Callable[..., Any], *arguments: Any, name: str = "") -> Any:
        route = partial(general, collective, name=name)
        return as_one_call(name or collective.__name__, route, *arguments)

    # The PyTorch backend enters by these. Inside a call that is being recorded, they add nothing.
    vars(comm).update(_as_one_call=as_one_call, _general=traced_general)


class _Writer:
    """A process's two files: a ring of records, and the notes that they refer to, one a line."""

    def __init__(self, folder: str, pid: int) -> None:
        self.pid = pid
        self.slots = itertools.count()
        stem = os.path.join(folder, f"{job.current().rank}-{monotonic_ns()}-{pid}")
        self._notes = os.open(f"{stem}.notes", os.O_WRONLY | os.O_CREAT)
        self._calls = os.open(f"{stem}.calls", os.O_WRONLY | os.O_CREAT)
        self._lines = itertools.count()
        self._lock = threading.RLock()
        self.shared_note = cache(self.note)

    def note(self, value: Hashable) -> int:
        with self._lock:
            os.write(self._notes, json.dumps(value).encode() + b"\n")
            return next(self._lines)

    def record(self, slot: int, *fields: int) -> None:
        os.pwrite(self._calls, _RECORD.pack(*fields), slot % KEPT_CALLS * _RECORD.size)


_writer = cache(_Writer)


class _Tracer:
    def __init__(self, comm: "Communicator", writer: _Writer) -> None:
        self._writer = writer
        ranks = tuple(comm.world_ranks)
        self._member = writer.note(Membership(comm._id, ranks, ranks[comm.rank]))
        self._order = 0
        self._inside = threading.Lock()

    def around(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The communicator turns away a forked child and a second thread, unseen by the peers.
        # A call inside another is part of it.
        if os.getpid() != self._writer.pid or not self._inside.acquire(blocking=False):
            return method(*args, **kwargs)
        try:
            return self._traced(name, method, args, kwargs)
        finally:
            self._inside.release()

    def _traced(self, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        writer, order, raised = self._writer, self._order, ""
        note, slot = writer.shared_note, next(writer.slots)
        nbytes = getattr(args[0] if args else kwargs.get("x"), "nbytes", 0)
        nbytes = nbytes if isinstance(nbytes, int) else 0
        facts = note((name, call_site())), threading.get_native_id(), nbytes, monotonic_ns()
        writer.record(slot, self._member, order, *facts, 0, note(raised))
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            raised = type(error).__name__
            traceback = error.__traceback__
            if isinstance(error, TypeError) and traceback and not traceback.tb_next:
                order = -1  # Python rejected the arguments, so the peers saw no call
            raise
        finally:
            self._order += order >= 0
            writer.record(slot, self._member, order, *facts, monotonic_ns(), note(raised))


class Log(NamedTuple):
    """What one process recorded."""

    rank: int
    opened: int
    path: Path

    def is_full(self) -> bool:
        return self.path.stat().st_size == KEPT_CALLS * _RECORD.size

    def entries(self) -> list[Entry]:
        """Return the calls that are kept, oldest first."""
        records = _RECORD.iter_unpack(self.path.read_bytes())
        *lines, _unfinished = self.path.with_suffix(".notes").read_text().split("\n")
        notes = [json.loads(line) for line in lines]

        @cache
        def membership(line: int) -> Membership:
            comm, ranks, rank = notes[line]
            return Membership(comm, tuple(ranks), rank)

        entries = []
        for member, order, call, thread, nbytes, start, end, error in records:
            if start and order >= 0:  # a thread may die between taking a slot and filling it
                name, site = notes[call]
                facts = name, site, thread, nbytes, start, end or None, notes[error]
                entries.append(Entry(membership(member), order, *facts))
        return sorted(entries, key=lambda entry: entry.start)


def logs(folder: Path) -> list[Log]:
    """Return the logs in `folder`, by rank."""
    names = ((path.stem.split("-"), path) for path in folder.glob("*.calls"))
    return sorted(Log(int(rank), int(opened), path) for (rank, opened, _), path in names)
