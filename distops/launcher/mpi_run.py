"""`distops run --mpi`: mpiexec starts the ranks, and the keeper and the supervisor watch it."""

import os

from distops.launcher import mpi_rank, mpiexec
from distops.launcher.failures import Supervisor
from distops.launcher.mpi_output import Sorter
from distops.launcher.ranks import Exited, Ranks
from distops.launcher.run import Launch, signal_exit_code
from distops.launcher.settings import Settings

# These describe a login, and each host's ranks have their own.
_NOT_EXPORTED = ("HOSTNAME", "DISPLAY", "PWD", "SSH_")


class MpiLaunch(Launch):
    def __init__(self, settings: Settings) -> None:
        self._mpiexec = mpiexec.find()  # first, since the console empties the logs
        self._failure: Exited | None = None  # the first that a rank announced
        super().__init__(settings)

    def _attempt(self, restart: int) -> tuple[Supervisor, Ranks]:
        settings, console = self._settings, self._console
        words, variables = self._mpiexec.command(settings.ranks, settings.hosts)
        environment = {**variables, **settings.environment, "DISTOPS_RESTART": str(restart)}
        inherited = [name for name in os.environ if not name.startswith(_NOT_EXPORTED)]
        exports = self._mpiexec.exporting(sorted({"PYTHONUNBUFFERED", *inherited, *environment}))
        sorter = Sorter(self._mpiexec, settings.ranks, self._take, self._quote_mpiexec)
        self._failure = None
        with Ranks(
            [*words, *exports, *sorter.options, *mpi_rank.command_for(settings.program)],
            1,
            sorter.take,
            whole_lines=False,
            placed=False,
            stdin=True,
            directory=settings.directory,
            environment=environment,
        ) as process:
            job = self._supervise(process)
            for _ in job.events(console.show):
                pass
        sorter.finish()
        console.finish(range(settings.ranks))
        return job, process

    def _take(self, rank: int, stream: int, text: bytes) -> None:
        if note := mpi_rank.FAILURE_NOTE.search(text):
            text = text[: note.start()]
            if self._job and not self._is_ending():
                self._failure = Exited(rank, int(note[1]))
                self._job.fail(0)  # whatever mpiexec's own code
                self._job.stop()
        if text:
            self._console.take(rank, stream, text)

    def _quote_mpiexec(self, line: str) -> None:
        if not self._is_ending():  # or it would only tell of the ranks that we stopped
            self._console.say(line)

    def _is_ending(self) -> bool:
        return bool(self._failure or self._signals or (self._job and self._job.overdue))

    def _exit_code(self, job: Supervisor) -> int:
        if self._failure:
            status = self._failure.status
            return signal_exit_code(-status) if status < 0 else status
        if self._signals and not job.overdue:  # mpiexec may answer a signal with any code
            return signal_exit_code(self._signals[0])
        return super()._exit_code(job)

    def _report(self, job: Supervisor, ranks: Ranks) -> None:
        if failure := self._failure:
            self._say(f"rank {failure.rank} of {self._settings.ranks} {failure.describe()}")
        elif job.overdue:
            self._say(f"the job did not finish within its timeout of {self._settings.timeout:g} s")
        elif not self._signals:
            self._say(f"{self._mpiexec.vendor}'s mpiexec {job.exits[0].describe()}")
