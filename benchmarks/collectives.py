"""Time a float32 collective in distops and in MPICH, Open MPI and Intel MPI, in turns."""

import platform
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from statistics import geometric_mean

import numpy as np

from benchmarks.contestant import BenchmarkError, Contestant, Entry, start
from benchmarks.libraries import COMPARED
from benchmarks.peers import PEERS
from benchmarks.rank import DTYPE
from distops.bench import hardware
from distops.bench.collectives import COLLECTIVES, Collective
from distops.bench.options import at_least
from distops.bench.sizes import format_size, parse_size
from distops.bench.timing import typical_seconds

SIZES = ("8", "1K", "16K", "256K", "1M", "4M", "16M", "64M")
DICT_SIZES = ("8", "64", "256", "1K")
BATCHES = 15
BATCH_SECONDS = 0.02
FEWEST_CALLS, MOST_CALLS = 2, 2000


def calls_in_batch(seconds_a_call: float) -> int:
    return min(max(FEWEST_CALLS, int(BATCH_SECONDS / seconds_a_call)), MOST_CALLS)


def race(contestants: list[Contestant], what: Collective | int, count: int) -> dict[str, float]:
    """Return each library's seconds for a call, with its best tuning for this size.

    `what` is a collective, or the number of arrays in a dict to allreduce.
    """
    calls = {}
    for contestant in contestants:
        contestant.ask("prepare", what, count)
        calls[contestant] = calls_in_batch(max(contestant.ask("time", 2, 3)))

    batches: dict[Contestant, list[list[float]]] = {contestant: [] for contestant in contestants}
    for turn in range(BATCHES):
        first = turn % len(contestants)
        for contestant in contestants[first:] + contestants[:first]:
            warmups = 1 + calls[contestant] // 10  # the others have had the caches meanwhile
            batches[contestant].append(contestant.ask("time", warmups, calls[contestant]))

    best: dict[str, float] = {}
    for contestant in contestants:
        if wrong := sum(contestant.ask("check")):
            raise contestant.error(f"got {wrong} elements wrong, with blocks of {count}")
        seconds = typical_seconds(batches[contestant])
        best[contestant.name] = min(seconds, best.get(contestant.name, seconds))
    return best


def enter(peers: list[str], ranks: int, crowded: bool) -> list[Entry]:
    """Install the peers, and return how to start distops and each of their tunings."""
    launcher = [sys.executable, "-m", "distops", "run", "-n", str(ranks)]
    entries = [Entry("distops", "default", "distops", launcher, {})]
    for peer in (peer for key, peer in PEERS.items() if key in peers):
        if not peer.has_wheel():
            print(f"{peer.name} has no wheel for {platform.machine()} and is left out.")
            continue
        peer.install()
        for tuning in peer.tunings:
            environment = peer.environment(tuning, crowded)
            entries.append(Entry(peer.name, tuning, peer.wheel, peer.launcher(ranks), environment))
    if len(entries) == 1:
        raise BenchmarkError("No peer is left to compare with. Name another in --peers.")
    return entries


def compare(args: Namespace) -> None:
    collective, ranks = COLLECTIVES[args.collective], args.ranks
    cores = len(hardware.usable_cores())
    crowded = ranks > cores
    with ExitStack() as stack:
        entries = enter(args.peers, ranks, crowded)
        contestants = [stack.enter_context(start(entry, ranks, crowded)) for entry in entries]
        versions = {contestant.name: contestant.version for contestant in contestants}
        of_dict = f" of a dict of {args.dict} arrays of each size" if args.dict else ""
        print(f"{DTYPE} {collective.name}{of_dict}, called from Python, in microseconds")
        print(hardware.describe(ranks, cores))
        print(f"Python {platform.python_version()}, NumPy {np.__version__}")
        print(", ".join(f"{name} {version}" for name, version in versions.items()))
        print()
        print_row("size", *versions, "speed-up")
        ratios = []
        for size in args.sizes:
            count = collective.count(size, DTYPE.itemsize, ranks)
            seconds = race(contestants, args.dict or collective, count)
            ours, *theirs = (seconds[name] for name in versions)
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


def print_row(*cells: str) -> None:
    print("".join(cell.rjust(12) for cell in cells), flush=True)


def add_sizes(parser: ArgumentParser, default: tuple[str, ...]) -> None:
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=parse_size,
        default=list(map(parse_size, default)),
        metavar="SIZE",
        help=f"default: {' '.join(default)}",
    )


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.collectives", description=__doc__)
    add = parser.add_argument
    add("collective", nargs="?", choices=COMPARED, default="allreduce")
    add("--ranks", type=at_least(2), default=2, metavar="N", help="default: 2")
    add_sizes(parser, SIZES)
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS), help="default: all")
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
