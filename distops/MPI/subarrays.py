"""The layouts of a part of an n-dimensional array: a box, or one rank's share of a distribution."""

import math
from collections.abc import Callable

import numpy as np

from distops.MPI import typemaps
from distops.MPI.constants import (
    DISTRIBUTE_BLOCK,
    DISTRIBUTE_CYCLIC,
    DISTRIBUTE_DFLT_DARG,
    DISTRIBUTE_NONE,
    ORDER_C,
    ORDER_F,
)
from distops.MPI.errors import ERR_ARG, ERR_COUNT, ERR_DIMS, ERR_RANK, Exception
from distops.MPI.typemaps import Layout


def subarray(
    old: Layout, sizes: list[int], subsizes: list[int], starts: list[int], order: int
) -> Layout:
    def select(axis: int, inner: Layout, stride: int) -> Layout:
        size, count, start = sizes[axis], subsizes[axis], starts[axis]
        if count < 0 or not 0 <= start <= size - count:
            raise Exception(
                ERR_COUNT if min(count, start) < 0 else ERR_ARG,
                f"Datatype.Create_subarray: subsizes {subsizes} from starts {starts} do not lie "
                f"within sizes {sizes}. Keep each start and its subsize between 0 and the size.",
            )
        return typemaps.shifted(typemaps.repeated(inner, count, stride), start * stride)

    return _part("Datatype.Create_subarray", old, sizes, order, select)


def darray(
    old: Layout,
    size: int,
    rank: int,
    gsizes: list[int],
    distribs: list[int],
    dargs: list[int],
    psizes: list[int],
    order: int,
) -> Layout:
    call = "Datatype.Create_darray"
    if not 0 <= rank < size:
        raise Exception(ERR_RANK, f"{call}: rank is {rank}. Pass one below size, which is {size}.")
    if min(psizes, default=1) < 1 or math.prod(psizes) != size:
        raise Exception(ERR_ARG, f"{call}: psizes is {psizes}. Pass a grid of {size} ranks.")

    def select(axis: int, inner: Layout, stride: int) -> Layout:
        length, ranks = gsizes[axis], psizes[axis]
        block = _block(call, length, ranks, distribs[axis], dargs[axis])
        coordinate = rank // math.prod(psizes[axis + 1 :]) % ranks
        starts = np.arange(coordinate * block, length, ranks * block)
        rows = typemaps.resized(inner, 0, stride)
        return typemaps.indexed(rows, np.minimum(block, length - starts), starts * stride)

    return _part(call, old, gsizes, order, select)


def _block(call: str, length: int, ranks: int, distribution: int, darg: int) -> int:
    """Return how many indices of an axis each rank takes at its turn."""
    if distribution == DISTRIBUTE_NONE and ranks == 1:
        return max(length, 1)
    if distribution in (DISTRIBUTE_BLOCK, DISTRIBUTE_CYCLIC):
        least = 1 if distribution == DISTRIBUTE_CYCLIC else max(-(-length // ranks), 1)
        if darg == DISTRIBUTE_DFLT_DARG or darg >= least:
            return max(darg, least)
        raise Exception(
            ERR_ARG, f"{call}: dargs holds {darg}. Pass DISTRIBUTE_DFLT_DARG, or {least} or more."
        )
    raise Exception(
        ERR_ARG,
        f"{call}: distribs holds {distribution} for an axis of {ranks} ranks. Pass "
        "DISTRIBUTE_BLOCK, DISTRIBUTE_CYCLIC, or for one rank DISTRIBUTE_NONE.",
    )


def _part(
    call: str,
    old: Layout,
    sizes: list[int],
    order: int,
    select: Callable[[int, Layout, int], Layout],
) -> Layout:
    """Apply `select` from the innermost axis outwards. The extent is that of the whole array."""
    if not sizes:
        raise Exception(ERR_DIMS, f"{call}: the array has no dimensions. Pass at least one size.")
    if min(sizes) < 0:
        raise Exception(ERR_ARG, f"{call}: the sizes are {sizes}. Pass none that is negative.")
    if order not in (ORDER_C, ORDER_F):
        raise Exception(ERR_ARG, f"{call}: order is {order}. Pass ORDER_C or ORDER_F.")
    part, stride = old, old.extent
    for axis in range(len(sizes))[:: -1 if order == ORDER_C else 1]:
        part = select(axis, part, stride)
        stride *= sizes[axis]
    return typemaps.resized(part, 0, stride)
