"""What `distops run` is asked to do, by flags or by a job file."""

import math
import operator
import re
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from distops import job


class Settings(NamedTuple):
    command: Sequence[str]  # a script, or "-m" and a module; then its arguments
    ranks: int
    timeout: float = math.inf
    grace: float = 30.0  # from a signal that asks the job to end until its ranks are killed
    restarts: int = 0
    keep_going: bool = False
    tag_output: bool = False
    log_dir: str | None = None
    trace: str | None = None
    environment: Mapping[str, str] = {}
    directory: str | None = None  # where the ranks run
    mpi: bool = False
    hosts: Mapping[str, int] | None = None  # each one's number of ranks

    @property
    def program(self) -> list[str]:
        """The whole command of a rank."""
        end_of_options = [] if self.command[0] == "-m" else ["--"]
        return [sys.executable, *end_of_options, *self.command]


def check_size(size: int) -> int:
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"the number of ranks must be an integer, not {size!r}")
    if not 1 <= size <= job.MAX_RANKS:
        raise ValueError(f"the number of ranks must be from 1 to {job.MAX_RANKS}, not {size}")
    return operator.index(size)


def check_timeout(timeout: float) -> float:
    if isinstance(timeout, bool) or not hasattr(timeout, "__float__"):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not timeout > 0:
        raise ValueError(f"timeout must be more than 0 seconds, not {timeout}")
    return float(timeout)


def check_restarts(count: int) -> int:
    if isinstance(count, bool) or not isinstance(count, int):
        raise TypeError(f"restarts must be an integer, not {count!r}")
    if count < 0:
        raise ValueError(f"restarts must be 0 or more, not {count}")
    return count


def parse_hosts(text: str) -> dict[str, int]:
    """Read "a:4,b:4". A name alone stands for one rank."""
    hosts = {}
    for entry in map(str.strip, text.split(",")):
        if not (match := re.fullmatch(r"(\w[\w.@-]*)(?::(\d+))?", entry, re.ASCII)):
            raise ValueError(f"{entry!r} is not a host and its number of ranks. Write a:4,b:4")
        if match[1] in hosts:
            raise ValueError(f"{match[1]} is named twice. Name it once, with all of its ranks")
        hosts[match[1]] = check_size(int(match[2] or 1))
    return hosts
