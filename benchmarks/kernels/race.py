"""Timing calls of one process in turns."""

import math
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from timeit import Timer

from benchmarks.harness.contestant import BenchmarkError

TURNS = 7
BATCH_SECONDS = 0.004
_PATIENCE = 5  # seconds for idle threads to stop spinning


def race(libraries: Mapping[str, Sequence[Timer]]) -> dict[str, float]:
    """Return each library's median seconds for a call, by the fastest of its timers."""
    timers = [timer for ways in libraries.values() for timer in ways]
    seconds = {timer: [timer.timeit(1)] for timer in timers}  # only to size the first batch
    for turn in range(TURNS):
        first = turn % len(timers)
        for timer in timers[first:] + timers[:first]:
            calls = math.ceil(BATCH_SECONDS / min(seconds[timer]))
            _await_idle_threads()
            timer.timeit(calls // 2)  # wakes its threads; a slow call would not notice
            seconds[timer].append(timer.timeit(calls) / calls)
    return {
        name: min(median(seconds[timer][1:]) for timer in ways) for name, ways in libraries.items()
    }


def _await_idle_threads() -> None:
    """A library's threads spin for a while after its call, on cores that the next one needs."""
    me, deadline = str(threading.get_native_id()), time.monotonic() + _PATIENCE
    others = [task / "status" for task in Path("/proc/self/task").iterdir() if task.name != me]
    while any(map(_is_running, others)):
        if time.monotonic() > deadline:
            raise BenchmarkError("Idle threads keep spinning. Unset OMP_WAIT_POLICY.")
        time.sleep(0.0005)


def _is_running(status: Path) -> bool:
    try:
        return "State:\tR" in status.read_text()
    except (FileNotFoundError, ProcessLookupError):  # the thread has ended
        return False
