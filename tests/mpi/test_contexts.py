"""Every ending gives MPI's contexts back, and empty."""

import pytest
from mpi.jobs import mpirun, python

PROGRAM = """
import gc
from contextlib import suppress
from mpi4py import MPI
from distops.transport.hosts import joining

world = MPI.COMM_WORLD
rank = world.rank

def spare_contexts():
    distops.from_mpi(world, "shm").close()  # distops frees them in its own calls
    distops.from_mpi(world, "shm").close()
    taken = []
    with suppress(MPI.Exception):
        while True:
            taken.append(MPI.COMM_SELF.Dup())
    for each in taken:
        assert not each.Iprobe(), "a message was left in a context"
        each.Free()
    return len(taken)

def raises(error, call, *arguments, **named):
    try:
        call(*arguments, **named)
    except error:
        return
    raise AssertionError(f"{call} did not raise")

def closed(theirs):
    distops.from_mpi(theirs).close()
    distops.from_mpi(theirs, "mpi").close()

def dropped_with_groups(theirs):
    comm = distops.from_mpi(theirs, "mpi")
    assert comm.split(0, -rank).allreduce(rank) == sum(range(world.size))

def with_a_message_unread(theirs):
    with distops.from_mpi(theirs, "mpi") as comm:
        comm.send(np.arange(9), (rank + 1) % world.size)

def refused(theirs):
    raises(distops.MismatchError, distops.from_mpi, theirs, exact_order=rank == 0)
    os.environ["DISTOPS_HOST_ID"] = str(rank)
    raises(distops.BackendUnavailable, distops.from_mpi, theirs, "shm")
    del os.environ["DISTOPS_HOST_ID"]

def left_in_a_collective(theirs):
    with distops.from_mpi(theirs, "mpi") as comm:
        if rank:
            raises(distops.PeerLostError, comm.barrier)

def left_in_a_large_job(theirs):
    joining.FEW_HOSTS = 1
    left_in_a_collective(theirs)
    joining.FEW_HOSTS = 8

def left_in_a_transfer(theirs):
    with distops.from_mpi(theirs, "mpi") as comm:
        if rank:
            raises(distops.PeerLostError, comm.send, np.ones(1 << 20), 0)

def left_before_a_group(theirs):
    with distops.from_mpi(theirs, "mpi") as comm:
        if rank:
            raises(distops.PeerLostError, comm.group, range(world.size))

world.allreduce(0)  # for which mpi4py takes a context of its own
before = spare_contexts()
for ending in ENDINGS:
    theirs = world.Dup()
    globals()[ending](theirs)
    theirs.Free()
    gc.collect()
    end = time.monotonic() + 5
    while (lost := world.allreduce(before - spare_contexts(), MPI.MAX)) and world.allreduce(
        time.monotonic() < end, MPI.LAND
    ):
        pass
    if rank == 0:
        say(ending, lost)
world.Barrier()
"""

SOUND = ["closed", "dropped_with_groups", "with_a_message_unread", "refused"]
BROKEN = [
    "left_in_a_collective",
    "left_in_a_large_job",
    "left_in_a_transfer",
    "left_before_a_group",
]


@pytest.mark.parametrize(
    ("size", "endings"),
    [(2, SOUND), (2, BROKEN), (3, BROKEN[:1])],
    ids=["sound", "broken", "three"],
)
def test_no_ending_keeps_a_context(size, endings):
    done = mpirun(size, python(f"ENDINGS = {endings}\n{PROGRAM}"))
    assert done.stdout.splitlines() == [f"{ending} 0" for ending in endings], done.stderr
    assert (done.returncode == 0) == (endings is SOUND), done.stderr


@pytest.mark.parametrize("delay", [0, 0.3], ids=["before the recv", "during it"])
def test_a_recv_hears_of_the_exit_of_a_rank_that_is_no_neighbour(delay):
    source = f"""
        from distops.transport.hosts.monitor import Monitor
        Monitor.choose_neighbours = lambda self, hosts: self._neighbours.clear()
        comm = distops.init("mpi")
        comm.barrier()
        if comm.rank == 0:
            end = time.monotonic() + {delay}
            while time.monotonic() < end:
                comm._transport.poll(())
        else:
            try:
                comm.recv(0)
            except distops.PeerLostError as error:
                say("lost", *error.ranks)
        """
    assert mpirun(2, python(source)).stdout == "lost 0\n"
