"""A rank of test_many_hosts.py. It checks its results, and prints what each call cost it."""

import json
import os
import sys
import time

from support.collectives import assert_result, collectives
from support.inputs import every_rank

import distops

LENGTHS = 64, 1 << 16, 3 << 18  # of float32: travelling with the agreement, one chunk, and three
PAIRWISE = ("scan", "gather", "scatter", "alltoall")  # when long, for which a pair connects


def pause(comm, name):
    """Let the test look at the hosts."""
    comm.barrier()
    print(name, flush=True)
    while not os.path.exists(name):
        time.sleep(0.05)


def check(comm, calls, length, costs):
    # Whole numbers have the same sum in any order. All ranks' inputs are views of one array.
    values = every_rank(1, length + comm.size, "int16")[0].astype("float32")
    inputs = [values[rank : rank + length] for rank in range(comm.size)]
    for call in calls:
        # Of allgather and gather, the length is the result's.
        given = [x[: length // comm.size] for x in inputs] if "gather" in call.name else inputs
        expected, before = call.expect(given), comm._open().network.counts()
        out = None if expected is None or call.name == "scan" else 0 * expected
        assert_result(call(comm, given[comm.rank], out=out), expected, f"{call} of {length}")
        steps, _, sent = (b - a for a, b in zip(before, comm._open().network.counts(), strict=True))
        costs[f"{'ex' * ('exclusive' in call.options)}{call.name} {4 * length}"] = steps, sent


def main():
    comm, costs = distops.init(), {}
    calls = collectives(comm)
    check(comm, calls, LENGTHS[0], costs)
    for length in LENGTHS[1:]:
        check(comm, [call for call in calls if call.name not in PAIRWISE], length, costs)
    pause(comm, "sparse")
    if "dense" in sys.argv:
        check(comm, [call for call in calls if call.name in PAIRWISE], LENGTHS[1], costs)
        pause(comm, "dense")
    print(json.dumps([comm.transport, costs]))


if __name__ == "__main__":
    main()
