"""Which mpi4py a rank gets, and the processes that it starts."""

import os
import re
import sys

import pytest
from launcher.jobs import distops as command

import distops
from distops.launcher import mpiexec

# In one write, since mpiexec mixes pieces of lines.
WHICH = r"from mpi4py import MPI; print(end=f'{MPI.__name__} {MPI.COMM_WORLD.size}\n')"


def lines(result):
    assert result.returncode == 0, result.stderr
    return sorted(result.stdout.splitlines())


def test_ranks_and_their_children_get_ours(run):
    source = f"""
        import importlib.metadata, multiprocessing
        from importlib.util import find_spec

        def place():
            from mpi4py import MPI
            print("worker", MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size)

        if __name__ == "__main__":
            assert find_spec("mpi4py") and not sys.modules.keys() & {{"distops", "numpy"}}
            assert find_spec("mpi4py.MPI") and "numpy" not in sys.modules
            assert find_spec("mpi4py.absent") is None
            import mpi4py.rc
            from mpi4py import MPI
            assert sys.modules["mpi4py.MPI"] is MPI
            import mpi4py.MPI, mpi4py.futures.pool, distops.MPI, distops.mpi4py.futures.pool
            assert mpi4py is distops.mpi4py and mpi4py.MPI is MPI is distops.MPI
            for name in [name for name in sys.modules if name.startswith("mpi4py")]:
                assert sys.modules[name] is sys.modules["distops." + name]
            assert importlib.metadata.version("mpi4py") == mpi4py.__version__
            print(os.environ["PMI_RANK"], os.environ["PMI_SIZE"], MPI.COMM_WORLD.allreduce(1))
            if rank:
                multiprocessing.get_context("spawn").Process(target=place).start()
            else:
                subprocess.run([sys.executable, "-c", {WHICH!r}], check=True)
    """
    result = run(2, source)
    assert lines(result) == ["0 2 2", "1 2 2", "distops.MPI 2", "worker 1 2"]
    assert result.stderr == ""


def test_spawn_gives_ours_and_explains_extensions():
    def body(comm):
        from mpi4py import MPI

        if MPI.COMM_WORLD.allreduce(1) == 2:
            raise ValueError("mpi4py.MPI.Status size changed, may indicate binary incompatibility")

    with pytest.raises(distops.RankError, match=r"C MPI_Comm.*distops run --mpi.*--no-mpi4py"):
        distops.spawn(body, 2)


def test_the_report_explains_a_cython_extension(run):
    source = """
        import mpi4py
        raise ValueError("mpi4py.MPI.Comm size changed, may indicate binary incompatibility.")
    """
    assert re.search("C MPI_Comm.*distops run --mpi.*--no-mpi4py", run(1, source).stderr)


@pytest.mark.mpi
def test_jobs_that_a_rank_starts_choose_for_themselves(run, tmp_path):
    """The outer rank's imitated variables equal those of the real mpiexec's first."""
    (tmp_path / "which.py").write_text(WHICH + "; import distops; assert distops.init().size == 2")
    words, variables = mpiexec.command(2)
    source = f"""
        ours = [sys.executable, "-m", "distops", "run", "-n", "2"]
        if rank == 0:
            subprocess.run([*{words}, sys.executable, "which.py"], check=True)
        else:
            subprocess.run([*ours, "--mpi", "which.py"], check=True)
            subprocess.run([*ours, "which.py"], check=True)
    """
    result = run(2, source, env=os.environ | variables)
    assert lines(result) == ["distops.MPI 2"] * 2 + ["mpi4py.MPI 2"] * 4


@pytest.mark.mpi
def test_our_own_transport_gets_the_real_one(run):
    source = """
        from mpi4py import MPI
        import distops
        comm = distops.init("mpi")
        import mpi4py.MPI
        print(comm.transport, comm.allreduce(1), mpi4py.MPI.__name__)
    """
    assert lines(run(1, source)) == ["mpi 1 distops.MPI"]


@pytest.mark.mpi
def test_the_real_one_may_be_left_alone_but_not_in_silence(tmp_path):
    (tmp_path / "job.py").write_text(WHICH + "; import os; assert 'PMI_SIZE' not in os.environ")
    (tmp_path / "job.toml").write_text('command = "job.py"\nranks = 2\nno_mpi4py = true')
    result = command("run", tmp_path / "job.toml")
    assert lines(result) == ["mpi4py.MPI 1"] * 2
    assert result.stderr.count("each rank's COMM_WORLD has size 1") == 1


@pytest.mark.parametrize(
    ("value", "flags", "expected"), [("0", [], "False"), ("0", ["--mpi4py"], "True")]
)
def test_the_flag_overrides_the_variable(run, value, flags, expected):
    source = "import importlib.util; print('/alias/' in importlib.util.find_spec('mpi4py').origin)"
    result = run(1, source, flags=flags, env=os.environ | {"DISTOPS_MPI4PY": value})
    assert lines(result) == [expected]


def test_a_bad_variable_is_refused(monkeypatch):
    monkeypatch.setenv("DISTOPS_MPI4PY", "off")
    result = command("run", "-n", "1", "--no-python", sys.executable)
    assert (result.returncode, "DISTOPS_MPI4PY is 'off'" in result.stderr) == (2, True)
