"""Jobs under a real Slurm of two nodes, which `make test-slurm` starts with cluster.sh."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OPEN_MPI = ROOT / "build/openmpi/bin/python"
PYTHON = [sys.executable, "job.py"]
RUN = [sys.executable, "-m", "distops", "run"]
PRELUDE = """
import os, sys, time
import distops
def say(*words):  # in one write, since launchers mix pieces of lines
    os.write(1, f"= {' '.join(map(str, words))}\\n".encode())
"""
SUM = """
comm = distops.init()
say(comm.rank, comm.local_size, comm.transport, comm.allreduce(10**comm.rank))
"""
KILLED = """
comm = distops.init()
comm.barrier()
comm.timeout, start = 6, time.monotonic()
if comm.rank == 0:
    os.kill(os.getpid(), 9)
try:
    comm.barrier()
except distops.DistopsError as error:
    say(type(error).__name__, error.ranks, time.monotonic() - start < 1)
"""


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        # The nodes share this home, and so its token.
        self.env = os.environ | {"HOME": str(folder), "PATH": path, "DISTOPS_TIMEOUT": "30"}

    def write(self, source):
        (self.folder / "job.py").write_text(PRELUDE + source)

    def run(self, *words, code=0, cwd=None):
        """Return what the ranks passed to `say`, sorted. All that was printed is `self.output`."""
        done = subprocess.run(
            ["timeout", "-k", "5", "120", *words],
            cwd=cwd or self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        log = self.folder / "batch.log"
        self.output = done.stdout + (log.read_text() if log.exists() else "")
        assert done.returncode == code, self.output
        return sorted(re.findall("^= (.*)", self.output, re.M))

    def batch(self, *words, **options):
        return self.run("sbatch", "--wait", "-o", self.folder / "batch.log", *words, **options)


@pytest.fixture
def slurm(tmp_path):
    slurm = Slurm(tmp_path)
    slurm.write(SUM)
    return slurm


def three(transport):
    return [f"0 2 {transport} 111", f"1 2 {transport} 111", f"2 1 {transport} 111"]


def test_one_node_needs_no_mpi(slurm):
    assert slurm.run("srun", "-N1", "-n2", *PYTHON) == ["0 2 shm 11", "1 2 shm 11"]


@pytest.mark.parametrize("users", [{}, {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "12345"}])
def test_two_nodes_need_no_mpi(slurm, users):
    slurm.env |= users
    assert slurm.run("srun", "-N2", "-n3", *PYTHON) == three("shm+fabric")


def test_ranks_that_alternate_between_nodes(slurm):
    said = slurm.run("srun", "-N2", "-n3", "--distribution=cyclic", *PYTHON)
    assert said == ["0 2 shm+fabric 111", "1 1 shm+fabric 111", "2 2 shm+fabric 111"]


def test_two_steps_at_once_are_two_jobs(slurm):
    step = shlex.join(["srun", "--overlap", *PYTHON])
    said = slurm.batch("-N2", "-n2", "--wrap", f"{step} & {step} && wait $!")
    assert said == ["0 1 fabric 11"] * 2 + ["1 1 fabric 11"] * 2


def test_a_clusters_pmix_is_no_matter_without_mpi4py(slurm):
    slurm.write(f"sys.modules['mpi4py'] = None\n{SUM}")
    assert slurm.run("srun", "-N2", "-n3", "--mpi=pmix", *PYTHON) == three("shm+fabric")


@pytest.mark.parametrize(("flag", "python"), [("pmi2", sys.executable), ("pmix", OPEN_MPI)])
def test_each_mpi_with_its_flag(slurm, flag, python):
    assert slurm.run("srun", "-N2", "-n3", f"--mpi={flag}", python, "job.py") == three("shm+mpi")


def test_mpichs_wheel_does_without_ucx_between_nodes(slurm):
    slurm.write("distops.init()\nsay(os.environ['MPIR_CVAR_CH4_NETMOD'])")
    assert slurm.run("srun", "-N2", "-n2", "--mpi=pmi2", *PYTHON) == ["ofi", "ofi"]


def test_a_killed_rank_is_named_at_once_and_outlived(slurm):
    slurm.write(f"{KILLED}    say(comm.shrink().allreduce(10**comm.rank))")
    said = slurm.run("srun", "-N2", "-n3", *PYTHON, code=137)
    assert said == ["110", "110", "PeerLostError [0] True", "PeerLostError [0] True"]


def test_under_mpich_a_killed_rank_gives_an_error_of_ours(slurm):
    slurm.write(KILLED)
    [said] = slurm.run("srun", "-N2", "-n2", "--mpi=pmi2", *PYTHON, code=137)
    assert re.match(r"(PeerLostError|CollectiveTimeout) \[0\]", said)


def test_under_mpich_srun_can_end_the_job_at_a_killed_rank(slurm):
    slurm.write(KILLED)
    assert slurm.run("srun", "-N2", "-n2", "--mpi=pmi2", "-K1", *PYTHON, code=143) == []


def test_under_our_mpi_launcher_each_node_keeps_its_own(slurm):
    slurm.write("say(os.environ['SLURMD_NODENAME'], os.environ['CUDA_VISIBLE_DEVICES'])")
    command = shlex.join([*RUN, "--mpi", "-n", "2", "job.py"])
    assert slurm.batch("-N2", "-n2", "--wrap", command) == ["n1 1", "n2 2"]


def test_a_launcher_in_each_task_is_a_job_in_each(slurm):
    assert slurm.run("srun", "-n2", *RUN, "-n", "1", "job.py") == ["0 1 shm 1"] * 2
    assert slurm.output.count("For one job, add --nnodes 2") == 1


def test_with_nnodes_they_are_one_job(slurm):
    said = slurm.run("srun", "-N2", "-n2", *RUN, "--nnodes=2", "-n", "2", "job.py")
    assert said == [f"{rank} 2 shm+fabric 1111" for rank in range(4)]


def test_a_batch_script_without_srun_is_told(slurm):
    assert slurm.batch("-N2", "-n3", "--wrap", shlex.join(PYTHON)) == ["0 1 shm 1"]
    assert "Put `srun` before the command" in slurm.output


def test_pytorch_needs_no_variables(slurm):
    slurm.write("""
import torch, torch.distributed as dist
dist.init_process_group("distops")
dist.all_reduce(x := torch.tensor([10 ** dist.get_rank()]))
say(x.item())
dist.destroy_process_group()
""")
    assert slurm.run("srun", "-N2", "-n2", *PYTHON) == ["11", "11"]


def test_the_template(slurm):
    slurm.batch("--ntasks-per-node=2", "launch/slurm.sbatch", cwd=ROOT)
    assert "ranks: 4 (shm+fabric)" in slurm.output
    assert "All ranks hold the same bits" in slurm.output
