"""`distops run --trace`. Delays are lower bounds, so a slow machine cannot fail these tests."""

import json
import re
import subprocess
import sys
import textwrap
from collections import defaultdict

import pytest

from distops.comm.tracing import KEPT_CALLS

PRELUDE = """
import os, signal, threading, time
import numpy as np
import distops
comm = distops.init()
"""
DELAY = 0.5
MOST_OF_DELAY = DELAY / 2 * 1e6  # in the trace's microseconds


@pytest.fixture
def trace(tmp_path):
    def trace(n, source, *flags, code=0):
        """Return each rank's calls, with the parts inside them, and the summary."""
        (tmp_path / "job.py").write_text(PRELUDE + textwrap.dedent(source))
        command = [sys.executable, "-m", "distops", "run", "-n", str(n), "--trace", "t.json"]
        done = subprocess.run(
            [*command, *flags, "job.py"], cwd=tmp_path, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == code, done.stdout + done.stderr
        ranks, calls = {}, defaultdict(list)
        for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]:
            if event["ph"] == "M":
                ranks[event["pid"]] = int(event["args"]["name"].removeprefix("rank "))
            elif event["name"] in ("waiting", "moving data"):
                calls[ranks[event["pid"]]][-1][event["name"]] = event
            elif event["ph"] == "e":
                begun = calls[ranks[event["pid"]]][-1]
                assert (begun["ph"], begun["id"]) == ("b", event["id"])
                begun["dur"] = event["ts"] - begun["ts"]
            else:
                calls[ranks[event["pid"]]].append(event)
        return calls, done.stdout + done.stderr

    return trace


def names(calls):
    return [call["name"] for call in calls]


def test_waiting_is_told_from_moving_and_the_slow_rank_is_named(trace):
    source = f"""
        comm.barrier()
        time.sleep({DELAY} * (comm.rank == 1))
        assert comm.allreduce(np.full(1000, comm.rank + 1.0))[-1] == 6
    """
    calls, summary = trace(3, source)
    assert [names(calls[rank]) for rank in range(3)] == [["barrier", "allreduce"]] * 3
    slow = calls[1][1]
    assert "waiting" not in slow
    assert slow["args"]["bytes"] == 8000
    for call in (calls[0][1], calls[2][1]):
        waiting, moving = call["waiting"], call["moving data"]
        assert waiting["args"] == {"for": "rank 1"}
        assert waiting["dur"] > MOST_OF_DELAY
        assert (waiting["ts"], moving["ts"]) == (call["ts"], slow["ts"])
        assert waiting["dur"] + moving["dur"] == call["dur"]
    assert re.search(
        r"Rank 1 kept the others waiting longest.* in allreduce at .*job.py:9", summary
    )


def test_groups_are_matched_apart_and_named_by_the_jobs_ranks(trace):
    source = f"""
        if comm.rank:
            pair = comm.group([2, 1])
            pair.barrier()
            time.sleep({DELAY} * (comm.rank == 2))
            pair.allgather(comm.rank)
        else:
            comm.group([0]).scan(1)
    """
    calls, summary = trace(3, source)
    assert names(calls[0]) == ["scan"]
    assert calls[1][1]["args"]["ranks"] == "[2, 1]"
    assert calls[1][1]["waiting"]["args"] == {"for": "rank 2"}
    assert "Rank 2 kept the others waiting longest" in summary
    assert "never entered" not in summary


def test_calls_that_fail_do_not_put_the_ranks_out_of_step(trace):
    source = """
        from contextlib import suppress
        from distops.comm.extension import refuse
        with suppress(distops.MismatchError, TypeError):
            comm.allreduce(1) if comm.rank else comm.allreduce()
        with suppress(distops.MismatchError, ValueError):
            comm.barrier() if comm.rank else refuse(comm, "run", ValueError("bad input"))
        comm.scan(1)
    """
    calls, summary = trace(2, source)
    for rank, (mismatch, _, scan) in calls.items():
        assert mismatch["args"]["outcome"] == ("MismatchError" if rank else "TypeError")
        assert (scan["name"], scan["args"]["call"]) == ("scan", 2)
    assert "never entered" not in summary


def test_a_rank_killed_inside_a_call_keeps_its_record(trace):
    source = f"""
        comm.barrier()
        if comm.rank == 0:
            time.sleep(60)
        if comm.rank == 1:
            threading.Timer({DELAY}, os.kill, (os.getpid(), signal.SIGKILL)).start()
        comm.allreduce(1)
    """
    calls, summary = trace(3, source, code=137)
    assert names(calls[0]) == ["barrier"]
    assert calls[1][1]["args"]["outcome"] == "unfinished"
    assert calls[2][1]["args"]["outcome"] == "PeerLostError"
    assert "moving data" not in calls[2][1]
    assert "Rank 0 never entered allreduce at" in summary
    assert "Rank 1 ended inside allreduce at" in summary


def test_transfers_are_on_the_timeline_and_not_in_the_order_of_collectives(trace):
    source = f"""
        if comm.rank == 0:
            pending = comm.submit(comm.recv, np.int64(1))
        comm.barrier()
        if comm.rank == 1:
            time.sleep({DELAY})
            comm.send(np.arange(5), 0)
            comm.send_object("text", 0)
        else:
            assert pending.result().sum() == 10
            comm.probe()
            assert comm.recv_object(1) == "text"
        comm.scan(1)
    """
    calls, summary = trace(2, source)
    assert names(calls[0]) == ["recv", "barrier", "recv_object", "scan"]
    assert names(calls[1]) == ["barrier", "send", "send_object", "scan"]
    recv, send = calls[0][0], calls[1][1]
    assert recv["ts"] + MOST_OF_DELAY < send["ts"] < recv["ts"] + recv["dur"]
    assert recv["args"].keys() == {"at", "ranks"}
    assert recv["args"]["at"].endswith("job.py:8")
    assert send["args"]["bytes"] == 40
    assert [calls[rank][-1]["args"]["call"] for rank in (0, 1)] == [1, 1]
    assert "Sends and receives, 4 in all" in summary
    assert "never entered" not in summary


def test_a_rank_killed_inside_a_receive_is_named(trace):
    source = f"""
        if comm.rank == 1:
            threading.Timer({DELAY}, os.kill, (os.getpid(), signal.SIGKILL)).start()
        comm.recv(1 - comm.rank)
    """
    calls, summary = trace(2, source, code=137)
    assert [calls[rank][0]["args"]["outcome"] for rank in (0, 1)] == ["PeerLostError", "unfinished"]
    assert "Rank 1 ended inside recv at" in summary


def test_a_restarted_job_shows_its_last_attempt(trace):
    source = """
        comm.barrier()
        if comm.rank == 1 and os.environ["DISTOPS_RESTART"] == "0":
            os._exit(3)
        comm.allreduce(1)
    """
    calls, _ = trace(2, source, "--restarts", "1")
    assert names(calls[0]) == names(calls[1]) == ["barrier", "allreduce"]
    assert "outcome" not in calls[0][1]["args"]


def test_a_shrunk_communicator_is_traced(trace):
    source = """
        if comm.rank == 0:
            os._exit(3)
        try:
            comm.barrier()
        except distops.PeerLostError:
            comm.shrink().scan(1)
    """
    calls, summary = trace(3, source, "--keep-going")
    assert [call["args"]["ranks"] for call in calls[2]] == ["[0, 1, 2]", "[1, 2]"]
    assert "Rank 0 never entered barrier" in summary


def test_a_long_job_keeps_its_last_calls(trace):
    source = f"""
        alone = comm.group([comm.rank])
        comm.barrier()
        forgotten = comm.rank and comm.submit(comm.recv, 0)
        for _ in range({KEPT_CALLS + 10} * comm.rank):
            alone.barrier()
        assert not forgotten or forgotten.cancel()
        comm.scan(1)
    """
    calls, summary = trace(2, source)
    assert names(calls[0]) == ["barrier", "scan"]
    orders = [call["args"]["call"] for call in calls[1]]
    assert orders == [*range(11, KEPT_CALLS + 10), 1]
    assert "Only the last 50,000 calls" in summary
    assert "never entered" not in summary  # rank 1's barrier is forgotten, not missing


def test_a_job_without_collectives_gives_an_empty_trace(trace):
    calls, summary = trace(2, "")
    assert not calls
    assert "no rank called a collective" in summary


def test_the_merge_needs_no_numpy_and_an_untraced_job_no_tracing():
    source = """
import sys
import distops.launcher.trace
print("numpy" in sys.modules, distops.init()._observers)
"""
    output = subprocess.check_output([sys.executable, "-c", source], text=True, timeout=60)
    assert output == "False []\n"
