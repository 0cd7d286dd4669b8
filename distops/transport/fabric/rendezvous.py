"""How ranks that know only rank 0's address find each other.

Rank 0 listens there while they join, and gives all the others' cards. It also listens on an
abstract Unix socket. If all come to that, they share a host and need neither libfabric nor a port.
"""

import hmac
import os
import socket
import sys
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from typing import NamedTuple

from distops import job
from distops._core import Presence, digest
from distops.errors import BackendUnavailable, CollectiveTimeout, MismatchError, PeerLostError
from distops.system import host
from distops.system.credentials import is_same_user
from distops.transport import failures
from distops.transport.contract import LeftAmong, none_left
from distops.transport.fabric import addresses, greeting, token
from distops.transport.fabric.control import Card, FabricControl, Refusal
from distops.transport.hosts.monitor import Monitor
from distops.waits import watch
from distops.waits.own import LibraryThread

# A nonce of ranks that share a host, or else their engine. Its maker must `release` that.
Meeting = str | FabricControl

# Is told why a meeting in its thread is waiting, for a notice of its own.
hint_listener: ContextVar[Callable[[str], None]] = ContextVar("hint", default=lambda hint: None)

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.1
_NEIGHBOUR_SECONDS = 2.0  # after which rank 0 may be another user's, on an address of this host
_LATECOMER_SECONDS = 2.0
_WARNING_SECONDS = 10.0
_ELSEWHERE, _FAILED, _OVERDUE, _STRANGER = b"-", b"!", b"?", b"#"
_TOKEN_CURE = f"Give all ranks the same token or {token.VARIABLE}, and each job a port of its own."
_ANSWER_SECONDS = 0.3
_SWEEP_SECONDS_A_RANK = 0.001  # between asking about all ranks, each of which costs a socket

_lingering: dict[str, LibraryThread] = {}  # each keeps the door of a meeting that has failed


class Rendezvous(NamedTuple):
    address: str
    rank: int
    size: int
    timeout: float
    secret: bytes | None = None
    left_among: LeftAmong = none_left
    doubt: str = ""  # why there may be no job to wait for

    def meet(self) -> Meeting:
        name, port = addresses.split(self.address)
        wait = _Wait(self)
        while True:
            try:
                ip = addresses.resolve(name)
                break
            except OSError as error:  # a container's name appears only once it has started
                wait.pause([0], f"The name {name!r} has no address ({error.strerror}).")
        # Not by the host's name, which ranks may spell differently.
        local = f"\0distops-{digest(f'{host.identity()} {port} {self.size}'.encode()):x}"
        with ExitStack() as stack:
            side = _Host if self.rank == 0 else _Visitor
            meeting = side(self, Card(ip, port, b""), local, wait, stack).meet()
            if isinstance(meeting, FabricControl):
                meeting.hold()
            return meeting


class _Wait:
    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous, self._start = rendezvous, time.monotonic()
        self.is_over = False  # for another rank
        self._sweep_at = 0.0
        self.owes_notice = bool(rendezvous.doubt)  # since the wait may be in vain

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def check(self, awaited: Collection[int], hint: str, extra: float = 0.0) -> None:
        it, timeout = self._rendezvous, self._rendezvous.timeout
        hint_listener.get()(hint)
        if lost := self._lost(awaited):
            raise failures.lost(dict.fromkeys(lost, Presence.EXPECTED))
        if self.seconds > timeout + extra or self.is_over:
            error = failures.timed_out(sorted(awaited), timeout)
            raise _explained(error, hint, self._doubt())
        if self.owes_notice and self.seconds > _WARNING_SECONDS:
            self.owes_notice = False
            # No warning, which a filter could turn into the failure of a job that starts slowly.
            notice = _sentences(f"distops: rank {it.rank} is waiting.", hint, self._doubt())
            print(notice, file=sys.stderr, flush=True)
        watch.tick(self.seconds, timeout)

    def _doubt(self) -> str:
        it = self._rendezvous
        return it.doubt and f"The ranks meet at {it.address}. {it.doubt}"

    def _lost(self, awaited: Collection[int]) -> list[int]:
        """Any rank counts, since rank 0 may have given up already because of it."""
        it = self._rendezvous
        if self.seconds >= self._sweep_at:
            self._sweep_at = self.seconds + it.size * _SWEEP_SECONDS_A_RANK
            awaited = range(it.size)
        return list(it.left_among([rank for rank in awaited if rank != it.rank]))

    def pause(
        self, awaited: Collection[int], hint: str, control: FabricControl | None = None
    ) -> None:
        self.check(awaited, hint)
        if control:
            control.pause(self.seconds)
        else:
            time.sleep(min(max(self.seconds / 20, _SHORTEST_PAUSE), _LONGEST_PAUSE))


def _sentences(*texts: str) -> str:
    return " ".join(filter(None, texts))


def _explained(error: CollectiveTimeout, *causes: str) -> CollectiveTimeout:
    if not any(causes):
        return error
    explained = CollectiveTimeout(_sentences(str(error), *causes), error.ranks)
    explained.held_up_by = error.ranks  # or init() would word it again, without the causes
    return explained


def _linger(monitor: Monitor, stack: ExitStack) -> None:
    """One that comes a little late would find nobody, and blame rank 0 at its timeout."""
    end = time.monotonic() + _LATECOMER_SECONDS
    with stack:
        while time.monotonic() < end and not all(map(monitor.presence, monitor.absent())):
            monitor.control.pause(_LATECOMER_SECONDS)


class _Side:
    def __init__(
        self, rendezvous: Rendezvous, door: Card, local: str, wait: _Wait, stack: ExitStack
    ) -> None:
        self._it, self._door, self._local = rendezvous, door, local
        self._wait, self._stack = wait, stack
        # Only tests divide a machine into hosts, and only they could reach such an address.
        self._is_alone = addresses.is_loopback(door.ip) and not host.is_divided()

    def _proof(self) -> bytes:
        """Stands for a given token on the Unix socket. A user's ranks share the file's anyway."""
        secret = self._it.secret or token.given()
        return hmac.digest(secret, self._local.encode(), "sha256").hex().encode() if secret else b""

    def _start(self) -> FabricControl:
        it = self._it
        ip = addresses.own(self._door.ip)
        control = FabricControl(it.rank, it.size, ip, lambda: it.secret or token.find())
        self._stack.callback(control.release)
        return control

    def _swap_cards(
        self, control: FabricControl, meanwhile: Callable[[], object] = lambda: None
    ) -> FabricControl:
        def left_among(ranks: Collection[int]) -> Iterable[int]:
            meanwhile()
            return self._it.left_among(ranks)

        monitor = Monitor(control, "cards", range(control.size), self._it.timeout)
        monitor.says_goodbye = False
        self._stack.callback(monitor.close)
        try:
            cards = monitor.gather(tuple(control.card), left_among, self._wait.seconds)
        except PeerLostError:
            if control.rank == 0:
                arguments = monitor, self._stack.pop_all()
                _lingering[self._local] = LibraryThread(None, _linger, "distops door", arguments)
            raise
        control.cards = [Card(*card) for card in cards]
        return control


class _Host(_Side):
    def meet(self) -> Meeting:
        if earlier := _lingering.pop(self._local, None):
            earlier.join()
        self._listener = self._stack.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.setblocking(False)
        try:
            self._listener.bind(self._local)
        except OSError:
            raise self._taken("another job's rank 0 is there") from None
        self._listener.listen(job.MAX_RANKS)
        self._visitors: dict[int, socket.socket] = {}
        self._had_stranger = False
        try:
            return self._await_ranks()
        except (PeerLostError, CollectiveTimeout) as error:
            self._receive()
            self._answer(_FAILED + failures.encode(error))
            raise
        finally:
            if thread := _lingering.get(self._local):
                thread.start()

    def _await_ranks(self) -> Meeting:
        control, lack = None, ""
        if not self._is_alone:
            try:
                control = self._start()
            except BackendUnavailable as error:  # which matters only if a rank is elsewhere
                lack = f"No rank of another host can join: {error}"
                self._wait.owes_notice = True
            else:
                self._open_door(control)
        while self._receive() < self._it.size - 1:
            if control and control.has_callers():
                return self._gather(control)
            absent = set(range(1, self._it.size)) - self._visitors.keys()
            self._wait.is_over = any(map(_is_overdue, self._visitors.values()))
            self._wait.pause(absent, lack or self._hint(control), control)
        self._answer((nonce := job.new_nonce()).encode())
        return nonce

    def _open_door(self, control: FabricControl) -> None:
        ip, port, _ = self._door
        try:  # the address may be one that the network translates
            control.open_door(ip if addresses.is_own(ip) else control.card.ip, port)
        except OSError as error:
            raise self._taken(os.strerror(error.errno or 0)) from None
        self._stack.callback(control.close_door, port)

    def _taken(self, cause: str) -> BackendUnavailable:
        return BackendUnavailable(
            f"rank 0 cannot listen at {self._it.address}: {cause}. Choose another port."
        )

    def _gather(self, control: FabricControl) -> FabricControl:
        def send_on() -> None:
            self._receive()
            self._answer(_ELSEWHERE)

        send_on()
        try:
            return self._swap_cards(control, send_on)
        except CollectiveTimeout as error:
            raise _explained(error, self._hint(control)) from None

    def _hint(self, control: FabricControl | None) -> str:
        if self._had_stranger:
            return f"A caller on this host had another token. {_TOKEN_CURE}"
        if control is None:
            return f"No other host can reach {self._it.address}."
        return f"A caller had another token. {token.CURE}" if control.wrong_tokens else ""

    def _receive(self) -> int:
        """Return how many ranks wait on the Unix socket."""
        with suppress(BlockingIOError):
            while True:
                visitor = self._stack.enter_context(self._listener.accept()[0])
                with suppress(OSError, ValueError):
                    if is_same_user(visitor):
                        self._admit(visitor)
        return len(self._visitors)

    def _admit(self, visitor: socket.socket) -> None:
        visitor.settimeout(_NEIGHBOUR_SECONDS)
        number, _, proof = visitor.recv(128).rstrip(_OVERDUE).partition(b" ")
        rank = int(number)
        visitor.setblocking(False)
        if hmac.compare_digest(proof, self._proof()):
            self._visitors[rank] = visitor
        else:
            self._had_stranger = True
            with visitor:
                visitor.sendall(_STRANGER, socket.MSG_NOSIGNAL)

    def _answer(self, word: bytes) -> None:
        if word != _ELSEWHERE:
            self._listener.close()  # first, or a rank that meets again could come to this one
        while self._visitors:
            with suppress(OSError):
                self._visitors.popitem()[1].sendall(word, socket.MSG_NOSIGNAL)


def _is_overdue(visitor: socket.socket) -> bool:
    with suppress(OSError):
        return visitor.recv(1) == _OVERDUE
    return False


class _Visitor(_Side):
    def meet(self) -> Meeting:
        control, hint = None, f"Nothing listens at {self._it.address}."
        may_be_near = addresses.is_own(self._door.ip)
        while True:
            word = self._visit() if may_be_near else None
            if word == _STRANGER:
                raise BackendUnavailable(
                    f"rank 0 at {self._it.address} has another token. {_TOKEN_CURE}"
                )
            if word and word.startswith(_FAILED):
                raise failures.decode(word[1:])
            if word and word != _ELSEWHERE:
                return word.decode()
            is_late = self._wait.seconds > _NEIGHBOUR_SECONDS and not self._is_alone
            if word or not may_be_near or host.is_divided():
                control = control or self._start()
            elif is_late and not control:
                with suppress(BackendUnavailable):
                    control = self._start()
            if control:
                if (refusal := self._enter(control)) is None:
                    return self._swap_cards(control)
                hint = (
                    f"The last call to {self._it.address} ended in: {os.strerror(refusal.error)}."
                )
            self._wait.pause([0], hint)

    def _visit(self) -> bytes | None:
        with socket.socket(socket.AF_UNIX) as line:
            if line.connect_ex(self._local) or not is_same_user(line):
                return None
            line.settimeout(_LONGEST_PAUSE / 5)
            with suppress(ConnectionError):
                line.sendall(b"%d %b" % (self._it.rank, self._proof()), socket.MSG_NOSIGNAL)
                while True:
                    with suppress(TimeoutError):
                        return line.recv(1 << 17)
                    if self._wait.seconds > self._it.timeout:  # only rank 0 knows who is missing
                        line.sendall(_OVERDUE, socket.MSG_NOSIGNAL)
                    self._wait.check([0], "", _ANSWER_SECONDS)
            return None

    def _enter(self, control: FabricControl) -> Refusal | None:
        """Return why rank 0 is not there so far, or raise why it will never let this rank in."""
        door, it = self._door, self._it
        while True:
            control.knock(door)
            while not (control.has_entered or control.refusal):
                self._wait.pause([0], f"Nothing answers at {it.address}.", control)
            if (refusal := control.refusal) is None:
                return None
            reason, rest = refusal.answer[:1], refusal.answer[1:]
            if reason == greeting.CHALLENGE and rest and not door.challenge:
                door = door._replace(challenge=rest)
            elif reason == greeting.WRONG_TOKEN:
                raise BackendUnavailable(f"rank 0 at {it.address} has another token. {token.CURE}")
            elif reason == greeting.WRONG_SIZE and rest.isdigit():
                raise MismatchError(
                    f"the size is {it.size} here, but {int(rest)} on rank 0 at {it.address}. Give "
                    "all ranks the same, and each job a port of its own."
                )
            elif reason == greeting.TAKEN:
                raise MismatchError(
                    f"the job at {it.address} has a rank {it.rank} already. Give each process a "
                    "rank of its own, and each job a port."
                )
            else:
                return refusal
