"""What `distops run` is asked to do, by flags or by a job file."""

import math
import operator
import re
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from distops import job

MAX_TOTAL_RANKS = 65_536  # over all hosts; the launcher keeps the state of each rank's output
MASTER_PORT = 29_500  # as torchrun's


class Settings(NamedTuple):
    command: Sequence[str]  # a script, "-m" and a module, or an executable; then arguments
    ranks: int  # those of this launcher
    timeout: float = math.inf
    grace: float = job.GRACE_SECONDS
    restarts: int = 0
    keep_going: bool = False
    tag_output: bool = False
    log_dir: str | None = None
    trace: str | None = None
    environment: Mapping[str, str] = {}
    directory: str | None = None  # where the ranks run
    mpi: bool = False
    mpi4py: bool | None = None  # whether ours stands in, without MPI; None leaves it to a variable
    replace_gloo: bool | None = None  # None leaves it as a job around this one has it
    hosts: Mapping[str, int] | None = None  # each one's number of ranks
    python: bool = True  # if not, `command` starts with an absolute path
    nnodes: int | None = None  # the job's launchers
    node_rank: int | None = None
    master_addr: str | None = None  # of node 0
    master_port: int = MASTER_PORT  # where the launchers meet

    @property
    def has_other_nodes(self) -> bool:
        return (self.nnodes or 1) > 1

    @property
    def program(self) -> list[str]:
        """The whole command of a rank."""
        if not self.python:
            return list(self.command)
        end_of_options = [] if self.command[0] == "-m" else ["--"]
        return [sys.executable, *end_of_options, *self.command]


# Not `distops.arguments`, whose NumPy would slow the launcher's start.
def _integer(value: int, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return operator.index(value)


def _seconds(value: float, name: str) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    return float(value)


def check_size(size: int) -> int:
    if not 1 <= (size := _integer(size, "the number of ranks")) <= job.MAX_RANKS:
        why = "" if size < 1 else ": one host takes no more"
        raise ValueError(f"the number of ranks must be from 1 to {job.MAX_RANKS}, not {size}{why}")
    return size


def check_total(size: int) -> int:
    """Check the size of a job that may yet be given several hosts."""
    return size if type(size) is int and 1 <= size <= MAX_TOTAL_RANKS else check_size(size)


def check_timeout(timeout: float) -> float:
    if not _seconds(timeout, "timeout") > 0:
        raise ValueError(f"timeout must be more than 0 seconds, not {timeout}")
    return float(timeout)


def check_grace(seconds: float) -> float:
    if not 0 <= _seconds(seconds, "grace") < math.inf:
        raise ValueError(f"grace must be 0 or more seconds, and finite, not {seconds}")
    return float(seconds)


def check_restarts(count: int) -> int:
    if _integer(count, "restarts") < 0:
        raise ValueError(f"restarts must be 0 or more, not {count}")
    return count


def check_nnodes(count: int) -> int:
    if not 1 <= _integer(count, "nnodes") <= MAX_TOTAL_RANKS:
        raise ValueError(f"nnodes must be from 1 to {MAX_TOTAL_RANKS}, not {count}")
    return count


def check_node_rank(number: int) -> int:
    if _integer(number, "node_rank") < 0:
        raise ValueError(f"nodes count from 0, so node_rank cannot be {number}")
    return number


def check_master_addr(host: str) -> str:
    """Return it without the brackets of an IPv6 address."""
    bare = host[1:-1] if host.startswith("[") and host.endswith("]") else host
    if not re.fullmatch(r"[\w.%:-]+", bare) or bare.count(":") == 1:
        raise ValueError(
            f"{host!r} is not a host's name or address. Give that of node 0, and its port apart, "
            "as --master-port or `master_port`"
        )
    return bare
