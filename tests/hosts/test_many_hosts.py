"""More hosts than exchange directly: their results, and the costs that docs/hosts.md gives."""

import json
import math
import sys
from pathlib import Path
from statistics import median

import pytest
from hosts.jobs import Job
from hosts.many_hosts import LENGTHS

TESTS = Path(__file__).parents[1]
MIB = 1 << 20
HEADER, SHORT = 40, 8 << 10


def cost(call, n, hosts):
    """Return the steps and bytes of a host's first rank, where the hosts are a power of two."""
    log, share = int(math.log2(hosts)), n * (hosts - 1) // hosts
    if n <= SHORT:  # it travels with the agreement
        return log, HEADER * log + (share if call == "allgather" else n * log)
    passes = 2 if call == "allreduce" else 1
    return log + passes * log + math.ceil(n / MIB) - 1, HEADER * log + passes * share


def most_connections(hosts):
    """Of a host of one rank: the links that watch, rank 0's, those of halving, and a tree's."""
    log = int(math.log2(hosts))
    return (2 * log - 1) + 1 + log + 3


def test_the_docs_figures_for_1024_ranks_on_128_hosts_come_from_these_formulas():
    steps, sent = cost("allreduce", 64 * MIB, 128)
    text = " ".join((TESTS.parent / "docs/hosts.md").read_text().split())
    example = text.partition("64 MiB allreduce on 128 hosts of 8 ranks")[2].partition("exact")[0]
    assert f" {sent // MIB} MiB" in example
    assert f" {steps} steps" in example


@pytest.mark.alone
@pytest.mark.parametrize(
    ("count", "each"),
    [
        (16, 1),
        pytest.param(16, 2, marks=pytest.mark.slow),
        pytest.param(32, 1, marks=pytest.mark.slow),
    ],
)
def test_results_steps_bytes_and_connections(make_hosts, tmp_path, count, each):
    hosts, size = make_hosts(count), count * each
    # All namespaces share one table of 1,024 neighbours, which the pairs of 32 hosts would fill.
    phases = ["sparse", "dense"] if count == 16 else ["sparse"]
    starts, program = hosts.by_variables([each] * count), ["-m", "hosts.many_hosts", *phases]
    job, connections = Job(tmp_path, starts, sys.executable, *program, PYTHONPATH=str(TESTS)), {}
    for phase in phases:
        job.wait_for(phase, size)
        connections[phase] = [
            [end for end in hosts.connections(host) if end != host] for host in range(count)
        ]
        (tmp_path / phase).touch()
    transports, costs = zip(*(json.loads(it.splitlines()[-1]) for it in job.finish()), strict=True)
    assert set(transports) == {"shm+fabric"}

    for rank, own in enumerate(costs):
        for n in (4 * length for length in LENGTHS):
            for call in ("allreduce", "reduce_scatter", "allgather"):
                wanted = (0, 0) if rank % each else cost(call, n, count)
                assert tuple(own[f"{call} {n}"]) == wanted, (rank, call, n)
            # The root's header differs from those of the ranks before it and after it.
            log = int(math.log2(count))
            copies = log if n <= SHORT else 2
            assert own[f"broadcast {n}"][1] <= copies * n + 3 * HEADER * log, (rank, n)
    # The kernel saw what the ranks counted, and little more than its packets' headers.
    for host, sent in enumerate(hosts.bytes_sent()):
        counted = sum(n for own in costs[host * each :][:each] for _, n in own.values())
        counted -= 2 * 4 * LENGTHS[1] * (each - 1)  # two long scans, to a rank of the same host
        assert counted < sent < 1.05 * counted + MIB, host

    # A rank that has waited long calls others to ask for whom they wait, so a few have more.
    usual = median(map(len, connections["sparse"]))
    assert math.log2(count) <= usual <= most_connections(count) + each - 1
    if "dense" in phases:  # a pair connects once it talks, and the count shows it
        assert all(len(set(ends)) == count - 1 for ends in connections["dense"])
