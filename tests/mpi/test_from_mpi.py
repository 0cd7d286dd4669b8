"""`from_mpi` in programs that make MPI calls of their own."""

import pytest
from mpi.jobs import mpirun, python

both_transports = pytest.mark.parametrize("transport", ["auto", "mpi"])


def passes(size, source, transport="auto"):
    done = mpirun(size, python(source), DISTOPS_TRANSPORT=transport)
    assert (done.returncode, done.stdout) == (0, "ok\n" * size), done.stderr


@both_transports
def test_the_programs_own_messages_and_collectives_are_undisturbed(transport):
    source = """
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        rank, peer = world.rank, 1 - world.rank
        inputs = np.random.default_rng(0).random((2, 50_000))
        message, total = np.zeros(3), np.zeros(50_000)
        wildcard = world.Irecv(message, MPI.ANY_SOURCE, MPI.ANY_TAG)  # would take any of ours
        with distops.from_mpi(world) as comm:
            assert (comm.rank, comm.size) == (rank, 2)
            theirs = world.Iallreduce(inputs[rank], total, MPI.MAX)
            assert np.array_equal(comm.allreduce(inputs[rank]), inputs[0] + inputs[1])
            theirs.Wait()
            assert np.array_equal(total, inputs.max(axis=0))
        assert not wildcard.Test()
        world.Barrier()
        world.Send(inputs[rank, :3], peer)
        wildcard.Wait()
        assert np.array_equal(message, inputs[peer, :3])
        MPI.Finalize()
        say("ok")
        """
    passes(2, source, transport)


@both_transports
def test_sub_communicators_keep_their_order_and_may_be_freed(transport):
    source = """
        from mpi4py import MPI
        rank = MPI.COMM_WORLD.rank
        part = MPI.COMM_WORLD.Split(rank % 2, -rank)
        members = [1] if rank == 1 else [2, 0]
        comm = distops.from_mpi(part)
        part.Free()
        assert (list(comm.world_ranks), comm.rank) == (members, members.index(rank))
        assert list(comm.allgather(10 * rank)) == [10 * member for member in members]
        assert distops.init().allreduce(rank + 1) == 6
        assert comm.broadcast(rank) == members[0]
        say("ok")
        """
    passes(3, source, transport)


@both_transports
def test_an_exception_ends_a_job_that_waits_in_its_own_mpi_call(transport):
    source = """
        from mpi4py import MPI
        comm = distops.from_mpi(MPI.COMM_WORLD)
        1 / 0 if comm.rank else MPI.COMM_WORLD.Barrier()
        """
    done = mpirun(2, python(source), DISTOPS_TRANSPORT=transport)
    assert done.returncode == 1
    assert "ZeroDivisionError" in done.stderr


def test_bad_communicators_and_calls_after_finalize_raise():
    source = """
        from mpi4py import MPI
        import pytest
        for bad in (None, MPI.COMM_NULL, MPI.COMM_WORLD.Split(MPI.UNDEFINED)):
            with pytest.raises(TypeError, match="from_mpi.*intracommunicator"):
                distops.from_mpi(bad)
        comm = distops.from_mpi(MPI.COMM_WORLD, "mpi")
        MPI.Finalize()
        with pytest.raises(distops.DistopsError, match="is closed"):
            comm.allreduce(1)
        with pytest.raises(distops.BackendUnavailable, match="finalised"):
            distops.from_mpi(MPI.COMM_WORLD)
        say("ok")
        """
    passes(2, source)
