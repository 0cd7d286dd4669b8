"""`distops run`: a program on several ranks, from a terminal."""

import itertools
import math
import os
import signal
import sys
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from distops import mpi4py_alias
from distops.errors import name_ranks
from distops.job import ENDING
from distops.launcher import replace_gloo, resources
from distops.launcher.console import Console
from distops.launcher.events import Event, Exited, Raised, exit_code
from distops.launcher.failures import LATE_EXIT_SECONDS, Supervisor
from distops.launcher.local_ranks import LocalRanks
from distops.launcher.output import STDERR
from distops.launcher.ranks import Ranks
from distops.launcher.settings import Settings
from distops.launcher.signals import Signals
from distops.launcher.writer import RETRY_SECONDS

if TYPE_CHECKING:
    from pathlib import Path

TIMED_OUT = 124  # as timeout(1) exits

_NOTICE_SECONDS = 2.0  # after a signal, before the launcher says what it is waiting for


class Launch:
    """A job's attempts, from the first start to the last report."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._console = Console(settings.ranks, settings.tag_output, settings.log_dir)
        self._deadline = time.monotonic() + settings.timeout
        self._signals = Signals()
        self._endings: list[signal.Signals] = []  # the signals that asked the job to end
        self._notice_at = math.inf
        self._told: set[int] = set()  # the ranks whose failure was reported as it happened

    def run(self) -> int:
        """Run the job and return its exit code."""
        try:
            code = self._attempts()
        finally:
            is_whole = self._console.drain(self._take_signals)
        if self._console.error and not self._endings:
            raise self._console.error
        if not is_whole:
            self._say("some output was dropped, since it was not being read")
            self._console.drain(self._take_signals)
        return code if code or is_whole else exit_code(-self._endings[0])

    def _attempts(self) -> int:
        for restart in itertools.count():
            job, ranks, is_final = self._attempt(restart)
            if job.failed or self._endings or not self._console.error:
                self._report(job, ranks)
            if is_final:
                break
            self._say(f"restart {restart + 1} of {self._settings.restarts}")
        return self._exit_code(job)

    def _attempt(self, restart: int) -> tuple[Supervisor, Ranks, bool]:
        """Run the ranks once, and tell whether that was the last time."""
        settings, is_final = self._settings, True
        environment = {**settings.environment, "DISTOPS_RESTART": str(restart)}
        if settings.mpi4py is not None:
            environment[mpi4py_alias.VARIABLE] = str(int(settings.mpi4py))
        if settings.replace_gloo is not None:
            environment |= replace_gloo.variables(os.environ | environment, settings.replace_gloo)
        with ExitStack() as cleanup:
            will: list[str] = []
            if settings.trace is not None:
                from tempfile import TemporaryDirectory  # slow to import

                scratch = cleanup.enter_context(TemporaryDirectory(prefix="distops-trace-"))
                environment["DISTOPS_TRACE"] = scratch
                merging = [sys.executable, "-P", "-m", "distops.launcher.trace"]
                will = [*merging, scratch, os.path.abspath(settings.trace)]
            ranks = cleanup.enter_context(self._start(environment, will))
            try:
                self._console.begin_logs()
                job = Supervisor(ranks, self._deadline - time.monotonic(), settings.keep_going)
                self._follow(job, ranks)
                self._take_signals()
                is_final = self._is_last(job, ranks, restart)
            finally:  # before the subreaper is dismissed, which would otherwise do it
                if is_final and settings.trace is not None:
                    self._merge_trace(scratch, settings.trace)
        return job, ranks, is_final

    def _is_last(self, job: Supervisor, ranks: Ranks, restart: int) -> bool:
        is_over = self._exit_code(job) == 0 or job.overdue or job.abort or self._endings
        return bool(is_over or job.is_interrupted) or restart == self._settings.restarts

    def _say(self, text: str) -> None:
        self._console.say(f"distops run: {text}")

    def _options(self, environment: dict[str, str]) -> dict[str, Any]:
        options = {"directory": self._settings.directory, "environment": environment}
        return options | {"with_diagnostics": True, "stdin": True}

    def _start(self, environment: dict[str, str], will: list[str]) -> Ranks:
        settings, console, options = self._settings, self._console, self._options(environment)
        if settings.mpi:
            from distops.launcher.mpi_ranks import MpiRanks  # other jobs start sooner without

            program, size, hosts = settings.program, settings.ranks, settings.hosts
            return MpiRanks(program, size, console.take, console.say, hosts=hosts, **options)
        places = resources.of_job(settings.ranks, environment)
        return LocalRanks(settings.program, places, console.take, will=will, **options)

    def _follow(self, job: Supervisor, ranks: Ranks) -> None:
        self._told.clear()
        ranks.watch(self._signals.descriptor, list)  # only to end the wait
        for event in job.events(lambda: min(self._pass_on(job, ranks), self._show(ranks))):
            self._hear(job, ranks, event)
        self._console.finish(range(ranks.size))

    def _hear(self, job: Supervisor, ranks: Ranks, event: Event) -> None:
        if isinstance(event, Raised):
            self._console.log(event.rank, STDERR, event.traceback.encode(errors="backslashreplace"))
        elif isinstance(event, Exited):
            self._console.finish([event.rank])
            if self._settings.keep_going and event.rank in job.failed:
                self._tell(job, ranks, event.rank)

    def _new_signals(self) -> list[signal.Signals]:
        return self._signals.take()

    def _take_signals(self) -> list[signal.Signals]:
        signals = self._new_signals()
        self._endings += (sig for sig in signals if sig in ENDING)
        if self._endings:
            self._console.give_way()  # or a rank that prints could not save its work
        return signals

    def _is_impatient(self) -> bool:
        return self._endings.count(signal.SIGINT) > 1

    def _pass_on(self, job: Supervisor, ranks: Ranks) -> float:
        """Pass signals on, and return the seconds until there is more to do."""
        grace, now = self._settings.grace, time.monotonic()
        for sig in self._take_signals():
            if sig not in ENDING:
                ranks.signal(sig, ranks.running)
                continue
            if not job.is_interrupted:
                self._notice_at = now + _NOTICE_SECONDS
            job.interrupt(sig, 0 if self._is_impatient() else grace)
        if self._console.error and not job.is_stopping:  # as under `| head`, or on a full disk
            job.interrupt(signal.SIGTERM, grace)
        if now >= self._notice_at:
            self._notice_at, first = math.inf, self._endings[0]
            cure = "Ctrl-C again ends them now" if first == signal.SIGINT else "--grace sets that"
            self._say(f"the ranks have up to {grace:g} s to end after {first.name}. {cure}.")
        return self._notice_at - now

    def _show(self, ranks: Ranks) -> float:
        ranks.pause_output(is_paused := not self._console.has_room())
        return RETRY_SECONDS if is_paused else min(self._console.show(), self._console.next_look())

    def _tell(self, job: Supervisor, ranks: Ranks, rank: int) -> None:
        """Report a failure at once if the job goes on, as it may for hours."""
        is_secondary = rank in job.raised and job.raised[rank].is_secondary
        survivors = [r for r in ranks.running if not (r in job.failed or job.made_others_fail(r))]
        if survivors and not job.is_stopping and not is_secondary:
            from distops.launcher import report

            self._told.add(rank)
            self._say(f"keeping going after rank {rank} {report.fate(job, ranks, rank)}")

    def _merge_trace(self, folder: str, file: str) -> None:
        from pathlib import Path

        try:
            self._console.say(self._merged(Path(folder), Path(file)).rstrip())
        except OSError as error:  # the job's own report matters more
            self._say(f"cannot write the trace: {error}")

    def _merged(self, folder: "Path", file: "Path") -> str:
        from distops.launcher import trace

        return trace.merge(folder, file)

    def _name_rank(self, rank: int, size: int) -> str:
        return f"rank {rank} of {size}"

    def _exit_code(self, job: Supervisor) -> int:
        if job.abort:
            return job.abort.code
        if job.overdue:
            return TIMED_OUT
        if self._endings and (self._settings.keep_going or not job.failed):
            return exit_code(-self._endings[0])
        if job.collapse and not job.failed:
            return max(exit_code(job.collapse.status), 1)
        if (rank := job.first_failure) is None:
            return 1 if job.stranded else 0
        if rank in job.stranded or rank in job.vanished:
            return 1
        status = job.exits[rank].status
        if rank in job.raised and job.raised[rank].kind != "KeyboardInterrupt":
            return max(status, 1)  # a signal only ended its wait for threads
        return max(exit_code(status), 1)

    def _report(self, job: Supervisor, ranks: Ranks) -> None:
        if not (job.failed or job.is_stopping):
            return
        from distops.launcher import report  # a job that succeeds does without

        cause = None if job.overdue else job.first_failure
        if cause in job.stranded or (job.abort and cause == job.abort.rank):
            cause = None
        paragraphs = report.other_exceptions(job, cause, self._told) + report.stacks(job, ranks)
        if self._endings:
            paragraphs += report.other_exits(job, ranks, self._endings)
        if cause in self._told and cause in job.raised:
            kind = job.raised[cause].kind
            paragraphs.append(f"{self._name_rank(cause, ranks.size)} raised the {kind} shown above")
        elif cause is not None:
            paragraphs.append(
                f"{self._name_rank(cause, ranks.size)} {report.fate(job, ranks, cause)}"
            )
        if ending := self._ending(job, ranks.size, cause):
            paragraphs.append(ending)
        for paragraph in paragraphs:
            self._say(paragraph)

    def _ending(self, job: Supervisor, size: int, cause: int | None) -> str | None:
        """Return what ended the job, if it was not the failure of `cause`."""
        if job.abort:
            return f"{self._name_rank(job.abort.rank, size)} {job.abort.describe()}"
        if job.overdue:
            return (
                f"{name_ranks(job.overdue)} of {size} did not finish within the job's timeout of "
                f"{self._settings.timeout:g} s"
            )
        if job.stranded and cause is None:
            return (
                f"{name_ranks(job.stranded)} of {size} caused a CollectiveTimeout and did "
                f"not finish within {LATE_EXIT_SECONDS:g} s of the other ranks"
            )
        if job.killed and self._endings:
            killed = f"killed {name_ranks(job.killed)} of {size}"
            if self._is_impatient():
                return f"{killed} at the second Ctrl-C"
            if time.monotonic() >= self._deadline:
                return f"{killed} at the job's timeout of {self._settings.timeout:g} s"
            return (
                f"{killed}, still running {self._settings.grace:g} s after "
                f"{self._endings[0].name}. --grace gives them longer."
            )
        if cause is not None or self._endings:
            return None
        if job.collapse:
            return job.collapse.reason
        return f"the job finished without {name_ranks(sorted(job.failed))}" if job.failed else None
