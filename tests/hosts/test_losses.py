"""How soon a loss is named, by ranks that no launcher helps."""

import json
import signal
import sys
import time

import pytest
from hosts.jobs import Job

# Ranks wait for the last in each way there is. It never comes, and dies once it is told to.
WAITING = """
import json, os, signal, sys, time
import numpy as np
import distops

comm = distops.init()
last = comm.size - 1
comm.barrier()
print("joined", flush=True)
try:
    if comm.rank == last and sys.argv[1] == "dies":
        while not os.path.exists("die"):
            time.sleep(0.01)
        print(json.dumps([None, time.monotonic()]), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    elif comm.rank == last:
        while True:  # so that the cut finds data under way, and no deadlock
            comm.send(np.ones(1000), 0)
            time.sleep(0.05)
    elif comm.rank == 0:
        while True:
            comm.recv(last)
    elif comm.rank == 1:
        comm.allreduce(np.ones(1 << 20))
    else:
        comm.submit(comm.barrier).result()
except distops.PeerLostError as error:
    print(json.dumps([error.ranks, time.monotonic()]))
"""


def endings(outputs):
    return [json.loads(output.splitlines()[1]) for output in outputs]


@pytest.mark.alone
@pytest.mark.parametrize("ranks", [(1, 1), (2, 2)])
def test_a_dead_rank_is_named_within_half_a_second(make_hosts, tmp_path, ranks):
    size = sum(ranks)
    job = Job(tmp_path, make_hosts(2).by_variables(ranks), sys.executable, "-c", WAITING, "dies")
    job.wait_for("joined", size)
    (tmp_path / "die").touch()
    *seen, (_, died) = endings(job.finish([0] * (size - 1) + [-signal.SIGKILL]))
    assert [named for named, _ in seen] == [[size - 1]] * (size - 1)
    assert all(0 < when - died < 0.5 for _, when in seen), (died, seen)


def test_each_side_of_a_cut_link_names_the_other_within_15_seconds(make_hosts, tmp_path):
    hosts = make_hosts(2)
    job = Job(tmp_path, hosts.by_variables((2, 2)), sys.executable, "-c", WAITING, "lives")
    job.wait_for("joined", 4)
    cut = time.monotonic()
    hosts.cut_link()
    for rank, (named, when) in enumerate(endings(job.finish())):
        assert set() < set(named) <= ({2, 3} if rank < 2 else {0, 1}), (rank, named)
        assert 0 < when - cut < 15, rank
