"""The environment that launchers write and `init()` reads."""

import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from distops import torchrun
from distops.errors import BackendUnavailable, DistopsError

MAX_RANKS = 1024  # on one host; csrc/shm/segment.h sizes its tables by this

_REPORT_SECONDS = 1.0  # how long a report waits for room in the launcher's queue
# Slurm's come last, since an mpiexec inside an allocation sets both.
_MPI_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class Job(NamedTuple):
    """One process's place in a job."""

    nonce: str  # keeps the sockets of simultaneous jobs apart
    rank: int
    size: int
    has_beacons: bool = True  # only our own launcher keeps them
    under_mpi: bool = False  # started by mpiexec or srun

    def environment(self) -> dict[str, str]:
        """Return the variables that make `current()` give this job."""
        return {
            "DISTOPS_JOB": self.nonce,
            "DISTOPS_RANK": str(self.rank),
            "DISTOPS_SIZE": str(self.size),
            "DISTOPS_UNDER_MPI": str(int(self.under_mpi)),
        }

    def beacon(self, rank: int) -> str:
        """Return the abstract datagram socket that the launcher keeps bound while `rank` runs.

        It is how ranks that share no memory yet learn that a peer will never come.
        """
        return f"\0distops-{self.nonce}-rank-{rank}"

    def claim(self) -> None:
        """Take this place, which the process's children then inherit but cannot take."""
        if self.size == 1:
            return
        nonce, _, pid = os.environ.get("DISTOPS_CLAIM", "").partition(":")
        if nonce == self.nonce and pid != str(os.getpid()):
            raise DistopsError(
                f"this is a child of process {pid}, which has joined the job as rank {self.rank}. "
                "Call init() in the rank alone, for instance under `if __name__ == '__main__':`."
            )
        os.environ["DISTOPS_CLAIM"] = f"{self.nonce}:{os.getpid()}"

    def has_exited(self, rank: int) -> bool:
        """Tell whether the launcher has seen `rank` end."""
        is_near = self.has_beacons and not self.under_mpi  # a beacon is seen on its host alone
        return is_near and not _is_bound(self.beacon(rank))

    def is_lost(self, rank: int) -> bool:
        """Tell whether `rank` has ended, other than in the wake of a rank that ended before it."""
        return self.has_exited(rank) and not _is_bound(self.beacon(rank) + "-echo")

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

    def _report(self, kind: str, numbers: Iterable[int]) -> None:
        if not self.has_beacons:
            return
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
            line.settimeout(_REPORT_SECONDS)
            line.connect(self.beacon(self.rank))  # fails when there is no launcher
            line.send(" ".join([kind, *(f"{number:d}" for number in numbers)]).encode())


def _is_bound(address: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(address) == 0


def new_nonce() -> str:
    return os.urandom(12).hex()


def launched() -> Job | None:
    """Return this process's job if our launcher or MPI's started it, and not torchrun."""
    env = os.environ
    if "DISTOPS_JOB" in env:
        place = env["DISTOPS_JOB"], int(env["DISTOPS_RANK"]), int(env["DISTOPS_SIZE"])
        return Job(*place, under_mpi=env.get("DISTOPS_UNDER_MPI") == "1")
    if torchrun.has_started(env):
        return None
    for rank, size in _MPI_LAUNCHERS:
        if size in env:
            return Job(
                "mpi", int(env.get(rank, 0)), int(env[size]), has_beacons=False, under_mpi=True
            )
    return None


def current() -> Job:
    """Return this process's job, which is of size 1 when no launcher started it."""
    env = os.environ
    if found := launched():
        return found
    if torchrun.has_started(env):
        return Job(*torchrun.place(env), has_beacons=False)
    if (size := env.get("WORLD_SIZE", "1")) != "1":
        raise BackendUnavailable(
            f"init: WORLD_SIZE={size} says that another launcher started this job, and distops "
            f"cannot join it. Start it with `distops run -n {size} ...`, mpiexec or torchrun."
        )
    return Job(new_nonce(), 0, 1)
