"""Ranks on this host, as the children of a subreaper."""

import marshal
import os
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial

from distops import mpi4py_alias, origin
from distops.launcher import channel, diagnostics, rendezvous
from distops.launcher.events import Event, Exited, Message, Stopped, from_report
from distops.launcher.output import STDERR, STDOUT, Pipe, Sink
from distops.launcher.ranks import Ranks, allow_descriptors
from distops.launcher.resources import Place

_SUBREAPER = os.path.join(os.path.dirname(__file__), "subreaper.py")
_PACKET_BYTES = 1 << 16
_DESCRIPTORS_PER_RANK = 8  # both ends of three pipes and a channel


class LocalRanks(Ranks):
    """A process for each of `places`, running `command`.

    `with_diagnostics` gives `Raised` events and stacks, if it is Python. `descriptors` are passed
    on, by the numbers that they take there. `subreaper.py` explains `patience`, `will` and
    `blocked`.
    """

    def __init__(
        self,
        command: Sequence[str],
        places: Sequence[Place],
        sink: Sink,
        *,
        channels: bool = False,
        stdin: bool = False,
        with_diagnostics: bool = False,
        directory: str | os.PathLike[str] | None = None,
        environment: Mapping[str, str] = {},
        descriptors: Mapping[int, int] = {},
        patience: float = 0.0,
        will: Sequence[str] = (),
        blocked: Iterable[int] = (),
    ) -> None:
        allow_descriptors(len(places) * _DESCRIPTORS_PER_RANK)
        is_direct = origin.is_without_mpi(places[0].variables)
        users = rendezvous.chosen(environment) if is_direct else {}
        # Unbuffered, so that output is live and a crash loses none.
        environment = {"PYTHONUNBUFFERED": "1", **os.environ, **environment}
        has_alias = is_direct and mpi4py_alias.is_wanted(environment)
        environment = mpi4py_alias.environment_for(environment, has_alias)
        super().__init__(len(places), places[0].variables.get(origin.DISTOPS.sign, ""))
        self._is_paused = False
        self._pipes: list[list[Pipe]] = []
        self._diagnostics: list[diagnostics.DiagnosticsPipe] = []
        self._channels: list[channel.LauncherEnd] = []
        if with_diagnostics:
            environment |= diagnostics.variables(environment)
        with self._resources as ours, ExitStack() as theirs:
            if is_direct:
                port = ours.enter_context(rendezvous.free_port())
                environment |= rendezvous.variables(users, rendezvous.LOOPBACK, port, 0, self.size)
            self._link, far_link = socket.socketpair(type=socket.SOCK_SEQPACKET)
            ours.enter_context(self._link).setblocking(True)
            theirs.enter_context(far_link).setblocking(True)
            self.watch(self._link.fileno(), self._hear_subreaper)
            far_ends = [
                self._connect(rank, sink, channels, with_diagnostics, theirs) | dict(descriptors)
                for rank in range(self.size)
            ]
            # By descriptor, so that `pkill -f` finds the subreaper's witness only with the ranks.
            own = [theirs.enter_context(open(_SUBREAPER, "rb")).fileno(), far_link.fileno()]
            self._subreaper = subprocess.Popen(
                [sys.executable, "-I", "-S", f"/proc/self/fd/{own[0]}", str(own[1]), *command],
                stdin=None if stdin else subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd=directory,
                env=environment,
                pass_fds=[*own, *(fd for ends in far_ends for fd in ends.values())],
                # Not only a process group: a background group may not read the terminal.
                start_new_session=True,
            )
            ours.callback(self._end_subreaper)
            theirs.close()
            self._link.send(marshal.dumps((self.size, patience, [*will], [*map(int, blocked)])))
            for place, ends in zip(places, far_ends, strict=True):
                added = origin.imitation(environment | place.variables) if has_alias else {}
                launched = place._replace(variables=place.variables | added)
                self._link.send(marshal.dumps((*launched, ends)))
            self._resources = ours.pop_all()

    def _connect(
        self, rank: int, sink: Sink, with_channel: bool, with_diagnostics: bool, theirs: ExitStack
    ) -> dict[int, int]:
        """Open a rank's streams, and return its ends by the numbers that they take there."""
        far_ends = {}

        def open_pipe(number: int) -> int:
            near, far_ends[number] = os.pipe()
            self._resources.callback(os.close, near)
            theirs.callback(os.close, far_ends[number])
            return near

        self._pipes.append(
            [Pipe(open_pipe(to), partial(sink, rank, to)) for to in (STDOUT, STDERR)]
        )
        for pipe in self._pipes[rank]:
            self._watch_pipe(pipe)
        if with_diagnostics:
            self._diagnostics.append(
                diagnostics.DiagnosticsPipe(rank, open_pipe(diagnostics.DESCRIPTOR))
            )
            self.watch(self._diagnostics[rank].descriptor, partial(self._read_diagnostics, rank))
        if with_channel:
            near, far = socket.socketpair()
            self._channels.append(channel.LauncherEnd(self._resources.enter_context(near)))
            far_ends[channel.DESCRIPTOR] = theirs.enter_context(far).fileno()
            self._watch_channel(rank)
        return far_ends

    def _end_subreaper(self) -> None:
        self._tell_subreaper(None)
        self._link.shutdown(socket.SHUT_RDWR)
        self._subreaper.wait()

    def _tell_subreaper(self, order: tuple[int, list[int]] | None) -> None:
        with suppress(OSError):  # it was killed
            self._link.send(marshal.dumps(order), socket.MSG_NOSIGNAL)

    def send(self, message: bytes) -> None:
        for rank, end in enumerate(self._channels):
            end.send(message)
            self._watch_channel(rank)

    def signal(self, sig: int, ranks: Iterable[int]) -> None:
        self._tell_subreaper((int(sig), list(ranks)))

    def pause_output(self, is_paused: bool) -> None:
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            for pipes in self._pipes:
                for pipe in pipes:
                    self._watch_pipe(pipe)

    def _watch_pipe(self, pipe: Pipe) -> None:
        if pipe.ended or self._is_paused:
            self.unwatch(pipe.descriptor)
        else:
            self.watch(pipe.descriptor, partial(self._read_output, [pipe]))

    def _watch_channel(self, rank: int) -> None:
        end = self._channels[rank]
        self.watch(end.socket.fileno(), partial(self._exchange, rank), end.awaited)

    def _read_output(self, pipes: Iterable[Pipe]) -> None:
        for pipe in pipes:
            pipe.read()
            if pipe.ended:
                self.unwatch(pipe.descriptor)

    def _read_diagnostics(self, rank: int) -> list[Event]:
        events = self._diagnostics[rank].read()
        if self._diagnostics[rank].ended:
            self.unwatch(self._diagnostics[rank].descriptor)
        return events

    def _exchange(self, rank: int) -> list[Event]:
        messages = self._channels[rank].exchange()
        self._watch_channel(rank)
        if messages:
            self._read_output(self._pipes[rank])
        return [Message(rank, body) for body in messages]

    def _hear_subreaper(self) -> Iterator[Event]:
        while True:
            try:
                packet = self._link.recv(_PACKET_BYTES, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except ConnectionResetError:  # it left an order unread; its reports are still queued
                continue
            if not packet:
                break
            kind, rank, detail = marshal.loads(packet)
            if kind == "exited":
                yield from self._end(rank, detail)
            else:
                yield Stopped(rank, detail) if kind == "stopped" else from_report(rank, detail)
        self.unwatch(self._link.fileno())
        for rank in sorted(self.running):  # the kernel killed them along with their subreaper
            yield from self._end(rank, -9)

    def _end(self, rank: int, status: int) -> Iterator[Event]:
        # With the last, also what the children of the others have written since.
        for pipes in self._pipes if self.running == {rank} else [self._pipes[rank]]:
            self._read_output(pipes)
        yield from self._read_diagnostics(rank) if self._diagnostics else ()
        yield from self._exchange(rank) if self._channels else ()
        yield Exited(rank, status)
