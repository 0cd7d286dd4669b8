"""Which launcher started this process, and whether it is the rank or a child of the rank.

Variables are inherited, so a process holds those of every launcher above it, and a rank's children
hold the rank's. The ancestors' environments show which launcher is the innermost. The first process
beneath a launcher to import distops is its rank: those before it are wrappers, such as a shell.
"""

import os
import re
import sys
import zlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from distops import ancestors

_CLAIMS = "DISTOPS_CLAIM"  # words of the form PLACE=PID
# What the interpreters of multiprocessing's workers are given to run.
_WORKER_COMMAND = r"from multiprocessing\.(spawn|forkserver) import (spawn_)?main"
_IMPORTER = os.getpid()


class Launcher(NamedTuple):
    """The names of a launcher's variables."""

    sign: str  # set if it is somewhere above this process
    rank: str
    size: str = ""
    local_rank: str = ""
    local_size: str = ""
    marks: tuple[str, ...] = ()  # more that tell one of its ranks from another job's
    daemons: tuple[str, ...] = ()  # how the names of the processes that start its ranks begin


_PRTE = ("prte", "orte")
DISTOPS = Launcher("DISTOPS_JOB", "DISTOPS_RANK", "DISTOPS_SIZE")
TORCHRUN = Launcher(
    "TORCHELASTIC_RUN_ID",
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    marks=("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE", "ROLE_RANK", "ROLE_WORLD_SIZE"),
)
OPEN_MPI = Launcher(
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    marks=("PMIX_NAMESPACE",),
    daemons=_PRTE,
)
HYDRA = Launcher(
    "PMI_SIZE",
    "PMI_RANK",
    "PMI_SIZE",
    "MPI_LOCALRANKID",
    "MPI_LOCALNRANKS",
    marks=("PMI_FD",),
    daemons=("hydra_pmi_proxy",),
)
SLURM = Launcher(
    "SLURM_PROCID",
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_LOCALID",
    marks=("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_TASK_PID"),
    daemons=("slurmstepd",),
)
# Whatever has set the four usual variables, such as Ray or a container. It has no sign of its own.
UNKNOWN = TORCHRUN._replace(sign=TORCHRUN.rank, marks=())
USUAL_VARIABLES = (UNKNOWN.rank, UNKNOWN.size, "MASTER_ADDR", "MASTER_PORT")
# These start MPI jobs too, but are not known to tell their size.
_SIZELESS = (
    Launcher("PMIX_RANK", "PMIX_RANK", marks=("PMIX_NAMESPACE",), daemons=_PRTE),
    *(
        Launcher(rank, rank)
        for rank in ("PMI_RANK", "PMI_ID", "MV2_COMM_WORLD_RANK", "PALS_RANKID", "ALPS_APP_PE")
    ),
)
# Where the ancestors do not tell, the earlier is taken to be the inner.
_LAUNCHERS = (DISTOPS, TORCHRUN, OPEN_MPI, HYDRA, SLURM, *_SIZELESS)
_TORCH_VARIABLES = (TORCHRUN.rank, TORCHRUN.size)  # which many launchers and scripts set


class Origin:
    """The launchers above this process, as its variables are now."""

    def __init__(self) -> None:
        signs = _values(launcher.sign for launcher in _LAUNCHERS).keys() - imitated(os.environ)
        self.present = [launcher for launcher in _LAUNCHERS if launcher.sign in signs]

    @cached_property
    def launcher(self) -> Launcher | None:
        """The one of whose job this process is a part."""
        is_complete = all(map(os.environ.get, USUAL_VARIABLES))
        return UNKNOWN if is_complete and self.has_unknown_launcher() else self._known

    @cached_property
    def _known(self) -> Launcher | None:
        if SLURM in self.present and self._is_slurm_shell():
            step = self._distance(SLURM)
            return self._innermost([each for each in self.present if self._distance(each) < step])
        return self._innermost(self.present)

    @cached_property
    def mpiexec(self) -> Launcher | None:
        """The innermost that starts MPI jobs, whether or not this process is a part of its job."""
        return self._innermost([each for each in self.present if each not in (DISTOPS, TORCHRUN)])

    def torch_variables(self) -> dict[str, str]:
        """Return RANK and WORLD_SIZE, unless they are left over from a job around this one."""
        found = _values(_TORCH_VARIABLES)
        setters = [each for each in self.present if each in (DISTOPS, TORCHRUN)]
        if setters and self._known not in setters:
            inner = self._distance(self._known or SLURM)
            if self._first_without(found) >= inner:
                return {}
        return found

    def set_for_a_new_job(self, names: Iterable[str]) -> dict[str, str]:
        """Return these variables, but for those that came with the RANK of a job around it."""
        found = _values(names)
        if not (outer := _values([TORCHRUN.rank]) | _identity(DISTOPS) | _identity(TORCHRUN)):
            return found
        beneath = self._first_without(outer)
        return {k: value for k, value in found.items() if self._first_without({k: value}) < beneath}

    def has_unknown_launcher(self) -> bool:
        """Tell whether WORLD_SIZE is that of a larger job than any known launcher's.

        Beneath a launcher of several ranks, only a process between it and this one is believed.
        Nor is a value that `mpiexec -n 1` has inherited, since that asks for a job of one.
        """
        known = self._known
        size = max(_count(known.size) if known else 1, 1)
        if _count(UNKNOWN.size) <= size or UNKNOWN.size not in self.torch_variables():
            return False
        if known is None or (size == 1 and known not in (OPEN_MPI, HYDRA)):
            return True
        setter = self._first_without(_values([UNKNOWN.size]))
        return (size == 1 or setter > 0) and setter < self._distance(known)

    def is_within_a_torch_job(self) -> bool:
        """Tell whether a launcher above this process sets MASTER_ADDR and its like."""
        return DISTOPS in self.present or TORCHRUN in self.present

    def claim(self) -> dict[Launcher, int]:
        """Take the places that no ancestor has taken, and return the process that has each."""
        earlier = dict(re.findall(r"(\w+)=(\d+)", os.environ.get(_CLAIMS, "")))
        launchers = self.present + [UNKNOWN] * (self.launcher is UNKNOWN)
        ranks = {each: self._holder(each, earlier.get(_place(each))) for each in launchers}
        if ranks:
            os.environ[_CLAIMS] = " ".join(f"{_place(each)}={pid}" for each, pid in ranks.items())
        return ranks

    def rank_pid(self) -> int:
        """Return the process that is the rank: this one, unless it is a child of the rank."""
        return self.claim()[self.launcher] if self.launcher else os.getpid()

    def _holder(self, launcher: Launcher, earlier: str | None) -> int:
        if earlier == str(os.getpid()):
            return os.getpid()
        if earlier is not None:
            # An mpiexec that a rank starts may repeat that rank's variables exactly.
            outside = self._lineage[self._distance(launcher) :] if self._daemon(launcher) else []
            if int(earlier) not in (process.pid for process in outside):
                return int(earlier)
        elif _is_multiprocessing_worker():  # whose parent has not imported distops, so far
            for process in self._lineage[1 : self._distance(launcher)]:
                if not re.search(_WORKER_COMMAND, process.command):
                    return process.pid
        return os.getpid()

    @cached_property
    def _lineage(self) -> list[ancestors.Process]:
        return ancestors.lineage()

    def _innermost(self, launchers: list[Launcher]) -> Launcher | None:
        if len(launchers) < 2:
            return launchers[0] if launchers else None
        # A daemon that was sent the variables, as on another host, seems to have set them all.
        first = min(launchers, key=lambda each: (self._distance(each), not self._daemon(each)))
        if first in (OPEN_MPI, HYDRA) and DISTOPS in launchers and self._is_our_own(first):
            return DISTOPS
        return first

    def _is_our_own(self, mpiexec: Launcher) -> bool:
        """Tell whether `distops run --mpi` started `mpiexec`, so that both describe one job."""
        env = os.environ
        return (
            env.get("DISTOPS_UNDER_MPI") == "1"
            and env.get(DISTOPS.rank) == env.get(mpiexec.rank)
            and env.get(DISTOPS.size) == env.get(mpiexec.size)
            and self._distance(DISTOPS) == self._distance(mpiexec)
        )

    def _is_slurm_shell(self) -> bool:
        """Tell whether this runs in a batch script, or was typed into the shell of `srun --pty`.

        Both are one process, though either may hold the variables of a step of many tasks.
        """
        daemon = self._daemon(SLURM)
        if not os.environ.get(SLURM.size) or (daemon and ".batch]" in daemon.command):
            return True
        step = self._lineage[: self._distance(SLURM)]
        return "SLURM_PTY_PORT" in os.environ and any(each.is_interactive_shell for each in step)

    def _distance(self, launcher: Launcher) -> int:
        """Return how many processes, from this one up, are beneath `launcher`."""
        end = self._first_without(_identity(launcher))
        names = (process.name for process in self._lineage[:end])
        return next((n for n, name in enumerate(names) if name.startswith(launcher.daemons)), end)

    def _daemon(self, launcher: Launcher) -> ancestors.Process | None:
        above = self._lineage[self._distance(launcher) :]
        return above[0] if above and above[0].name.startswith(launcher.daemons) else None

    def _first_without(self, variables: dict[str, str]) -> int:
        for distance, process in enumerate(self._lineage):
            if process.environment and not variables.items() <= process.environment.items():
                return distance
            if distance and process.name.startswith(SLURM.daemons):  # private, and never inherits
                return distance
        return len(self._lineage)


def is_without_mpi(variables: Mapping[str, str]) -> bool:
    """Tell whether `variables` are those of a rank that our launcher has started itself."""
    return variables.get("DISTOPS_UNDER_MPI") == "0"


def imitation(variables: Mapping[str, str]) -> dict[str, str]:
    """Return what to add to such a rank's `variables` for libraries to take it for MPI's.

    Some import mpi4py only if they see an mpiexec. These two are safe to set, because without
    PMI_FD a real MPI starts alone. They must not replace those of a real mpiexec around the job.
    """
    ours = _as_hydras(variables)
    return {} if ours.keys() & variables.keys() else ours


def imitated(variables: Mapping[str, str]) -> set[str]:
    """Return the names among `variables` that `imitation` has added."""
    ours = _as_hydras(variables)
    return set(ours) if ours.items() <= variables.items() and "PMI_FD" not in variables else set()


def _as_hydras(variables: Mapping[str, str]) -> dict[str, str]:
    if not is_without_mpi(variables):
        return {}
    pairs = (HYDRA.rank, DISTOPS.rank), (HYDRA.size, DISTOPS.size)
    return {theirs: variables.get(ours, "") for theirs, ours in pairs}


def is_copy_of_parent() -> bool:
    """Tell whether this process runs its parent's program, being forked or a worker."""
    return os.getpid() != _IMPORTER or _is_multiprocessing_worker()


def _is_multiprocessing_worker() -> bool:
    # parent_process() is None until a new interpreter has imported the main script.
    if re.search(_WORKER_COMMAND, " ".join(sys.orig_argv)):
        return True
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def _values(names: Iterable[str]) -> dict[str, str]:
    return {name: value for name in names if (value := os.environ.get(name))}


def _count(name: str) -> int:
    """Return 0 for a bad value, of which `job` complains."""
    try:
        return int(os.environ.get(name, ""))
    except ValueError:
        return 0


def _identity(launcher: Launcher) -> dict[str, str]:
    if launcher is UNKNOWN:
        return _values(_TORCH_VARIABLES)
    names = (launcher.sign, launcher.rank, launcher.size, *launcher.marks)
    return _values(name for name in names if name not in _TORCH_VARIABLES)


def _place(launcher: Launcher) -> str:
    """Name a rank. Our own launcher's helpers import distops, and then set our variables anew."""
    values = [_identity(launcher), _identity(DISTOPS)]
    return f"{zlib.crc32(ascii(values).encode()):x}"
