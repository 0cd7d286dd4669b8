"""Finding a job that srun started, and saying when Slurm's tasks are not the job's ranks."""

import os
import re
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from distops.errors import BackendUnavailable
from distops.system.addresses import PORTS

_IDENTITY = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
_PORTS_PER_JOB = 101  # so that the first steps of neighbouring jobs on one node get different ones
_SCONTROL_SECONDS = 30


def identity(env: Mapping[str, str]) -> list[str]:
    """Return what tells the step from others, and from itself before a requeue."""
    return [env.get(name, "") for name in _IDENTITY]


def has_several_nodes(env: Mapping[str, str]) -> bool:
    return _count(env, "SLURM_STEP_NUM_NODES") > 1


def uses_mpi(env: Mapping[str, str]) -> bool:
    """Tell whether the step's tasks join by MPI. The answer is the same on all of them."""
    # An MPI that is linked with Slurm's libpmi needs no plugin, and so leaves no sign.
    if env.get("DISTOPS_TRANSPORT") == "mpi":
        return True
    size = env.get("SLURM_STEP_NUM_TASKS")
    # srun also hands on the variables of an mpiexec around it.
    has_pmi = "PMI_RANK" in env and env.get("PMI_SIZE", size) == size
    has_pmix = env.get("PMIX_NAMESPACE", "").startswith("slurm")
    has_other = "I_MPI_PMI_LIBRARY" in env or "PALS_RANKID" in env or "ALPS_APP_PE" in env
    # Many clusters offer one to every step, also to those of users who have no MPI.
    return (has_pmi or has_pmix or has_other) and _has_mpi4py()


@cache
def _has_mpi4py() -> bool:
    from importlib.util import find_spec

    return sys.modules.get("mpi4py") is not None or find_spec("mpi4py") is not None


def port(env: Mapping[str, str]) -> int:
    job, step = (_count(env, name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return PORTS[(job * _PORTS_PER_JOB + step) % len(PORTS)]


def first_host(env: Mapping[str, str]) -> str:
    """Return a name or an address of the step's first node, which has task 0."""
    nodes = env.get("SLURM_STEP_NODELIST", "")
    # In "r[01-02]n[3,5],b" that is r01n3.
    if not (first := re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).partition(",")[0]):
        raise ValueError(
            f"SLURM_STEP_NODELIST is {nodes!r}, which names no node. Leave it to srun, or set "
            "MASTER_ADDR to an address of the node of task 0."
        )
    return _reachable(first)


@cache
def _reachable(node: str) -> str:
    """A node's name need not be a host's. Only then is the controller asked, by every rank."""
    with suppress(OSError, UnicodeError):
        socket.getaddrinfo(node, None)
        return node
    import subprocess  # slow to import

    with suppress(OSError, subprocess.SubprocessError):
        shown = subprocess.run(
            ["scontrol", "show", "node", node],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SCONTROL_SECONDS,
        )
        if match := re.search(r"\bNodeAddr=(\S+)", os.fsdecode(shown.stdout)):
            return match[1]
    raise BackendUnavailable(
        f"the step's first node is {node!r}, for which neither this host nor `scontrol show node` "
        "has an address. Set MASTER_ADDR to one."
    )


def unused_tasks(env: Mapping[str, str]) -> str | None:
    """Return a warning for a process that is alone in a batch script with room for more."""
    tasks = _count(env, "SLURM_NTASKS") or _count(env, "SLURM_JOB_NUM_NODES")
    if tasks < 2 or "SLURM_PTY_PORT" in env:
        return None
    return (
        f"Slurm gave this batch script {tasks} tasks, but this process is a job of size 1. Put "
        "`srun` before the command to run a rank in each, or `srun -n 1` if one is meant."
    )


def _count(env: Mapping[str, str], name: str) -> int:
    return int(text) if (text := env.get(name, "")).isdecimal() else 0
