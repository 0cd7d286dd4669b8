"""Small notices between ranks, apart from all data: who has left, who is waiting, what failed."""

import marshal
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakMethod

from distops.transport import failures, mpi_library

Reader = Callable[[int, str, Any], None]  # takes the sender, the kind and the content


class Post:
    """One for each MPI communicator that distops is given, shared by all that is made from it.

    It is never freed: MPI would hand unread notices to the next communicator that got its context.
    """

    def __init__(self, comm: Any, timeout: float) -> None:
        self.mpi = mpi_library.load()
        self.joins = 0
        self.comm, request = comm.Idup()
        deadline = time.monotonic() + timeout
        while not request.Test():
            if time.monotonic() > deadline:
                raise failures.timed_out([], timeout)
            os.sched_yield()
        self._lock = threading.RLock()  # a reader may send
        self._outgoing: list[Any] = []
        self._readers: dict[str, WeakMethod[Reader]] = {}
        self._early: defaultdict[str, list[tuple[int, str, Any]]] = defaultdict(list)

    @classmethod
    def of(cls, comm: Any, timeout: float) -> "Post":
        post: Post | None = comm.Get_attr(_attribute())
        if post is None:
            post = cls(comm, timeout)
            comm.Set_attr(_attribute(), post)
        return post

    def listen(self, key: str, reader: Reader) -> None:
        with self._lock:
            self._readers[key] = WeakMethod(reader)
            for notice in self._early.pop(key, ()):
                reader(*notice)
        self.collect()

    def forget(self, key: str) -> None:
        self._readers.pop(key, None)

    def send(self, rank: int, key: str, kind: str, content: Any = None) -> None:
        with self._lock:
            self._outgoing.append(self.comm.Isend(marshal.dumps((key, kind, content), 2), rank))

    def collect(self) -> None:
        """Hand the notices that have come to their readers."""
        status = self.mpi.Status()
        with self._lock:
            # A probe that finds nothing may itself have brought something in.
            while message := self.comm.Improbe(status=status) or self.comm.Improbe(status=status):
                letter = bytearray(status.Get_count())
                message.Recv(letter)
                key, kind, content = marshal.loads(letter)
                if key in self._readers and (reader := self._readers[key]()):
                    reader(status.source, kind, content)
                elif kind == "ready":  # the only kind that can come before its reader
                    self._early[key].append((status.source, kind, content))
            self._outgoing = [request for request in self._outgoing if not request.Test()]


@cache
def _attribute() -> int:
    return int(mpi_library.load().Comm.Create_keyval())
