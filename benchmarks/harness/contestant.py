"""A running job of `benchmarks.harness.rank`, as the process that hands out the turns sees it."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.harness.peers import ROOT
from benchmarks.harness.task import Task

_PATIENCE = 120  # seconds for any one answer; MPI's way to fail is often to hang


class BenchmarkError(Exception):
    """A contestant failed, so there are no figures to trust."""


@dataclass(frozen=True)
class Entry:
    """How to start a contestant."""

    name: str
    tuning: str
    wheel: str
    launcher: list[str]
    environment: Mapping[str, str]


class Contestant:
    def __init__(self, entry: Entry, exit_notice: int) -> None:
        self.name, self.tuning = entry.name, entry.tuning
        self.version = ""
        self._exit_notice = exit_notice
        self._ranks: list[Connection] = []

    def ask(self, *request: object) -> list[Any]:
        """Return every rank's answer."""
        self.tell(*request)
        return [self._receive(rank) for rank in self._ranks]

    def tell(self, *request: object) -> None:
        for rank in self._ranks:
            rank.send(request)

    def check(self, task: Task, way: int) -> None:
        """Raise unless the prepared task's results are right."""
        if wrong := sum(self.ask("check", way)):
            raise self.error(f"got {wrong} values wrong in way {way} of {task}")

    def admit(self, listener: socket.socket, ranks: int, crowded: bool) -> None:
        """Wait for the ranks, and make sure that they form one job and are pinned."""
        taken: set[int] = set()
        for _ in range(ranks):
            self._await(listener)
            self._ranks.append(Connection(listener.accept()[0].detach()))
            size, self.version, cores = self._receive(self._ranks[-1])
            if size != ranks:
                raise self.error(f"started a job of size {size}, not {ranks}")
            if not crowded and cores & taken:
                raise self.error(f"let two ranks share the cores {sorted(cores & taken)}")
            taken |= cores

    def error(self, what: str) -> BenchmarkError:
        return BenchmarkError(f"{self.name} ({self.tuning}) {what}.")

    def _receive(self, rank: Connection) -> Any:
        self._await(rank)
        try:
            return rank.recv()
        except (EOFError, ConnectionError):
            raise self.error("lost a rank") from None

    def _await(self, source: Connection | socket.socket) -> None:
        ready = wait([source, self._exit_notice], _PATIENCE)
        if source not in ready:
            raise self.error("exited early" if ready else f"gave no answer in {_PATIENCE} s")


@contextmanager
def start(entry: Entry, ranks: int, crowded: bool) -> Iterator[Contestant]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        # In memory, because writing a mapped file back to a disk would stall the starting line.
        # Not in /dev/shm, of which each test host has its own.
        line = os.memfd_create("starting line")
        stack.callback(os.close, line)
        (folder / "line").symlink_to(f"/proc/{os.getpid()}/fd/{line}")
        listener = stack.enter_context(
            socket.create_server(str(folder / "socket"), family=socket.AF_UNIX)
        )
        arguments = [entry.wheel, str(folder), "crowded" if crowded else "pinned"]
        process = subprocess.Popen(
            [*entry.launcher, "-m", "benchmarks.harness.rank", *arguments],
            cwd=ROOT,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **entry.environment},
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
        )
        stack.callback(process.wait)
        stack.callback(process.terminate)
        exit_notice = os.pidfd_open(process.pid)
        stack.callback(os.close, exit_notice)

        contestant = Contestant(entry, exit_notice)
        contestant.admit(listener, ranks, crowded)
        yield contestant
        contestant.tell("stop")
        if status := process.wait(_PATIENCE):
            raise contestant.error(f"exited with status {status}")
