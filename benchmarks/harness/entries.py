"""Who takes part in a comparison with MPI."""

import platform
import sys

from benchmarks.harness.contestant import BenchmarkError, Entry
from benchmarks.harness.peers import PEERS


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
