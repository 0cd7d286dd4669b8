"""Programs that deadlock, or only seem to. Each rank prints how the one that is named ended."""

import io
import json
import os
import signal
import sys
import threading
import time
from concurrent import futures

import numpy as np

import distops
from distops import ANY_SOURCE

LONG = np.zeros(3 << 20, np.uint8)
SLOW = 2.2  # seconds, in which a deadlock would have been named


def wrong_tag(comm):
    if comm.rank == 0:
        comm.send(1, 1, tag=7)  # line: sent
        comm.barrier()  # line: barrier
    else:
        comm.recv(0, tag=8)  # line: recv


def both_send_first(comm):
    comm.send(LONG, 1 - comm.rank)


def wrong_communicator(comm):
    other = comm.group([0, 1])
    other.send(1, 1, tag=5) if comm.rank == 0 else None
    comm.recv(1 - comm.rank, tag=5)


def wrong_source(comm):
    comm.send(1, 1, tag=5) if comm.rank == 0 else None
    comm.recv(2, tag=5) if comm.rank == 1 else comm.barrier()


def crossed_communicators(comm):
    other = comm.group([1, 0])
    for each in (comm, other) if comm.rank else (other, comm):
        each.barrier()


def groups_in_other_orders(comm):
    comm.group([comm.rank, 1 - comm.rank])


def second_init(comm):
    old = comm.group([0, 1])
    comm.close()
    old.barrier() if comm.rank else distops.init()


def close_with_one_receive_for_a_slow_rank(comm):
    if comm.rank == 2:
        return time.sleep(4)
    comm.submit(comm.recv, 2)
    comm.submit(comm.recv, 1 - comm.rank)  # line: submit
    return comm.close()  # line: close


def results(comm):
    call = (comm.recv, 0) if comm.rank else (comm.barrier,)
    future = comm.submit(*call)
    time.sleep(0.1)  # so that a helper has it
    future.result()


def futures_wait(comm):
    future = comm.submit(comm.recv, 0) if comm.rank else comm.submit(comm.barrier)
    done = futures.wait([future]).done if comm.rank else futures.as_completed([future])
    next(iter(done)).result()


def any_source_with_one_rank_gone(comm):
    comm.close() if comm.rank == 2 else comm.recv(ANY_SOURCE)


def beside_a_stream_of_other_messages(comm):
    pair = comm.group([0, 2]) if comm.rank != 1 else None
    for number in range(40):
        if comm.rank == 0:
            pair.submit(pair.recv, 1, tag=number)
        elif comm.rank == 2:
            time.sleep(0.1)
            pair.send(number, 0, tag=number)
    if comm.rank < 2:
        comm.recv(1 - comm.rank)


def wait_for_all_with_one_that_is_slow(comm):
    pair = comm.group([0, 2]) if comm.rank != 1 else None
    if comm.rank == 0:
        slow, never = pair.submit(pair.barrier), comm.submit(comm.recv, 1)
        futures.wait([slow, never])
        never.result()
    elif comm.rank == 1:
        comm.recv(0)
    else:
        time.sleep(4)
        pair.barrier()


def own_message(comm):
    comm.recv(0)


def cycle_with_a_tail_and_a_bystander(comm):
    pair = comm.group([3, 0]) if comm.rank in (0, 3) else None
    if comm.rank < 3:
        comm.recv((comm.rank + 1) % 3)
    else:
        pair.barrier() if pair else time.sleep(SLOW)


def two_deadlocks(comm):
    pair = comm.split(comm.rank // 2)
    pair.recv(1 - pair.rank)


def two_threads_that_both_wait(comm):
    thread = threading.Thread(target=comm.submit(comm.recv, 1 - comm.rank, tag=1).exception)
    thread.start()
    comm.recv(1 - comm.rank)


def beside_a_progress_bar(comm):
    from tqdm import tqdm

    for _ in tqdm(range(3), file=io.StringIO()):
        assert threading.active_count() == 2
        comm.recv(1 - comm.rank)


def engine(comm):
    net = distops.Network()
    x = net.add_input("x", "float32", (3,))
    net.mark_output(net.add_dist_collective(x, "all_reduce", "sum", groups=[1, 0]), "y")
    built = net.build(comm)
    future = comm.submit(built.run, {"x": np.ones(3, "float32")}) if comm.rank == 0 else None
    future.result() if future else comm.recv(0)


def pytorch(comm):
    import torch
    import torch.distributed as dist

    import distops.torch

    dist.init_process_group("distops")
    try:
        x = torch.ones(3)
        dist.recv(x, 0) if comm.rank else dist.all_reduce(x, async_op=True).wait()
    except dist.DistBackendError as error:
        assert isinstance(error, distops.DeadlockError)
        raise


def grid_with_no_communicator_of_all(_):
    from mpi4py import MPI

    rank = MPI.COMM_WORLD.rank
    row, column = (distops.from_mpi(MPI.COMM_WORLD.Split(c)) for c in (rank // 2, rank % 2))
    (row if rank in (0, 3) else column).barrier()


def slow_rank(comm):
    time.sleep(SLOW * (comm.rank == 2))
    if comm.rank == 2:
        comm.send(1, 0)
    elif comm.rank == 0:
        comm.send(comm.recv(ANY_SOURCE), 1)
    else:
        comm.recv(0)


def short_timeout(comm):
    comm.timeout = 3
    comm.recv(1 - comm.rank)


def timeout_that_is_near_when_the_cycle_closes(comm):
    comm.timeout = 4 if comm.rank == 0 else 60
    time.sleep(1.5 * comm.rank)
    comm.recv(1 - comm.rank)


def waits_with_timeouts(comm):
    future = comm.submit(comm.recv, 1 - comm.rank)
    if comm.rank == 0:
        assert futures.wait([future], SLOW).not_done
        try:
            future.result(SLOW)
        except TimeoutError:
            comm.send(1, 1)
    else:
        comm.send(future.result(), 0)
    future.result()


def rescued(comm, arrange):
    if comm.rank == 0:
        arrange(lambda *_: comm.send(1, 1))
        comm.recv(1)
    else:
        comm.send(comm.recv(0), 0)


def rescued_by_a_thread(comm):
    """Only the listeners wait, while the main threads go on with their steps."""
    listener = threading.Thread(target=comm.recv, args=(1 - comm.rank,))
    listener.start()
    for pause in (11.5, 2):
        time.sleep(pause)
        comm.barrier()
    comm.send(1, 1 - comm.rank)
    listener.join()


def rescued_by_a_timer_thread(comm):
    rescued(comm, lambda send: threading.Timer(SLOW, send).start())


def rescued_by_a_timer(comm):
    def arrange(send):
        signal.signal(signal.SIGALRM, send)
        signal.setitimer(signal.ITIMER_REAL, SLOW)

    rescued(comm, arrange)


def rescued_by_a_future_that_another_thread_looked_at(comm):
    if comm.rank == 2:
        time.sleep(SLOW + 0.5)
        comm.send(1, 0)
    elif comm.rank == 1:
        comm.send(comm.recv(0), 0)
    else:
        work, reply = comm.submit(comm.recv, 2), comm.submit(comm.recv, 1)
        threading.Timer(0.2, futures.wait, ([work], 0.1)).start()
        futures.wait([work, reply], return_when=futures.FIRST_COMPLETED)
        comm.send(work.result(), 1)


def not_rescued_by_a_thread(comm):
    comm.timeout = 4
    threading.Thread(target=time.sleep, args=(60,), daemon=True).start() if comm.rank else None
    comm.recv(1 - comm.rank)


def rescued_by_callbacks(comm):
    """One waits for a slow rank's collective, then one for its message, then one inside itself."""
    pair = comm.group([0, 2]) if comm.rank != 1 else None
    if comm.rank == 2:
        for call in (pair.barrier, lambda: pair.send(1, 0), lambda: pair.send(2, 0)):
            time.sleep(SLOW)
            call()
    elif comm.rank == 1:
        comm.send(comm.recv(0), 0)
    else:

        def second(_):
            pair.submit(pair.recv, 1).add_done_callback(lambda _: comm.send(pair.recv(1), 1))

        pair.submit(pair.barrier).add_done_callback(second)
        comm.recv(1)


def rescued_inside_the_wait(comm):
    """The callback runs in the thread that waits for rank 1, and itself waits for rank 2."""
    if comm.rank == 2:
        for pause in (0.2, SLOW):
            time.sleep(pause)
            comm.send(1, 0)
    elif comm.rank == 1:
        comm.send(comm.recv(0), 0)
    else:
        comm.submit(comm.recv, 2).add_done_callback(lambda _: comm.send(comm.recv(2), 1))
        comm.recv(1)


def main():
    program, rank = globals()[sys.argv[1]], int(os.environ["DISTOPS_RANK"])
    os.environ["DISTOPS_HOST_ID"] = str(rank % int(sys.argv[2]))
    comm = None if program is grid_with_no_communicator_of_all else distops.init(timeout=30)
    if program is pytorch:
        import torch.distributed  # noqa: F401
    if comm:
        comm.barrier()
    start, outcome = time.monotonic(), {"type": None}
    try:
        program(comm)
    except distops.DistopsError as error:
        outcome = {"type": type(error).__name__, "ranks": error.ranks, "message": str(error)}
    print(json.dumps([rank, outcome | {"seconds": time.monotonic() - start}]), flush=True)


if __name__ == "__main__":
    main()
