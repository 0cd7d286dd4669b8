"""The tasks of plain collectives: blocking, on contiguous float32 arrays of one shape."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks.harness.libraries import OP, ROOT_RANK, Gloo, Library
from benchmarks.harness.starting_line import StartingLine
from distops.bench import oracle
from distops.bench.collectives import COLLECTIVES, Collective
from distops.bench.timing import Action, time_batch
from distops.dtypes import Array

DTYPE = np.dtype(np.float32)


class PlainTrial:
    """A collective at one size. Every call has new values, so a stale result cannot pass."""

    def __init__(self, library: Library, collective: Collective, count: int) -> None:
        self._collective, self._rank, self._ranks = collective, library.rank, library.size
        self._length = collective.input_length(count, self._ranks)
        self._rewrites = 0
        self._x = x = self._input_of(self._rank)
        # MPI broadcasts only in place, so distops does too.
        out_length = collective.output_length(count, self._ranks)
        self._out = x if collective.name == "broadcast" else np.zeros(out_length, DTYPE)
        self._call = library.bind(collective, x, self._out)
        self._rewrite: Action = partial(np.add, x, np.array(self._step(self._rank), DTYPE), x)
        if isinstance(library, Gloo):  # its copy into place is not timed
            rewrite = self._rewrite
            self._rewrite = lambda: np.copyto(self._out, np.asarray(rewrite()))

    def time(self, line: StartingLine, calls: int) -> float:
        self._rewrites += calls
        return time_batch(self._call, self._rewrite, line.wait, calls)

    def count_wrong(self) -> int:
        """Check the last call's result."""
        expected = oracle.expected_output(
            self._collective, self._input_of, self._rank, self._ranks, OP, ROOT_RANK
        )
        assert expected is not None
        return oracle.count_wrong(self._out, expected)

    def _input_of(self, rank: int) -> Array:
        x = oracle.make_input(rank, self._length, DTYPE)
        x += self._rewrites * self._step(rank)
        return x

    @staticmethod
    def _step(rank: int) -> int:
        """Return what a rewrite adds: another amount on the root, or a broadcast could be idle."""
        return 2 if rank == ROOT_RANK else 1


class DictTrial(PlainTrial):
    """An allreduce of a dict of arrays, with `count` elements in each."""

    def __init__(self, library: Library, leaves: int, count: int) -> None:
        assert not isinstance(library, Gloo)
        super().__init__(library, COLLECTIVES["allreduce"], leaves * count)
        rows = enumerate(self._x.reshape(leaves, count))
        self._call = self._reduce = library.bind_dict({f"layer{i}.bias": row for i, row in rows})

    def count_wrong(self) -> int:
        """Check a further call's result, as the timed ones keep none."""
        self._rewrite()
        self._rewrites += 1
        self._out = np.concatenate(list(self._reduce().values()))
        return super().count_wrong()


@dataclass(frozen=True)
class PlainTask:
    collective: Collective
    count: int  # elements in a block

    def trials(self, library: Library) -> list[PlainTrial]:
        return [PlainTrial(library, self.collective, self.count)]


@dataclass(frozen=True)
class DictTask:
    leaves: int
    count: int  # elements in a leaf

    def trials(self, library: Library) -> list[DictTrial]:
        return [DictTrial(library, self.leaves, self.count)]
