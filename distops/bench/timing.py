"""How a call is timed."""

from collections.abc import Callable, Iterable, Sequence
from statistics import median
from time import perf_counter_ns

Action = Callable[[], object]


def time_batch(call: Action, rewrite: Action, line_up: Action, calls: int) -> float:
    """Return the mean seconds that this rank spends inside `call`.

    An unchanged input would stay in every rank's cache, so it is rewritten before each call. The
    ranks then line up, lest a wait for a peer's rewrite be counted as part of the call.
    """
    elapsed = 0
    for _ in range(calls):
        rewrite()
        line_up()
        start = perf_counter_ns()
        call()
        elapsed += perf_counter_ns() - start
    return elapsed / calls / 1e9


def typical_seconds(batches: Iterable[Sequence[float]]) -> float:
    """Return the median over the batches of the slowest rank's time."""
    return median(max(ranks) for ranks in batches)
