"""One rank of a contestant, be it distops or an MPI. It sleeps until it is told to time a batch.

The peers' environments import the timing loop and the oracle from the checkout. Those are plain
NumPy, and load none of distops' native code.
"""

import mmap
import os
import sys
from functools import partial
from multiprocessing.connection import Client
from pathlib import Path

import numpy as np

from benchmarks.harness.libraries import OP, ROOT_RANK, Distops, Mpi
from distops.arrays import Array
from distops.bench import oracle
from distops.bench.collectives import COLLECTIVES, Collective
from distops.bench.timing import time_batch

DTYPE = np.dtype(np.float32)


class StartingLine:
    """A barrier that belongs to no contestant, so that all start their calls equally staggered."""

    _STRIDE = 16  # counters, which keeps the ranks' own a pair of cache lines apart

    def __init__(self, path: Path, rank: int, ranks: int, crowded: bool) -> None:
        with path.open("a+b") as file:
            file.truncate(ranks * self._STRIDE * 8)
            self._arrivals = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")[:: self._STRIDE]
        self._rank = rank
        self._peers = [peer for peer in range(ranks) if peer != rank]
        self._crowded = crowded

    def wait(self) -> None:
        arrivals = self._arrivals
        arrivals[self._rank] = turn = arrivals[self._rank] + 1
        for peer in self._peers:
            while arrivals[peer] < turn:
                if self._crowded:
                    os.sched_yield()


class Trial:
    """A collective at one size. Every call has new values, so a stale result cannot pass."""

    def __init__(self, library: Distops | Mpi, collective: Collective, count: int) -> None:
        self._collective, self._rank, self._ranks = collective, library.rank, library.size
        self._length = collective.input_length(count, self._ranks)
        self._rewrites = 0
        self._x = x = self._input_of(self._rank)
        # MPI broadcasts only in place, so distops does too.
        out_length = collective.output_length(count, self._ranks)
        self._out = x if collective.name == "broadcast" else np.zeros(out_length, DTYPE)
        self._call = library.bind(collective, x, self._out)
        self._rewrite = partial(np.add, x, np.array(self._step(self._rank), DTYPE), x)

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


class DictTrial(Trial):
    """An allreduce of a dict of arrays, with `count` elements in each."""

    def __init__(self, library: Distops | Mpi, leaves: int, count: int) -> None:
        super().__init__(library, COLLECTIVES["allreduce"], leaves * count)
        rows = enumerate(self._x.reshape(leaves, count))
        self._call = self._reduce = library.bind_dict({f"layer{i}.bias": row for i, row in rows})

    def count_wrong(self) -> int:
        """Check a further call's result, as the timed ones keep none."""
        self._rewrite()
        self._rewrites += 1
        self._out = np.concatenate(list(self._reduce().values()))
        return super().count_wrong()


def serve(wheel: str, folder: Path, crowded: bool) -> None:
    library = Distops() if wheel == "distops" else Mpi(wheel)
    line = StartingLine(folder / "line", library.rank, library.size, crowded)
    with Client(str(folder / "socket")) as referee:
        referee.send((library.size, library.version, os.sched_getaffinity(0)))
        while True:
            match referee.recv():
                case ("prepare", Collective() as collective, count):
                    trial = Trial(library, collective, count)
                    referee.send(None)
                case ("prepare", leaves, count):
                    trial = DictTrial(library, leaves, count)
                    referee.send(None)
                case ("time", warmups, calls):
                    trial.time(line, warmups)
                    referee.send(trial.time(line, calls))
                case ("check",):
                    referee.send(trial.count_wrong())
                case ("stop",):
                    return


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]), crowded=sys.argv[3] == "crowded")
