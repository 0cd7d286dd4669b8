"""Recording a process's calls for `distops run --trace`, and reading the record back.

A call is written to the file as it starts and again as it ends, with no buffer, so a rank that is
killed or stuck loses nothing. The launcher imports this module, which therefore needs no NumPy.
"""

import itertools
import json
import os
import struct
import threading
from collections.abc import Hashable
from functools import cache
from pathlib import Path
from time import monotonic_ns
from typing import Any, NamedTuple

from distops import job
from distops.comm.observers import End, is_transfer

KEPT_CALLS = 50_000  # by each process; later calls overwrite the oldest

_UNORDERED = -1
_RECORD = struct.Struct("<8q")  # an Entry, with line numbers of the metadata for its texts


class Membership(NamedTuple):
    comm: str
    world_ranks: tuple[int, ...]
    rank: int  # this process's, in the job


class Entry(NamedTuple):
    """One rank's part in one call."""

    member: Membership
    order: int | None  # among the communicator's collectives; None for a transfer
    name: str
    site: str
    thread: int
    nbytes: int  # of the input, if it is one array
    start: int  # in nanoseconds of the monotonic clock, which a host's processes share
    end: int | None  # None if the process ended inside the call
    error: str


class _Writer:
    """A process's two files: a ring of records, and the metadata that they refer to, by line."""

    def __init__(self, folder: str, pid: int) -> None:
        self.pid = pid
        self._slots, self._newest = itertools.count(), 0
        stem = os.path.join(folder, f"{job.current().rank}-{monotonic_ns()}-{pid}")
        self._metadata = os.open(f"{stem}.metadata", os.O_WRONLY | os.O_CREAT)
        self._calls = os.open(f"{stem}.calls", os.O_WRONLY | os.O_CREAT)
        self._lines = itertools.count()
        self._lock = threading.RLock()
        self.intern = cache(self.append)

    def append(self, value: Hashable) -> int:
        with self._lock:
            os.write(self._metadata, json.dumps(value).encode() + b"\n")
            return next(self._lines)

    def take_slot(self) -> int:
        slot = self._newest = next(self._slots)
        return slot

    def record(self, slot: int, *fields: int) -> None:
        if self._newest - slot < KEPT_CALLS:  # a receive may outlast its place in the ring
            os.pwrite(self._calls, _RECORD.pack(*fields), slot % KEPT_CALLS * _RECORD.size)


_writer = cache(_Writer)


class Tracer:
    """An observer, which records a communicator's collectives, sends and receives in `folder`."""

    def __init__(self, folder: str, member: Membership) -> None:
        from distops._core import call_site

        self._writer, self._call_site = _writer(folder, os.getpid()), call_site
        self._member = self._writer.append(member)
        self._order = itertools.count()

    def __call__(self, name: str, first: Any) -> End | None:
        writer = self._writer
        # The communicator turns away a forked child, unseen by the peers.
        if os.getpid() != writer.pid:
            return None
        if name.lower().endswith("probe"):  # polling would push all else out of the ring
            return None
        intern, slot = writer.intern, writer.take_slot()
        nbytes = 0 if name.startswith("recv") else getattr(first, "nbytes", 0)
        facts = (
            self._member,
            _UNORDERED if is_transfer(name) else next(self._order),
            intern((name, self._call_site())),
            threading.get_native_id(),
            nbytes if isinstance(nbytes, int) else 0,
            monotonic_ns(),
        )
        writer.record(slot, *facts, 0, intern(""))
        return lambda error: writer.record(
            slot, *facts, monotonic_ns(), intern("" if error is None else type(error).__name__)
        )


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
        *lines, _unfinished = self.path.with_suffix(".metadata").read_text().split("\n")
        metadata = [json.loads(line) for line in lines]

        @cache
        def membership(line: int) -> Membership:
            comm, ranks, rank = metadata[line]
            return Membership(comm, tuple(ranks), rank)

        entries = []
        for member, order, call, thread, nbytes, start, end, error in records:
            if start:  # a thread may die between taking a slot and filling it
                name, site = metadata[call]
                facts = name, site, thread, nbytes, start, end or None, metadata[error]
                entries.append(
                    Entry(membership(member), None if order == _UNORDERED else order, *facts)
                )
        return sorted(entries, key=lambda entry: entry.start)


def logs(folder: Path) -> list[Log]:
    """Return the logs in `folder`, by rank."""
    names = ((path.stem.split("-"), path) for path in folder.glob("*.calls"))
    return sorted(Log(int(rank), int(opened), path) for (rank, opened, _), path in names)
