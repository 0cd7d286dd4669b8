"""The algorithms of jobs with many ranks and hosts, on a small job whose limits are lowered."""

import os
import subprocess
import sys
from pathlib import Path

from mpi.jobs import mpirun, python

from distops.launcher import mpiexec

PROGRAM = """
import os
import numpy as np
import pytest
import distops
from distops.transport.hosts import joining

joining.FEW_HOSTS = 1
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


def test_reduced_signatures_and_the_sum_by_halving_between_hosts():
    words, variables = mpiexec.command(3)
    command = [*words, sys.executable, "-c", f"import distops.job\n{PROGRAM}"]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout) == (0, "right\n" * 3), done.stderr


def test_halving_with_hosts_beyond_a_power_of_two_and_in_any_float_mode():
    source = """
        from support.float_mode import odd_float_mode
        import distops.job
        from distops.transport.hosts import joining

        joining.FEW_HOSTS = 1
        os.environ["DISTOPS_HOST_ID"] = str(distops.job.current().rank)
        comm = distops.init()
        assert comm.transport == "shm+mpi"
        for length in (29, 10_001):
            bits = np.arange(5 * length, dtype="uint32").reshape(5, length)  # of denormals
            with odd_float_mode():
                total = comm.allreduce(bits[comm.rank].view("float32"))
            assert total.view("uint32").tolist() == bits.sum(axis=0).tolist()
        say("right")
        """
    done = mpirun(5, python(source), PYTHONPATH=os.fspath(Path(__file__).parents[1]))
    assert (done.returncode, done.stdout) == (0, "right\n" * 5), done.stderr
