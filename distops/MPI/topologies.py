"""Cartesian grids. Ranks lie in C order, and are never renumbered."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from distops._core import InnerCalls
from distops.MPI.comm import Intracomm, refused
from distops.MPI.constants import PROC_NULL, UNDEFINED
from distops.MPI.errors import ERR_ARG, ERR_DIMS, ERR_RANK, Exception
from distops.MPI.handles import as_int

__all__ = ["Cartcomm", "Distgraphcomm", "Graphcomm", "Topocomm"]

Grid = tuple[list[int], list[bool]]


class Topocomm(Intracomm):
    __slots__ = ()
    _kind = "Cartesian"

    @property
    def inedges(self) -> list[int]:
        grid = Cartcomm(self)
        return [peer for axis in range(grid.ndim) for peer in grid.Shift(axis, 1)]

    outedges = inedges
    inoutedges = property(lambda self: (self.inedges, self.outedges))
    indegree = outdegree = property(lambda self: len(self.inedges))
    degrees = property(lambda self: (self.indegree, self.outdegree))


for _form in ("allgather", "allgatherv", "alltoall", "alltoallv", "alltoallw"):
    for _name in ("Neighbor_{}", "Ineighbor_{}", "Neighbor_{}_init", "neighbor_{}"):
        setattr(Topocomm, _name.format(_form), refused("collectives among neighbours"))


class Cartcomm(Topocomm):
    __slots__ = ()

    def _grid(self, call: str) -> Grid:
        grid = self._live(call).grid
        assert grid is not None
        return grid

    def Get_dim(self) -> int:
        return len(self._grid("Get_dim")[0])

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        dims, periods = self._grid("Get_topo")
        return list(dims), list(map(int, periods)), self.Get_coords(self.rank)

    def Get_coords(self, rank: int) -> list[int]:
        dims, _ = self._grid("Get_coords")
        if not 0 <= (rank := as_int(rank)) < self.size:
            words = f"Get_coords: rank is {rank}. Pass one from 0 to {self.size - 1}."
            raise Exception(ERR_RANK, words)
        return [rank // math.prod(dims[axis + 1 :]) % dims[axis] for axis in range(len(dims))]

    def Get_cart_rank(self, coords: Sequence[int]) -> int:
        dims, periods = self._grid("Get_cart_rank")
        rank, coords = 0, _one_for_each(coords, dims, "coords")
        for at, length, wraps in zip(coords, dims, periods, strict=True):
            if not (wraps or 0 <= at < length):
                words = f"coords {coords} lie outside the grid {dims}, where it is not periodic."
                raise Exception(ERR_ARG, f"Get_cart_rank: {words} Shift gives PROC_NULL there.")
            rank = rank * length + at % length
        return rank

    def Shift(self, direction: int, disp: int) -> tuple[int, int]:
        dims, periods = self._grid("Shift")
        if not 0 <= (axis := as_int(direction)) < len(dims):
            words = f"Shift: direction is {axis}, but the grid has {len(dims)} dimensions."
            raise Exception(ERR_ARG, words)
        own, stride = self.coords[axis], math.prod(dims[axis + 1 :])

        def neighbour(at: int) -> int:
            is_inside = periods[axis] or 0 <= at < dims[axis]
            return self.rank + (at % dims[axis] - own) * stride if is_inside else PROC_NULL

        return neighbour(own - as_int(disp)), neighbour(own + as_int(disp))

    def Sub(self, remain_dims: Sequence[bool]) -> "Cartcomm":
        dims, periods = self._grid("Sub")
        remain: list[int] = []

        def choose(_: InnerCalls) -> tuple[int, int]:
            remain.extend(_one_for_each(list(map(bool, remain_dims)), dims, "remain_dims"))
            corner = [0 if stays else at for at, stays in zip(self.coords, remain, strict=True)]
            return self.Get_cart_rank(corner), self.rank

        comm = self._split(Cartcomm, "Sub", choose)
        axes = [axis for axis, stays in enumerate(remain) if stays]
        comm._live("Sub").grid = [dims[axis] for axis in axes], [periods[axis] for axis in axes]
        return comm

    dim = ndim = property(Get_dim)
    topo = property(Get_topo)
    dims, periods = property(lambda self: self.topo[0]), property(lambda self: self.topo[1])
    coords = property(lambda self: self.topo[2])


class Graphcomm(Topocomm):
    __slots__ = ()
    _kind = "graph"


class Distgraphcomm(Topocomm):
    __slots__ = ()
    _kind = "distributed graph"


def _one_for_each(values: Sequence[int], dims: list[int], argument: str) -> list[int]:
    if len(values) != len(dims):
        raise ValueError(f"{argument} is {values!r}. Pass one for each of the dimensions {dims}.")
    return list(map(operator.index, values))


def _as_grid(given: Sequence[int], periods: Any, size: int) -> Grid:
    dims = list(map(operator.index, given))
    if periods is None or isinstance(periods, bool):
        periods = [bool(periods)] * len(dims)
    wraps = list(map(bool, _one_for_each(list(map(bool, periods)), dims, "periods")))
    if min(dims, default=1) < 1:
        raise Exception(ERR_DIMS, f"dims is {dims}. Pass lengths of 1 or more: see Compute_dims.")
    if math.prod(dims) > size:
        words = f"dims {dims} need {math.prod(dims)} ranks, and there are {size}. Use Compute_dims."
        raise Exception(ERR_ARG, words)
    return dims, wraps


def cart_map(comm: Intracomm, dims: Sequence[int], periods: Any) -> int:
    rank: int = comm.rank
    return rank if rank < math.prod(_as_grid(dims, periods, comm.size)[0]) else UNDEFINED


def create_cart(comm: Intracomm, dims: Sequence[int], periods: Any) -> Cartcomm:
    def choose(call: InnerCalls) -> tuple[int, int]:
        lengths, wraps = _as_grid(dims, periods, call.size)
        call.sign({"dims": lengths, "periods": wraps})
        return 0 if call.rank < math.prod(lengths) else UNDEFINED, 0

    if cart := comm._split(Cartcomm, "Create_cart", choose):
        cart._live("Create_cart").grid = _as_grid(dims, periods, comm.size)
    return cart
