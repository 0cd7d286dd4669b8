"""What `distops run` is asked to do, by flags or by a job file."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Settings(NamedTuple):
    command: Sequence[str]  # a script, or "-m" and a module; then its arguments
    ranks: int
    timeout: float = math.inf
    restarts: int = 0
    keep_going: bool = False
    tag_output: bool = False
    log_dir: str | None = None
    trace: str | None = None
    environment: Mapping[str, str] = {}
    directory: str | None = None  # where the ranks run


def check_restarts(count: int) -> int:
    if isinstance(count, bool) or not isinstance(count, int):
        raise TypeError(f"restarts must be an integer, not {count!r}")
    if count < 0:
        raise ValueError(f"restarts must be 0 or more, not {count}")
    return count
