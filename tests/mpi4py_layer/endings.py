"""Programs whose ranks start late, leave early, die or deadlock. The argument names one."""

import atexit
import importlib
import multiprocessing
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np

RANK = int(os.environ["DISTOPS_RANK"])
IS_UNDER_MPI = os.environ["DISTOPS_UNDER_MPI"] == "1"
FOLDER = Path(sys.argv[2])


def await_file(name):
    deadline = time.monotonic() + 30
    while not (FOLDER / name).exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def load():
    MPI = importlib.import_module("distops.MPI" if IS_UNDER_MPI else "mpi4py.MPI")
    return MPI, MPI.COMM_WORLD


def report(call):
    """Print the error that `call` raises."""
    import distops

    try:
        call()
    except distops.DistopsError as error:
        print(RANK, type(error).__name__, isinstance(error, load()[0].Exception), error)


def place_in_child(queue):
    queue.put((load()[1].rank, load()[1].size, load()[0].COMM_SELF.allreduce(7)))


def import_waits_for_nobody():
    if RANK:
        await_file("imported")
    _, world = load()
    for method in ("fork", "spawn") * (RANK == 0):
        context = multiprocessing.get_context(method)
        (child := context.Process(target=place_in_child, args=[queue := context.Queue()])).start()
        assert queue.get() == (0, 2, 7)
        child.join()
    (FOLDER / "imported").touch()
    print(world.allreduce(world.rank + 1))


def only_one_imports():
    if RANK == 0:
        print(load()[1].size)


def busy_rank_holds_nobody_up():
    _, world = load()
    if RANK == 2:
        await_file("talked")
    else:
        print(world.sendrecv(RANK + 5, 1 - RANK, source=1 - RANK))
        (FOLDER / "talked").touch()


def workers_leave_early():
    MPI, world = load()
    if RANK == 0:
        barrier, posted = world.Ibarrier(), [world.irecv(source=r, tag=1) for r in (1, 2)]
        await_file("left")
        time.sleep(0.2)
        assert not (barrier.Test() or posted[0].Test() or world.Iprobe(1))
        world.send("go", 2)
        print(MPI.Request.waitany(posted), world.recv())
    elif RANK == 1:
        MPI.Finalize()
        (FOLDER / "left").touch()
    else:
        world.send(world.recv(source=0), 0, 1)
        time.sleep(0.1)
        world.send("last", 0)


def messages_leave_at_exit():
    _, world = load()
    world.Isend(np.arange(2_000_000), 1 - RANK, 1)  # never received
    world.irecv(tag=9)
    if RANK == 0:
        world.Isend(np.arange(1_000_000), 1)
        world.issend("unawaited", 1, 2)
    else:
        time.sleep(0.2)
        world.Recv(room := np.zeros(1_000_000, int), 0, 0)
        print(room.sum(), world.recv(tag=2))


def small_messages_leave_at_exit():
    if IS_UNDER_MPI:
        os.environ["DISTOPS_TRANSPORT"] = "mpi"
    _, world = load()
    world._connect("").timeout = 1  # less than they take together
    if RANK == 0:
        for number in range(400):
            world.Send(np.full(1000, number), 1)
    else:
        room, total = np.zeros(1000, int), 0
        for _ in range(400):
            time.sleep(0.004)
            world.Recv(room, 0)
            total += room[-1]
        print(total)


def own_thread_stops_a_listener():
    _, world = load()
    if RANK == 0:
        threading.Timer(0.3, world.send, ["stop", 0]).start()
        print(world.recv())


def join_that_a_rank_never_makes():
    import distops

    comm = distops.init()
    report(comm.barrier if RANK else load()[1].Barrier)


def exit_handlers_communicate():
    atexit.register(lambda: print(world.allreduce(RANK + 1)))
    MPI, world = load()
    key = MPI.Comm.Create_keyval(delete_fn=lambda *_: print(world.allreduce(10)))
    MPI.COMM_SELF.Set_attr(key, 0)


def init_and_finalize_by_hand():
    import mpi4py

    mpi4py.rc(initialize=False)
    MPI, world = load()
    report(world.Barrier)
    MPI.Init()
    print(world.allreduce(1))
    MPI.Finalize()
    report(world.Barrier)


def polls_see_a_death():
    _, world = load()
    other = world.Dup()
    if RANK == 1:
        os._exit(0)
    request = other.irecv()
    for poll in (world.Iprobe, request.Test):
        report(lambda: any(iter(poll, True)))  # noqa: B023


def nobody_is_left_to_send():
    MPI, world = load()
    if RANK == 0:
        report(lambda: MPI.Request.Waitany([world.irecv(source=1), world.irecv(source=2)]))


def both_send_synchronously():
    report(lambda: load()[1].ssend(0, 1 - RANK, 4))


def both_wait_for_any():
    MPI, world = load()
    report(lambda: MPI.Request.Waitany([world.irecv(tag=1), world.Dup().irecv(source=1 - RANK)]))


def barrier_and_receive():
    _, world = load()
    report(world.recv if RANK else lambda: world.Ibarrier().Wait())


def errors_are_fatal():
    MPI, world = load()
    world.Set_errhandler(MPI.ERRORS_ARE_FATAL)
    report(lambda: world.Dup().send(0, 5))


def abort():
    _, world = load()
    world.Abort(9) if RANK else world.recv()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
