"""A wait ends when a peer leaves, the deadline passes or the user interrupts."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
from support.collectives import assert_usable

import distops

LOSE_RANK_2 = """
import os, signal, sys, time
import numpy as np
import distops

comm = distops.init(timeout=20)
comm.barrier()
if comm.rank == 2:
    if sys.argv[1] == "outlived" and os.fork() == 0:
        time.sleep(5)
        os._exit(0)
    time.sleep(0.1)
    sys.exit(0) if sys.argv[1] == "exit" else os.kill(os.getpid(), signal.SIGKILL)
start = time.monotonic()
try:
    comm.allreduce(np.ones(4))
except distops.PeerLostError as error:
    print("lost", error.ranks, "late" if time.monotonic() - start > 1.1 else "soon", flush=True)
"""


@pytest.mark.alone
@pytest.mark.parametrize("ending", ["exit", "killed", "outlived"])
def test_a_dead_peer_is_named(tmp_path, ending):
    script = tmp_path / "job.py"
    script.write_text(LOSE_RANK_2)
    command = [sys.executable, "-m", "distops", "run", "-n", "3", script, ending]
    job = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert job.stdout.splitlines() == ["lost [2] soon"] * 2, job.stderr


@pytest.mark.ranks(3)
def test_a_peer_that_closes_is_named_and_later_calls_raise(comm):
    comm.barrier()
    if comm.rank == 1:
        time.sleep(0.05)
        comm.close()
        return
    for _ in range(2):
        with pytest.raises(distops.PeerLostError, match="rank 1") as caught:
            comm.allreduce(np.ones(4))
        assert caught.value.ranks == [1]


@pytest.mark.ranks(3)
def test_a_late_peer_is_named_and_finds_the_communicator_broken(comm):
    with comm.group(range(3)) as group:
        group.timeout = 0.3
        start = time.monotonic()
        if comm.rank != 1:
            with pytest.raises(distops.CollectiveTimeout, match="rank 1") as caught:
                group.allreduce(np.ones(4))
            assert caught.value.ranks == [1]
            assert isinstance(caught.value, TimeoutError)
        assert comm.allreduce(time.monotonic() - start, "max") >= 0.3
        with pytest.raises(distops.DistopsError):
            group.allreduce(np.ones(4))


@contextmanager
def interrupt_once_waiting():
    """Send SIGINT when the block lets go of the GIL. A timer could fire before the call began."""
    armed = threading.Event()
    sender = threading.Thread(target=lambda: armed.wait() and os.kill(os.getpid(), signal.SIGINT))
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        sender.start()
        armed.set()
        yield
    finally:
        sys.setswitchinterval(usual)
        sender.join()


@pytest.mark.ranks(2)
def test_ctrl_c_ends_a_wait_and_breaks_the_communicator(comm):
    with comm.group([0, 1]) as group:
        group.timeout = 20
        if comm.rank == 0:
            handler = signal.signal(signal.SIGINT, signal.default_int_handler)
            x, start = np.ones(4), time.monotonic()
            with pytest.raises(KeyboardInterrupt), interrupt_once_waiting():
                group.allreduce(x)
            signal.signal(signal.SIGINT, handler)
            assert time.monotonic() - start < 1
        comm.barrier()
        with pytest.raises(distops.PeerLostError if comm.rank else distops.DistopsError):
            group.barrier()


@pytest.mark.ranks(2)
def test_a_signal_whose_handler_returns_does_not_end_a_wait(comm):
    seen = []
    handler = signal.signal(signal.SIGUSR1, lambda *_: seen.append(True))
    comm.barrier()
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1))
    timer.start()
    time.sleep(0.3 * comm.rank)
    assert_usable(comm)
    timer.join()
    signal.signal(signal.SIGUSR1, handler)
    assert seen


FORK = """
import os, sys
import distops

with distops.init(timeout=20) as comm:
    if os.fork() == 0:
        sys.exit()  # through the `with` and the exit handlers
    assert os.wait()[1] == 0
    print(comm.allreduce(comm.rank + 1))
"""


def test_the_exit_of_a_forked_child_changes_nothing(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(FORK)
    command = [sys.executable, "-m", "distops", "run", "-n", "2", script]
    job = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (job.returncode, job.stdout.split()) == (0, ["3", "3"]), job.stderr
