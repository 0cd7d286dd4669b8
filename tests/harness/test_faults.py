"""Planned faults, under the plugin and under `distops run`."""

import math
import subprocess
import sys
import time

import pytest

import distops
from distops.testing import assert_same, delay, freeze, kill


@pytest.mark.ranks(3)
@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_of_a_kill_shrink(comm, victim):
    kill(comm, victim, call="allreduce", after=2)
    totals = []
    with pytest.raises(distops.PeerLostError) as caught:
        for step in range(5):
            comm.barrier()
            totals.append(comm.allreduce(10 * step + comm.rank))
    assert (totals, caught.value.ranks) == ([3, 33], [victim])
    survivors = comm.shrink()
    assert survivors.allgather(comm.rank).tolist() == sorted({0, 1, 2} - {victim})


@pytest.mark.ranks(3)
def test_frozen_ranks_give_a_timeout(comm):
    freeze(comm, 1, after=1)
    freeze(comm, 2, after=1)
    assert comm.allreduce(comm.rank) == 3
    comm.timeout = 0.2
    with pytest.raises(distops.CollectiveTimeout) as caught:
        comm.barrier()
    assert caught.value.ranks == [1, 2]


@pytest.mark.ranks(3)
def test_the_next_test_has_all_its_ranks(comm):
    assert comm.allgather(comm.rank).tolist() == [0, 1, 2]


def test_delay_holds_up_one_call_of_one_rank(comm, monkeypatch):
    events = []
    monkeypatch.setattr(time, "sleep", events.append)
    delay(comm, 1, 7.5, after=1)
    assert_same(comm, "not a call that counts")
    for step in range(3):
        events.append(comm.allreduce(step + comm.rank))
    assert events == [[1, 3, 5], [1, 7.5, 3, 5]][comm.rank]


def test_a_kill_at_a_send_lets_the_earlier_ones_arrive(comm):
    kill(comm, 1, call="send", after=2)
    got = []
    with pytest.raises(distops.PeerLostError) as caught:
        for step in range(3):
            comm.barrier()
            got.append(comm.send(10 + step, 0) if comm.rank else comm.recv(1))
            comm.recv(0) if comm.rank else comm.send(step, 1)
    assert (got, caught.value.ranks) == ([10, 11], [1])


def test_a_rank_frozen_at_a_recv_gives_a_timeout(comm):
    freeze(comm, 1, call="recv")
    comm.barrier()
    if comm.rank == 1:
        comm.send(comm.recv(0), 0)
    comm.timeout = 0.2
    comm.send(5, 1)
    with pytest.raises(distops.CollectiveTimeout) as caught:
        comm.recv(1)
    assert caught.value.ranks == [1]


def test_transfers_count_only_by_name_and_submitted_ones_too(comm, monkeypatch):
    events, peer = [], 1 - comm.rank
    monkeypatch.setattr(time, "sleep", events.append)
    delay(comm, 1, 7.5, call="recv", after=1)
    delay(comm, 1, 8.5)
    for step in range(2):
        pending = comm.submit(comm.recv, peer)
        comm.send(10 * step + comm.rank, peer)
        events.append(pending.result())
    comm.barrier()
    assert events == [[1, 11], [0, 7.5, 10, 8.5]][comm.rank]


@pytest.mark.parametrize(
    ("plan", "error", "words"),
    [
        (lambda comm: kill(comm, 2), ValueError, "kill on rank .: rank is 2"),
        (lambda comm: kill(1, comm), TypeError, "kill: comm is of type int"),
        (lambda comm: freeze(comm, 0, call="all_reduce"), ValueError, "names: allreduce"),
        (lambda comm: freeze(comm, 0, after=-1), ValueError, "after is -1"),
        (lambda comm: freeze(comm, 0, after=0.5), TypeError, "after is 0.5"),
        (lambda comm: delay(comm, 0, math.inf), ValueError, "seconds is inf.*freeze"),
        (lambda comm: delay(comm, 0, "1"), TypeError, "delay on rank .: seconds is '1'"),
    ],
)
def test_bad_plan_is_refused_on_every_rank(comm, plan, error, words):
    with pytest.raises(error, match=words):
        plan(comm)
    assert comm.allreduce(comm.rank + 1) == 3


SCRIPT = """
import sys
import distops.testing

comm = distops.init()
getattr(distops.testing, sys.argv[1])(comm, 1, after=1)
comm.barrier()
if sys.argv[1] == "freeze" and comm.rank != 1:
    comm.timeout = 0.3
try:
    comm.barrier()
except distops.PeerLostError:
    print("shrank to", comm.shrink().allgather(comm.rank))
except distops.CollectiveTimeout as error:
    print("late", error.ranks)
assert "pytest" not in sys.modules
"""


@pytest.mark.parametrize(("fault", "line"), [("kill", "shrank to [0 2]"), ("freeze", "late [1]")])
def test_under_the_launcher(tmp_path, fault, line):
    (tmp_path / "job.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "distops", "run", "-n", "3", "--keep-going", "job.py", fault]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout.splitlines()) == (0, [line, line]), result.stderr
    assert f"{fault} of rank 1 at barrier" in result.stderr
