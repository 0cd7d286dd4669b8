"""`distops run --mpi`: mpiexec starts the ranks, and the keeper and the supervisor watch it."""

import os

from distops.launcher import mpi_rank, mpiexec
from distops.launcher.events import Exited
from distops.launcher.failures import Supervisor
from distops.launcher.mpi_output import EndNotes, Sorter
from distops.launcher.ranks import Ranks
from distops.launcher.run import Launch, signal_exit_code
from distops.launcher.settings import Settings

# These describe a login, and each host's ranks have their own.
_NOT_EXPORTED = ("HOSTNAME", "DISPLAY", "PWD", "SSH_")


class MpiLaunch(Launch):
    def __init__(self, settings: Settings) -> None:
        self._mpiexec = mpiexec.find()  # first, since the console empties the logs
        self._failure: Exited | None = None  # the first that a rank announced
        self._ended: list[int] = []
        super().__init__(settings)

    def _attempt(self, restart: int) -> tuple[Supervisor, Ranks]:
        settings, console = self._settings, self._console
        words, variables = self._mpiexec.command(settings.ranks, settings.hosts)
        environment = {**variables, **settings.environment, "DISTOPS_RESTART": str(restart)}
        inherited = [name for name in os.environ if not name.startswith(_NOT_EXPORTED)]
        exports = self._mpiexec.exporting(sorted({"PYTHONUNBUFFERED", *inherited, *environment}))
        notes = EndNotes(console.take, self._note_end)
        sorter = Sorter(self._mpiexec, settings.ranks, notes.take, self._quote_mpiexec)
        self._failure, self._ended = None, []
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
        if 0 < len(self._ended) < settings.ranks:  # mpiexec killed the rest
            job.fail(0)
        return job, process

    def _note_end(self, end: Exited) -> None:
        self._ended.append(end.rank)
        if end.status and self._job and not self._is_ending():
            self._failure = end
            self._job.fail(0)  # whatever mpiexec's own code
            self._job.stop()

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
        elif self._signals:
            return
        elif job.exits[0].status:
            self._say(f"{self._mpiexec.vendor}'s mpiexec {job.exits[0].describe()}")
        else:
            self._say(f"mpiexec killed the other ranks when rank {self._ended[-1]} exited")
