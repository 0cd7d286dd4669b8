"""The package around `MPI`: its options, its commands and its executors."""

import re
import textwrap
from concurrent.futures import Future

import pytest
from launcher.jobs import distops as command

from distops import mpi4py
from distops.mpi4py._options import Options

POOL = """
    import os, sys
    from dataclasses import dataclass
    from mpi4py import MPI, futures
    from mpi4py.util.pool import Pool

    @dataclass
    class Square:
        value: int

    def square(x):
        return Square(x * x)

    def begin(word):
        global begun
        begun = word * futures.get_comm_workers().allreduce(1)

    def setting():
        return begun, given, os.environ["COLOUR"]

    def error_of(future):
        return type(future.exception()).__name__

    if __name__ == "__main__":
        options = {"globals": {"given": 7}, "env": {"COLOUR": "red"}}
        with futures.MPIPoolExecutor(initializer=begin, initargs=["a"], **options) as pool:
            assert (pool.num_workers, sys.argv[1:]) == (2, ["word"])
            assert pool.submit(setting).result() == ("aa", 7, "red")
            expected = [Square(x * x) for x in range(50)]
            assert list(pool.map(square, range(50), chunksize=3, buffersize=2)) == expected
            assert sorted(pool.starmap(pow, [(2, 3), (2, 1)], unordered=True)) == [2, 8]
            assert "in square" in str(pool.submit(square, None).exception().__cause__)
            assert error_of(pool.submit(lambda: 0)) == "PicklingError"
            assert error_of(pool.submit(open, os.devnull)) == "TypeError"
        failing = futures.MPIPoolExecutor(initializer=square).bootup()
        try:
            failing.submit(square, 1)
        except futures.BrokenExecutor as error:
            print(type(error.__cause__).__name__)
        with Pool() as pool:
            assert pool.map(square, range(50)) == expected
            assert pool.apply_async(pow, (2, 5)).get() == 32
        futures.MPIPoolExecutor().submit(square, 3).add_done_callback(lambda f: print(f.result()))
"""


def run(tmp_path, source, *words):
    (tmp_path / "job.py").write_text(textwrap.dedent(source))
    return command("run", *words, cwd=tmp_path)


def test_options(monkeypatch):
    rc = Options()
    rc(initialize="no", thread_level="funneled")
    assert (rc.initialize, rc.finalize, rc.thread_level) == (False, None, "funneled")
    monkeypatch.setenv("MPI4PY_RC_THREADS", "0")
    assert rc.thread_level == "single"
    with pytest.raises(TypeError, match="no option 'initialise'"):
        rc.initialise = False
    with pytest.warns(RuntimeWarning, match="finalize cannot be 'soon'"):
        rc.finalize = "soon"


def test_what_cannot_work_is_refused_on_use():
    from distops.mpi4py import futures, typing
    from distops.mpi4py.util import sync

    assert typing.BufSpec | None and mpi4py.get_config() == {}
    for use in (
        mpi4py.get_include,
        lambda: mpi4py.profile("mpe"),
        lambda: Options()(errors="fatal"),
        lambda: futures.MPIPoolExecutor(2).submit(int),
        futures.ProcessPoolExecutor().bootup,
        sync.Mutex,
    ):
        with pytest.raises(NotImplementedError, match="run it with `distops run --mpi`"):
            use()


def test_futures_of_futures():
    from distops.mpi4py import futures

    first, second, third = Future(), Future(), Future()
    total = futures.compose(futures.collect([second, first, second]), sum)
    failed = futures.compose(futures.collect([total, third]), excepthook=repr)
    first.set_result(1)
    second.set_result(10)
    third.set_exception(KeyError(3))
    assert (total.result(0), failed.result(0)) == (21, "KeyError(3)")
    futures.collect([pending := Future()]).cancel()
    assert pending.cancelled()


@pytest.mark.ranks(1, 3)
def test_an_executor_of_a_communicator(comm, tmp_path):
    from mpi4py import MPI
    from mpi4py.futures import MPICommExecutor
    from mpi4py.util.sync import Sequential

    for root in {0, comm.size - 1}:
        with MPICommExecutor(root=root) as executor:
            assert (executor is not None) == (comm.rank == root)
            results = list(executor.map(pow, range(20), [2] * 20))
        if comm.rank == root:
            assert results == [x * x for x in range(20)]
    with Sequential(MPI.COMM_WORLD), (tmp_path / "turns").open("a") as turns:
        assert turns.tell() == comm.rank
        turns.write("x")


def test_a_pool_of_the_jobs_ranks(tmp_path):
    result = run(tmp_path, POOL, "-n", "3", "-m", "mpi4py.futures", "job.py", "word")
    assert (result.stdout, result.stderr) == ("TypeError\nSquare(value=9)\n", "")


def test_a_lost_worker_breaks_the_executor(tmp_path):
    source = """
        import os
        from mpi4py.futures import MPICommExecutor
        with MPICommExecutor() as executor:
            print([repr(f.exception()) for f in [executor.submit(os._exit, 1) for _ in "abc"]])
    """
    result = run(tmp_path, source, "-n", "2", "--keep-going", "job.py")
    assert re.search("BrokenExecutor.*a worker was lost", result.stdout), result.stderr


@pytest.mark.parametrize("program", [["job.py"], ["-m", "job"], ["-c", "import job"]])
def test_the_command_runs_a_program(tmp_path, program):
    source = "import mpi4py, sys; print(mpi4py.rc.thread_level, sys.argv[1:]); sys.exit(3)"
    words = ["-m", "mpi4py", "-rc", "thread_level=funneled", *program, "-x"]
    result = run(tmp_path, source, "-n", "1", *words)
    assert (result.returncode, result.stdout) == (3, "funneled ['-x']\n")


def test_an_abort_status_ends_the_job(tmp_path):
    source = "from mpi4py import MPI, run; run.set_abort_status(5)"
    assert run(tmp_path, source, "-n", "1", "job.py").returncode == 5
