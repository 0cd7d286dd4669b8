"""Pre-emption: signals to the launcher reach the ranks, which get the time to save their work."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from launcher.jobs import COMMAND

# A rank names each signal that it gets.
HANDLE = """
got = []
def note(sig, _):
    got.append(sig)
    os.write(2, f"{signal.Signals(sig).name}\\n".encode())
for name in "HUP", "INT", "TERM", "USR1", "USR2":
    signal.signal(getattr(signal, f"SIG{name}"), note)
"""
JOIN = "import distops\ncomm = distops.init()\ncomm.barrier()\n"
READY = "os.write(2, b'ready\\n')\n"


def expect(job, word, count=2):
    assert [job.stderr.readline() for _ in range(count)] == [f"{word}\n"] * count


def test_every_signal_arrives_as_itself_and_only_three_end_the_job(start, either):
    child = "child = subprocess.Popen(['sleep', '600'])\n"
    source = """
        while len(got) < 2:
            time.sleep(0.01)
        time.sleep(0.5)
        os.write(2, f"child {child.poll()}\\n".encode())
        time.sleep(600)
    """
    job = start(2, HANDLE, JOIN, child, READY, source, flags=[*either, "--grace", "0.1"])
    expect(job, "ready")
    for sig in (signal.SIGUSR1, signal.SIGUSR2):
        job.send_signal(sig)
        expect(job, sig.name)
    expect(job, "child None")
    job.terminate()
    assert job.wait(30) == 128 + signal.SIGTERM
    assert job.stderr.read().splitlines()[-1] == (
        "distops run: killed ranks 0 and 1 of 2, still running 0.1 s after SIGTERM. "
        "--grace gives them longer."
    )


@pytest.mark.parametrize(
    ("sig", "peers_end"),
    [
        (signal.SIGHUP, "os._exit(0)"),
        (signal.SIGINT, "raise KeyboardInterrupt"),
        (signal.SIGTERM, "sys.exit(143)"),
    ],
)
def test_a_slow_checkpoint_outlasts_the_end_of_a_peer(start, tmp_path, either, sig, peers_end):
    source = f"""
        while not comm.allreduce(len(got), "min"):
            time.sleep(0.01)
        if rank:
            {peers_end}
        time.sleep(2.5)
        checkpoint = open("checkpoint", "w")  # left to Python's exit to flush
        checkpoint.write(str(got))
    """
    job = start(2, HANDLE, JOIN, READY, source, flags=[*either, "--grace", "600"])
    expect(job, "ready")
    job.send_signal(sig)
    assert job.wait(30) == 128 + sig
    assert (tmp_path / "checkpoint").read_text() == f"[{sig:d}]"
    assert f"the ranks have up to 600 s to end after {sig.name}" in job.stderr.read()


def descendants(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [each for child in children for each in (int(child), *descendants(child))]


def test_a_signal_to_every_process_reaches_each_rank_once(start, either):
    source = "while not got: time.sleep(0.01)\ntime.sleep(0.5)\nprint(got, comm.allreduce(1))"
    job = start(2, HANDLE, JOIN, READY, source, flags=either)
    expect(job, "ready")
    for pid in [*descendants(job.pid), job.pid]:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    assert job.communicate(timeout=30)[0] == "[15] 2\n" * 2
    assert job.returncode == 128 + signal.SIGTERM


def test_a_wrapper_and_the_ranks_workers_live_while_it_saves(tmp_path):
    (tmp_path / "job.py").write_text(
        f"import os, signal, subprocess, time\n{HANDLE}"
        f"worker = subprocess.Popen(['sleep', '600'])\n{READY}"
        "while not got: time.sleep(0.01)\ntime.sleep(0.5)\nprint(worker.poll())"
    )
    wrapper = ["sh", "-c", '"$0" job.py; echo wrapped', sys.executable]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*COMMAND, "run", "-n", "1", "--no-python", *wrapper]
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as job:
        expect(job, "ready", 1)
        job.terminate()
        assert job.communicate(timeout=60)[0] == "None\nwrapped\n"


def test_a_failure_just_before_the_signal_leaves_the_grace(start):
    source = """
        if rank:
            sys.exit(3)
        from distops import job
        while not job.current().has_exited(1):
            time.sleep(0.01)
        os.write(2, b"alone\\n")
        time.sleep(2.5)
        print("saved")
    """
    job = start(2, HANDLE, source)
    expect(job, "alone", 1)
    job.terminate()
    assert (job.communicate(timeout=30)[0], job.returncode) == ("saved\n", 3)


@pytest.mark.mpi
def test_a_warning_spares_ranks_that_wait_in_mpi_finalize(start):
    source = """
        from mpi4py import MPI
        if rank == 0:
            time.sleep(0.5)
            os.write(2, b"alone\\n")
            while not got:
                time.sleep(0.01)
    """
    job = start(2, HANDLE, source, flags=["--mpi"])
    expect(job, "alone", 1)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(30) == 0


def test_a_signal_cuts_no_write_short(start, tmp_path):
    source = """
        signal.signal(signal.SIGUSR1, lambda *_: open("handled", "w"))
        sys.stdout.write("x" * 20_000_000)
    """
    job = start(1, source)
    assert job.stdout.read(1) == "x"
    job.send_signal(signal.SIGUSR1)
    while not (tmp_path / "handled").exists():
        assert job.poll() is None
        time.sleep(0.01)
    assert job.stdout.read().count("x") == 20_000_000 - 1


def test_ranks_may_save_when_the_reader_goes(start, tmp_path):
    job = start(2, HANDLE, READY, "wait_for('closed')\n", SAVE_AMID_OUTPUT)
    expect(job, "ready")
    job.stdout.close()
    (tmp_path / "closed").touch()
    assert job.wait(30) == 128 + signal.SIGPIPE
    assert len(list(tmp_path.glob("saved*"))) == 2


def test_a_second_ctrl_c_kills(start, either):
    job = start(2, HANDLE, READY, "time.sleep(600)", flags=[*either, "--grace", "600"])
    expect(job, "ready")
    job.send_signal(signal.SIGINT)
    expect(job, "SIGINT")
    job.send_signal(signal.SIGINT)
    assert job.wait(30) == 128 + signal.SIGINT
    assert job.stderr.read().endswith("killed ranks 0 and 1 of 2 at the second Ctrl-C\n")


def test_a_failure_while_saving_is_reported(start):
    job = start(2, HANDLE, READY, "while not got: time.sleep(0.01)\nsys.exit(5 * rank)")
    expect(job, "ready")
    job.terminate()
    assert job.wait(30) == 128 + signal.SIGTERM
    assert job.stderr.read().endswith("distops run: rank 1 of 2 exited with code 5\n")


SAVE_AMID_OUTPUT = """
    while not got:
        print("x" * 1000)
    for _ in range(3000):
        print("y" * 1000)
    open(f"saved{rank}", "w")
"""


def test_ranks_save_and_the_launcher_ends_though_nobody_reads(start, tmp_path, either):
    flags = [*either, "--grace", "600", "--log-dir", "logs"]
    job = start(2, HANDLE, READY, SAVE_AMID_OUTPUT, flags=flags)
    time.sleep(0.5)
    while len(logs := list(tmp_path.glob("logs/*.err"))) < 2 or not all(
        log.read_text() for log in logs
    ):
        job.stdout.read(100_000)  # a rank's first words may be waiting behind the other's
    job.terminate()
    assert job.wait(30) == 128 + signal.SIGTERM
    assert len(list(tmp_path.glob("saved*"))) == 2
    assert (tmp_path / "logs/rank1.out").read_text().count("y") == 3_000_000
    assert "some output was dropped" in job.stderr.read()


def test_ranks_save_though_the_signal_has_killed_the_reader(start, tmp_path):
    source = "while not got: time.sleep(0.01)\nwait_for('closed')\n"
    job = start(2, HANDLE, READY, source, SAVE_AMID_OUTPUT)
    expect(job, "ready")
    job.send_signal(signal.SIGINT)
    expect(job, "SIGINT")
    job.stdout.close()
    (tmp_path / "closed").touch()
    assert job.wait(30) == 128 + signal.SIGINT
    assert len(list(tmp_path.glob("saved*"))) == 2


def test_a_signal_ends_the_wait_for_the_reader_of_a_finished_job(start):
    job = start(1, "print('x' * 500_000)\n", READY)
    expect(job, "ready", 1)
    job.terminate()
    assert job.wait(30) == 128 + signal.SIGTERM
