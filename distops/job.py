"""The environment that launchers write and `init()` reads."""

import os
import signal
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from distops import origin, torchrun
from distops.errors import BackendUnavailable
from distops.origin import Origin

MAX_RANKS = 1024  # on one host; csrc/shm/segment.h sizes its tables by this
ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)  # the signals that ask a job to end
GRACE_SECONDS = 30.0  # from one of them until its ranks are killed
UNNAMED = "mpi"  # the nonce of a job whose launcher gives it none
OWN_PORT = "DISTOPS_MASTER_PORT"  # our launcher's MASTER_PORT, which tells it from the user's

_REPORT_SECONDS = 1.0  # how long a report waits for room in the launcher's queue


class Job(NamedTuple):
    """One process's place in a job."""

    nonce: str  # keeps the sockets of simultaneous jobs apart
    rank: int
    size: int
    has_liveness_sockets: bool = True  # only our own launcher keeps them
    under_mpi: bool = False  # started by mpiexec or srun
    address: str = ""  # "host:port" where its ranks meet, if it may span hosts without MPI
    meets_in_store: bool = False  # PyTorch's store is served there, as by torchrun, and not rank 0

    def environment(self) -> dict[str, str]:
        """Return the variables that make `current()` give this job."""
        return {
            "DISTOPS_JOB": self.nonce,
            "DISTOPS_RANK": str(self.rank),
            "DISTOPS_SIZE": str(self.size),
            "DISTOPS_UNDER_MPI": str(int(self.under_mpi)),
        }

    def liveness_socket(self, rank: int) -> str:
        """Return the abstract address that the launcher keeps bound while `rank` runs.

        It is how ranks that share no memory yet learn that a peer will never come.
        """
        return f"\0distops-{self.nonce}-rank-{rank}"

    def has_exited(self, rank: int) -> bool:
        """Tell whether the launcher has seen `rank` end."""
        is_near = self.has_liveness_sockets and not self.under_mpi  # only its own host sees one
        return is_near and not _is_bound(self.liveness_socket(rank))

    def is_lost(self, rank: int) -> bool:
        """Tell whether `rank` has ended, other than by a secondary failure after another rank."""
        return self.has_exited(rank) and not _is_bound(self.liveness_socket(rank) + "-secondary")

    def report_lost(self, ranks: Iterable[int]) -> None:
        """Tell the launcher that this rank saw `ranks` of the job go.

        A rank that then fails may exit before they do, and must not be taken for the cause.
        """
        self._report("lost", ranks)

    def report_late(self, ranks: Iterable[int]) -> None:
        """Tell the launcher that this rank gave up waiting for `ranks`, whose stacks it takes."""
        self._report("late", ranks)

    def report_abort(self, code: int) -> None:
        """Tell the launcher to end the job with `code`."""
        self._report("abort", [code])

    def report_recovered(self) -> None:
        """Tell the launcher that this rank has shrunk, so that its later failures are its own."""
        self._report("recovered", [])

    def report_starting_mpi(self) -> None:
        """Tell the launcher that this rank enters MPI_Init, which needs every rank."""
        self._report("starting", [])

    def report_finishing(self, code: int) -> None:
        """Tell the launcher that this rank will exit with `code` once MPI_Finalize lets it."""
        self._report("finishing", [code])

    def _report(self, kind: str, numbers: Iterable[int]) -> None:
        if not self.has_liveness_sockets:
            return
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
            line.settimeout(_REPORT_SECONDS)
            line.connect(self.liveness_socket(self.rank))  # fails when there is no launcher
            line.send(" ".join([kind, *(f"{number:d}" for number in numbers)]).encode())


def _is_bound(address: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(address) == 0


def new_nonce() -> str:
    return os.urandom(12).hex()


def launched() -> Job | None:
    """Return this process's job if our launcher or MPI's started it, and not torchrun."""
    launcher = Origin().launcher
    return None if launcher is origin.TORCHRUN else _job_of(launcher)


def current() -> Job:
    """Return this process's job, which is of size 1 when no launcher that we know started it."""
    return _job_of(Origin().launcher) or Job(new_nonce(), 0, 1)


def joinable() -> Job:
    """Return `current()`, or raise if that is not the whole job or cannot be joined."""
    found = Origin()
    launcher, place = found.launcher, current()
    if launcher and not launcher.size:
        raise BackendUnavailable(
            f"{launcher.rank}={os.environ[launcher.rank]} says that a launcher started this job, "
            "but no variable gives its size. Start it with `distops run`, mpiexec, srun or "
            "torchrun, or call distops.from_mpi(MPI.COMM_WORLD) in place of init()."
        )
    if launcher is origin.TORCHRUN:
        torchrun.check_one_host(place.size, _number(launcher.local_size, least=1))
    elif "WORLD_SIZE" in found.torch_variables():
        size = _number("WORLD_SIZE", least=1)
        if size > place.size and (place.size == 1 or found.has_launcher_between()):
            raise BackendUnavailable(
                f"WORLD_SIZE={size} says that another launcher started this job, and distops "
                f"cannot join it. Start it with `distops run -n {size} ...`, mpiexec or torchrun."
            )
    check_ranks_on_host(on_host(place)[1])
    return place


def on_host(place: Job) -> tuple[int, int]:
    """Return the local rank and size that the launcher gave, or those of a lone rank if none."""
    if not place.under_mpi:
        return place.rank, place.size
    env, launcher = os.environ, Origin().mpiexec
    if launcher is None or not env.get(launcher.local_rank):
        return 0, 1
    rank = _number(launcher.local_rank, least=0)
    if launcher is origin.SLURM:  # which lists the host's ranks
        return rank, env.get("SLURM_GTIDS", "").count(",") + 1
    return rank, _number(launcher.local_size, least=1)


def check_ranks_on_host(count: int) -> None:
    if count > MAX_RANKS:
        raise BackendUnavailable(
            f"the job has {count} ranks on one host, and the limit is {MAX_RANKS}. Start fewer, "
            "or spread them over more hosts with mpiexec."
        )


def _job_of(launcher: origin.Launcher | None) -> Job | None:
    if launcher is None or not launcher.size:
        return None
    env = os.environ
    size, rank = _number(launcher.size, least=1), _number(launcher.rank, least=0)
    if rank >= size:
        raise ValueError(
            f"{launcher.rank} is {rank}, but {launcher.size} is {size}, and ranks count from 0. "
            "Leave both to the launcher."
        )
    if launcher is origin.DISTOPS:
        return Job(env[launcher.sign], rank, size, under_mpi=env.get("DISTOPS_UNDER_MPI") == "1")
    if launcher is origin.TORCHRUN:
        return Job(torchrun.nonce(env), rank, size, has_liveness_sockets=False)
    return Job(UNNAMED, rank, size, has_liveness_sockets=False, under_mpi=True)


def _number(name: str, least: int) -> int:
    text = os.environ.get(name)
    with suppress(ValueError):
        if (number := int(text or "")) >= least:
            return number
    value = "not set, unlike the launcher's other variables" if text is None else repr(text)
    raise ValueError(
        f"{name} is {value}. It must be a whole number, {least} or more: leave it to the launcher."
    )
