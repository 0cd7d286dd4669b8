"""Each way to lose a rank, during start-up, between calls and in mid-transfer."""

import signal

import pytest

MOMENTS = ("start-up", "between calls", "mid-transfer")

LOSE = """
    def fault():
        say(time.monotonic())
        exec(ENDING)

    with telling():
        fail_at(MOMENT, VICTIM, fault)
"""


def assert_lost_within_a_second(job, size, victim):
    others = [rank for rank in range(size) if rank != victim]
    assert {rank: job.errors()[rank] for rank in others} == {
        rank: [("PeerLostError", [victim])] for rank in others
    }
    for rank in others:
        (error,) = job.seen[rank]
        assert f"rank {victim} " in error["message"]
        assert error["time"] - job.seen[victim][0] < 1


@pytest.mark.alone
@pytest.mark.parametrize("victim", [0, 3])
@pytest.mark.parametrize("moment", MOMENTS)
def test_a_killed_rank_is_named(job, moment, victim):
    ended = job(4, LOSE, MOMENT=moment, VICTIM=victim, ENDING="die()")
    assert_lost_within_a_second(ended, 4, victim)
    assert ended.code == 128 + signal.SIGKILL


@pytest.mark.alone
@pytest.mark.parametrize(
    ("moment", "ending", "code"),
    [
        ("start-up", "raise SystemExit", 0),
        ("start-up", "1 / 0", 1),
        ("between calls", "1 / 0", 1),
        ("mid-transfer", "os._exit(0)", 0),
    ],
)
def test_a_rank_that_exits_is_named(job, moment, ending, code):
    ended = job(2, LOSE, MOMENT=moment, VICTIM=1, ENDING=ending)
    assert_lost_within_a_second(ended, 2, 1)
    assert ended.code == code


def test_an_uncaught_exception_is_noticed_while_a_thread_keeps_its_rank_alive(job):
    source = """
        import threading

        comm = distops.init()
        group = comm.group([0, 1])
        if RANK == 1:
            threading.Thread(target=wait_for, args=("noticed", [0])).start()
            raise OSError("the disk is full")
        for each in (comm, group):
            with telling():
                each.barrier()
        mark("noticed")
    """
    ended = job(2, source)
    assert ended.errors() == {0: [("PeerLostError", [1])] * 2}
    assert ended.code == 1
    assert "OSError: the disk is full" in ended.stderr


def test_a_thread_that_never_ends_does_not_keep_a_failed_job_alive(job):
    source = """
        import threading

        comm = distops.init()
        if RANK == 1:
            threading.Thread(target=time.sleep, args=(600,)).start()
            raise OSError("the disk is full")
        comm.barrier()
    """
    ended = job(2, source)
    report = ended.stderr.partition("distops run:")[2]
    assert ended.code == 1
    assert "rank 1 of 2 raised" in report
    assert "OSError: the disk is full" in report


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_stopped_rank_is_named_and_gets_no_result_once_it_continues(job, moment):
    source = """
        with telling():
            fail_at(MOMENT, 1, lambda: os.kill(os.getpid(), signal.SIGSTOP), timeout=0.5)
        mark("raised")
        if RANK == 0:
            wait_for("raised", [2])
            os.kill(PIDS[1], signal.SIGCONT)
    """
    ended = job(3, source, MOMENT=moment)
    errors = ended.errors()
    assert errors[0] == errors[2] == [("CollectiveTimeout", [1])]
    assert len(errors[1]) == 1
    assert not any("returned" in each for each in ended.seen.values())


def test_a_first_rank_that_stops_with_only_some_let_in_is_named(job):
    source = """
        import socket

        def send_and_stop(*arguments, send=socket.send_fds):
            socket.send_fds = send
            send(*arguments)
            os.kill(os.getpid(), signal.SIGSTOP)

        socket.send_fds = send_and_stop
        with telling():
            distops.init(timeout=0.5)
        mark("raised")
        if RANK == 1:
            wait_for("raised", [2])
            os.kill(PIDS[0], signal.SIGCONT)
    """
    errors = job(3, source).errors()
    assert errors[1] == errors[2] == [("CollectiveTimeout", [0])]


def test_a_late_starter_names_the_dead_rank_and_not_those_that_left_because_of_it(job):
    source = """
        if RANK == 1:
            os._exit(0)
        while RANK == 2 and os.path.exists(f"/proc/{PIDS[0]}"):
            time.sleep(0.01)
        time.sleep(0.05 * RANK)
        with telling():
            distops.init()
    """
    assert job(3, source).errors() == {rank: [("PeerLostError", [1])] for rank in (0, 2)}


@pytest.mark.alone
@pytest.mark.parametrize("interrupted", [0, 1])
@pytest.mark.parametrize("moment", MOMENTS)
def test_ctrl_c_ends_a_wait_and_runs_finally_blocks(job, moment, interrupted):
    source = """
        def interrupt():
            time.sleep(0.1)
            say(time.monotonic())
            os.kill(PIDS[INTERRUPTED], signal.SIGINT)
            wait_for("finally", [INTERRUPTED])

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with telling():
            try:
                fail_at(MOMENT, 1 - INTERRUPTED, interrupt)
            finally:
                mark("finally")
    """
    ended = job(2, source, MOMENT=moment, INTERRUPTED=interrupted)
    assert ended.errors() == {
        interrupted: [("KeyboardInterrupt", None)],
        1 - interrupted: [("PeerLostError", [interrupted])],
    }
    assert ended.seen[interrupted][0]["time"] - ended.seen[1 - interrupted][0] < 0.2


def test_an_exception_from_a_signal_handler_in_mid_transfer_breaks_the_communicator(job):
    source = """
        def fault():
            if RANK == 1:
                tripwire.signal_after_trip(signal.SIGALRM)
            else:
                wait_for("raised", [1])  # so that rank 1 has to wait, and runs its handler

        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        comm = distops.init()
        with telling():
            try:
                comm.allreduce(tripwire.wired(values(RANK), 0.7 - 0.4 * RANK, fault))
                say("returned")
            except ZeroDivisionError:
                mark("raised")
                comm.barrier()
    """
    ended = job(2, source)
    assert ended.errors() == {rank: [("PeerLostError", [1])] for rank in (0, 1)}
    assert not any("returned" in each for each in ended.seen.values())


def test_a_missing_backend_is_an_error_on_every_rank(job):
    source = """
        import sys

        sys.modules["mpi4py"] = None
        with telling():
            distops.init("mpi")
    """
    assert job(2, source).errors() == {rank: [("BackendUnavailable", None)] for rank in (0, 1)}
