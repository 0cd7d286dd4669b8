"""Joining jobs that MPI's launchers start, and refusing those that cannot work."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from launcher.jobs import COMMAND, distops
from mpi.jobs import PRELUDE, SECONDS, mpirun, python

from distops.launcher import mpiexec

LAUNCH = Path(__file__).parents[2] / "launch"
SUM = """
comm = distops.init()
say(comm.rank, comm.size, comm.transport, *comm.allreduce(np.array([1, 20]) * (comm.rank + 1)))
"""


def refusal(before="", **variables):
    """Return the BackendUnavailable that `init()` raises in a process with these variables."""
    done = subprocess.run(
        python(f"{before}\ndistops.init()"),
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=SECONDS,
    )
    assert done.returncode == 1, done.stderr
    return re.search(r"^distops\S*BackendUnavailable: (.*)", done.stderr, re.M)[1]


@pytest.mark.parametrize(("asked", "chosen"), [("auto", "shm"), ("mpi", "mpi")])
def test_init_joins_the_job_of_distops_run(asked, chosen, tmp_path):
    (tmp_path / "sum.py").write_text(PRELUDE + SUM)
    env = os.environ | {"DISTOPS_TRANSPORT": asked}
    done = distops("run", "--hosts", "localhost:2", tmp_path / "sum.py", env=env)
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(done.stdout.splitlines()) == [f"{rank} 2 {chosen} 3 60" for rank in range(2)]


@pytest.mark.parametrize(
    ("ending", "code"), [("comm.abort(5)", 5), ("1 / 0", 1), ("os._exit(0)", 1)]
)
def test_distops_run_fails_when_a_joined_rank_does(ending, code, tmp_path):
    source = f"comm = distops.init()\n{ending} if comm.rank else comm.barrier()"
    (tmp_path / "job.py").write_text(PRELUDE + source)
    done = distops("run", "--mpi", "-n", "2", tmp_path / "job.py")
    assert done.returncode == code, done.stderr


def test_the_mpirun_template(tmp_path):
    if mpiexec.find().vendor == mpiexec.OPEN_MPI:
        pytest.skip("the hostfile is in MPICH's form")
    (tmp_path / "sum.py").write_text(PRELUDE + SUM)
    folders = [os.path.dirname(sys.executable), os.environ["PATH"]]
    done = subprocess.run(
        [LAUNCH / "mpirun.sh", LAUNCH / "hostfile", "2", tmp_path / "sum.py"],
        env=os.environ | {"PATH": os.pathsep.join(folders), "DISTOPS_TRANSPORT": "auto"},
        capture_output=True,
        text=True,
        timeout=SECONDS,
    )
    assert sorted(done.stdout.splitlines()) == ["0 2 shm 3 60", "1 2 shm 3 60"], done.stderr


def test_bench_joins_the_job(tmp_path):
    bench = [*COMMAND, "bench", "allreduce", "-b", "8", "-e", "16", "-J", tmp_path / "out.json"]
    done = mpirun(2, bench, DISTOPS_TRANSPORT="mpi")
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"ranks: 2, .*transport: mpi", done.stdout)) == 1
    assert "transport: mpi" in str(json.loads((tmp_path / "out.json").read_text()))


def test_the_mpiexec_of_another_mpi_is_not_four_jobs_of_size_1():
    prefix = "PMI" if mpiexec.find().vendor == mpiexec.OPEN_MPI else "OMPI_COMM_WORLD"
    message = refusal(**{f"{prefix}_RANK": "2", f"{prefix}_SIZE": "4"})
    assert re.search("mpiexec of .* started this job, but mpi4py uses .*distops run --mpi", message)


def test_the_mpi_transport_in_a_step_without_mpi():
    message = refusal(SLURM_PROCID="1", SLURM_STEP_NUM_TASKS="4", DISTOPS_TRANSPORT="mpi")
    assert re.search("started 4 ranks, but .* sees 1.*--mpi=pmix", message)


def test_a_missing_mpi4py():
    message = refusal("sys.modules['mpi4py'] = None", PMI_RANK="0", PMI_SIZE="2")
    assert re.search("mpi4py is not installed.*pip install", message)


def test_a_missing_library(tmp_path):
    message = refusal(MPI4PY_LIBMPI=str(tmp_path / "libmpi.so"), PMI_RANK="0", PMI_SIZE="2")
    assert re.search("no MPI library.*pip install", message)


def test_the_mpi_transport_without_mpiexec(tmp_path):
    (tmp_path / "job.py").write_text(PRELUDE + "distops.init('mpi')")
    done = distops("run", "-n", "2", tmp_path / "job.py")
    assert re.search("BackendUnavailable: .*distops run --mpi", done.stderr)


def test_the_mpi_transport_does_not_join_the_job_around_this_one():
    ours = {"DISTOPS_JOB": "x", "DISTOPS_RANK": "0", "DISTOPS_SIZE": "1"}
    message = refusal(DISTOPS_TRANSPORT="mpi", PMI_RANK="1", PMI_SIZE="2", **ours)
    assert "distops run --mpi" in message


def test_the_kubernetes_template_names_the_operators_hostfile_and_fills_it():
    template = (LAUNCH / "mpijob.yaml").read_text()
    words = re.findall(r'^ +- "?([^\s":]+)"?(?: #.*)?$', template, re.M)
    assert words[words.index("--hostfile") + 1] == "/etc/mpi/hostfile"
    slots = re.search(r"slotsPerWorker: (\d+)", template)[1]
    workers = re.search(r"Worker:\n +replicas: (\d+)", template)[1]
    assert int(words[words.index("-n") + 1]) == int(slots) * int(workers)
