"""What mpiexec starts in place of each rank. It runs the rank as the launcher would, and reports.

Only here is it known which cores a host has and how many ranks share them. mpiexec ends a job by
killing process groups, so it is left only a stand-in to kill. The wrapper moves to a session of its
own, where it can still deliver the rank's last words and remove MPI's files.

It sends `Arrived`, and is answered with `Start`. Then it sends `Printed` and the rank's events, and
obeys the name of a method with its arguments.
"""

import json
import math
import os
import pickle
import re
import select
import signal
import socket
import sys
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from functools import partial
from typing import NamedTuple, NoReturn

from distops import job, mpi_host
from distops.errors import DistopsError
from distops.launcher import channel, mpi_link, rendezvous, resources
from distops.launcher.events import Aborted, Deserted, Event, Exited, StartedMpi
from distops.launcher.local_ranks import LocalRanks
from distops.launcher.output import STDERR, STDOUT
from distops.launcher.signals import PASSED_ON
from distops.system.host import identity

# The rank and the size, in the job and then on the host.
_OPEN_MPI = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
_HYDRA = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]
_PMI_DESCRIPTOR = 5  # where the rank finds its line to Hydra
_READ_BYTES = 1 << 16


class Task(NamedTuple):
    command: list[str]
    nonce: str
    channels: bool
    stdin: bool
    with_diagnostics: bool

    def command_line(self) -> list[str]:
        """Return the command that starts a wrapper. mpiexec would cut a bare one at `:`."""
        start = f"import {__name__} as wrapper; wrapper.main()"
        return [sys.executable, "-P", "-c", start, json.dumps(self)]


class Arrived(NamedTuple):
    host: str  # equal for the ranks that mpiexec counts as one host's
    route: tuple[str, str] | None  # as `mpi_link.route` gives it
    port: int  # from rank 0, one that is free on its host


class Start(NamedTuple):
    """The arguments of `rendezvous.variables` that only the launcher knows."""

    users: dict[str, str]
    address: str
    port: int
    host: int


class Printed(NamedTuple):
    stream: int
    text: bytes


class _Wrapper:
    def __init__(self, launcher: socket.socket, stand_in: socket.socket) -> None:
        self._launcher = channel.LauncherEnd(launcher)
        self._stand_in = stand_in
        self._orders: list[bytearray] = []  # those that came along with `Start`
        self._is_paused = False
        self._pmi: list[socket.socket] = []  # to Hydra, and to the rank
        self._abort_code: int | None = None
        self._is_in_mpi = False
        self._files: set[str] = set()

    def meet(self, arrived: Arrived) -> Start | None:
        """Wait until all wrappers have come. Return None if the job has ended before that."""
        self.tell(arrived)
        while not (self._orders or self._launcher.ended):
            select.select([self._launcher.socket], [], [])
            self._orders += self._launcher.exchange()
        return pickle.loads(self._orders.pop(0)) if self._orders else None

    def run(self, task: Task, place: resources.Place, variables: dict[str, str]) -> None:
        """Return when the launcher hangs up."""
        environment, descriptors = mpi_host.needed_variables() | variables, {}
        if task.with_diagnostics:
            environment["DISTOPS_WATCH_MPI"] = "1"
        near, far = socket.socketpair()
        if "PMI_FD" in os.environ:
            self._pmi = [socket.socket(fileno=int(os.environ["PMI_FD"])), near]
            environment["PMI_FD"] = str(_PMI_DESCRIPTOR)
            descriptors[_PMI_DESCRIPTOR] = far.fileno()
        with far:
            self._rank = rank = LocalRanks(
                task.command,
                [place],
                lambda _, stream, text: self.tell(Printed(stream, text)),
                channels=task.channels,
                stdin=True,
                with_diagnostics=task.with_diagnostics,
                environment=environment,
                descriptors=descriptors,
            )
        _close_streams(0)
        try:
            rank.watch(self._stand_in.fileno(), self._release)
            for end in self._pmi:
                rank.watch(end.fileno(), partial(self._relay_pmi, end))
            self._obey()
            while not self._launcher.ended:
                rank.watch(self._launcher.socket.fileno(), self._obey, self._launcher.awaited)
                rank.pause_output(self._is_paused or bool(self._launcher.unsent))
                for event in rank.poll(math.inf):
                    for report in self._judge(event) if isinstance(event, Exited) else [event]:
                        self.tell(report)
        finally:
            rank.close()
            mpi_host.remove(self._files)

    def tell(self, report: Arrived | Printed | Event) -> None:
        self._launcher.send(pickle.dumps(report))

    def _judge(self, end: Exited) -> list[Event]:
        if self._abort_code is not None:
            return [Exited(0, self._abort_code)]
        # Hydra's own code would depend on who else had ended by then.
        return [Deserted(0, "MPI_Finalize"), end] if self._is_in_mpi and not end.status else [end]

    def _obey(self) -> None:
        orders, self._orders = self._orders + self._launcher.exchange(), []
        for name, *arguments in map(pickle.loads, orders):
            if name == "release":
                self._release()
            elif name == "pause_output":
                [self._is_paused] = arguments
            else:
                getattr(self._rank, name)(*arguments)

    def _release(self) -> None:
        """Let mpiexec see the rank go, while its children live on to the end of the job."""
        for end in (self._stand_in, *self._pmi):
            if end.fileno() >= 0:
                self._rank.unwatch(end.fileno())
                end.close()

    def _relay_pmi(self, source: socket.socket) -> Iterable[Event]:
        """What passes tells of MPI's start and abort, whatever the program, and names its files."""
        text = b""
        with suppress(OSError):
            text = source.recv(_READ_BYTES)
        if not text:
            self._rank.unwatch(source.fileno())
        # Hydra would hang up on all ranks, whose errors might then seem to have come first.
        if abort := re.match(rb"cmd=abort .*?exitcode=(-?\d+)", text):
            self._rank.signal(signal.SIGKILL, [0])  # MPICH's would return to the program
            self._abort_code = int(abort[1]) % 256
            return [] if self._abort_code else [Aborted(0, 0)]
        self._files |= mpi_host.files_named_in(text)
        with suppress(OSError):
            self._pmi[source is self._pmi[0]].sendall(text)
        is_start = text.startswith(b"cmd=init ")
        self._is_in_mpi = is_start or (self._is_in_mpi and b"cmd=finalize" not in text)
        return [StartedMpi(0)] if is_start else []


def _close_streams(*streams: int) -> None:
    with open(os.devnull, "r+b") as nowhere:
        for stream in streams:
            os.dup2(nowhere.fileno(), stream)


def _leave_a_stand_in() -> socket.socket:
    """Return in a child, with a socket at whose end the parent exits, and the other way round."""
    near, far = socket.socketpair()
    if os.fork() == 0:
        far.close()
        os.setsid()
        return near
    near.close()
    if far.recv(1):
        os.kill(os.getpid(), signal.SIGKILL)  # before MPI_Init, Hydra minds no milder end
    os._exit(0)


def _close_inherited() -> None:
    """Intel's mpiexec leaks descriptors, and waits for some of them to close."""
    kept = {0, 1, 2, int(os.environ.get("PMI_FD", 0))}
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - kept:
        with suppress(OSError):  # the listing's own
            os.close(descriptor)


def main() -> NoReturn:
    env, task = os.environ, Task(*json.loads(sys.argv[1]))
    contact = mpi_link.Contact(*json.loads(env.pop(mpi_link.VARIABLE)))
    # Hydra's variables last: an Open MPI's that are left from an outer job never come with them.
    names = _HYDRA if "PMI_FD" in env or _OPEN_MPI[0] not in env else _OPEN_MPI
    rank, size, local_rank, local_size = (int(env[name]) for name in names)
    signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)  # the launcher decides what a rank gets
    _close_inherited()
    host = f"{identity()} {os.getppid()}"  # mpiexec has a daemon for each name of a host
    stand_in = _leave_a_stand_in()
    try:
        _close_streams(0)
        if task.stdin and rank == 0:
            ours, theirs = os.pipe()
            os.dup2(ours, 0)
            os.close(ours)
            mpi_link.carry_input(mpi_link.dial(contact, size).detach(), theirs)
        wrapper = _Wrapper(link := mpi_link.dial(contact, rank), stand_in)
    except DistopsError as error:
        print(f"distops: rank {rank} on {socket.gethostname()} {error}", file=sys.stderr)
        stand_in.send(b"!")
        os._exit(1)
    _close_streams(STDOUT, STDERR)  # or mpiexec would wait for their end
    try:
        member = job.Job(task.nonce, rank, size, under_mpi=True)
        with rendezvous.free_port() if rank == 0 else nullcontext(0) as port:
            if start := wrapper.meet(Arrived(host, mpi_link.route(link), port)):
                variables = rendezvous.variables(*start, local_size)
                wrapper.run(task, resources.of_rank(member, local_rank, local_size), variables)
    except Exception as error:
        wrapper.tell(Printed(STDERR, f"distops: the wrapper of rank {rank}: {error}\n".encode()))
    os._exit(0)
