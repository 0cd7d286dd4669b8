"""Ranks that run one test after another, and the record of what each did in a test."""

import math
import os
import pickle
import signal
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import pytest

from distops.launcher import channel, output, resources
from distops.launcher.events import Collapsed, Exited, Message
from distops.launcher.local_ranks import LocalRanks
from distops.launcher.mpi_ranks import MpiRanks
from distops.launcher.ranks import STEP_SECONDS, Ranks
from distops.testing import messages
from distops.testing.marks import Crew
from distops.testing.verdict import Record

_EXIT_SECONDS = 10.0  # for teardown and exit handlers, once the ranks are told to end
_STACK_SECONDS = 0.2  # for ranks to print their stacks


class Pool:
    def __init__(self, config: pytest.Config, crew: Crew, temporary: Path) -> None:
        self._config = config
        self._size = size = crew.size
        self._record = Record(size)
        self._busy: set[int] = set()
        self._last_test = ""
        self._lines = lines = output.Lines(self._take_output)
        self._ranks: Ranks
        command = channel.command_for("distops.testing.worker", crew.under_mpi)
        options: dict[str, Any] = {"channels": True, "directory": config.invocation_params.dir}
        with ExitStack() as stack:
            if crew.wrapper:
                command[:0] = stack.enter_context(crew.wrapper())
            if crew.under_mpi:
                self._ranks = MpiRanks(command, size, lines.take, self._quote_mpiexec, **options)
            else:
                self._ranks = LocalRanks(command, resources.of_job(size), lines.take, **options)
            self._wrapper = stack.pop_all()
        own = Path(tempfile.mkdtemp(prefix=f"{size}ranks-", dir=temporary))
        arguments = list(map(os.fspath, config.invocation_params.args))
        self._ranks.send(pickle.dumps(messages.Invocation(arguments, own)))

    def _take_output(self, rank: int, stream: int, lines: bytes) -> None:
        if self._record.unfinished and rank not in self._record.unfinished:
            return  # the stack of an idle rank is noise
        if self._config.getoption("capture", "no") == "no":
            output.write_text(stream, lines)
        else:
            self._record.output[rank, stream] += lines

    def _quote_mpiexec(self, line: str) -> None:
        self._take_output(0, output.STDERR, f"{line}\n".encode())

    def prepare(self) -> list[str]:
        """Get ready for another test. Describe the ranks that have ended since the last one."""
        self._record = Record(self._size)
        losses = []
        while events := self._ranks.poll(0):
            for event in events:
                if isinstance(event, Exited):
                    losses.append(f"rank {event.rank} of {self._size} {event.describe()}")
                elif isinstance(event, Collapsed):
                    losses.append(event.reason)
        return [f"{loss} after {self._last_test} had ended" for loss in losses]

    def run(self, task: messages.Task) -> Record:
        """Run a test to its end, its timeout, or shortly after its first failure.

        After a skip the other ranks run on, since one of them may yet fail.
        """
        self._last_test = task.test.nodeid
        return self._follow(task, task.settings.timeout)

    def list_tests(self, listing: messages.Listing) -> Record:
        """Have the ranks import a file, on the same terms."""
        self._last_test = f"the import of {listing.file.name}"
        return self._follow(listing, messages.START_SECONDS)

    def _follow(self, task: messages.Task | messages.Listing, timeout: float) -> Record:
        record = self._record
        self._busy = set(range(self._size))
        self._ranks.send(pickle.dumps(task))
        # The ranks' own waits end at the timeout, and their errors name the absent rank.
        allowance = timeout + STEP_SECONDS
        deadline, give_up = time.monotonic() + messages.START_SECONDS, math.inf
        while self._busy and (left := min(deadline, give_up) - time.monotonic()) > 0:
            for event in self._ranks.poll(left):
                if isinstance(event, Exited):
                    if event.rank not in record.struck:
                        record.exits.append(event)
                    self._busy.discard(event.rank)
                elif isinstance(event, Message):
                    self._hear(event.rank, pickle.loads(event.body))
                elif isinstance(event, Collapsed):
                    record.collapse = event.reason
                    give_up = min(give_up, time.monotonic() + STEP_SECONDS)
            if record.started:
                deadline = record.started + allowance
            if give_up == math.inf and record.failed_ranks() - self._busy:
                give_up = time.monotonic() + STEP_SECONDS
        for rank in range(self._size):
            self._lines.finish(rank)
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
            record.add(rank, report, message.is_secondary, message.is_mismatch)
        elif isinstance(message, messages.Warned):
            record.warnings[message] = None
        elif isinstance(message, messages.Listed):
            record.listed[rank] = message
        else:
            if isinstance(message, messages.Struck):
                record.struck.add(rank)
            elif isinstance(message, messages.Finished):
                record.is_spent |= message.is_spent
            self._busy.discard(rank)

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._ranks.running and (left := deadline - time.monotonic()) > 0:
            self._ranks.poll(left)

    def close(self) -> None:
        """End the ranks, letting them tear down their fixtures if they can."""
        with self._wrapper, closing(self._ranks):
            self._ranks.send(pickle.dumps(None))
            if self._busy:
                self._ranks.stop()
                self._ranks.signal(signal.SIGINT, self._busy)  # the rest are tearing down
            self._wait(_EXIT_SECONDS)
