"""Ranks that come late to a join over MPI, or never, leave nobody waiting or wrongly blamed."""

import os
import subprocess
import sys

import pytest

from distops.launcher import mpiexec

PRELUDE = """
import os, sys, time
import numpy as np
import distops, distops.job
rank = distops.job.current().rank

def tell(call):
    try:
        call()
    except distops.DistopsError as error:
        os.write(1, f"{rank} {type(error).__name__} {error.ranks}\\n".encode())
        time.sleep(2)  # outlives the peer's turn
"""

LATE_FOR_A_GROUP = """
comm = distops.init("mpi")
comm.timeout = 0.5
time.sleep(0 if rank else 2)
tell(lambda: comm.group([0, 1]))
"""

GONE_BEFORE_A_SECOND_INIT = """
distops.init().close()
if rank == 0:
    tell(distops.init)
"""

STALLED_LEADER = """
os.environ["DISTOPS_HOST_ID"] = str(rank // 2)
comm = distops.init()
comm.timeout = 1
if rank == 2:
    import signal, threading
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGSTOP]).start()
if rank == 3:
    time.sleep(0.4)  # so its host's first rank stops in the call, before anything has crossed
tell(lambda: comm.allreduce(np.ones(1000)))
"""


@pytest.mark.parametrize(
    ("size", "program", "lines"),
    [
        (2, LATE_FOR_A_GROUP, {"0 CollectiveTimeout [0]", "1 CollectiveTimeout [0]"}),
        (2, GONE_BEFORE_A_SECOND_INIT, {"0 PeerLostError [1]"}),
        (4, STALLED_LEADER, {"0 CollectiveTimeout [2]", "1 CollectiveTimeout [2]"}),
    ],
    ids=["late for a group", "gone before a second init", "stalled leader"],
)
def test_the_right_rank_is_named_and_the_job_fails(size, program, lines):
    words, variables = mpiexec.command(size)
    command = [*words, sys.executable, "-c", PRELUDE + program]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=60
    )
    assert lines <= set(done.stdout.splitlines()), done.stdout + done.stderr
    assert done.returncode != 0
