"""How a job under mpiexec ends when a rank does not do its part."""

import os
import signal

import pytest
from launcher.jobs import assert_all_end
from mpi.jobs import finish, mpirun, python, started

pytestmark = pytest.mark.parametrize("transport", ["auto", "mpi"])


def one_leaves(ending):
    return python(f"""
        comm = distops.init()
        comm.barrier()
        if comm.rank == 1:
            {ending}
        else:
            try:
                comm.allreduce(np.arange(5.0))
            except distops.PeerLostError as error:
                say("lost", *error.ranks)
                raise
        """)


def test_an_uncaught_exception_ends_a_job_whose_other_rank_is_busy(transport):
    source = """
        comm = distops.init()
        if comm.rank == 1:
            raise KeyError("no such batch")
        time.sleep(600)
        """
    done = mpirun(2, python(source), DISTOPS_TRANSPORT=transport)
    assert done.returncode == 1
    assert "KeyError: 'no such batch'" in done.stderr


@pytest.mark.parametrize("ending", ["sys.exit(0)", "sys.exit(7)", "comm.close(); time.sleep(600)"])
def test_a_rank_that_leaves_early_is_named_and_the_job_fails(transport, ending):
    done = mpirun(2, one_leaves(ending), DISTOPS_TRANSPORT=transport)
    assert done.returncode != 0
    assert "lost 1\n" in done.stdout


def test_a_killed_rank_ends_the_job(transport):
    done = mpirun(2, one_leaves("os.kill(os.getpid(), 9)"), DISTOPS_TRANSPORT=transport)
    assert done.returncode != 0


def test_abort_gives_its_code(transport):
    done = mpirun(2, one_leaves("comm.abort(5)"), DISTOPS_TRANSPORT=transport)
    assert done.returncode == 5, done.stderr


def test_a_timeout_names_the_late_rank_and_ends_the_job_though_caught(transport):
    source = """
        comm = distops.init()
        comm.barrier()
        comm.timeout = 0.5
        if comm.rank == 1:
            time.sleep(600)
        try:
            comm.allreduce(comm.rank)
        except distops.CollectiveTimeout as error:
            say(comm.rank, "missed", *error.ranks)
        """
    done = mpirun(3, python(source), DISTOPS_TRANSPORT=transport)
    assert done.returncode != 0
    assert {"0 missed 1", "2 missed 1"} <= set(done.stdout.splitlines())


def test_ctrl_c_leaves_no_rank(transport):
    source = """
        comm = distops.init()
        say(os.getpid())
        time.sleep(600) if comm.rank else comm.barrier()
        """
    with started(2, python(source), DISTOPS_TRANSPORT=transport) as job:
        pids = [int(job.stdout.readline()) for _ in range(2)]
        job.send_signal(signal.SIGINT)
        assert finish(job).returncode != 0
    assert_all_end(pids)


def test_an_interrupt_in_a_wait_runs_finally_blocks_and_ends_the_job(transport):
    source = """
        import threading
        comm = distops.init()
        if comm.rank == 1:
            time.sleep(600)
        try:
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            comm.barrier()
        finally:
            say("cleaned up after", type(sys.exception()).__name__)
        """
    done = mpirun(2, python(source), DISTOPS_TRANSPORT=transport)
    assert done.returncode != 0
    assert "cleaned up after KeyboardInterrupt" in done.stdout


def test_an_exit_beside_the_programs_own_call_ends_the_job_at_the_timeout(transport):
    source = """
        comm = distops.init()
        comm.timeout = 0.5
        from mpi4py import MPI
        say(*{line.split()[5] for line in open("/proc/self/maps") if " /dev/shm/" in line})
        comm.barrier()
        sys.exit(3) if comm.rank else MPI.COMM_WORLD.Barrier()
        """
    done = mpirun(2, python(source), DISTOPS_TRANSPORT=transport)
    assert done.returncode == 3
    files = [word for word in done.stdout.split() if word.startswith("/dev/shm/")]
    assert files
    assert not list(filter(os.path.exists, files))
