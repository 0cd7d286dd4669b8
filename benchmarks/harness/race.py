"""Timing contestants in turns."""

from benchmarks.harness.contestant import Contestant
from distops.bench.collectives import Collective
from distops.bench.timing import typical_seconds

BATCHES = 15
BATCH_SECONDS = 0.02
FEWEST_CALLS, MOST_CALLS = 2, 2000


def calls_in_batch(seconds_a_call: float) -> int:
    return min(max(FEWEST_CALLS, int(BATCH_SECONDS / seconds_a_call)), MOST_CALLS)


def race(contestants: list[Contestant], what: Collective | int, count: int) -> dict[str, float]:
    """Return each library's seconds for a call, with its best tuning for this size.

    `what` is a collective, or the number of arrays in a dict to allreduce.
    """
    calls = {}
    for contestant in contestants:
        contestant.ask("prepare", what, count)
        calls[contestant] = calls_in_batch(max(contestant.ask("time", 2, 3)))

    batches: dict[Contestant, list[list[float]]] = {contestant: [] for contestant in contestants}
    for turn in range(BATCHES):
        first = turn % len(contestants)
        for contestant in contestants[first:] + contestants[:first]:
            warmups = 1 + calls[contestant] // 10  # the others have had the caches meanwhile
            batches[contestant].append(contestant.ask("time", warmups, calls[contestant]))

    best: dict[str, float] = {}
    for contestant in contestants:
        if wrong := sum(contestant.ask("check")):
            raise contestant.error(f"got {wrong} elements wrong, with blocks of {count}")
        seconds = typical_seconds(batches[contestant])
        best[contestant.name] = min(seconds, best.get(contestant.name, seconds))
    return best
