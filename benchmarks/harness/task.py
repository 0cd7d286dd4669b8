"""What the contestants can be given to time."""

from collections.abc import Sequence
from typing import Protocol

from benchmarks.harness.libraries import Library
from benchmarks.harness.starting_line import StartingLine


class Trial(Protocol):
    """One way to do a task, on one rank."""

    def time(self, line: StartingLine, calls: int) -> float:
        """Return this rank's mean seconds in that many calls."""

    def count_wrong(self) -> int: ...


class Task(Protocol):
    """It travels to the ranks as a pickle."""

    def trials(self, library: Library) -> Sequence[Trial]:
        """Return each good way to do it with this library."""
