"""Who takes part in the comparison across hosts, and how each is started."""

import sys
from collections.abc import Sequence

from benchmarks.harness.contestant import Entry
from benchmarks.harness.entries import is_crowded
from benchmarks.harness.libraries import GLOO
from benchmarks.harness.peers import KEEP_FREED_MEMORY, Environment, peer_at_hand
from benchmarks.hosts.cluster import LINK, PORT, Cluster, together
from distops.bench import hardware

OVER_FABRIC, OVER_MPI = "fabric", "MPI"  # distops, with its defaults
MPI4PY, TUNED_MPI4PY = "mpi4py", "tuned"
TUNED_GLOO = "Gloo"


def under_mpiexec(
    launcher: list[str], settings: Environment, tunings: dict[str, Environment]
) -> list[Entry]:
    """Return distops, and then plain mpi4py without tuning and with each of `tunings`."""
    wheel = peer_at_hand().wheel
    return [
        Entry(OVER_MPI, "default", "distops", launcher, settings),
        Entry(MPI4PY, "default", wheel, launcher, settings),
        *(
            Entry(TUNED_MPI4PY, tuning, wheel, launcher, settings | variables)
            for tuning, variables in tunings.items()
            if variables
        ),
    ]


def on_hosts(hosts: Cluster, ranks: Sequence[int]) -> list[Entry]:
    """Return distops over both engines, and mpi4py."""
    peer, python = peer_at_hand(), sys.executable
    settings = peer.crowded if is_crowded(sum(ranks)) else {}
    return [
        Entry(
            OVER_FABRIC, "default", "distops", [*together(hosts.by_variables(ranks)), python], {}
        ),
        *under_mpiexec([*hosts.mpiexec(ranks), python], settings, peer.link_tunings),
    ]


def gloo_on_hosts(hosts: Cluster, ranks: Sequence[int]) -> list[Entry]:
    """A call of Gloo's passes through three threads, so its tunings are the scheduler's."""
    batch = ["chrt", "--batch", "0"]
    roam = ["taskset", "--cpu-list", ",".join(map(str, hardware.usable_cores()))]
    tunings = {
        "pinned": [],
        "pinned, SCHED_BATCH": batch,
        "free": roam,
        "SCHED_BATCH": roam + batch,
    }
    variables = KEEP_FREED_MEMORY | {"GLOO_SOCKET_IFNAME": LINK, "OMP_NUM_THREADS": "1"}
    variables["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # it warns of hosts that have no name
    entries = []
    for port, (tuning, words) in enumerate(tunings.items(), PORT + 1):
        launcher = [*together(hosts.by_variables(ranks, port)), *words, sys.executable]
        entries.append(Entry(TUNED_GLOO, tuning, GLOO, launcher, variables))
    return entries
