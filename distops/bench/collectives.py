"""The eight collectives, sized and rated as nccl-tests does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distops import Communicator, ReduceOperation
    from distops.arrays import Array
    from distops.bench.timing import Action


@dataclass(frozen=True)
class Collective:
    """A method of the communicator. Its input and output are one block, or one for each rank."""

    name: str
    reduces: bool = False
    rooted: bool = False
    splits_input: bool = False
    joins_output: bool = False

    def blocks(self, ranks: int) -> int:
        """Return the blocks in the larger of the input and the output."""
        return ranks if self.splits_input or self.joins_output else 1

    def count(self, nbytes: int, itemsize: int, ranks: int) -> int:
        """Return the elements in a block, at least one, for a size of about `nbytes`."""
        return max(1, nbytes // (itemsize * self.blocks(ranks)))

    def input_length(self, count: int, ranks: int) -> int:
        return count * ranks if self.splits_input else count

    def output_length(self, count: int, ranks: int) -> int:
        return count * ranks if self.joins_output else count

    def bus_factor(self, ranks: int) -> float:
        """Return the bytes that must cross the busiest link for each byte of the size."""
        if self.name == "allreduce":
            return 2 * (ranks - 1) / ranks
        return (ranks - 1) / ranks if self.splits_input or self.joins_output else 1.0

    def bind(
        self, comm: Communicator, x: Array, out: Array, op: ReduceOperation, root: int
    ) -> Action:
        """Return the call as a program would write it: `partial` or `**` would add their time."""
        method = getattr(comm, self.name)
        if self.reduces and self.rooted:
            return lambda: method(x, op, root=root, out=out)
        if self.reduces:
            return lambda: method(x, op, out=out)
        if self.rooted:
            return lambda: method(x, root=root, out=out)
        return lambda: method(x, out=out)


COLLECTIVES = {
    collective.name: collective
    for collective in (
        Collective("allreduce", reduces=True),
        Collective("allgather", joins_output=True),
        Collective("broadcast", rooted=True),
        Collective("reduce", reduces=True, rooted=True),
        Collective("reduce_scatter", reduces=True, splits_input=True),
        Collective("alltoall", splits_input=True, joins_output=True),
        Collective("gather", rooted=True, joins_output=True),
        Collective("scatter", rooted=True, splits_input=True),
    )
}
