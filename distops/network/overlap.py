"""Finding two arrays that share memory, among thousands, without trying every pair."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np

from distops.arrays import Array, may_overlap, span

_FEW = 16  # whose pairs are tried sooner than they are sorted


def first_overlap(arrays: Sequence[Array], gpu: bool) -> tuple[int, int] | None:
    """Return the least pair of places whose arrays share memory, or on a GPU whose spans meet."""
    overlap = may_overlap if gpu else np.shares_memory
    pairs = []
    for group in _suspects(arrays, gpu):
        for first, second in combinations(group, 2):
            if overlap(arrays[first], arrays[second]):
                pairs.append((first, second))
                break
    return min(pairs, default=None)


def _suspects(arrays: Sequence[Array], gpu: bool) -> Iterator[list[int]]:
    """Yield groups of places, each ascending, such that no array overlaps one of another group."""
    waiting = [[at for at, array in enumerate(arrays) if array.size]]
    while waiting:
        group = waiting.pop()
        cuts = _cuts({at: arrays[at] for at in group}, gpu) if len(group) > _FEW else ()
        if parts := next((parts for parts in cuts if len(parts) > 1), None):
            waiting += parts
        else:
            yield sorted(group)


def _cuts(arrays: Mapping[int, Array], gpu: bool) -> Iterator[list[list[int]]]:
    """Yield ways of dividing the arrays: by their spans, and then by addresses modulo a stride.

    The second parts the columns or tiles of one matrix, all of whose spans meet.
    """
    spans = {at: span(array) for at, array in arrays.items()}
    yield _apart(spans)
    if gpu:
        return
    origin = min(start for start, _ in spans.values())
    strides = {abs(step) for array in arrays.values() for step in array.strides if step}
    for period in sorted(strides, reverse=True):
        folded = {}
        for at, array in arrays.items():
            start = (spans[at][0] - origin) % period
            axes = zip(array.shape, array.strides, strict=True)
            reach = sum((length - 1) * abs(step) for length, step in axes if step % period)
            folded[at] = start, start + reach + array.itemsize
        if all(stop <= period for _, stop in folded.values()):  # else one wraps around
            yield _apart(folded)


def _apart(ranges: Mapping[int, tuple[int, int]]) -> list[list[int]]:
    """Return the keys in groups, with a gap between the ranges of one group and the next."""
    groups: list[list[int]] = []
    end = 0
    for at in sorted(ranges, key=ranges.__getitem__):
        start, stop = ranges[at]
        if start >= end:
            groups.append([])
        groups[-1].append(at)
        end = max(end, stop)
    return groups
