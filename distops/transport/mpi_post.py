"""Small notices between ranks, apart from all data: who has left, who is waiting, what failed."""

import marshal
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any
from weakref import WeakMethod

import numpy as np

from distops.transport import failures, mpi_library

Reader = Callable[[int, str, Any], None]  # takes the sender, the kind and the content


_NEIGHBOURS = 16

_posts: list["Post"] = []


class Post:
    """One for each MPI communicator that distops is given, shared by all that is made from it.

    It is never freed: MPI would hand unread notices to the next communicator that got its context.
    """

    def __init__(self, comm: Any, timeout: float) -> None:
        self.mpi = mpi_library.load()
        self.joins = 0
        self.exiting: set[int] = set()  # the ranks that will join nothing more
        self.comm, request = comm.Idup()
        deadline = time.monotonic() + timeout
        while not request.Test():
            if time.monotonic() > deadline:
                raise failures.timed_out([], timeout)
            os.sched_yield()
        self._lock = threading.RLock()  # a reader may send
        self._outgoing: list[Any] = []
        self._sent, self._received = np.zeros(comm.size, np.int64), 0
        _posts.append(self)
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
            self._sent[rank] += 1
            self._outgoing.append(self.comm.Isend(marshal.dumps((key, kind, content), 2), rank))

    def collect(self) -> None:
        """Hand the notices that have come to their readers."""
        status = self.mpi.Status()
        # Only tag 0: Open MPI makes groups by messages on this communicator, under other tags.
        probe = partial(self.comm.Improbe, tag=0, status=status)
        with self._lock:
            # A probe that finds nothing may itself have brought something in.
            while message := probe() or probe():
                letter = bytearray(status.Get_count())
                message.Recv(letter)
                self._received += 1
                key, kind, content = marshal.loads(letter)
                if kind == "exiting":
                    self.exiting.add(status.source)
                elif key in self._readers and (reader := self._readers[key]()):
                    reader(status.source, kind, content)
                elif kind in ("ready", "failed"):  # a group's other members may be here first
                    self._early[key].append((status.source, kind, content))
            self._outgoing = [request for request in self._outgoing if not request.Test()]


def neighbours(rank: int, size: int) -> list[int]:
    """Return those whom a leaving rank tells, so that leaving takes no message between every pair.

    Whichever of them waits for it tells the rest.
    """
    return [(rank + hop) % size for hop in range(1, min(size, _NEIGHBOURS + 1))]


def drain() -> None:
    """Read every notice that is still on its way, as MPI requires before it is finalised.

    Like MPI_Finalize, this waits for all ranks.
    """
    posts, _posts[:] = _posts[:], []
    for post in posts:
        for rank in neighbours(post.comm.rank, post.comm.size):
            post.send(rank, "", "exiting")
    due = np.zeros((len(posts), 1), np.int64)
    counts = [post.comm.Ireduce_scatter_block(post._sent, due[at]) for at, post in enumerate(posts)]
    while not all(
        request.Test() and post._received >= count and not post._outgoing
        for post, request, count in zip(posts, counts, due, strict=True)
    ):
        time.sleep(0.001)
        for post in posts:
            post.collect()


@cache
def _attribute() -> int:
    return int(mpi_library.load().Comm.Create_keyval())
