"""What plain pytest reports for tests whose ranks run under mpiexec."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness.suites import assert_output_is_shown_by_rank, run_suite

pytestmark = pytest.mark.mpi

SOURCE = """
    import os, signal, time
    import pytest
    from distops import CollectiveTimeout, testing

    pytestmark = pytest.mark.ranks(2, transport="mpi")

    def log(name, text):
        with open(name, "a") as file:
            file.write(f"{text}\\n")

    @pytest.fixture(autouse=True)
    def each_process():
        log("pids", f"{os.getpid()} {os.getppid()}")

    @pytest.fixture(scope="session")
    def per_session():
        log("session", "up")
        yield
        log("session", "down")

    @pytest.mark.parametrize("i", range(20))
    def test_reuse(comm, per_session, i):
        from mpi4py import MPI

        log("reused", os.getpid())
        assert (comm.transport, MPI.COMM_WORLD.rank) == ("mpi", comm.rank)
        assert MPI.COMM_WORLD.allreduce(i + comm.rank) == comm.allreduce(i + comm.rank) == 2 * i + 1

    @pytest.mark.ranks(2)
    def test_same_size_without_mpi(comm):
        assert comm.transport == "shm"

    def test_assert(comm):
        print("said by", comm.rank)
        assert [comm.rank, 5] == [0, 5]
        comm.barrier()

    def test_crash(comm):
        if comm.rank == 1:
            print("last words")
            os.kill(os.getpid(), signal.SIGSEGV)
        comm.barrier()

    def test_exit(comm):
        if comm.rank == 0:
            os._exit(0)
        comm.barrier()

    def test_abort(comm):
        if comm.rank == 1:
            comm.abort(7)
        comm.barrier()

    @pytest.mark.ranks(2, transport="mpi", timeout=0.3)
    def test_hang(comm):
        if comm.rank == 1:
            time.sleep(600)
        comm.barrier()

    def test_skip(comm):
        if comm.rank == 1:
            pytest.skip("only rank 1 knows")
        comm.barrier()

    def test_freeze(comm):
        testing.freeze(comm, 1)
        comm.timeout = 0.2
        with pytest.raises(CollectiveTimeout):
            comm.barrier()

    def test_last(comm):
        assert comm.allreduce(comm.rank + 1) == 3
"""


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    return run_suite(tmp_path_factory.mktemp("suite"), {"test_a.py": SOURCE})


def living(pids):
    return [pid for pid in pids.read_text().split() if Path("/proc", pid).exists()]


@pytest.mark.parametrize(
    ("name", "beginning"),
    [
        ("test_assert", "rank 1 of 2: assert [1, 5] == [0, 5]"),
        ("test_crash", "rank 1 of 2 was killed by SIGSEGV"),
        ("test_exit", "rank 0 of 2 exited with code 0"),
        ("test_hang", "rank 0 of 2: distops.errors.CollectiveTimeout"),
    ],
)
def test_failure_begins_with_its_cause(suite, name, beginning):
    assert suite.cases[name][0] == "failure"
    assert suite.cases[name][1].startswith(beginning)


def test_abort_fails_the_test_with_its_code(suite):
    assert "rank 1 of 2 exited with code 7" in suite.cases["test_abort"][1]


def test_hang_names_the_rank_and_shows_its_stack(suite):
    assert "rank 1 of 2 had not finished" in suite.cases["test_hang"][1]
    assert "in test_hang\n" in suite.output


def test_the_other_tests_pass_or_skip(suite):
    assert suite.cases["test_skip"][0] == "skipped"
    assert {name for name, (outcome, _) in suite.cases.items() if outcome == "passed"} == {
        *(f"test_reuse[{i}]" for i in range(20)),
        "test_same_size_without_mpi",
        "test_freeze",
        "test_last",
    }


def test_output_is_shown_by_rank(suite):
    assert_output_is_shown_by_rank(suite)


def test_ranks_are_reused_and_tear_down_after_a_failure(suite):
    reused = (suite.directory / "reused").read_text().split()
    assert (len(reused), len(set(reused))) == (40, 2)
    assert (suite.directory / "session").read_text().split() == ["up", "up", "down", "down"]


def test_no_process_is_left(suite):
    assert living(suite.directory / "pids") == []


def test_ranks_and_their_children_die_with_a_killed_pytest(tmp_path):
    (tmp_path / "test_a.py").write_text("""
import os, subprocess, time

def test_it(comm):
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    with open("pids", "a") as file:
        file.write(f"{os.getpid()} {os.getppid()} {child.pid} ")
    comm.barrier()
    open(comm.transport, "w").close()
    time.sleep(600)
""")
    command = [sys.executable, "-m", "pytest", "--basetemp=temp"]
    environment = os.environ | {"DISTOPS_TRANSPORT": "mpi"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as session:
        while not (tmp_path / "mpi").exists() and session.poll() is None:
            time.sleep(0.05)
        before = living(tmp_path / "pids")
        session.send_signal(signal.SIGKILL)
    assert (len(before), (tmp_path / "mpi").exists()) == (6, True)
    deadline = time.monotonic() + 20
    while living(tmp_path / "pids") and time.monotonic() < deadline:
        time.sleep(0.05)
    assert living(tmp_path / "pids") == []


def test_no_mpiexec_is_an_error_with_the_cure_and_not_a_skip(tmp_path):
    files = {
        "conftest.py": "import shutil; shutil.which = lambda *args, **kwargs: None",
        "test_a.py": "import pytest\n@pytest.mark.ranks(transport='mpi')\ndef test_it(): pass",
    }
    outcome, text = run_suite(tmp_path, files).cases["test_it"]
    assert outcome == "error"
    assert text.startswith("BackendUnavailable: there is no mpiexec")
    assert "pip install" in text


def test_in_our_ci_a_skipped_mpi_test_fails(tmp_path, monkeypatch):
    source = """
        import pytest

        @pytest.mark.mpi
        def test_mpi(): pytest.skip("no link")
        def test_other(): pytest.skip()
    """
    monkeypatch.setenv("REQUIRE_MPI", "1")
    tests = Path(__file__).parents[1]
    monkeypatch.setenv("PYTHONPATH", str(tests), prepend=":")
    conftest = tests.joinpath("conftest.py").read_text()
    cases = run_suite(tmp_path, {"conftest.py": conftest, "test_a.py": source}).cases
    assert (cases["test_mpi"][0], cases["test_other"][0]) == ("failure", "skipped")
    assert "no link" in cases["test_mpi"][1]
