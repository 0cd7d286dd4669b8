"""Time float32 allreduce across hosts, over libfabric and over MPI, beside mpi4py and Gloo."""

import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from benchmarks.harness.contestant import BenchmarkError, Contestant, Entry, start
from benchmarks.harness.entries import is_crowded, under_distops_run
from benchmarks.harness.libraries import GLOO
from benchmarks.harness.peers import peer_at_hand
from benchmarks.harness.plain import DTYPE, PlainTask
from benchmarks.harness.race import race
from benchmarks.harness.table import add_sizes, print_row
from benchmarks.hosts import entries, targets
from benchmarks.hosts.cluster import Cluster, HostsUnavailable, cluster
from benchmarks.hosts.entries import MPI4PY, OVER_FABRIC, OVER_MPI, TUNED_GLOO, TUNED_MPI4PY
from distops.bench import hardware
from distops.bench.collectives import COLLECTIVES
from distops.bench.sizes import format_size
from distops.errors import BackendUnavailable
from distops.launcher import mpiexec

ALLREDUCE = COLLECTIVES["allreduce"]
SIZES = ("8", "128", "1K", "4K", "64K", "256K", "1M", "4M", "16M")
# So many that a stray packet, such as a keepalive, decides nothing.
FEWEST_COUNTED, MOST_COUNTED, COUNTED_BYTES = 10, 500, 64 << 20


class Table:
    """A row for each size: every contestant's figure, and then the ratios of some pairs."""

    def __init__(self, names: list[str], pairs: list[tuple[str, str]], decimals: int = 2) -> None:
        self._names, self._pairs, self._decimals = names, pairs, decimals
        self.figures: dict[int, dict[str, float]] = {}
        print_row("", *[""] * len(names), *(ours for ours, _ in pairs))
        print_row("size", *names, *(f"/ {peer}" for _, peer in pairs))

    def add(self, size: int, figures: Mapping[str, float], scale: float = 1) -> None:
        row = self.figures[size] = {name: scale * figure for name, figure in figures.items()}
        row[TUNED_MPI4PY] = min(row[TUNED_MPI4PY], row[MPI4PY])  # no tuning may be the best one
        print_row(
            format_size(size),
            *(f"{row[name]:.{self._decimals}f}" for name in self._names),
            *(f"{row[ours] / row[peer]:.3f}" for ours, peer in self._pairs),
        )


def one_host(tasks: Mapping[int, PlainTask]) -> None:
    peer, run = peer_at_hand(), "run"
    launcher = [mpiexec.find().path, "-n", "2", sys.executable]
    settings = peer.settings | (peer.crowded if is_crowded(2) else peer.pinned)
    everyone = [
        under_distops_run(run, "distops", 2),
        *entries.under_mpiexec(launcher, settings, peer.tunings),
    ]
    print_title("One host, in microseconds. `run` is distops under `distops run`.", 2)
    with running(everyone, 2) as contestants:
        pairs = [(OVER_MPI, run), (OVER_MPI, TUNED_MPI4PY)]
        table = Table([OVER_MPI, run, MPI4PY, TUNED_MPI4PY], pairs)
        for size, task in tasks.items():
            table.add(size, race(contestants, task), 1e6)


def across_hosts(tasks: Mapping[int, PlainTask]) -> None:
    print_title("Two hosts of 1 rank, in microseconds", 2)
    with cluster() as hosts:
        everyone = entries.on_hosts(hosts, (1, 1)) + entries.gloo_on_hosts(hosts, (1, 1))
        with running(everyone, 2) as contestants:
            table = Table(
                [OVER_FABRIC, OVER_MPI, MPI4PY, TUNED_MPI4PY, TUNED_GLOO],
                [(OVER_FABRIC, TUNED_MPI4PY), (OVER_MPI, TUNED_MPI4PY), (OVER_FABRIC, TUNED_GLOO)],
            )
            for size, task in tasks.items():
                table.add(size, race(contestants, task), 1e6)
                for each in contestants:
                    bytes_per_call(hosts, each, task, calls=2)  # which raises if nothing crosses
    print(*targets.verdicts(targets.TIME, table.figures), sep="\n")


def link_traffic(tasks: Mapping[int, PlainTask]) -> None:
    print_title("Two hosts of 2 ranks, in bytes on the link for a call, both ways, with headers", 4)
    least: dict[int, dict[str, float]] = {size: {} for size in tasks}
    with cluster() as hosts:
        for entry in entries.on_hosts(hosts, (2, 2)):  # alone, since the counters are the link's
            with start(entry, 4, is_crowded(4)) as contestant:
                for size, task in tasks.items():
                    calls = min(max(FEWEST_COUNTED, COUNTED_BYTES // size), MOST_COUNTED)
                    crossed = bytes_per_call(hosts, contestant, task, calls)
                    least[size][entry.name] = min(crossed, least[size].get(entry.name, crossed))
    pairs = [(OVER_FABRIC, TUNED_MPI4PY), (OVER_MPI, TUNED_MPI4PY)]
    table = Table([OVER_FABRIC, OVER_MPI, MPI4PY, TUNED_MPI4PY], pairs, decimals=0)
    for size, row in least.items():
        table.add(size, row)
    print(*targets.verdicts(targets.TRAFFIC, table.figures), sep="\n")


def bytes_per_call(hosts: Cluster, contestant: Contestant, task: PlainTask, calls: int) -> float:
    """The harness itself talks through files and Unix sockets, so it puts nothing on the link."""
    contestant.ask("prepare", task)
    contestant.ask("time", 0, 1, 1)  # ranks connect when they first talk
    before = sum(hosts.bytes_sent())
    contestant.ask("time", 0, 1, calls - 1)
    crossed = sum(hosts.bytes_sent()) - before
    contestant.check(task, 0)
    if crossed < 2 * calls * task.count * DTYPE.itemsize:
        raise contestant.error(f"put only {crossed} bytes on the link, so it found a way round")
    return crossed / calls


@contextmanager
def running(everyone: list[Entry], ranks: int) -> Iterator[list[Contestant]]:
    with ExitStack() as stack:
        # Gloo's threads outnumber the cores, and need theirs while a rank waits to start.
        contestants = [
            stack.enter_context(start(entry, ranks, is_crowded(ranks) or entry.wheel == GLOO))
            for entry in everyone
        ]
        names = {MPI4PY: peer_at_hand().name, TUNED_GLOO: "PyTorch"}
        versions = {names[each.name]: each.version for each in contestants if each.name in names}
        print(", ".join(f"{name} {version}" for name, version in versions.items()))
        yield contestants


def print_title(title: str, ranks: int) -> None:
    print(f"\n{title}\n{hardware.describe(ranks, len(hardware.usable_cores()))}", flush=True)


PARTS = {"one-host": one_host, "two-hosts": across_hosts, "traffic": link_traffic}


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.hosts", description=__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=list(PARTS), help="default: all"
    )
    add_sizes(parser, SIZES)
    args = parser.parse_args()
    counts = (ALLREDUCE.count(size, DTYPE.itemsize, 1) for size in args.sizes)
    tasks = {count * DTYPE.itemsize: PlainTask(ALLREDUCE, count) for count in counts}
    print(f"{DTYPE} allreduce, called from Python. Ratios below 1 favour distops.")
    print(f"`{OVER_FABRIC}` is distops over libfabric, and `{OVER_MPI}` distops under mpiexec.")
    print(
        f"`{TUNED_MPI4PY}` is mpi4py, and `{TUNED_GLOO}` Gloo, with the best tuning at each size."
    )
    try:
        for part in args.parts:
            PARTS[part](tasks)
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
