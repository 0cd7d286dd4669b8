"""Choosing a grid of ranks."""

import math
import operator
from collections.abc import Iterator, Sequence

from distops.MPI.errors import ERR_ARG, ERR_DIMS, Exception, at_least

__all__ = ["Compute_dims"]


def Compute_dims(nnodes: int, dims: int | Sequence[int]) -> list[int]:
    """Return `dims`, or so many zeros, with the zeros filled in to an even grid of `nnodes`."""
    nnodes = at_least(1, nnodes, "Compute_dims", "nnodes", ERR_ARG)
    try:
        given = list(map(operator.index, dims))  # type: ignore[arg-type]
    except TypeError:
        if (ndims := operator.index(dims)) < 0:  # type: ignore[arg-type]
            raise ValueError(f"Compute_dims: dims is {ndims}. Pass 0 or more.") from None
        given = [0] * ndims
    rest, excess = divmod(nnodes, math.prod(filter(None, given)))
    if min(given, default=0) < 0 or excess:
        raise Exception(
            ERR_DIMS,
            f"Compute_dims: no grid of {nnodes} ranks has dims {given}. Pass lengths whose "
            f"product divides {nnodes}, and 0 for those that are to be chosen.",
        )
    chosen = iter(_balanced(rest, given.count(0)))
    return [length or next(chosen) for length in given]


def _balanced(product: int, count: int) -> tuple[int, ...]:
    """Return the `count` falling factors whose largest and least are closest, and then highest."""
    if count == 0:
        return ()
    small = [factor for factor in range(1, math.isqrt(product) + 1) if product % factor == 0]
    divisors = sorted({*small, *(product // factor for factor in small)})

    def factorings(rest: int, count: int, most: int) -> Iterator[tuple[int, ...]]:
        if count == 1 or rest == 1:
            yield (rest,) * count
            return
        for first in divisors:
            if first <= most and rest % first == 0 and first**count >= rest:
                yield from ((first, *tail) for tail in factorings(rest // first, count - 1, first))

    return min(
        factorings(product, count, product), key=lambda grid: (grid[0] - grid[-1], -grid[-1])
    )
