"""The plugin beside pytest-xdist, pytest-cov and pytest-timeout."""

import json

import pytest
from harness.suites import run_suite

LIBRARY = """\
    def by_rank(rank):
        if rank == 0:
            return "zero"
        return "one"

    def before_a_crash():
        return 1

    def before_a_kill():
        return 2

    def never():
        return 3
"""
TESTS = """
    import os
    import pytest
    import library
    from distops import PeerLostError, testing

    def test_early(comm):
        if comm.rank == 1:
            library.before_a_crash()

    def test_crash(comm):
        if comm.rank == 1:
            os._exit(3)
        comm.barrier()

    def test_kill(comm):
        testing.kill(comm, 1)
        if comm.rank == 1:
            library.before_a_kill()
        with pytest.raises(PeerLostError):
            comm.barrier()

    @pytest.mark.xdist_group("together")
    @pytest.mark.parametrize("i", range(2))
    def test_branches(comm, worker_id, i):
        assert worker_id == os.environ.get("PYTEST_XDIST_WORKER", "master")
        assert comm.allgather_object(library.by_rank(comm.rank)) == ["zero", "one"]

    def test_plain():
        assert "DISTOPS_RANK" not in os.environ
"""


@pytest.mark.parametrize("options", [[], ["-n2", "--dist=loadgroup"]], ids=["serial", "xdist"])
def test_one_report_and_the_coverage_of_every_rank(tmp_path, monkeypatch, options):
    for name in ("PYTEST_XDIST_WORKER", "COVERAGE_FILE"):
        monkeypatch.delenv(name, raising=False)
    files = {"library.py": LIBRARY, "test_a.py": TESTS}
    suite = run_suite(tmp_path, files, "--cov=library", "--cov-report=json", *options)
    assert "1 failed, 5 passed" in suite.output
    assert len(suite.cases) == 6
    assert suite.cases["test_crash"][1].startswith("rank 1 of 2 exited with code 3")
    report = json.loads((tmp_path / "coverage.json").read_text())
    assert report["files"]["library.py"]["missing_lines"] == [13]
    assert [path.name for path in tmp_path.glob(".coverage*")] == [".coverage"]


def test_the_timer_of_pytest_timeout_does_not_hide_a_deadlock(tmp_path):
    tests = """
        import pytest

        @pytest.mark.ranks(2, timeout=20)
        @pytest.mark.parametrize(
            "_", [pytest.param(m, marks=pytest.mark.timeout(90, m)) for m in ("signal", "thread")]
        )
        def test_stuck(comm, _):
            comm.recv(1 - comm.rank)
    """
    cases = run_suite(tmp_path, {"test_a.py": tests}).cases
    assert ["DeadlockError" in text for _, text in cases.values()] == [True, True]
