"""This process and those above it, as /proc shows them."""

import os
import signal
from contextlib import suppress
from typing import NamedTuple

# Fields of /proc/PID/stat, counted from the one after the name.
_PARENT, _TERMINAL, _IGNORED_SIGNALS = 1, 4, 30
_JOB_CONTROL = 1 << (signal.SIGTSTP - 1) | 1 << (signal.SIGTTOU - 1)


class Process(NamedTuple):
    pid: int
    name: str
    command: str
    environment: dict[str, str]  # at its start; empty if it is private or has been overwritten
    is_interactive_shell: bool


def lineage(pid: int | None = None) -> list[Process]:
    """Return this process or `pid`, its parent and so on, as far as they can be seen."""
    processes, entry = [], "self" if pid is None else str(pid)
    with suppress(OSError):  # one has ended, or is hidden from this user
        while entry != "0":
            number, _, rest = _read(entry, "stat").partition(" (")
            name, _, rest = rest.rpartition(") ")
            fields = rest.split()
            # A shell that controls jobs ignores the signals by which its terminal stops them.
            controls_jobs = int(fields[_IGNORED_SIGNALS]) & _JOB_CONTROL == _JOB_CONTROL
            is_shell = controls_jobs and fields[_TERMINAL] != "0"
            command = _read(entry, "cmdline")
            processes.append(Process(int(number), name, command, _environment(entry), is_shell))
            entry = fields[_PARENT]
    return processes


def _environment(entry: str) -> dict[str, str]:
    try:
        settings = [text.partition("=") for text in _read(entry, "environ").split("\0")]
    except PermissionError:
        return {}
    return {name: value for name, equals, value in settings if equals}


def _read(entry: str, file: str) -> str:
    with open(f"/proc/{entry}/{file}", "rb") as stream:
        return os.fsdecode(stream.read())
