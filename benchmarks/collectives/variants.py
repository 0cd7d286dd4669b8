"""Time an allreduce of 16-bit floats, or one without `out`, against the float32 one with `out`.

`no-out` holds each result until the next has come, as `y = comm.allreduce(x)` in a loop does, so
two results share the caches. `freed` drops it first.
"""

from argparse import ArgumentParser
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

import distops
from benchmarks.harness.race import BATCHES, calls_in_batch
from benchmarks.harness.table import SIZES, add_sizes, print_row
from distops.arrays import Array
from distops.bench import hardware, oracle
from distops.bench.collectives import COLLECTIVES
from distops.bench.options import at_least
from distops.bench.sizes import format_size
from distops.bench.timing import time_batch, typical_seconds

BASELINE = "float32"
KEPT, FREED = "no-out", "freed"
DTYPES = {
    BASELINE: np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    KEPT: np.dtype(np.float32),
    FREED: np.dtype(np.float32),
}


class Trial:
    """A variant at one size. The input changes sign before every call."""

    def __init__(self, comm: distops.Communicator, variant: str, nbytes: int) -> None:
        self._comm, self._dtype = comm, DTYPES[variant]
        self._length = max(1, nbytes // self._dtype.itemsize)
        self._flips = 0
        self._x = self._input_of(comm.rank)
        self._result: Any = np.zeros_like(self._x)
        self._out = None if variant in (KEPT, FREED) else self._result
        self._keeps = variant != FREED

    def time(self, calls: int) -> float:
        self._flips += calls
        return time_batch(self._call, partial(_flip_signs, self._x), self._comm.barrier, calls)

    def count_wrong(self) -> int:
        comm, op = self._comm, distops.ReduceOperation.SUM
        expected = oracle.expected_output(
            COLLECTIVES["allreduce"], self._input_of, comm.rank, comm.size, op, 0
        )
        assert expected is not None
        return oracle.count_wrong(self._result, expected)

    def _call(self) -> None:
        # Freeing the result before is part of the time, as it is in a program's loop.
        if not self._keeps:
            self._result = None
        self._result = self._comm.allreduce(self._x, out=self._out)

    def _input_of(self, rank: int) -> Array:
        x = oracle.make_input(rank, self._length, self._dtype)
        if self._flips % 2:
            _flip_signs(x)
        return x


def _flip_signs(x: Array) -> None:
    """Work on the bits, since NumPy's 16-bit arithmetic would take most of the run."""
    bits = oracle.as_bits(x)
    bits ^= 1 << 8 * x.itemsize - 1


def race(comm: distops.Communicator, variants: list[str], nbytes: int) -> list[float]:
    trials = [Trial(comm, variant, nbytes) for variant in variants]
    trials[0].time(2)
    calls = calls_in_batch(comm.allreduce(trials[0].time(2), "max"))
    batches: dict[Trial, list[list[float]]] = {trial: [] for trial in trials}
    for _ in range(BATCHES):
        for trial in trials:
            trial.time(1 + calls // 10)
            batches[trial].append(comm.allgather_object(trial.time(calls)))
    for variant, trial in zip(variants, trials, strict=True):
        if wrong := trial.count_wrong():
            raise RuntimeError(f"{variant} got {wrong} elements wrong at {format_size(nbytes)}")
    return [typical_seconds(batches[trial]) for trial in trials]


def compare(comm: distops.Communicator, variants: list[str], sizes: list[int]) -> None:
    for nbytes in sizes:
        baseline, *others = race(comm, [BASELINE, *variants], nbytes)
        if comm.rank == 0:
            ratios = (f"{seconds / baseline:.2f}" for seconds in others)
            print_row(format_size(nbytes), f"{baseline * 1e6:.2f}", *ratios)


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.collectives.variants", description=__doc__)
    variants = [name for name in DTYPES if name != BASELINE]
    parser.add_argument("--variants", nargs="+", choices=variants, default=variants)
    parser.add_argument("--ranks", type=at_least(2), default=2, metavar="N", help="default: 2")
    add_sizes(parser, SIZES)
    args = parser.parse_args()
    print(f"{BASELINE} with out in microseconds, and the others as multiples, for the same bytes")
    print(hardware.describe(args.ranks, len(hardware.usable_cores())))
    print_row("size", BASELINE, *args.variants)
    distops.spawn(compare, args.ranks, args=(args.variants, args.sizes))
    print("All results were right.")


if __name__ == "__main__":
    main()
