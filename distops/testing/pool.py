"""Ranks that run one test after another, and the record of what each did in a test."""

import math
import os
import pickle
import signal
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from distops.launcher import channel, output
from distops.launcher.events import Exited, Message
from distops.launcher.ranks import GRACE_SECONDS, Ranks
from distops.testing import messages
from distops.testing.marks import Crew
from distops.testing.mpi_ranks import MpiRanks
from distops.testing.verdict import Record

_EXIT_SECONDS = 10.0  # for teardown and exit handlers, once the ranks are told to end
_STACK_SECONDS = 0.2  # for ranks to print their stacks


class Pool:
    def __init__(self, config: pytest.Config, crew: Crew, temporary: Path) -> None:
        self._config = config
        self._size = size = crew.size
        self._under_mpi = crew.under_mpi
        self._record = Record(size)
        self._busy: set[int] = set()
        self._last_test = ""
        self._ranks: Ranks | MpiRanks
        directory = config.invocation_params.dir
        if crew.under_mpi:
            self._ranks = MpiRanks(size, self._take_output, directory)
        else:
            command = channel.command_for("distops.testing.worker")
            self._ranks = Ranks(
                command, size, self._take_output, channels=True, directory=directory
            )
        own = Path(tempfile.mkdtemp(prefix=f"{size}ranks-", dir=temporary))
        arguments = list(map(os.fspath, config.invocation_params.args))
        self._ranks.send(pickle.dumps(messages.Invocation(arguments, own, crew.under_mpi)))

    def _take_output(self, rank: int, stream: int, lines: bytes) -> None:
        if self._record.unfinished and rank not in self._record.unfinished:
            return  # the stack of an idle rank is noise
        if self._config.getoption("capture", "no") == "no":
            output.write_text(rank, stream, lines)
        else:
            self._record.output[rank, stream] += lines

    def prepare(self) -> list[str]:
        """Get ready for another test. Describe the ranks that have ended since the last one."""
        self._record = Record(self._size)
        exits: list[Exited] = []
        while events := self._ranks.poll(0):
            exits += (event for event in events if isinstance(event, Exited))
        return [
            f"rank {end.rank} of {self._size} {end.describe()} after {self._last_test} had ended"
            for end in exits
        ]

    def run(self, task: messages.Task) -> Record:
        """Run a test to its end, its timeout, or shortly after its first failure or skip."""
        record = self._record
        self._last_test = task.test.nodeid
        self._busy = set(range(self._size))
        self._ranks.send(pickle.dumps(task))
        # The ranks' own waits end at the timeout, and their errors name the absent rank.
        allowance = task.settings.timeout + GRACE_SECONDS
        deadline, give_up = time.monotonic() + messages.START_SECONDS, math.inf
        while self._busy and (left := min(deadline, give_up) - time.monotonic()) > 0:
            for event in self._ranks.poll(left):
                if isinstance(event, Exited):
                    if event.rank not in record.struck:
                        record.exits.append(event)
                    self._busy.discard(event.rank)
                elif isinstance(event, Message):
                    self._hear(event.rank, pickle.loads(event.body))
            if record.started:
                deadline = record.started + allowance
            if give_up == math.inf and record.deciding_ranks() - self._busy:
                give_up = time.monotonic() + GRACE_SECONDS
        for rank in range(self._size):
            self._ranks.flush_output(rank)
        if self._busy:
            record.unfinished = sorted(self._busy)
            self._ranks.stop(messages.STACK_SIGNAL)
            self._wait(_STACK_SECONDS)
        return record

    def _hear(self, rank: int, message: object) -> None:
        record = self._record
        if isinstance(message, messages.Started):
            record.started = record.started or time.monotonic()
        elif isinstance(message, messages.Phase):
            hook = self._config.hook
            report = hook.pytest_report_from_serializable(config=self._config, data=message.report)
            record.add(rank, report, message.is_echo)
        elif isinstance(message, messages.Warned):
            record.warnings[message] = None
        else:
            if isinstance(message, messages.Struck):
                record.struck.add(rank)
            self._busy.discard(rank)

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._ranks.running and (left := deadline - time.monotonic()) > 0:
            self._ranks.poll(left)

    def close(self) -> None:
        """End the ranks, letting them tear down their fixtures if they can."""
        with closing(self._ranks):
            self._ranks.send(pickle.dumps(None))
            if self._busy:
                self._ranks.stop()
                self._ranks.signal(signal.SIGINT, self._busy)  # the rest are tearing down
            if self._under_mpi:
                self._release_together()
            else:
                self._wait(_EXIT_SECONDS)

    def _release_together(self) -> None:
        """Let none exit before all have torn down, since a rank that aborts MPI ends them all."""
        deadline = time.monotonic() + _EXIT_SECONDS
        done = set(self._record.struck)
        while self._ranks.running - done and (left := deadline - time.monotonic()) > 0:
            for event in self._ranks.poll(left):
                if isinstance(event, Message) and pickle.loads(event.body) is None:
                    done.add(event.rank)
        # Finalising MPI waits for every rank, so there is no point once one has gone.
        if len(self._ranks.running - self._record.struck) == self._size:
            self._ranks.send(pickle.dumps(None))
            self._wait(_EXIT_SECONDS)
