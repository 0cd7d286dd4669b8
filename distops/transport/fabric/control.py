"""libfabric as the engine between hosts: whom a process calls, whom it lets in, and who has died.

Connections are made when they are first needed, by a thread that also reads all control messages.
Only those of control messages, the links, tell of a death: survivors close the others too.
"""

import errno
import itertools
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

_FAREWELL_SECONDS = 1.0  # for the last messages to leave
_PAUSE_SECONDS = 0.01
_MOST_LINKS = 32  # past these, questions go by way of other ranks
_SPARE_DESCRIPTORS = 512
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
        _allow_descriptors(3 * size + _SPARE_DESCRIPTORS)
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
        self.wrong_tokens = 0
        self._numbers = itertools.count()
        self._links: dict[int, list[int]] = {}  # each rank's connections. The first carries ours.
        self._linked: dict[int, int] = {}  # each one's rank
        self._greetings: dict[int, bytes] = {}  # of calls that have not been answered
        self._has_fallen_silent: set[int] = set()
        self._refused: set[int] = set()  # which count as exiting, until one hears that they died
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

    def has_entered(self) -> bool:
        with self._lock:
            return any(each not in self._greetings for each in self._links.get(0, ()))

    def has_callers(self) -> bool:
        return bool(self._linked)

    def link(self, ranks: Iterable[int]) -> None:
        with self._lock:
            for rank in ranks:
                is_there = rank not in self.dead and rank not in self.exiting
                if is_there and rank not in self._links and self.cards:
                    self._call(rank, self.cards[rank], Purpose.CONTROL)

    def pause(self, waited: float) -> None:
        self._news.acquire(timeout=min(max(waited / 8, _PAUSE_SECONDS / 10), _PAUSE_SECONDS))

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
        is_own_thread = threading.current_thread() is self._thread  # as the collector may run in it
        end = time.monotonic() + _FAREWELL_SECONDS * (not is_own_thread)
        while self._fabric.has_unsent() and time.monotonic() < end:
            self.pause(0)
        self._fabric.close()
        if not is_own_thread:
            self._thread.join(_FAREWELL_SECONDS)

    def _serve(self) -> None:
        while events := self._fabric.wait():
            with self._lock:
                for event in events:
                    self._handle(*event)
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
        is_data = heard.purpose < Purpose.CONTROL
        if heard.rank in self.dead or (is_data and heard.wire not in self._wires):
            raise RefusedError(greeting.UNWANTED)
        if not is_data:
            return self._new_link(heard.rank)
        connection = Fabric.data_connection(heard.wire, heard.peer, heard.purpose)
        self._called[heard.wire].add(connection)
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
        """The higher rank calls, so that a pair has one connection, whose ACKs ride with data."""
        number, peer, lane = Fabric.describe(connection)
        if (wire := self._wires.get(number)) is None:
            return
        member, theirs = wire.members[peer], wire.numbers[peer]
        if member < self.rank:
            self._call_for_data(member, lane, (number, wire.rank), (theirs, peer))
        else:
            self.send([member], "", "call", (lane, (theirs, peer), (number, wire.rank)))

    def _call_for_data(
        self, member: int, lane: int, own: tuple[int, int], theirs: tuple[int, int]
    ) -> None:
        """Each end is a wire's number and the rank on it."""
        connection = Fabric.data_connection(own[0], theirs[1], lane)
        if own[0] in self._wires and connection not in self._called[own[0]]:
            self._called[own[0]].add(connection)
            said = Greeting(lane, self.rank, self.size, theirs[0], own[1])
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
        if rank in self._links or error in _OWN_FAULTS:
            return
        if rank in self._has_fallen_silent:
            self._note_death(rank)
        else:
            self.exiting.add(rank)
            self._refused.add(rank)

    def _unlink(self, connection: int) -> int | None:
        if (rank := self._linked.pop(connection, None)) is not None:
            self._fabric.drop(connection)
            self._links[rank].remove(connection)
            if not self._links[rank]:
                del self._links[rank]
        return rank

    def _note_death(self, rank: int) -> None:
        has_said_goodbye = rank in self.exiting and rank not in self._refused
        if has_said_goodbye or rank in self.dead or rank == self.rank:
            return
        for connection in list(self._links.get(rank, ())):
            self._unlink(connection)
        self.dead.add(rank)
        self.exiting.discard(rank)
        self.send(list(self._links), "", "dead", rank)

    def _read(self, source: int, key: str, kind: str, content: Any) -> None:
        if kind == "dead":
            self._note_death(content)
        elif kind == "call":
            self._call_for_data(source, *content)
        else:
            super()._read(source, key, kind, content)


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard) if hard >= 0 else count, hard))
