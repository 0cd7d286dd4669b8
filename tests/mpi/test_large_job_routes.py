"""The routes of jobs with many ranks and hosts, on a small job whose limits are lowered."""

import os
import subprocess
import sys

from distops.launcher import mpiexec

PROGRAM = """
import os
import numpy as np
import pytest
import distops
from distops.transport import hosts, mpi_wire

mpi_wire.FEW_RANKS = hosts.FEW_HOSTS = 1
os.environ["DISTOPS_HOST_ID"] = str(distops.job.current().rank % 2)
comm = distops.init()
assert comm.transport == "shm+mpi"

for length in (0, 1, 5000):
    inputs = np.arange(3.0 * length).reshape(3, length)
    x = inputs[comm.rank]
    for mine in (x, np.repeat(x, 2)[::2] if comm.rank == 1 else x):
        assert comm.allreduce(mine).tolist() == inputs.sum(axis=0).tolist()
        assert comm.allreduce(mine, "max").tolist() == inputs[2].tolist()
with pytest.raises(distops.MismatchError, match="rank 2: allreduce"):
    comm.allreduce(np.ones(3 + (comm.rank == 2)))
assert comm.allgather_object("x" * 100 * comm.rank) == ["", "x" * 100, "x" * 200]
comm.barrier()
os.write(1, b"right\\n")
"""


def test_reduced_signatures_and_the_sum_of_mpi_between_hosts():
    words, variables = mpiexec.command(3)
    command = [*words, sys.executable, "-c", f"import distops.job\n{PROGRAM}"]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout) == (0, "right\n" * 3), done.stderr
