"""Show how an allreduce's time and memory grow with its size, and run a job of many ranks."""

import time
from argparse import ArgumentParser
from functools import partial

import numpy as np

import distops
from benchmarks.footprint.memory import DTYPE, added_memory
from benchmarks.harness.table import add_sizes, print_row
from distops.bench import hardware, oracle
from distops.bench.collectives import COLLECTIVES
from distops.bench.options import at_least
from distops.bench.sizes import format_size
from distops.bench.timing import time_batch, typical_seconds

SIZES = ("4M", "16M", "64M", "256M", "1G")
TURNS = 9
COUNTS = (1, 3001)  # in a rank's block: one step, and several


def time_sizes(comm: distops.Communicator, sizes: list[int]) -> list[float]:
    """The sizes take turns, so that a slow spell of the machine falls on all."""
    whole = np.ones(max(sizes) // DTYPE.itemsize, DTYPE)
    batches: list[list[list[float]]] = [[] for _ in sizes]
    for _ in range(TURNS):
        for nbytes, own in zip(sizes, batches, strict=True):
            x = whole[: nbytes // DTYPE.itemsize]
            call, rewrite = partial(comm.allreduce, x, out=x), partial(x.fill, comm.rank)
            own.append(comm.allgather_object(time_batch(call, rewrite, comm.barrier, 1)))
    return list(map(typical_seconds, batches))


def show_sizes(sizes: list[int]) -> None:
    print(f"An in-place {DTYPE} allreduce on 2 ranks, and the memory it adds to a rank")
    print_row("size", "ms", "ms a GiB", "MiB added")
    for nbytes, seconds in zip(sizes, distops.spawn(time_sizes, 2, args=(sizes,))[0], strict=True):
        added = max(distops.spawn(added_memory, 2, args=(nbytes,)))  # which checks the result
        figures = seconds * 1e3, seconds * 1e3 * 2**30 / nbytes, added / 2**20
        print_row(format_size(nbytes), *(f"{figure:.1f}" for figure in figures))


def check_collectives(comm: distops.Communicator) -> float:
    """Return the time at which this rank had joined."""
    joined = time.monotonic()
    op, root = distops.ReduceOperation.SUM, comm.size - 1
    for count in COUNTS:
        inputs = oracle.make_input(0, comm.size * (count + 1), DTYPE)
        for collective in COLLECTIVES.values():
            length = collective.input_length(count, comm.size)
            input_of = [inputs[rank : rank + length] for rank in range(comm.size)].__getitem__
            out = np.zeros(collective.output_length(count, comm.size), DTYPE)
            collective.bind(comm, input_of(comm.rank), out, op, root)()
            expected = oracle.expected_output(collective, input_of, comm.rank, comm.size, op, root)
            if expected is not None and (wrong := oracle.count_wrong(out, expected)):
                raise RuntimeError(f"{collective.name} got {wrong} elements wrong")
    return joined


def show_ranks(ranks: int) -> None:
    start = time.monotonic()
    joined = max(distops.spawn(check_collectives, ranks))
    print(
        f"{ranks} ranks joined after {joined - start:.1f} s, got {len(COLLECTIVES)} collectives "
        f"right, and ended after {time.monotonic() - start:.1f} s."
    )


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.collectives.scaling", description=__doc__)
    add_sizes(parser, SIZES)
    parser.add_argument("--ranks", type=at_least(2), default=64, metavar="N", help="default: 64")
    args = parser.parse_args()
    if 2 * max(args.sizes) > hardware.memory_bytes():
        parser.error(
            f"--sizes has {format_size(max(args.sizes))} for each of 2 ranks, but this host has "
            f"{format_size(hardware.memory_bytes())}. Lower it."
        )
    print(hardware.describe(2, len(hardware.usable_cores())))
    show_sizes(args.sizes)
    show_ranks(args.ranks)


if __name__ == "__main__":
    main()
