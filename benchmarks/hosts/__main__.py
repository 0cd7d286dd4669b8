"""Time float32 allreduce under mpiexec, on one host and across two, beside plain mpi4py."""

import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benchmarks.harness.contestant import BenchmarkError, Contestant, Entry, start
from benchmarks.harness.entries import is_crowded, under_distops_run
from benchmarks.harness.peers import Environment, peer_at_hand
from benchmarks.harness.plain import DTYPE, PlainTask
from benchmarks.harness.race import race
from benchmarks.harness.table import add_sizes, print_row
from benchmarks.hosts.cluster import Cluster, HostsUnavailable, cluster
from distops.bench import hardware
from distops.bench.collectives import COLLECTIVES
from distops.bench.sizes import format_size
from distops.errors import BackendUnavailable
from distops.launcher import mpiexec

ALLREDUCE = COLLECTIVES["allreduce"]
SIZES = ("8", "1M", "4M", "16M")
COUNTED_CALLS = 5


def one_host(counts: list[int]) -> None:
    peer = peer_at_hand()
    launcher = [mpiexec.find().path, "-n", "2", sys.executable]
    entries = [
        under_distops_run("distops run", "distops", 2),
        *under_mpiexec(launcher, peer.settings | (peer.crowded if is_crowded(2) else peer.pinned)),
    ]
    with running("One host, in microseconds", entries, 2) as contestants:
        print_row("size", "mpiexec", "distops run", "mpi4py", "/ run", "/ mpi4py")
        for count in counts:
            seconds = race(contestants, PlainTask(ALLREDUCE, count))
            print_figures(count, *(seconds[n] * 1e6 for n in ("distops", "distops run", "mpi4py")))


def across_hosts(counts: list[int]) -> None:
    with (
        cluster() as hosts,
        running("Two hosts of 1 rank, in microseconds", on_hosts(hosts, 1), 2) as contestants,
    ):
        print_row("size", "distops", "mpi4py", "/ mpi4py")
        for count in counts:
            seconds = race(contestants, PlainTask(ALLREDUCE, count))
            print_figures(count, seconds["distops"] * 1e6, seconds["mpi4py"] * 1e6)


def link_traffic(counts: list[int]) -> None:
    title = "Two hosts of 2 ranks, in bytes on the link for a call, both ways, with packet headers"
    with cluster() as hosts, running(title, on_hosts(hosts, 2), 4) as contestants:
        print_row("size", "distops", "mpi4py", "/ mpi4py")
        for count in counts:
            ours, *theirs = (bytes_per_call(hosts, each, count) for each in contestants)
            print_figures(count, ours, min(theirs), decimals=0)


def bytes_per_call(hosts: Cluster, contestant: Contestant, count: int) -> float:
    task = PlainTask(ALLREDUCE, count)
    contestant.ask("prepare", task)
    contestant.ask("time", 0, 1, 1)  # MPI connects ranks when they first talk
    before = sum(hosts.bytes_sent())
    contestant.ask("time", 0, 1, COUNTED_CALLS - 1)
    crossed = sum(hosts.bytes_sent()) - before
    contestant.check(task, 0)
    if crossed < 2 * COUNTED_CALLS * count * DTYPE.itemsize:
        raise contestant.error(f"put only {crossed} bytes on the link, so it found a way round")
    return crossed / COUNTED_CALLS


def on_hosts(hosts: Cluster, ranks_each: int) -> list[Entry]:
    launcher = [*hosts.mpiexec((ranks_each, ranks_each)), sys.executable]
    return under_mpiexec(launcher, peer_at_hand().crowded if is_crowded(2 * ranks_each) else {})


def under_mpiexec(launcher: list[str], settings: Environment) -> list[Entry]:
    """Return distops, untuned, and then plain mpi4py with each of the same library's tunings."""
    peer = peer_at_hand()
    return [
        Entry("distops", "default", "distops", launcher, settings),
        *(
            Entry("mpi4py", tuning, peer.wheel, launcher, settings | variables)
            for tuning, variables in peer.tunings.items()
        ),
    ]


@contextmanager
def running(title: str, entries: list[Entry], ranks: int) -> Iterator[list[Contestant]]:
    with ExitStack() as stack:
        contestants = [stack.enter_context(start(e, ranks, is_crowded(ranks))) for e in entries]
        print(f"\n{title}\n{hardware.describe(ranks, len(hardware.usable_cores()))}")
        print(f"{peer_at_hand().name} {contestants[-1].version}")
        yield contestants


def print_figures(count: int, ours: float, *others: float, decimals: int = 2) -> None:
    print_row(
        format_size(count * DTYPE.itemsize),
        *(f"{figure:.{decimals}f}" for figure in (ours, *others)),
        *(f"{ours / other:.3f}" for other in others),
    )


PARTS = {"one-host": one_host, "two-hosts": across_hosts, "traffic": link_traffic}


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.hosts", description=__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=list(PARTS), help="default: all"
    )
    add_sizes(parser, SIZES)
    args = parser.parse_args()
    print(f"{DTYPE} allreduce, called from Python. Ratios below 1 favour distops under mpiexec.")
    try:
        for part in args.parts:
            PARTS[part]([ALLREDUCE.count(size, DTYPE.itemsize, 1) for size in args.sizes])
    except (
        BackendUnavailable,
        BenchmarkError,
        HostsUnavailable,
        subprocess.SubprocessError,
    ) as error:
        sys.exit(f"benchmark failed: {error}")
    print("\nAll results were right.")


if __name__ == "__main__":
    main()
