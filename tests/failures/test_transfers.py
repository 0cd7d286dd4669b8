"""Ranks that end with transfers or submitted calls under way."""

import signal
import sys
import time

import pytest


@pytest.mark.alone
@pytest.mark.parametrize("call", ["comm.send(x, 1)", "comm.recv(1)"])
def test_a_rank_killed_in_mid_transfer_is_named(job, call):
    source = """
        def fault():
            say(time.monotonic())
            die()

        comm = distops.init()
        x = values(RANK, 1 << 20)  # so long that its second half cannot wait in the ring
        if RANK == 0:
            with telling():
                eval(CALL)
        elif "send" in CALL:
            comm.recv(0, out=tripwire.wired(x, 0.5, fault))
        else:
            comm.send(tripwire.wired(x, 0.5, fault), 0)
    """
    ended = job(2, source, CALL=call)
    assert ended.errors() == {0: [("PeerLostError", [1])]}
    assert ended.seen[0][0]["time"] - ended.seen[1][0] < 1
    assert ended.code == 128 + signal.SIGKILL


@pytest.mark.parametrize(("ending", "code"), [("1 / 0", 1), ("raise SystemExit(3)", 3)])
def test_submitted_calls_do_not_keep_a_failed_rank_alive(job, ending, code):
    source = """
        comm = distops.init()
        if RANK == 1:
            comm.submit(comm.barrier)
            comm.submit(comm.recv, 0)
            exec(ENDING)
        with telling():
            comm.recv(1)
    """
    ended = job(2, source, ENDING=ending)
    assert ended.errors() == {0: [("PeerLostError", [1])]}
    assert ended.code == code


@pytest.mark.ranks(2)
def test_a_sender_may_close_while_the_helper_that_received_waits_for_the_gil(comm):
    group = comm.group([0, 1])
    if comm.rank:
        comm.barrier()
        time.sleep(0.002)
        group.send(7, 0)
        time.sleep(0.03)
        group.send(8, 0)
        group.close()
        return
    first, second = (group.submit(group.recv, 1) for _ in range(2))
    usual = sys.getswitchinterval()
    time.sleep(0.005)  # for the helper to take them
    comm.barrier()
    sys.setswitchinterval(5)
    try:
        until = time.monotonic() + 0.1
        while time.monotonic() < until:
            pass
        assert second.result() == 8
    finally:
        sys.setswitchinterval(usual)
    assert first.result() == 7
    group.close()
