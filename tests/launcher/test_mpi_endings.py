"""However a rank of `distops run --mpi` ends, the job ends with its code and leaves nothing."""

import os
import signal
import time
from pathlib import Path

import pytest
from launcher.jobs import assert_all_end

pytestmark = pytest.mark.mpi

MPI = ["--mpi", "--timeout", "50"]
JOIN = "import distops\ncomm = distops.init()\n"
OWN_MPI = "from mpi4py import MPI\n"
BY_HAND = f"import mpi4py\nmpi4py.rc.initialize = False\n{OWN_MPI}MPI.Init()\n"
NAME_FILES = """
names = {line.split()[5] for line in open("/proc/self/maps") if " /dev/shm/" in line}
print(os.getpid(), *names)
"""


@pytest.fixture
def scratch(tmp_path_factory):
    """The environment of a job that must leave no temporary file. Open MPI needs a short path."""
    folder = tmp_path_factory.mktemp("t")
    yield os.environ | {"TMPDIR": str(folder)}
    deadline = time.monotonic() + 10
    while os.listdir(folder) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert os.listdir(folder) == []


def assert_nothing_is_left(output):
    pids = [word for word in output.split() if word.isdigit()]
    assert_all_end(pids)
    deadline = time.monotonic() + 10
    files = [word for word in output.split() if word.startswith("/dev/shm/")]
    while any(map(os.path.exists, files)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert files
    assert not list(filter(os.path.exists, files))


@pytest.mark.parametrize(
    ("start_up", "ending", "code", "words"),
    [
        (JOIN + OWN_MPI, "sys.exit(3)", 3, "exited with code 3"),
        (OWN_MPI, "raise SystemExit(4)", 4, "exited with code 4"),
        (OWN_MPI + JOIN, "raise KeyError('mine')", 1, "raised an exception"),
        (JOIN + OWN_MPI, "os._exit(0)", 1, "exited with code 0 without calling MPI_Finalize"),
        (OWN_MPI, "os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL"),
    ],
    ids=["sys.exit", "SystemExit", "exception", "os._exit", "kill"],
)
def test_beside_the_programs_own_call(run, scratch, start_up, ending, code, words):
    source = f"""
        MPI.COMM_WORLD.Barrier()
        if rank == 1:
            {ending}
        MPI.COMM_WORLD.Barrier()
    """
    done = run(2, start_up, NAME_FILES, source, flags=MPI, env=scratch)
    assert done.returncode == code, done.stderr
    assert f"distops run: rank 1 of 2 {words}" in done.stderr
    assert_nothing_is_left(done.stdout)


def test_the_programs_own_abort_gives_its_code_and_its_last_words(run, scratch):
    source = """
        MPI.COMM_WORLD.Barrier()
        if rank == 1:
            print("no such input", file=sys.stderr)
            MPI.COMM_WORLD.Abort(6)
        MPI.COMM_WORLD.Barrier()
    """
    done = run(2, OWN_MPI, NAME_FILES, source, flags=MPI, env=scratch)
    assert done.returncode == 6, done.stderr
    assert "no such input\n" in done.stderr
    assert_nothing_is_left(done.stdout)


@pytest.mark.parametrize("start_up", [JOIN, OWN_MPI, BY_HAND], ids=["init", "import", "by hand"])
def test_an_exit_before_init_fails_the_job(run, scratch, start_up):
    leave = "if rank == 1:\n    sys.exit(0)\ntime.sleep(0.3)\n"
    done = run(2, leave, start_up, flags=MPI, env=scratch)
    assert done.returncode == 1, done.stderr
    assert "rank 1 of 2 exited with code 0 without calling MPI_Init" in done.stderr


@pytest.mark.parametrize(
    "start_up", ["", JOIN, OWN_MPI + "MPI.Finalize()\n"], ids=["no MPI", "init", "finalised"]
)
def test_ranks_may_end_at_different_times(run, scratch, start_up):
    done = run(2, start_up, "time.sleep(1.5 * rank)\nprint('done')", flags=MPI, env=scratch)
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n" * 2, "")


def test_a_job_that_no_rank_finalises_fails(run):
    done = run(2, OWN_MPI, "MPI.COMM_WORLD.Barrier()\nos._exit(0)", flags=MPI)
    assert done.returncode == 1
    assert "without calling MPI_Finalize" in done.stderr


def test_a_failing_rank_ends_as_python_does(run, tmp_path):
    source = """
        if rank == 1:
            unclosed = open("results", "w")
            unclosed.write("a week of work")
            1 / 0
        time.sleep(600)
    """
    handler = (
        "import atexit\nrank and atexit.register(lambda: time.sleep(1.2) or print('handled'))\n"
    )
    done = run(2, handler, JOIN, source, flags=MPI)
    assert (done.returncode, done.stdout) == (1, "handled\n")
    assert (tmp_path / "results").read_text() == "a week of work"


@pytest.mark.parametrize("start_up", [JOIN, OWN_MPI + JOIN], ids=["init", "import"])
def test_a_forked_childs_exit_changes_nothing(run, start_up):
    source = """
        for ending in "sys.exit(0)", "sys.exit(3)", "1 / 0":
            if (child := os.fork()) == 0:
                exec(ending)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), comm.allreduce(rank + 1))
    """
    env = os.environ | {"DISTOPS_TRANSPORT": "mpi"}
    done = run(2, start_up, source, flags=MPI, env=env)
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == ["0 3", "0 3", "1 3", "1 3", "3 3", "3 3"]


def test_a_killed_launcher_leaves_nothing(start, scratch):
    job = start(2, OWN_MPI, NAME_FILES, "time.sleep(600)", flags=MPI, env=scratch)
    output = job.stdout.readline() + job.stdout.readline()
    job.kill()
    assert_nothing_is_left(output)


def test_a_killed_mpiexec_is_named(start):
    job = start(2, "print('up')\ntime.sleep(600)", flags=MPI)
    assert job.stdout.readline() + job.stdout.readline() == "up\nup\n"
    pid = job.pid
    for _ in "subreaper", "mpiexec":
        pid = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[-1]
    os.kill(int(pid), signal.SIGKILL)
    assert job.wait(30) == 128 + signal.SIGKILL
    assert job.stderr.read().endswith("mpiexec was killed by SIGKILL\n")
