"""Where a datatype's bytes lie: its bounds as MPICH computes them, and its contiguous runs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distops.dtypes import Array
from distops.MPI.signatures import Elements

_NO_RUNS = np.empty((0, 2), np.int64)


class Layout(NamedTuple):
    """`runs` are rows of offset and length, and `dims` repeat them all, outermost first."""

    elements: Elements
    lb: int = 0
    ub: int = 0
    true_lb: int = 0
    true_ub: int = 0
    alignment: int = 1
    runs: Array = _NO_RUNS
    dims: tuple[tuple[int, int], ...] = ()  # count, and stride in bytes

    @property
    def size(self) -> int:
        return self.elements.nbytes

    @property
    def extent(self) -> int:
        return self.ub - self.lb


EMPTY = Layout(Elements())


def basic(kind: str, size: int, alignment: int) -> Layout:
    runs = np.array([[0, size]], np.int64)
    return Layout(Elements.basic(kind, size), 0, size, 0, size, alignment, runs)


def resized(old: Layout, lb: int, extent: int) -> Layout:
    return old._replace(lb=lb, ub=lb + extent)


def repeated(old: Layout, count: int, stride: int) -> Layout:
    """Return `count` of `old`, `stride` bytes apart, in constant time."""
    if count == 0:
        return EMPTY
    runs, dims = old.runs, old.dims
    if count == 1 or len(runs) == 0:
        pass
    elif dims and stride == dims[0][0] * dims[0][1]:
        dims = ((count * dims[0][0], dims[0][1]), *dims[1:])
    elif not dims and len(runs) == 1 and stride == runs[0, 1]:
        runs = np.array([[runs[0, 0], count * stride]], np.int64)
    else:
        dims = ((count, stride), *dims)
    last = (count - 1) * stride
    return _spread(old, count, min(last, 0), max(last, 0), runs, dims)


def shifted(old: Layout, offset: int) -> Layout:
    return _spread(old, 1, offset, offset, old.runs + np.array([offset, 0]), old.dims)


def indexed(old: Layout, lengths: Array, offsets: Array) -> Layout:
    """Return blocks of `lengths` of `old`, at `offsets` in bytes."""
    lengths, offsets = lengths[lengths > 0], offsets[lengths > 0]
    if len(lengths) == 0:
        return EMPTY
    if len(lengths) == 1:
        return shifted(repeated(old, int(lengths[0]), old.extent), int(offsets[0]))
    total = int(lengths.sum())
    if len(old.runs) == 1 and not old.dims and old.size == old.extent:
        runs = np.stack([offsets + old.runs[0, 0], lengths * old.size], axis=1)
    else:
        firsts = np.cumsum(lengths) - lengths
        origins = np.repeat(offsets - firsts * old.extent, lengths) + np.arange(total) * old.extent
        runs = _placed(expanded(old), origins)
    ends = np.concatenate([offsets, offsets + (lengths - 1) * old.extent])
    return _spread(old, total, int(ends.min()), int(ends.max()), _merged(runs), ())


def joined(blocks: Sequence[Layout]) -> Layout:
    """Return `blocks` in turn, each where it lies already."""
    if len(blocks) <= 1:
        return blocks[0] if blocks else EMPTY
    return Layout(
        Elements((block.elements, 1) for block in blocks),
        min(block.lb for block in blocks),
        max(block.ub for block in blocks),
        min(block.true_lb for block in blocks),
        max(block.true_ub for block in blocks),
        max(block.alignment for block in blocks),
        _merged(np.concatenate([expanded(block) for block in blocks])),
    )


def struct(olds: Sequence[Layout], lengths: Sequence[int], offsets: Sequence[int]) -> Layout:
    blocks = zip(olds, lengths, offsets, strict=True)
    return joined([shifted(repeated(old, n, old.extent), at) for old, n, at in blocks if n])


def padded(layout: Layout) -> Layout:
    """Round the extent up, as a C compiler does a struct's."""
    return layout._replace(ub=layout.ub + -max(layout.extent, 0) % layout.alignment)


def expanded(layout: Layout) -> Array:
    """Return all the runs, with no `dims` left to repeat them."""
    runs = layout.runs
    for count, stride in reversed(layout.dims):
        runs = _merged(_placed(runs, np.arange(count) * stride))
    return runs


def _spread(
    old: Layout, count: int, low: int, high: int, runs: Array, dims: tuple[tuple[int, int], ...]
) -> Layout:
    """Return the layout of `count` of `old`, whose origins lie from `low` to `high`."""
    elements = old.elements if count == 1 else Elements([(old.elements, count)])
    bounds = old.lb + low, old.ub + high, old.true_lb + low, old.true_ub + high
    return Layout(elements, *bounds, old.alignment, runs, dims)


def _placed(runs: Array, origins: Array) -> Array:
    placed = np.tile(runs, (len(origins), 1, 1))
    placed[:, :, 0] += origins[:, None]
    return placed.reshape(-1, 2)


def _merged(runs: Array) -> Array:
    if len(runs) <= 1:
        return runs
    offsets, lengths = runs.T
    firsts = np.flatnonzero(np.append(True, offsets[1:] != offsets[:-1] + lengths[:-1]))
    return np.stack([offsets[firsts], np.add.reduceat(lengths, firsts)], axis=1)
