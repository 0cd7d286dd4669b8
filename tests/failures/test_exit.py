"""Submitted calls at the end of a program that never calls `close()`."""

import numpy as np
import pytest

import distops

LAUNCHERS = pytest.mark.parametrize(
    "flags", [(), pytest.param(("--mpi",), marks=[pytest.mark.mpi, pytest.mark.alone])], ids=str
)


@LAUNCHERS
def test_a_normal_end_waits_for_calls_their_callbacks_and_what_those_submit(job, flags):
    source = """
        comm = distops.init()
        group = comm.split(0)

        def save(future):
            time.sleep(0.6)  # a checkpoint is written
            say(future.result())
            group.submit(group.allreduce, 10).add_done_callback(lambda done: say(done.result()))

        if RANK == 0:
            comm.submit(comm.allreduce, 1).add_done_callback(save)
            comm.submit(comm.send, values(0), 1)
            mark("ending")
            raise SystemExit(0)
        wait_for("ending", [0])
        say([comm.allreduce(2), np.array_equal(comm.recv(0), values(0)), group.allreduce(20)])
    """
    ended = job(2, source, *flags)
    assert (ended.code, ended.seen) == (0, {0: [3, 30], 1: [[3, True, 30]]})


@pytest.mark.parametrize("has_submitted", [False, True])
def test_a_normal_end_waits_for_what_exit_handlers_submit(job, has_submitted):
    source = f"""
        import atexit

        def send():
            comm.submit(comm.send, np.arange(2**20), 1)
            mark("ending")

        if RANK == 0:
            atexit.register(send)
        comm = distops.init()
        if {has_submitted}:
            comm.submit(comm.barrier).result()
        if RANK == 1:
            wait_for("ending", [0])
            time.sleep(0.3)
            say(np.array_equal(comm.recv(0), np.arange(2**20)))
    """
    ended = job(2, source)
    assert (ended.code, ended.seen[1]) == (0, [True])


@LAUNCHERS
def test_a_failure_that_nobody_read_fails_the_job(job, flags):
    source = """
        comm = distops.init()
        future = comm.submit(comm.allreduce, np.ones(3 + RANK))
        if RANK == 0:
            future.exception()
        del future
        comm.barrier()
    """
    ended = job(2, source, *flags)
    assert ended.code == 1
    assert "MismatchError: allreduce on rank 1" in ended.stderr
    assert "nobody read" in ended.stderr


def test_the_failure_of_a_group_that_was_dropped_fails_the_job_too(job):
    source = """
        import gc

        group = distops.init().split(0)
        group.submit(group.send, 1, 5)
        del group
        gc.collect()
    """
    ended = job(2, source)
    assert ended.code == 1
    assert "dst is 5" in ended.stderr


def test_failures_that_were_read_and_cancelled_receives_leave_the_code_0(job):
    source = """
        comm = distops.init()
        with telling():
            comm.submit(comm.allreduce, np.ones(3 + RANK)).result()
        comm.submit(comm.recv, 1 - RANK).cancel()
    """
    ended = job(2, source)
    assert (ended.code, ended.stderr, len(ended.errors())) == (0, "", 2)


def test_a_receive_that_no_peer_will_serve_fails_the_job_at_once(job):
    source = """
        comm = distops.init()
        if RANK == 0:
            comm.submit(comm.recv, 1)
    """
    ended = job(2, source)
    assert ended.code == 1
    assert "PeerLostError: recv on rank 0" in ended.stderr


@LAUNCHERS
def test_a_failing_exit_waits_for_nothing_and_keeps_its_code(job, flags):
    source = """
        import sys

        comm = distops.init()
        if RANK == 1:
            comm.submit(comm.send, 1, 5)
            comm.submit(comm.barrier)
            sys.exit(3)
        time.sleep(60)
    """
    assert job(2, source, *flags).code == 3


def test_a_forked_child_cannot_wait_for_its_parents_calls_and_does_not_at_its_end(job):
    source = """
        comm = distops.init()
        if RANK == 1:
            wait_for("forked", [0])
        futures = comm.submit(comm.allreduce, 1), comm.submit(comm.sendrecv, 5, 1 - RANK, 1 - RANK)
        if RANK == 0 and os.fork() == 0:
            for future in futures:
                with telling():
                    future.result()
        else:
            assert RANK == 1 or os.wait()[1] == 0
            mark("forked")
            assert [future.result() for future in futures] == [2, 5]
    """
    ended = job(2, source)
    assert (ended.code, ended.errors()) == (0, {0: [("DistopsError", None)] * 2})
    assert all("forked child" in error["message"] for error in ended.seen[0])


def test_a_daemon_thread_that_keeps_making_bad_calls_does_not_spoil_the_end(job):
    source = """
        import contextlib, threading

        def fail_for_ever():
            while True:
                with contextlib.suppress(TypeError):
                    comm.submit(3)

        comm = distops.init()
        threading.Thread(target=fail_for_ever, daemon=True).start()
        time.sleep(0.05)
    """
    assert job(2, source).code == 0


def test_spawn_waits_for_submitted_calls_and_raises_unread_failures(tmp_path):
    def work(comm, length):
        def save(done):
            (tmp_path / f"saved{comm.rank}").touch()

        comm.submit(comm.allreduce, np.ones(1 + length * comm.rank)).add_done_callback(save)
        return comm.rank

    assert distops.spawn(work, 2, args=(0,), timeout=30) == [0, 1]
    assert len(list(tmp_path.glob("saved?"))) == 2
    with pytest.raises(distops.DistopsError, match=r"(?s)the calls differ.*nobody read"):
        distops.spawn(work, 2, args=(1,), timeout=30)


@pytest.mark.parametrize("handler", ["lambda *_: 1 / 0", "lambda number, frame: 1 / 0"])
def test_a_handlers_error_while_arguments_are_read_goes_to_the_waiting_thread(job, handler):
    source = f"""
        import os, signal, threading

        class Interrupted:
            __dlpack__ = np.ones(3).__dlpack__

            def __dlpack_device__(self):
                signal.raise_signal(signal.SIGUSR1)
                return 1, 0

        comm = distops.init()
        signal.signal(signal.SIGUSR1, {handler})
        threading.Thread.start = lambda _: None  # no helper takes the call first
        try:
            if RANK == 0:
                comm.submit(comm.allreduce, Interrupted())
            else:
                comm.allreduce(np.ones(3))
            comm.barrier()
        except Exception as error:
            say(type(error).__name__)
        os._exit(0)
    """
    assert job(2, source).seen == {0: ["ZeroDivisionError"], 1: ["PeerLostError"]}


def test_a_handlers_error_while_the_helper_starts_is_raised_and_later_calls_progress(job):
    source = """
        import signal, sys, threading
        from concurrent import futures

        def fail(*_):
            raise RuntimeError("from the handler")

        def interrupt(frame, event, _):
            if event == "return" and frame.f_code is threading.Event.wait.__code__:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGUSR1)

        comm = distops.init()
        signal.signal(signal.SIGUSR1, fail)
        sys.setprofile(interrupt)
        try:
            comm.submit(comm.allreduce, 1)
        except RuntimeError as error:
            say(str(error))
        while any(thread.name == "distops collectives" for thread in threading.enumerate()):
            time.sleep(0.05)
        later = comm.submit(comm.allreduce, 2)
        say(futures.wait([later], 10).done == {later})
    """
    ended = job(1, source)
    assert (ended.code, ended.seen) == (0, {0: ["from the handler", True]})
