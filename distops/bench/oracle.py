"""Inputs that every rank can make for any other, and what NumPy alone says the results are."""

from collections.abc import Callable, Iterable

import numpy as np

from distops.bench.collectives import Collective
from distops.dtypes import Array, DType
from distops.enums import ReduceOperation

_UFUNCS: dict[ReduceOperation, np.ufunc] = {
    ReduceOperation.SUM: np.add,
    ReduceOperation.PROD: np.multiply,
    ReduceOperation.MAX: np.maximum,
    ReduceOperation.MIN: np.minimum,
    ReduceOperation.AVG: np.add,
}


def make_input(rank: int, length: int, dtype: DType, seed: int = 0) -> Array:
    """Return values that vary with rank, position and seed.

    They are small whole numbers, which every dtype holds and sums exactly, and odd, so that no
    product collapses to zero.
    """
    values: Array = np.random.default_rng([rank, seed]).integers(-127, 127, length, np.int8) | 1
    if dtype.kind == "u":
        np.abs(values, out=values)
    return values.astype(dtype)


def expected_output(
    collective: Collective,
    input_of: Callable[[int], Array],
    rank: int,
    ranks: int,
    op: ReduceOperation,
    root: int,
) -> Array | None:
    """Return what `rank` should receive, or None if it receives nothing."""

    def sent_by(sender: int) -> Array:
        x = input_of(sender)
        return x.reshape(ranks, -1)[rank].copy() if collective.splits_input else x

    if collective.name in ("broadcast", "scatter"):
        return sent_by(root)
    if collective.rooted and rank != root:
        return None
    if collective.reduces:
        return _fold(map(sent_by, range(ranks)), op, ranks)
    return np.concatenate([sent_by(sender) for sender in range(ranks)])


def count_wrong(out: Array, expected: Array) -> int:
    """Return the number of elements whose bits differ."""
    return int(np.count_nonzero(as_bits(out) != as_bits(expected)))


def as_bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _fold(inputs: Iterable[Array], op: ReduceOperation, ranks: int) -> Array:
    first = next(inputs := iter(inputs))
    is_integer = first.dtype.kind in "iu"
    total: Array = first.astype(np.int64 if is_integer else f"f{max(4, first.itemsize)}")
    with np.errstate(over="ignore"):  # products of many ranks reach infinity, as they should
        for x in inputs:
            _UFUNCS[op](total, x.astype(total.dtype, copy=False), out=total)
        if op is ReduceOperation.AVG:
            total = total / ranks  # the cast below truncates integers toward zero
        return total.astype(first.dtype, copy=False)
