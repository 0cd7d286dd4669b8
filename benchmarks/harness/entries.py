"""Who takes part in a comparison with MPI."""

import platform
import sys
from argparse import ArgumentParser

import numpy as np

from benchmarks.harness.contestant import BenchmarkError, Contestant, Entry
from benchmarks.harness.peers import PEERS
from distops.bench import hardware


def under_distops_run(name: str, wheel: str, ranks: int) -> Entry:
    launcher = [sys.executable, "-m", "distops", "run", "-n", str(ranks)]
    return Entry(name, "default", wheel, launcher, {})


def enter(peers: list[str], ranks: int, crowded: bool) -> list[Entry]:
    """Install the peers, and return how to start distops and each of their tunings."""
    entries = [under_distops_run("distops", "distops", ranks)]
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


def is_crowded(ranks: int) -> bool:
    return ranks > len(hardware.usable_cores())


def add_peers(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--peers", nargs="+", choices=PEERS, default=list(PEERS), help="default: all"
    )


def describe(contestants: list[Contestant], ranks: int) -> str:
    """Return the lines that name the machine and every version."""
    versions = {contestant.name: contestant.version for contestant in contestants}
    return (
        f"{hardware.describe(ranks, len(hardware.usable_cores()))}\n"
        f"Python {platform.python_version()}, NumPy {np.__version__}\n"
    ) + ", ".join(f"{name} {version}" for name, version in versions.items())
