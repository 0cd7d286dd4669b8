"""`pytest --ranks N`, on suites that were written for `mpiexec -n N pytest`."""

import re

import pytest
from harness.suites import run_suite

CONFTEST = """
    import pytest
    from mpi4py import MPI

    WORD = MPI.COMM_WORLD.bcast("shared")

    def pytest_addoption(parser):
        parser.addoption("--flavour")

    def pytest_configure(config):
        config.addinivalue_line("markers", "slow")

    def pytest_itemcollected(item):
        assert item.function

    def pytest_collection_modifyitems(items):
        for item in items:
            if item.function.__doc__ == "parallel" and MPI.COMM_WORLD.size == 3:
                item.add_marker(pytest.mark.skip(reason="the hook saw three"))

    @pytest.fixture(scope="session")
    def total():
        yield MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank + 1)
        MPI.COMM_WORLD.Barrier()
"""
PASSING = """
    import os, unittest, warnings
    import pytest
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    PIDS = world.allgather(os.getpid())
    kept = []
    warnings.warn("at import")

    @pytest.mark.parametrize("root", range(world.size))
    def test_roots(root, total, pytestconfig):
        assert (world.bcast(world.rank, root), total) == (root, 6)
        assert pytestconfig.getoption("flavour") == "plain"
        kept.append(world.Dup())

    @pytest.mark.skipif(world.size == 3, reason="not on three")
    def test_skipped():
        assert False

    def test_hooked():
        "parallel"
        assert False

    def test_earlier_communicators_live_on():
        assert [comm.allreduce(1) for comm in kept] == [3, 3, 3]

    @pytest.mark.parametrize("own", [world.rank, world.rank + 1])
    def test_ids_differ(own):
        assert len(set(world.allgather(own - world.rank))) == 1

    def test_own_directory(tmp_path):
        assert len(set(world.allgather(tmp_path))) == 3

    def test_comm(comm, tmp_path):
        assert comm.size == 3 and len(set(world.allgather(tmp_path))) == 1

    @pytest.mark.slow
    def test_slow():
        assert False

    class Case(unittest.TestCase):
        @classmethod
        def setUpClass(cls):
            cls.half = world.Split(world.rank % 2)

        def test_method(self):
            self.assertEqual(self.half.allreduce(1), 2 - world.rank % 2)

        def test_unwanted(self):
            self.fail()
"""
FAILING = """
    import os, signal
    from mpi4py import MPI

    world = MPI.COMM_WORLD

    def test_extension():
        if world.allreduce(1) == world.rank + 1:
            raise ValueError("mpi4py.MPI.Comm size changed, may indicate binary incompatibility.")

    def test_crash():
        if world.allreduce(1) == world.rank + 1:
            os.kill(os.getpid(), signal.SIGKILL)
        world.Barrier()

    def test_finalize():
        assert world.allreduce(1) == 2
        MPI.Finalize()

    def test_after_finalize():
        assert world.allreduce(1) == 2
"""
MARKED = """
    import distops, pytest

    pytestmark = pytest.mark.ranks(2)

    def total():
        from mpi4py import MPI
        return MPI.COMM_WORLD.allreduce(1)

    def test_first():
        assert total() == 2

    def test_breaks_the_world():
        from mpi4py import MPI
        assert total() == 2
        with pytest.raises(distops.DistopsError):
            MPI.COMM_WORLD.recv(source=1 - MPI.COMM_WORLD.rank)

    def test_after():
        assert total() == 2
"""


@pytest.fixture(autouse=True)
def only_our_plugin(monkeypatch):
    """The others are half of a rank's start."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p distops")


def outcomes(suite):
    return {name: kind for name, (kind, _) in suite.cases.items()}


def test_a_suite_for_mpiexec_passes_where_no_mpi_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("MPI4PY_LIBMPI", str(tmp_path / "libmpi.so"))
    files = {
        "conftest.py": CONFTEST,
        "test_a.py": PASSING,
        "test_b.py": "import pytest; pytest.importorskip('absent_package')",
    }
    choice = ["-m", "not slow", "-k", "not (Case and unwanted)", "--flavour=plain"]
    suite = run_suite(tmp_path, files, "--ranks", "3", *choice)
    passed = [f"test_roots[{root}]" for root in range(3)] + ["test_comm", "test_method"]
    passed += ["test_earlier_communicators_live_on", "test_own_directory"]
    passed += ["test_ids_differ[0]", "test_ids_differ[1]"]
    skipped = ["test_skipped", "test_hooked", "test_b"]
    expected = dict.fromkeys(passed, "passed") | dict.fromkeys(skipped, "skipped")
    assert outcomes(suite) == expected, suite.output
    assert "2 deselected" in suite.output
    assert suite.output.count("UserWarning: at import") == 1


def test_failures_are_isolated(tmp_path):
    bad = "from mpi4py import MPI\nassert MPI.COMM_WORLD.allreduce(1) > 2 * MPI.COMM_WORLD.rank"
    files = {"test_a.py": FAILING, "test_bad.py": bad}
    suite = run_suite(tmp_path, files, "--ranks=2", "--continue-on-collection-errors")
    failures = dict.fromkeys(["test_crash", "test_extension"], "failure")
    passes = dict.fromkeys(["test_finalize", "test_after_finalize"], "passed")
    assert outcomes(suite) == failures | passes | {"test_bad": "error"}, suite.output
    assert suite.cases["test_extension"][1].startswith("rank 1 of 2: ValueError")
    assert suite.cases["test_crash"][1].startswith("rank 1 of 2 was killed by SIGKILL")
    assert re.search("distops run --mpi.*--no-mpi4py", suite.cases["test_extension"][1])
    assert re.search(r"(?s)^rank 1 of 2.*test_bad.py:2", suite.cases["test_bad"][1])


def test_marked_tests_get_fresh_ranks_once_the_world_is_broken(tmp_path):
    suite = run_suite(tmp_path, {"test_a.py": MARKED})
    assert list(outcomes(suite).values()) == ["passed"] * 3, suite.output


@pytest.mark.mpi
def test_lone_worlds_are_not_silent(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTOPS_MPI4PY", "0")
    source = "from mpi4py import MPI\nclass TestIt:\n def test_it(self): assert MPI.Win.Create"
    suite = run_suite(tmp_path, {"test_a.py": source}, "--ranks=2", "test_a.py::TestIt::test_it")
    assert outcomes(suite) == {"test_it": "passed"}, suite.output
    assert "each rank's COMM_WORLD has size 1" in suite.output
