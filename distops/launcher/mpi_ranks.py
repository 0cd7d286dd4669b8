"""Ranks that mpiexec starts, each beneath a wrapper that reports to the launcher."""

import os
import pickle
import signal
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from distops import job
from distops.launcher import channel, mpi_link, mpi_wrapper, mpiexec, rendezvous
from distops.launcher.events import Collapsed, Deserted, Event, Exited, Finishing, StartedMpi
from distops.launcher.local_ranks import LocalRanks
from distops.launcher.mpi_wrapper import Arrived, Printed, Start
from distops.launcher.output import Lines, Sink
from distops.launcher.ranks import SILENCE_SECONDS, STEP_SECONDS, Ranks, allow_descriptors
from distops.launcher.resources import Place
from distops.launcher.signals import PASSED_ON

_CLEAN_UP_SECONDS = 5.0  # for the wrappers and mpiexec to remove their files


class MpiRanks(Ranks):
    """`size` processes that run `command`. The options are those of `LocalRanks`.

    `say` takes the lines that mpiexec itself prints.

    mpiexec kills a job as soon as it sees a rank go, so it sees only those that exit with 0. Open
    MPI's then tells whether they had finalised MPI, which under Hydra the wrapper sees itself.
    """

    def __init__(
        self,
        command: Sequence[str],
        size: int,
        sink: Sink,
        say: Callable[[str], None],
        *,
        hosts: Mapping[str, int] | None = None,
        channels: bool = False,
        stdin: bool = False,
        with_diagnostics: bool = False,
        directory: str | os.PathLike[str] | None = None,
        environment: Mapping[str, str] = {},
    ) -> None:
        self._mpiexec = found = mpiexec.find()
        allow_descriptors(2 * size)
        super().__init__(size, job.new_nonce())
        self._sink, self._say = sink, say
        self._links: dict[int, channel.LauncherEnd] = {}
        self._awaited = set(range(size + stdin))  # one more connection carries rank 0's input
        self._unproven: dict[socket.socket, bytes] = {}
        self._users = rendezvous.chosen(environment)
        self._arrivals: dict[int, Arrived] = {}
        self._has_started = False  # no rank does until all wrappers have come
        self._early: list[bytes] = []  # messages from before that
        self._is_paused = False
        self._in_mpi: set[int] = set()
        self._finishing: dict[int, int] = {}
        self._released: list[int] = []
        self._absent: list[int] = []  # exited without having started MPI
        self._is_incomplete = False  # MPI_Finalize may wait for ever
        self._is_given_up = False
        task = mpi_wrapper.Task(list(command), self.nonce, channels, stdin, with_diagnostics)
        words, variables = found.command(size, hosts)
        with self._resources as resources:
            self._listener, self._contact = mpi_link.listen()
            resources.enter_context(self._listener)
            self.watch(self._listener.fileno(), self._accept)
            variables |= {**environment, mpi_link.VARIABLE: self._contact.encode()}
            self._lines = Lines(self._quote)
            # Beneath a subreaper, so that nothing of it outlives this process.
            self._process = LocalRanks(
                [*words, *found.exporting(variables), *task.command_line()],
                [Place(job.Job(job.new_nonce(), 0, 1).liveness_socket(0), {}, [])],
                self._lines.take,
                directory=directory,
                environment=variables,
                patience=_CLEAN_UP_SECONDS,
                blocked=PASSED_ON,  # or a scheduler that signals all would have it end the job
            )
            resources.enter_context(self._process)
            resources.callback(self._hang_up)
            self.watch(self._process.fileno(), self._hear_mpiexec)
            self._resources = resources.pop_all()

    def _hang_up(self) -> None:
        """Each wrapper then kills its rank and exits, and mpiexec ends as after any job."""
        self._stop_listening()
        for link in self._links.values():
            with suppress(OSError):
                link.socket.shutdown(socket.SHUT_RDWR)  # a forked child may hold it too
            link.socket.close()

    def send(self, message: bytes) -> None:
        self._early += [message] if not self._has_started else []
        self._order(self._links, "send", message)

    def signal(self, sig: int, ranks: Iterable[int]) -> None:
        ranks = self.running.intersection(ranks)
        self._order(ranks, "signal", int(sig), [0])
        if sig == signal.SIGKILL:
            self._later(SILENCE_SECONDS, partial(self._write_off, ranks, -sig))
        if sig == signal.SIGKILL or sig in job.ENDING:
            unborn = set() if self._has_started else ranks
            self._awaited -= unborn
            self._later(0, partial(self._write_off, unborn, -sig))

    def pause_output(self, is_paused: bool) -> None:
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            self._order(self._links, "pause_output", is_paused)

    def _order(self, ranks: Iterable[int], *order: object) -> None:
        for rank in self._links.keys() & ranks if self._has_started else ():
            self._links[rank].send(pickle.dumps(order))
            self._watch_link(rank)

    def _watch_link(self, rank: int) -> None:
        link = self._links[rank]
        self.watch(link.socket.fileno(), partial(self._hear_wrapper, rank), link.awaited)

    def _accept(self) -> None:
        with suppress(OSError):
            connection, _ = self._listener.accept()
            connection.setblocking(False)
            self._unproven[connection] = b""
            self.watch(connection.fileno(), partial(self._hear_greeting, connection))
        if len(self._unproven) > self.size + 64:  # silent strangers must not use up descriptors
            self._forget(next(iter(self._unproven))).close()

    def _forget(self, connection: socket.socket) -> socket.socket:
        del self._unproven[connection]
        self.unwatch(connection.fileno())
        return connection

    def _hear_greeting(self, connection: socket.socket) -> None:
        try:
            chunk = connection.recv(mpi_link.GREETING_BYTES - len(self._unproven[connection]))
        except OSError:
            chunk = b""
        self._unproven[connection] = greeting = self._unproven[connection] + chunk
        if chunk and len(greeting) < mpi_link.GREETING_BYTES:
            return
        number = mpi_link.check(self._forget(connection), self._contact, greeting)
        if number is None or number not in self._awaited:
            connection.close()
            return
        mpi_link.welcome(connection, self._contact, number)
        self._awaited.remove(number)
        if number == self.size:
            connection.setblocking(True)
            mpi_link.carry_input(os.dup(0), connection.detach())
        else:
            self._links[number] = channel.LauncherEnd(connection)
            self._watch_link(number)
        if not self._awaited:
            self._stop_listening()

    def _start_ranks(self) -> None:
        arrivals = [self._arrivals[rank] for rank in range(self.size)]
        hosts = {host: n for n, host in enumerate(dict.fromkeys(each.host for each in arrivals))}
        # An address that a connection has used, since a host's name may be known only to ssh.
        first, routes = arrivals[0], [each.route for each in arrivals if each.route]
        address = first.route[0] if first.route else routes[0][1] if routes else rendezvous.LOOPBACK
        for rank, each in enumerate(arrivals):
            start = Start(self._users, address, first.port, hosts[each.host])
            self._links[rank].send(pickle.dumps(start))
        self._has_started = True
        self._order(self._links, "pause_output", self._is_paused)
        while self._early:
            self._order(self._links, "send", self._early.pop(0))

    def _stop_listening(self) -> None:
        for connection in list(self._unproven):
            self._forget(connection).close()
        if self._listener.fileno() >= 0:
            self.unwatch(self._listener.fileno())
            self._listener.close()

    def _hear_wrapper(self, rank: int) -> Iterator[Event]:
        link = self._links[rank]
        for report in map(pickle.loads, link.exchange()):
            match report:
                case Arrived():
                    self._arrivals[rank] = report
                    if (
                        len(self._arrivals) == len(self.running) == self.size
                        and not self.is_stopping
                    ):
                        self._start_ranks()
                case Printed(stream, text):
                    self._sink(rank, stream, text)
                case Exited(_, status):
                    yield from self._end(rank, status)
                case StartedMpi():
                    self._in_mpi.add(rank)
                case Finishing(_, status):
                    self._finishing[rank] = status
                    yield Finishing(rank, status)
                case Deserted() if self.is_stopping or self.size == 1:
                    pass
                case _:
                    yield report._replace(rank=rank)
        self._watch_link(rank)
        if link.ended:
            yield from self._write_off([rank], -signal.SIGKILL)
        yield from self._end_hopeless_waits()

    def _end(self, rank: int, status: int) -> Iterator[Event]:
        if rank not in self.running:
            return
        if self.is_stopping and status < 0:  # the signal only ended its wait for the others
            status = self._finishing.get(rank, status)
        if rank not in self._in_mpi:
            self._absent.append(rank)
        if status or self.is_stopping or rank in self._released:
            self._is_incomplete = True
        else:
            self._released.append(rank)
            self._order([rank], "release")
            if len(self._released) == self.size and self._process.running:
                self._later(SILENCE_SECONDS, partial(self._write_off, [rank], 0))
                return  # until mpiexec has said whether they all finalised MPI
        yield Exited(rank, status)

    def _write_off(self, ranks: Iterable[int], status: int) -> Iterator[Event]:
        for rank in sorted(ranks):
            yield from self._end(rank, status)

    def _end_hopeless_waits(self) -> Iterator[Event]:
        """MPI_Init and MPI_Finalize wait for a rank that has gone, and for no signal handler."""
        if self._is_given_up or not self.running:
            return
        if self._absent and self._in_mpi:
            self._is_given_up = True
            if self._absent[0] in self._released:
                yield Deserted(self._absent[0], "MPI_Init")
            self._later(STEP_SECONDS, partial(self.signal, signal.SIGKILL, self._in_mpi))
        elif self._is_incomplete and self.running <= self._finishing.keys():
            self._is_given_up = self.is_stopping = True
            self._later(STEP_SECONDS, partial(self.signal, signal.SIGTERM, self.running))

    def _quote(self, _: int, stream: int, lines: bytes) -> None:
        if not (self._released or self.is_stopping):  # or it would tell what the launcher knows
            # Open MPI ends its messages with a NUL.
            for line in filter(bytes.strip, lines.replace(b"\0", b"").splitlines()):
                self._say(line.decode(errors="replace"))

    def _hear_mpiexec(self) -> Iterator[Event]:
        for end in self._process.poll(0):
            if not isinstance(end, Exited) or not self.running:
                continue
            self._lines.finish(0)
            self._is_incomplete = True
            is_over = len(self._released) == self.size
            if not self._released:
                yield Collapsed(f"{self._mpiexec.vendor}'s mpiexec {end.describe()}", end.status)
            elif not is_over or (end.status and self.size > 1):
                rank = self._released[0]
                yield Deserted(rank, "MPI_Finalize" if rank in self._in_mpi else "MPI_Init")
            if is_over:
                yield from self._write_off(self.running, 0)
            self.running &= self._links.keys()  # the others will never start
            yield from self._end_hopeless_waits()
