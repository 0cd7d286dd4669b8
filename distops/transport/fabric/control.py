"""libfabric as the engine between hosts: whom a process calls, whom it lets in, and who has died.

Connections are made when they are first needed, by a thread that also reads all control messages.
Only those of control messages, the links, tell of a death: survivors close the others too.
"""

import errno
import itertools
import logging
import marshal
import resource
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from distops._core import Fabric, FabricEvent, Wire
from distops.errors import BackendUnavailable
from distops.transport.fabric import greeting, library
from distops.transport.fabric.greeting import Greeter, Greeting, Purpose, RefusedError
from distops.transport.hosts.control import Control
from distops.waits import watch
from distops.waits.own import LibraryThread

_FAREWELL_SECONDS = 0.4  # for the last messages to leave
_PAUSE_SECONDS = 0.01
_MOST_LINKS = 32  # past these, questions go by way of other ranks
_DESCRIPTORS = 1 << 16
_OUTGOING = 2  # as in the core's Route
_SILENCE = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN)
_OWN_FAULTS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EADDRNOTAVAIL)

_open: set["FabricControl"] = set()


class Card(NamedTuple):
    """What it takes to call a process."""

    ip: str
    port: int
    challenge: bytes


class Refusal(NamedTuple):
    error: int
    answer: bytes


class _Wire(NamedTuple):
    rank: int
    members: Sequence[int]
    numbers: Sequence[int]


def close_all() -> None:
    for control in _open.copy():
        control._end()


class FabricControl(Control):
    name, outlives_a_rank = "fabric", True

    def __init__(self, rank: int, size: int, ip: str, find_token: Callable[[], bytes]) -> None:
        super().__init__(rank, size)
        path, token = library.path(), find_token()
        _allow_descriptors()
        try:
            self._fabric = Fabric(path, ip)
            port = self._fabric.listen(ip, 0)
        except OSError as error:
            raise BackendUnavailable(
                f"libfabric's tcp provider does not start on {ip} ({error.strerror}). Check that "
                "FI_PROVIDER does not leave it out, and that the interface is up."
            ) from None
        self._greeter = Greeter(token)
        self.card = Card(ip, port, self._greeter.challenge)
        self.cards: Sequence[Card] = ()
        self.refusal: Refusal | None = None  # of the last `knock`
        self.has_entered = False
        self.wrong_tokens = 0
        self._numbers = itertools.count()
        self._links: dict[int, list[int]] = {}  # each rank's connections. The first carries ours.
        self._linked: dict[int, int] = {}  # each one's rank
        self._greetings: dict[int, bytes] = {}  # of calls that have not been answered
        self._has_fallen_silent: set[int] = set()
        self._wires: dict[int, _Wire | None] = {}
        self._called: dict[int, set[int]] = {}  # each wire's connections
        self._news = threading.Semaphore(0)
        self._thread = LibraryThread(target=self._serve, name="distops fabric", daemon=True)
        self._thread.start()
        _open.add(self)

    def is_running(self) -> bool:
        return self._fabric.is_usable()

    def open_door(self, ip: str, port: int) -> None:
        """Listen there too, for ranks that know no card yet."""
        self._fabric.listen(ip, port)

    def close_door(self, port: int) -> None:
        self._fabric.stop_listening(port)

    def knock(self, door: Card) -> None:
        """Call rank 0. In time `has_entered`, or there is a `refusal`."""
        with self._lock:
            self.refusal = None
            self._call(0, door, Purpose.JOINING)

    def has_callers(self) -> bool:
        return bool(self._linked)

    def link(self, ranks: Iterable[int]) -> None:
        with self._lock:
            for rank in ranks:
                is_there = rank not in self.dead and rank not in self.exiting
                if is_there and rank not in self._links and self.cards:
                    self._call(rank, self.cards[rank], Purpose.CONTROL)

    def linked(self) -> list[int]:
        with self._lock:
            return list(self._links)

    def pause(self, waited: float) -> None:
        self._news.acquire(timeout=min(max(waited / 8, _PAUSE_SECONDS / 10), _PAUSE_SECONDS))

    def flush(self) -> None:
        is_own_thread = threading.current_thread() is self._thread  # as the collector may run in it
        end = time.monotonic() + _FAREWELL_SECONDS * (not is_own_thread)
        while self._fabric.has_unsent() and time.monotonic() < end:
            time.sleep(_PAUSE_SECONDS / 100)

    def number_wire(self) -> int:
        with self._lock:
            self._wires[number := super().number_wire()] = None
            self._called[number] = set()
            return number

    def open_wire(self, rank: int, members: Sequence[int], numbers: Sequence[int]) -> Wire:
        self._wires[numbers[rank]] = _Wire(rank, members, numbers)
        return self._fabric.wire(numbers[rank], len(members))

    def close_wire(self, number: int) -> None:
        with self._lock:
            del self._wires[number]
            self._greeter.forget(number)  # no later wire has its number
            for connection in self._called.pop(number):
                self._greetings.pop(connection, None)
                self._fabric.drop(connection)

    def _send(self, rank: int, message: bytes) -> None:
        self.link([rank])
        if connections := self._links.get(rank):
            self._fabric.send(connections[0], message)

    def _next_hop(self, rank: int) -> int:
        if rank in self._links or len(self._links) < _MOST_LINKS:
            return rank
        distance = (rank - self.rank) % self.size
        return (self.rank + (1 << distance.bit_length() - 1)) % self.size

    def _end(self) -> None:
        _open.discard(self)
        if not self.is_running():
            return
        watch.use_carrier(self, False)
        self.send(list(self._links), "", "exiting")
        self.flush()
        self._fabric.close()
        if threading.current_thread() is not self._thread:
            self._thread.join(_FAREWELL_SECONDS)

    def _serve(self) -> None:
        while events := self._fabric.wait():
            with self._lock:
                for event in events:
                    try:
                        self._handle(*event)
                    except Exception:  # or no death would be noticed from here on
                        logging.getLogger("distops").exception("distops: a control message failed")
            self._news.acquire(blocking=False)
            self._news.release()

    def _handle(self, event: FabricEvent, connection: int, error: int, data: bytes) -> None:
        match event:
            case FabricEvent.CALL:
                try:
                    admitted = self._admit(self._greeter.hear(data))
                except RefusedError as refused:
                    self.wrong_tokens += refused.answer == greeting.WRONG_TOKEN
                    self._fabric.reject(connection, refused.answer)
                else:
                    self._fabric.accept(connection, admitted, self._greeter.answer(data))
            case FabricEvent.CONNECTED:
                sent = self._greetings.get(connection)
                if sent is None or self._greeter.is_answer(data, sent):
                    self._greetings.pop(connection, None)
                    self._fabric.trust(connection)
                    self.has_entered = True
                else:
                    self._fabric.drop(connection)
                    self._note_end(connection, errno.EACCES, greeting.WRONG_TOKEN)
            case FabricEvent.ENDED:
                self._note_end(connection, error, data)
            case FabricEvent.MESSAGE if connection in self._linked:
                self._read(self._linked[connection], *marshal.loads(data))
            case FabricEvent.WANTED:
                self._want(connection)

    def _admit(self, heard: Greeting) -> int:
        if heard.size != self.size:
            raise RefusedError(greeting.WRONG_SIZE + str(self.size).encode())
        is_known = heard.rank == self.rank or heard.rank in self._links
        if heard.purpose == Purpose.JOINING and (is_known or self.cards):
            raise RefusedError(greeting.TAKEN)
        if heard.rank in self.dead:
            raise RefusedError(greeting.UNWANTED)
        if heard.purpose >= Purpose.CONTROL:
            return self._new_link(heard.rank)
        if (connections := self._called.get(heard.wire)) is None:
            self._greeter.forget(heard.wire)
            raise RefusedError(greeting.UNWANTED)
        connections.add(connection := Fabric.data_connection(heard.wire, heard.peer, heard.purpose))
        return connection

    def _new_link(self, rank: int) -> int:
        self._linked[connection := next(self._numbers)] = rank
        self._links.setdefault(rank, []).append(connection)
        return connection

    def _call(self, rank: int, card: Card, purpose: Purpose) -> None:
        self._connect(self._new_link(rank), card, Greeting(purpose, self.rank, self.size))

    def _connect(self, connection: int, card: Card, said: Greeting) -> None:
        self._greetings[connection] = data = self._greeter.greet(said, card.challenge)
        self._fabric.connect(connection, card.ip, card.port, data)

    def _want(self, connection: int) -> None:
        """For collectives the higher rank calls: on one connection, ACKs ride with data."""
        number, peer, route = Fabric.describe(connection)
        if (wire := self._wires.get(number)) is None:
            return
        member, own, theirs = wire.members[peer], (number, wire.rank), (wire.numbers[peer], peer)
        self.link([member])  # over which it says that it has closed, and not failed
        if route == _OUTGOING or member < self.rank:
            self._call_for_data(member, route, own, theirs)
        else:
            self.send([member], "", "call", (route, theirs, own))

    def _call_for_data(
        self, member: int, route: int, own: tuple[int, int], theirs: tuple[int, int]
    ) -> None:
        """Each end is a wire's number and the rank on it."""
        connection = Fabric.data_connection(own[0], theirs[1], route)
        if (connections := self._called.get(own[0])) is not None and connection not in connections:
            connections.add(connection)
            purpose = Purpose.TRANSFERS if route == _OUTGOING else Purpose.COLLECTIVES
            said = Greeting(purpose, self.rank, self.size, theirs[0], own[1])
            self._connect(connection, self.cards[member], said)

    def _note_end(self, connection: int, error: int, answer: bytes) -> None:
        was_calling = self._greetings.pop(connection, None) is not None and bool(error)
        if (rank := self._unlink(connection)) is None:
            return
        if was_calling and not self.cards:
            self.refusal = Refusal(error, answer)
            return
        # Only a rank that has gone refuses a call. If it died, its neighbours will say so.
        if not was_calling or error in _SILENCE:
            self._has_fallen_silent.add(rank)
        if rank in self._links or rank in self.exiting or error in _OWN_FAULTS:
            return
        if rank in self._has_fallen_silent:
            self._note_death(rank)
        else:
            self.exiting.add(rank)

    def _unlink(self, connection: int) -> int | None:
        if (rank := self._linked.pop(connection, None)) is not None:
            self._fabric.drop(connection)
            self._links[rank].remove(connection)
            if not self._links[rank]:
                del self._links[rank]
        return rank

    def _read(self, source: int, key: str, kind: str, content: Any) -> None:
        if kind == "call":
            self._call_for_data(source, *content)
        else:
            super()._read(source, key, kind, content)


def _allow_descriptors() -> None:
    """Each communicator has connections of its own, for which the usual 1,024 are soon too few."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (wanted := min(hard, _DESCRIPTORS)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
