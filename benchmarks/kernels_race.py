"""Timing calls of one process in turns."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from timeit import Timer

from benchmarks.contestant import BenchmarkError

TURNS = 7
BATCH_SECONDS = 0.004
_PATIENCE = 5  # seconds for idle threads to stop spinning


def race(libraries: Mapping[str, Sequence[Timer]]) -> dict[str, float]:
    """Return each library's median seconds for a call, by the fastest of its timers."""
    timers = [timer for ways in libraries.values() for timer in ways]
    calls = {timer: _calls_in_a_batch(timer.timeit) for timer in timers}
    seconds: dict[Timer, list[float]] = {timer: [] for timer in timers}
    for turn in range(TURNS):
        first = turn % len(timers)
        for timer in timers[first:] + timers[:first]:
            _await_idle_threads()
            timer.timeit(calls[timer] // 2)  # wakes its threads; a slow call would not notice
            seconds[timer].append(timer.timeit(calls[timer]) / calls[timer])
    return {name: min(median(seconds[timer]) for timer in ways) for name, ways in libraries.items()}


def _calls_in_a_batch(time_calls: Callable[[int], float]) -> int:
    _await_idle_threads()
    calls = 1
    while time_calls(calls) < BATCH_SECONDS * 2 / 3:
        calls *= 2
    return calls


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
