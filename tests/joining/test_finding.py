"""Which job a process belongs to, when it holds the variables of several launchers or odd ones."""

import os
import pty
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from joining.launchers import SECONDS

import distops
from distops import job
from distops.bench import cli

pytestmark = pytest.mark.mpi

SUM = """
import distops
comm = distops.init()
say(comm.rank, comm.size, comm.allreduce(10**comm.rank))
"""
PLACE = """
from distops import job
place = job.joinable()
say(place.rank, place.size)
"""
PAIR = ["0 2 11", "1 2 11"]


def step(size, rank=0):
    """The variables of a task of srun."""
    return {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": str(size)}


def setting(**variables):
    return ["env", *(f"{name}={value}" for name, value in variables.items())]


@pytest.fixture
def slurmstepd(tmp_path):
    """Starts a command beneath a process with the name, and the title, of Slurm's daemon."""
    (tmp_path / "slurmstepd").symlink_to(shutil.which("sh"))
    return lambda title: ["./slurmstepd", "-c", '"$@"; exit', f"slurmstepd: [{title}]"]


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("ours", "mpiexec"),
        ("ours", "agent"),
        ("mpiexec", "ours"),
        ("mpiexec", "agent"),
        ("agent", "ours"),
        ("agent", "ours_over_mpi"),
        ("ours_over_mpi", "mpiexec"),
        ("ours", "usual"),
    ],
)
def test_the_inner_launchers_job_is_joined(start, outer, inner):
    assert start.said(getattr(start, outer)(1), getattr(start, inner)(2), start.python(SUM)) == PAIR


@pytest.mark.parametrize(
    ("outer", "inner"), [("ours", "mpiexec"), ("agent", "mpiexec"), ("mpiexec", "ours")]
)
def test_each_rank_can_start_a_job_of_one(start, outer, inner):
    commands = getattr(start, outer)(2), getattr(start, inner)(1), start.python(PLACE)
    assert start.said(*commands) == ["0 1", "0 1"]


def test_a_rank_of_mpiexec_can_start_another_of_the_same_size(start):
    parent = f"""
        import distops.job
        if distops.job.current().rank == 0:
            sys.exit(subprocess.call({[*start.mpiexec(2), *start.python(SUM)]}))
    """
    assert start.said(start.mpiexec(2), start.python(parent, "parent.py")) == PAIR


def test_our_launchers_job_over_mpi_is_ours_whatever_process_sets_its_variables(start):
    wrapper = """
        from distops import job
        place = job.current()
        ours = job.Job("ours", place.rank, place.size, under_mpi=True)
        os.execve(sys.argv[1], sys.argv[1:], os.environ | ours.environment())
    """
    program = "import distops.job; say(*distops.job.current()[:5])"
    said = start.said(start.mpiexec(2), start.python(wrapper, "wrapper.py"), start.python(program))
    assert said == ["ours 0 2 True True", "ours 1 2 True True"]


def test_a_step_is_the_job_though_it_was_sent_an_outer_jobs_variables(start, slurmstepd):
    outer = job.Job("outer", 0, 3).environment() | {"WORLD_SIZE": "3", "PMI_SIZE": "5"}
    commands = slurmstepd("7.0"), start.python(PLACE)
    assert start.said(*commands, **outer, **step(2, rank=1)) == ["1 2"]


def test_a_batch_script_is_one_process_though_a_rank_submitted_it(start, slurmstepd):
    outer = job.Job("outer", 1, 3).environment() | {"WORLD_SIZE": "3"} | step(3)
    assert start.said(slurmstepd("7.batch"), start.python(PLACE), **outer) == ["0 1"]


def test_what_is_typed_into_the_shell_of_srun_pty_is_one_process(start):
    program = shlex.join(start.python(PLACE))
    pair = shlex.join(start.mpiexec(2))
    variables = step(4) | {"SLURM_PTY_PORT": "1", "PMI_RANK": "0", "PMI_SIZE": "4"}
    terminal, far_end = pty.openpty()
    with open(terminal, "wb", buffering=0) as keyboard, open(far_end) as stdin:
        keyboard.write(f"{program} >typed; {pair} {program} >started; exit\n".encode())
        subprocess.run(
            ["setsid", "--ctty", "--wait", "sh", "-i"],
            cwd=start.folder,
            env=os.environ | start.variables | variables,
            stdin=stdin,
            stderr=stdin,
            timeout=SECONDS,
            check=True,
        )
    assert (start.folder / "typed").read_text() == "= 0 1\n"
    assert sorted((start.folder / "started").read_text().splitlines()) == ["= 0 2", "= 1 2"]


def test_the_tasks_of_srun_pty_are_a_job(start, slurmstepd):
    commands = slurmstepd("7.0"), start.python(PLACE)
    assert start.said(*commands, **step(4), SLURM_PTY_PORT="1") == ["0 4"]


def test_a_launcher_that_a_task_runs_is_not_taken_for_the_task(start):
    task = ["sh", "-c", '"$@"; exit', "sh"]
    done = start.run(task, setting(WORLD_SIZE=8), start.python(PLACE), **step(2))
    assert "BackendUnavailable: WORLD_SIZE=8" in done.stderr
    assert start.said(task, setting(WORLD_SIZE=2), start.python(PLACE), **step(2)) == ["0 2"]


def test_bench_starts_its_own_ranks_in_a_step_of_one_task(start):
    bench = [sys.executable, "-m", "distops", "bench", "allreduce", "-e", "8", "-n", "1"]
    done = start.run(bench, **step(1))
    assert re.search("ranks: 2", done.stdout), done.stdout + done.stderr


OURS = job.Job("x", 0, 1).environment()
TORCHRUN = {"TORCHELASTIC_RUN_ID": "x", "RANK": "0"}
USUAL = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
TOO_MANY = "1025 ranks on one host, and the limit is 1024"


def mpi_job(size, local_size):
    names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "LOCAL_RANK", "SIZE", "LOCAL_SIZE"))
    return dict(zip(names, ("0", "0", str(size), str(local_size)), strict=True))


@pytest.mark.parametrize(
    ("variables", "error", "message"),
    [
        (step(1) | {"WORLD_SIZE": "2"}, distops.BackendUnavailable, "WORLD_SIZE=2.*run -n 2"),
        (OURS | {"WORLD_SIZE": "2"}, distops.BackendUnavailable, "WORLD_SIZE=2"),
        ({"SLURM_PROCID": "0", "WORLD_SIZE": "2"}, distops.BackendUnavailable, "WORLD_SIZE=2"),
        ({"PMIX_RANK": "0"}, distops.BackendUnavailable, "PMIX_RANK=0.*from_mpi"),
        ({"PMI_RANK": "3"}, distops.BackendUnavailable, "PMI_RANK=3.*from_mpi"),
        ({"WORLD_SIZE": "two"}, ValueError, "WORLD_SIZE is 'two'"),
        ({"DISTOPS_JOB": "x"}, ValueError, "DISTOPS_SIZE is not set"),
        ({"PMI_SIZE": "2"}, ValueError, "PMI_RANK is not set"),
        (step(0), ValueError, "SLURM_STEP_NUM_TASKS is '0'.*1 or more"),
        (step(2, rank=-1), ValueError, "SLURM_PROCID is '-1'"),
        (step(2, rank=2), ValueError, "SLURM_PROCID is 2, but SLURM_STEP_NUM_TASKS is 2"),
        (TORCHRUN | {"WORLD_SIZE": "2"}, ValueError, "LOCAL_WORLD_SIZE is not set"),
        (USUAL | {"MASTER_ADDR": ""}, distops.BackendUnavailable, "=2 .*without MASTER_ADDR\\."),
        (USUAL | {"MASTER_PORT": "65536"}, ValueError, "MASTER_PORT is '65536'.*1 to 65535"),
        (USUAL | {"RANK": "2"}, ValueError, "RANK is 2, but WORLD_SIZE is 2"),
        (USUAL | {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "1"}, ValueError, "LOCAL_RANK is 1"),
        (step(2) | {"SLURM_STEP_NUM_NODES": "2"}, ValueError, "NODELIST is ''.*MASTER_ADDR"),
        (job.Job("x", 0, 1025).environment(), distops.BackendUnavailable, TOO_MANY),
        (mpi_job(2050, 1025), distops.BackendUnavailable, TOO_MANY),
        (
            TORCHRUN | {"WORLD_SIZE": "1025", "LOCAL_WORLD_SIZE": "1025"},
            distops.BackendUnavailable,
            TOO_MANY,
        ),
        (
            step(1025) | {"SLURM_LOCALID": "0", "SLURM_GTIDS": ",".join(map(str, range(1025)))},
            distops.BackendUnavailable,
            TOO_MANY,
        ),
    ],
)
def test_init_and_bench_refuse(monkeypatch, capsys, variables, error, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(error, match=f"^init: .*{message}"):
        distops.init(timeout=5)
    assert cli.main(["allreduce"]) == 1
    assert re.match(f"distops bench: .*{message}", capsys.readouterr().err)


def test_the_limit_counts_one_hosts_ranks(monkeypatch):
    for name, value in mpi_job(4096, 1024).items():
        monkeypatch.setenv(name, value)
    assert job.joinable().size == 4096


def test_the_limit_holds_where_only_mpi_knows_the_hosts(start):
    program = """
        import distops.job
        from mpi4py import MPI
        distops.job.MAX_RANKS = 1
        os.environ["DISTOPS_HOST_ID"] = str(MPI.COMM_WORLD.rank // 2)
        try:
            distops.from_mpi(MPI.COMM_WORLD)
        except distops.BackendUnavailable as error:
            say(MPI.COMM_WORLD.rank, "2 ranks on one host" in str(error))
    """
    assert start.said(start.mpiexec(3), start.python(program)) == ["0 True", "1 True", "2 True"]


def test_mpiexec_of_one_rank_ignores_left_over_variables_but_not_new_ones(start):
    assert start.said(start.mpiexec(1), start.python(PLACE), **USUAL) == ["0 1"]
    assert start.said(start.mpiexec(1), start.usual(2), start.python(PLACE)) == ["0 2", "1 2"]
