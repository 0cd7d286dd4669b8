"""Timing contestants in turns."""

from benchmarks.harness.contestant import Contestant
from benchmarks.harness.task import Task
from distops.bench.timing import typical_seconds

BATCHES = 15
BATCH_SECONDS = 0.02
FEWEST_CALLS, MOST_CALLS = 2, 2000


def calls_in_batch(seconds_a_call: float, batch_seconds: float = BATCH_SECONDS) -> int:
    return min(max(FEWEST_CALLS, int(batch_seconds / seconds_a_call)), MOST_CALLS)


def race(
    contestants: list[Contestant],
    task: Task,
    batches: int = BATCHES,
    batch_seconds: float = BATCH_SECONDS,
) -> dict[str, float]:
    """Return each library's seconds for a call, with its best tuning and way for this task."""
    calls: dict[tuple[Contestant, int], int] = {}
    for contestant in contestants:
        for way in range(contestant.ask("prepare", task)[0]):
            seconds = max(contestant.ask("time", way, 2, 3))
            calls[contestant, way] = calls_in_batch(seconds, batch_seconds)

    runners = list(calls)
    times: dict[tuple[Contestant, int], list[list[float]]] = {runner: [] for runner in runners}
    for turn in range(batches):
        first = turn % len(runners)
        for contestant, way in runners[first:] + runners[:first]:
            count = calls[contestant, way]
            warmups = 1 + count // 10  # the others have had the caches meanwhile
            times[contestant, way].append(contestant.ask("time", way, warmups, count))

    best: dict[str, float] = {}
    for contestant, way in runners:
        contestant.check(task, way)
        seconds = typical_seconds(times[contestant, way])
        best[contestant.name] = min(seconds, best.get(contestant.name, seconds))
    return best
