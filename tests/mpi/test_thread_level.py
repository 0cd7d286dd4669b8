"""A program that has started MPI below THREAD_MULTIPLE."""

import pytest
from mpi.jobs import mpirun, python

pytestmark = pytest.mark.alone


def test_only_one_thread_enters_mpi():
    source = """
        import threading
        import mpi4py

        mpi4py.rc.thread_level = "serialized"
        from mpi4py import MPI

        assert MPI.Query_thread() < MPI.THREAD_MULTIPLE
        comm = distops.init("mpi")
        other, refusals = 1 - comm.rank, []

        def attempt(call, *arguments):
            try:
                call(*arguments)
            except distops.DistopsError as error:
                refusals.append("THREAD_MULTIPLE" in str(error))

        for call in ((comm.send, -1, other), (comm.recv, other), (comm.probe,)):
            thread = threading.Thread(target=attempt, args=call)
            thread.start()
            thread.join()
        attempt(comm.submit, comm.barrier)
        attempt(comm.submit, comm.send, -1, other)
        x = np.arange(300_007)
        is_right = np.array_equal(comm.sendrecv(x + comm.rank, other, other), x + other)
        say(refusals, is_right, comm.allreduce(1), threading.active_count())
        """
    done = mpirun(2, python(source))
    assert (done.returncode, done.stdout) == (0, f"{[True] * 5} True 2 1\n" * 2), done.stderr
