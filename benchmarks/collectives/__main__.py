"""Time a float32 collective in distops and in MPICH, Open MPI and Intel MPI, in turns."""

import subprocess
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from statistics import geometric_mean

from benchmarks.harness.contestant import BenchmarkError, start
from benchmarks.harness.entries import add_peers, describe, enter, is_crowded
from benchmarks.harness.libraries import COMPARED
from benchmarks.harness.plain import DTYPE, DictTask, PlainTask
from benchmarks.harness.race import race
from benchmarks.harness.table import SIZES, add_sizes, print_row
from distops.bench.collectives import COLLECTIVES
from distops.bench.options import at_least
from distops.bench.sizes import format_size, parse_size

DICT_SIZES = ("8", "64", "256", "1K")


def compare(args: Namespace) -> None:
    collective, ranks = COLLECTIVES[args.collective], args.ranks
    crowded = is_crowded(ranks)
    with ExitStack() as stack:
        entries = enter(args.peers, ranks, crowded)
        contestants = [stack.enter_context(start(entry, ranks, crowded)) for entry in entries]
        names = list(dict.fromkeys(entry.name for entry in entries))
        of_dict = f" of a dict of {args.dict} arrays of each size" if args.dict else ""
        print(f"{DTYPE} {collective.name}{of_dict}, called from Python, in microseconds")
        print(describe(contestants, ranks))
        print()
        print_row("size", *names, "speed-up")
        ratios = []
        for size in args.sizes:
            count = collective.count(size, DTYPE.itemsize, ranks)
            task = DictTask(args.dict, count) if args.dict else PlainTask(collective, count)
            seconds = race(contestants, task)
            ours, *theirs = (seconds[name] for name in names)
            ratios.append(min(theirs) / ours)
            print_row(
                format_size(count * collective.blocks(ranks) * DTYPE.itemsize),
                *(f"{time * 1e6:.2f}" for time in (ours, *theirs)),
                f"{ratios[-1]:.2f}",
            )
    print(
        f"\nSpeed-up over the fastest MPI at each size: geometric mean "
        f"{geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}. All results were right."
    )


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.collectives", description=__doc__)
    add = parser.add_argument
    add("collective", nargs="?", choices=COMPARED, default="allreduce")
    add("--ranks", type=at_least(2), default=2, metavar="N", help="default: 2")
    add_sizes(parser, SIZES)
    add_peers(parser)
    add("--dict", type=at_least(1), metavar="N", help="a dict of N arrays, against N calls of MPI")
    args = parser.parse_args()
    if args.dict and args.collective != "allreduce":
        parser.error("--dict is for allreduce alone.")
    if args.dict and args.sizes == parser.get_default("sizes"):
        args.sizes = list(map(parse_size, DICT_SIZES))
    try:
        compare(args)
    except (BenchmarkError, subprocess.SubprocessError) as error:
        sys.exit(f"benchmark failed: {error}")


if __name__ == "__main__":
    main()
