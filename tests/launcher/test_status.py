"""`distops status`, and the same table at a job's time limit."""

import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from launcher.jobs import distops

from distops.launcher import mpiexec, survey
from distops.waits import messenger

HELD_UP = """
    import ctypes, distops

    def read_the_next_batch():
        pathlib.Path(f"at-{comm.rank}").symlink_to(str(os.getpid()))
        if comm.rank == 1:
            slept = ctypes.CDLL(None).poll(None, 0, 3000)  # any signal would cut this short
            print(slept, wait_for("seen"))
        elif comm.rank == 3:
            ctypes.PyDLL(None).system(b"until [ -e seen ]; do sleep 0.05; done")
        elif comm.rank == 4:
            comm.recv(1, tag=4)

    comm = distops.init()
    comm.barrier()
    read_the_next_batch()
    comm.send(1, 4, tag=4) if comm.rank == 1 else None
    assert comm.allreduce(1) == comm.size
"""


def pids_in(folder, size):
    marks = [folder / f"at-{rank}" for rank in range(size)]
    deadline = time.monotonic() + 30
    while not all(mark.is_symlink() for mark in marks):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    time.sleep(0.2)
    return [os.readlink(mark) for mark in marks]


def test_it_shows_each_rank_and_who_holds_the_job_up_and_disturbs_none(start, tmp_path):
    job = start(5, HELD_UP)
    pids = pids_in(tmp_path, 5)
    tables = [distops("status", str(pid)).stdout for pid in (job.pid, pids[2])]
    (tmp_path / "seen").touch()
    for table in tables:
        assert table.startswith(f"A job of 5 ranks, whose rank {2 * (table is tables[1])} is")
        for row in [
            r"ranks 0 and 2: allreduce at \S+.py:\d+ for [\d. to]+ s, waits for ranks 1, 3 and 4",
            r"rank 1: outside distops, here:\n(    .*\n)*.*in read_the_next_batch",
            r"rank 3: in C code that holds the GIL, here:\n(    .*\n)*.*PyDLL.*",
            r"rank 4: recv\(src=1, tag=4\) at \S+ for [\d.]+ s, waits for rank 1",
        ]:
            assert re.search(f"^  {row}$", table, re.M), table
        assert table.endswith("\nranks 1 and 3 hold the job up.\n")
    assert job.communicate(timeout=30) == ("0 None\n", "")
    assert job.returncode == 0


def test_onlookers_at_once_all_get_the_stack_of_a_rank_that_holds_the_gil(start, tmp_path):
    job = start(5, HELD_UP)
    pids_in(tmp_path, 5)

    def look(delay):
        time.sleep(delay)
        return distops("status", str(job.pid)).stdout

    with ThreadPoolExecutor(3) as pool:
        tables = list(pool.map(look, [0, 0, 0.4]))
    (tmp_path / "seen").touch()
    for table in tables:
        assert "rank 3: in C code that holds the GIL" in table
        assert table.count("PyDLL") == 1, table


SLEEPER = """
import os, pathlib, time, distops, distops.job
rank = distops.job.current().rank
os.environ["DISTOPS_HOST_ID"] = str(rank) if os.environ.get("APART") else ""
comm = distops.init()
pathlib.Path(f"at-{rank}").symlink_to(str(os.getpid()))
while rank and not os.path.exists("seen"):
    time.sleep(0.01)
comm.barrier()
"""


@pytest.mark.mpi
@pytest.mark.parametrize("apart", ["", "1"])
def test_it_finds_a_job_under_another_launcher(tmp_path, apart):
    words, variables = mpiexec.command(2)
    env = os.environ | variables | {"APART": apart}
    with subprocess.Popen([*words, sys.executable, "-c", SLEEPER], cwd=tmp_path, env=env) as job:
        try:
            pids = pids_in(tmp_path, 2)
            table, everything = distops("status", str(job.pid)).stdout, distops("status").stdout
        finally:
            (tmp_path / "seen").touch()
    assert re.search(r"rank 0: barrier at <string>:9 for [\d.]+ s, waits for rank 1\n", table)
    assert table.count("A job of") == 1
    assert table.endswith("rank 1 holds the job up.\n")
    assert f"whose rank 0 is process {pids[0]}:" in everything
    assert job.returncode == 0


def test_the_time_limit_shows_the_table_with_a_rank_that_has_not_joined(run):
    source = """
        import distops
        time.sleep(600) if rank == 1 else distops.init()
    """
    result = run(3, source, flags=["--timeout", "3"])
    table = result.stderr.partition("distops run: at the time limit:\n")[2].splitlines()
    assert re.fullmatch(r"  ranks 0 and 2: init at \S+ for [\d. to]+ s, waits for rank 1", table[0])
    assert table[1].startswith("  rank 1: has not joined")
    assert table[2] == "rank 1 holds the job up."
    assert result.returncode == 124


@pytest.mark.parametrize(("threads", "turn"), [(1, 0.2), (16, 0.02)])
def test_it_does_not_read_frames_that_change(start, tmp_path, threads, turn):
    source = f"""
        import threading, distops

        def deep(n):
            return sum(deep(n - 1) for _ in range(1)) if n else 0

        def work():
            begin.wait()
            while not seen:
                deep(200)

        distops.init()
        seen, begin = [], threading.Event()
        for _ in range({threads}):
            threading.Thread(target=work).start()
        pathlib.Path("at-0").symlink_to(str(os.getpid()))
        sys.setswitchinterval({turn})
        begin.set()
        seen.append(wait_for("seen"))
    """
    job = start(1, source)
    [pid] = pids_in(tmp_path, 1)
    table = distops("status", pid).stdout
    (tmp_path / "seen").touch()
    assert re.search("rank 0: (does not answer|outside distops)", table), table
    assert job.communicate(timeout=30) == ("", "")


def test_a_process_that_is_no_job_is_refused():
    with subprocess.Popen(["sleep", "60"]) as sleeper:
        result = distops("status", str(sleeper.pid))
        sleeper.kill()
    assert result.returncode == 1
    assert f"process {sleeper.pid} is no rank or launcher" in result.stderr
    assert "is not running" in distops("status", str(sleeper.pid)).stderr


def test_another_user_is_neither_heard_nor_asked(monkeypatch):
    rank, asker = messenger.Messenger("job", 0, 1), messenger.Messenger()
    try:
        assert asker.send([rank.address], "first")
        assert rank.receive() == [([asker.address], "first")]
        assert survey.processes()[rank.address] == os.getpid()
        assert asker.send([rank.address], "second")
        other = os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: other)
        assert rank.receive() == []
        assert not asker.send([rank.address], "third")
        assert rank.address not in survey.processes()
    finally:
        rank.close()
        asker.close()


def test_junk_on_a_ranks_socket_does_not_end_its_answers(start, tmp_path):
    job = start(2, SLEEPER)
    pid = int(pids_in(tmp_path, 2)[1])
    [address] = [each for each, its in survey.processes().items() if its == pid]
    for junk in (b"", b"\xff\x00junk", b"N", b"(\x03\0\0\0[\0\0\0\0[\0\0\0\0N"):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(f"\0{address}")
            connection.sendall(junk)
    table = distops("status", str(pid)).stdout
    (tmp_path / "seen").touch()
    assert "rank 1: outside distops" in table
    assert job.communicate(timeout=30) == ("", "")
