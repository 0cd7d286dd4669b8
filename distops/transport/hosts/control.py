"""Control messages between ranks, apart from all data: who has come or gone, and what failed."""

import itertools
import marshal
import threading
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakMethod

from distops._core import Wire
from distops.waits import watch

Reader = Callable[[int, str, Any], None]  # takes the sender, the kind and the content

# These may come before this rank has joined what they are about.
_EARLY = ("ready", "not joined")


class Control(ABC):
    """An engine's side of a job. All that is joined over it shares it, each under a key.

    It is also the `Carrier` of the questions of distops/waits/ between hosts.
    """

    name: str
    outlives_a_rank: bool  # so it must find deaths, and spread them over few connections
    only_thread = 0

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.exiting: set[int] = set()  # the ranks that will join nothing more
        self.dead: set[int] = set()  # those whose connections to this one ended without a word
        self.joins = itertools.count(1)
        self._lock = threading.RLock()  # a reader may send
        self._users = 1  # its maker, and each that is joined over it
        self._wire_numbers = itertools.count()
        self._far: dict[str, int] = {}  # the ranks on other hosts, by address
        self._readers: dict[str, WeakMethod[Reader]] = {}
        self._parted: dict[str, tuple[Sequence[int], Reader]] = {}
        self._partings: Counter[str] = Counter()  # of the keys whose first member this rank is
        self._early: defaultdict[str, list[tuple[int, str, Any]]] = defaultdict(list)

    def hold(self) -> None:
        with self._lock:
            self._users += 1

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            is_unused = not self._users
        if is_unused:
            self._end()

    def listen(self, key: str, reader: Reader) -> None:
        with self._lock:
            self._readers[key] = WeakMethod(reader)
            for message in self._early.pop(key, ()):
                reader(*message)

    def expect(self, key: str) -> None:
        """Keep the reports of a shrink under it, until this rank listens or forgets it."""
        with self._lock:
            self._early.setdefault(key, [])

    def forget(self, key: str) -> None:
        with self._lock:
            self._readers.pop(key, None)
            self._early.pop(key, None)

    def part(self, key: str, members: Sequence[int], reader: Reader) -> None:
        """This rank will ask nothing more. `reader` answers the others until all have parted.

        The first member counts them. One that dies never parts, so each death keeps a few readers.
        """
        with self._lock:
            self._parted[key] = members, reader
            self.forget(key)
            if members[0] == self.rank:
                self._count_parting(key)
            else:
                self.send(members[:1], key, "parted")

    def send(self, ranks: Iterable[int], key: str, kind: str, content: Any = None) -> None:
        message = marshal.dumps((key, kind, content), 2)
        with self._lock:
            for rank in ranks:
                self._send(rank, message)

    def number_wire(self) -> int:
        """Return a number by which the peers can address a wire that this rank will open."""
        return next(self._wire_numbers)

    def meet(self, addresses: Sequence[str], is_far: Sequence[bool]) -> None:
        self._far = {address: rank for rank, address in enumerate(addresses) if is_far[rank]}
        watch.meet(addresses)
        watch.use_carrier(self, bool(self._far))

    def reaches(self, address: str) -> bool:
        return address in self._far

    def carry(self, address: str, packet: bytes) -> bool:
        if (rank := self._far.get(address)) is not None:
            self._relay(rank, packet)
        return rank is not None

    def link(self, ranks: Iterable[int]) -> None:  # noqa: B027
        """See to it that their deaths are noticed."""

    def linked(self) -> list[int]:
        """Return the ranks that would notice this one's death."""
        return []

    def pump(self) -> None:  # noqa: B027
        """Read messages now and then, if no thread of its own does."""

    def collect(self) -> None:  # noqa: B027
        """The same, at once."""

    def flush(self) -> None:  # noqa: B027
        """Give what has been sent a moment to leave, since the process may end next."""

    def note_failure(self) -> None:  # noqa: B027
        """Something that was joined over it is broken."""

    @abstractmethod
    def is_running(self) -> bool:
        """Whether this process may still use it. A forked child may not."""

    @abstractmethod
    def pause(self, waited: float) -> None:
        """Wait a little for messages."""

    @abstractmethod
    def open_wire(self, rank: int, members: Sequence[int], numbers: Sequence[int]) -> Wire:
        """`rank` is this one's place in `members`, and `numbers` are theirs for the wire."""

    def close_wire(self, number: int) -> None:  # noqa: B027
        """Also for a number whose wire was never opened."""

    @abstractmethod
    def _send(self, rank: int, message: bytes) -> None:
        """Never waits. Messages to one rank keep their order."""

    @abstractmethod
    def _end(self) -> None: ...

    def _count_parting(self, key: str) -> None:
        self._partings[key] += 1
        if key in self._parted and self._partings[key] == len(members := self._parted[key][0]):
            del self._parted[key], self._partings[key]
            self.send(members[1:], key, "all parted")

    def _note_death(self, rank: int) -> None:
        self.dead.add(rank)
        for key in list(self._readers):
            self._read(rank, key, "silent", None)

    def _next_hop(self, rank: int) -> int:
        return rank

    def _relay(self, rank: int, packet: bytes) -> None:
        if rank == self.rank:
            watch.deliver(packet)
        else:
            self.send([self._next_hop(rank)], "", "packet", (rank, packet))

    def _read(self, source: int, key: str, kind: str, content: Any) -> None:
        if kind == "exiting":
            self.exiting.add(source)
        elif kind == "packet":
            self._relay(*content)
        elif kind == "parted":
            self._count_parting(key)
        elif kind == "all parted":
            self._parted.pop(key, None)
        elif key in self._readers and (reader := self._readers[key]()):
            reader(source, kind, content)
        elif key in self._parted:
            self._parted[key][1](source, kind, content)
        elif kind in _EARLY or (kind == "here" and key in self._early):
            self._early[key].append((source, kind, content))
