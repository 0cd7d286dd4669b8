"""`distops run`: a Python program on several ranks, from a terminal."""

import signal
import time
from contextlib import ExitStack

from distops.errors import name_ranks
from distops.launcher.console import Console
from distops.launcher.events import Exited, Raised
from distops.launcher.failures import LATE_EXIT_SECONDS, Supervisor
from distops.launcher.output import STDERR
from distops.launcher.ranks import Ranks
from distops.launcher.settings import Settings

_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_TIMED_OUT = 124  # as timeout(1) exits


def signal_exit_code(sig: int) -> int:
    """Return the code that a shell gives for death by `sig`."""
    return 128 + sig


class Launch:
    """A job's attempts, from the first start to the last report."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._console = Console(settings.ranks, settings.tag_output, settings.log_dir)
        self._deadline = time.monotonic() + settings.timeout
        self._signals: list[int] = []
        self._job: Supervisor | None = None
        self._told: set[int] = set()  # the ranks whose failure was reported as it happened

    def run(self) -> int:
        """Run the job and return its exit code. This takes over the process's signal handlers."""
        for sig in _FORWARDED:
            if signal.getsignal(sig) != signal.SIG_IGN:  # as under nohup
                signal.signal(sig, self._forward)
        restart = 0
        while True:
            job, ranks = self._attempt(restart)
            code = self._exit_code(job)
            if job.failed or job.raised or job.overdue or job.stranded or job.abort:
                self._report(job, ranks)
            is_final = job.overdue or job.abort or self._signals
            if code == 0 or is_final or restart == self._settings.restarts:
                return code
            restart += 1
            self._say(f"restart {restart} of {self._settings.restarts}")

    def _forward(self, sig: int, _: object) -> None:
        self._signals.append(sig)
        if self._job:
            self._job.stop(sig)

    def _say(self, text: str) -> None:
        self._console.say(f"distops run: {text}")

    def _attempt(self, restart: int) -> tuple[Supervisor, Ranks]:
        settings = self._settings
        environment = {**settings.environment, "DISTOPS_RESTART": str(restart)}
        with ExitStack() as cleanup:
            if settings.trace is not None:
                from tempfile import TemporaryDirectory  # slow to import

                folder = cleanup.enter_context(TemporaryDirectory(prefix="distops-trace-"))
                environment["DISTOPS_TRACE"] = folder
                cleanup.callback(self._merge_trace, folder, settings.trace)
            with Ranks(
                settings.program,
                settings.ranks,
                self._console.take,
                whole_lines=False,
                with_notes=True,
                stdin=True,
                directory=settings.directory,
                environment=environment,
            ) as ranks:
                job = self._supervise(ranks)
                self._follow(job, ranks)
        return job, ranks

    def _supervise(self, ranks: Ranks) -> Supervisor:
        job = Supervisor(ranks, self._deadline - time.monotonic(), self._settings.keep_going)
        self._job = job
        if self._signals:  # it came while the ranks were starting
            job.stop(self._signals[0])
        return job

    def _follow(self, job: Supervisor, ranks: Ranks) -> None:
        self._told.clear()
        for event in job.events(self._console.show):
            if isinstance(event, Raised):
                self._console.log(event.rank, STDERR, event.traceback.encode())
            elif isinstance(event, Exited):
                self._console.finish([event.rank])
                if self._settings.keep_going and event.rank in job.failed:
                    self._tell(job, ranks, event.rank)
        for rank in range(ranks.size):
            ranks.flush_output(rank)  # what its children wrote after it
        self._console.finish(range(ranks.size))

    def _tell(self, job: Supervisor, ranks: Ranks, rank: int) -> None:
        """Report a failure at once if the job goes on, as it may for hours."""
        is_echo = rank in job.raised and job.raised[rank].is_echo
        survivors = [r for r in ranks.running if not (r in job.failed or job.made_others_fail(r))]
        if survivors and not job.is_stopping and not is_echo:
            from distops.launcher import report

            self._told.add(rank)
            self._say(f"keeping going after rank {rank} {report.fate(job, ranks, rank)}")

    def _merge_trace(self, folder: str, file: str) -> None:
        from pathlib import Path

        from distops.launcher import trace

        try:
            self._console.say(trace.merge(Path(folder), Path(file)).rstrip())
        except OSError as error:  # the job's own report matters more
            self._say(f"cannot write the trace: {error}")

    def _exit_code(self, job: Supervisor) -> int:
        if job.abort:
            return job.abort.code
        if job.overdue:
            return _TIMED_OUT
        if self._signals and (self._settings.keep_going or not job.failed):
            return signal_exit_code(self._signals[0])
        if (rank := job.first_failure) is None or rank in job.stranded:
            return 1 if job.stranded else 0
        status = job.exits[rank].status
        if rank in job.raised and job.raised[rank].kind != "KeyboardInterrupt":
            return max(status, 1)  # a signal only ended its wait for threads
        return signal_exit_code(-status) if status < 0 else max(status, 1)

    def _report(self, job: Supervisor, ranks: Ranks) -> None:
        from distops.launcher import report  # a job that succeeds does without

        cause = None if job.overdue else job.first_failure
        if cause in job.stranded or (job.abort and cause == job.abort.rank):
            cause = None
        paragraphs = report.other_exceptions(job, cause, self._told) + report.stacks(job, ranks)
        if cause in self._told and cause in job.raised:
            kind = job.raised[cause].kind
            paragraphs.append(f"rank {cause} of {ranks.size} raised the {kind} shown above")
        elif cause is not None:
            paragraphs.append(f"rank {cause} of {ranks.size} {report.fate(job, ranks, cause)}")
        if job.abort:
            paragraphs.append(f"rank {job.abort.rank} of {ranks.size} {job.abort.describe()}")
        elif job.overdue:
            paragraphs.append(
                f"{name_ranks(job.overdue)} of {ranks.size} did not finish within the job's "
                f"timeout of {self._settings.timeout:g} s"
            )
        elif cause is None and job.stranded:
            paragraphs.append(
                f"{name_ranks(job.stranded)} of {ranks.size} caused a CollectiveTimeout and did "
                f"not finish within {LATE_EXIT_SECONDS:g} s of the other ranks"
            )
        elif cause is None and not self._signals:
            paragraphs.append(f"the job finished without {name_ranks(sorted(job.failed))}")
        for paragraph in paragraphs:
            self._say(paragraph)
