"""How jobs in mpi4py start and end. endings.py has the programs."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from launcher.jobs import distops

PROGRAMS = Path(__file__).with_name("endings.py")

# The ranks, the job's code, and what it prints in any order.
CASES = {
    "import_waits_for_nobody": (2, 0, "3\n3\n"),
    "both_send_synchronously": (
        2,
        0,
        "0 DeadlockError True ssend on rank 0",
        f"rank 1: ssend(dst=0, tag=4) at {PROGRAMS}:",
        "A synchronous send waits",
    ),
    "both_wait_for_any": (2, 0, "1 DeadlockError True", "irecv(src=ANY_SOURCE, tag=1)"),
    "barrier_and_receive": (2, 0, "rank 0: Ibarrier(src=1)", "rank 1: recv(src=ANY_SOURCE"),
    "small_messages_leave_at_exit": (2, 0, "79800\n"),
    "join_that_a_rank_never_makes": (2, 0, "0 DeadlockError True", "rank 0: MPI.Init at"),
    "own_thread_stops_a_listener": (2, 0, "stop\n"),
    "only_one_imports": (2, 0, "2\n"),
    "busy_rank_holds_nobody_up": (3, 0, "5\n", "6\n"),
    "workers_leave_early": (3, 0, "(1, 'go') last\n"),
    "messages_leave_at_exit": (2, 0, "499999500000 unawaited\n"),
    "exit_handlers_communicate": (2, 0, "3\n", "20\n"),
    "init_and_finalize_by_hand": (2, 0, "Call MPI.Init() first", "2\n", "with MPI.Finalize()"),
    "polls_see_a_death": (2, 0, "PeerLostError True Iprobe on", "PeerLostError True irecv on"),
    "nobody_is_left_to_send": (3, 0, "0 PeerLostError True irecv on rank 0: rank"),
    "errors_are_fatal": (1, 6, "dest is 5"),
    "abort": (2, 9),
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in CASES}

    def run(name):
        return distops("run", "-n", str(CASES[name][0]), PROGRAMS, name, folders[name])

    with ThreadPoolExecutor(3) as pool:
        return dict(zip(CASES, pool.map(run, CASES), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_ending(jobs, name):
    job, (_, code, *printed) = jobs[name], CASES[name]
    assert job.returncode == code, job.stderr
    assert code or not job.stderr
    for words in printed:
        assert words in job.stdout + job.stderr


@pytest.mark.mpi
def test_messages_leave_at_exit_over_mpi(tmp_path):
    job = distops("run", "--mpi", "-n", "2", PROGRAMS, "small_messages_leave_at_exit", tmp_path)
    assert (job.returncode, job.stdout) == (0, "79800\n"), job.stderr


@pytest.mark.mpi
def test_ranks_of_one_host_split_together_over_mpi(tmp_path):
    (script := tmp_path / "job.py").write_text(
        "from distops import MPI, init\n"
        "print(init().transport, MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED).size)"
    )
    result = distops(
        "run", "-n", "2", "--mpi", script, env=os.environ | {"DISTOPS_TRANSPORT": "mpi"}
    )
    assert result.stdout == "mpi 2\n" * 2
