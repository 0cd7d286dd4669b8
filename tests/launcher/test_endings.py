"""How `distops run` ends a job that goes wrong, and what it then says."""

import json
import os
import signal
import sys
import time

import pytest
from launcher.jobs import assert_all_end, distops, is_running

JOIN = "import distops\ncomm = distops.init()\n"
SURVIVE = """
try:
    comm.barrier()
except distops.PeerLostError:
    comm = comm.shrink()
print(comm.allgather_object(rank))
"""


def test_cause_comes_once_and_last(run, either):
    source = "if rank == 1:\n    raise KeyError('the cause')\ncomm.barrier()"
    result = run(3, JOIN, source, flags=either)
    assert result.returncode == 1
    assert result.stderr.splitlines()[:3] == [
        "distops run: ranks 0 and 2 raised PeerLostError as a result",
        "distops run: rank 1 of 3 raised an exception:",
        "Traceback (most recent call last):",
    ]
    assert result.stderr.endswith("\nKeyError: 'the cause'\n")
    assert result.stderr.count("Traceback") == 1


def test_bad_argument_is_the_cause_of_the_mismatch_it_makes(run):
    result = run(2, JOIN, "comm.allreduce(1, 'nonsense' if rank else 'sum')")
    assert "rank 0 raised MismatchError as a result" in result.stderr
    assert "rank 1 of 2 raised an exception" in result.stderr
    assert result.stderr.count("Traceback") == 1


def test_an_echo_is_told_by_its_class_and_causes_and_not_by_its_text(run):
    source = """
        class PeerLostError(Exception):
            pass
        if rank == 1:
            comm.close()
            time.sleep(0.3)
            raise PeerLostError("the program's own")
        try:
            comm.barrier()
        except distops.PeerLostError as error:
            raise RuntimeError("During handling of the above exception") from error
    """
    result = run(2, JOIN, source)
    assert result.stderr.startswith("distops run: rank 0 raised RuntimeError as a result\n")
    assert result.stderr.endswith("PeerLostError: the program's own\n")


def test_a_python_that_a_wrapper_runs_may_fail_without_ending_the_job(tmp_path):
    script = '"$0" -c "1 / 0"; exec "$0" -c "import distops; print(distops.init().size)"'
    result = distops("run", "-n", "2", "--no-python", "sh", "-c", script, sys.executable)
    assert (result.returncode, result.stdout) == (0, "2\n2\n")
    assert result.stderr.count("ZeroDivisionError") == 2


def test_same_exception_is_shown_once_and_a_different_one_is_not_lost(run):
    source = """
        from distops import job
        open(f"ready{rank}", "w")
        wait_for("ready0", "ready1", "ready2")
        while rank and not job.current().has_exited(0):
            time.sleep(0.005)
        raise ValueError("another" if rank == 2 else "shared")
    """
    result = run(3, source)
    assert result.stderr.count("ValueError: shared") == 1
    assert "rank 1 raised the same exception as rank 0" in result.stderr
    assert "ValueError: another" in result.stderr


def test_syntax_error(run):
    result = run(1, "def broken(:")
    assert result.returncode == 1
    assert "rank 0 of 1 raised" in result.stderr
    assert result.stderr.splitlines()[-1].startswith("SyntaxError")


def test_traceback_that_the_program_only_prints_is_no_failure(run):
    source = """
        try:
            1 / 0
        except ZeroDivisionError:
            sys.excepthook(*sys.exc_info())
    """
    result = run(1, source)
    assert result.returncode == 0
    assert "ZeroDivisionError" in result.stderr


def test_crash_shows_its_line(run, either):
    source = """
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    """
    result = run(2, JOIN, "rank or time.sleep(600)", source, flags=either)
    assert result.returncode == 128 + signal.SIGSEGV
    assert "rank 1 of 2 was killed by SIGSEGV" in result.stderr
    assert "ctypes.string_at(0)" in result.stderr


@pytest.mark.parametrize(
    ("code", "flags"),
    [(0, []), (9, ["--keep-going", "--restarts", "1"]), (9, ["--mpi", "--restarts", "1"])],
)
def test_abort_ends_the_job(run, code, flags):
    source = f"print('started')\ncomm.barrier()\ncomm.abort({code}) if rank else time.sleep(600)"
    result = run(2, JOIN, source, flags=flags)
    assert (result.returncode, result.stdout) == (code, "started\n" * 2)
    assert result.stderr == f"distops run: rank 1 of 2 called abort({code})\n"


STUCK = [
    "time.sleep(600)",
    "sum(range(10**15))",  # in C, with the GIL held
    "os.kill(os.getpid(), signal.SIGSTOP); time.sleep(600)",
]


def test_collective_timeout_shows_the_stacks_of_ranks_that_never_imported_distops(run):
    stuck = "".join(f"if rank == {rank}: {line}\n" for rank, line in enumerate(STUCK, 1))
    ready = "open(f'ready{rank}', 'w')\nwait_for('ready1', 'ready2', 'ready3')\n"
    result = run(4, ready, stuck, "import distops\ndistops.init(timeout=0.5)")
    assert result.returncode == 1
    *stacks, cause = result.stderr.split("distops run: ")[1:]
    for rank, (stack, line) in enumerate(zip(stacks, STUCK, strict=True), 1):
        assert stack.startswith(f"rank {rank} did not arrive")
        assert line in stack
        assert ("stopped by a signal" in stack) == ("SIGSTOP" in line)
    assert cause.startswith("rank 0 of 4 raised")
    assert "CollectiveTimeout" in cause


def test_timeout_shows_stacks_then_lets_ranks_clean_up(run):
    source = """
        def étape():
            time.sleep(600)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
        rank == 1 or étape()
    """
    result = run(3, source, flags=["--timeout", "2", "--restarts", "1"])
    assert (result.returncode, result.stdout) == (124, "saved\n" * 2)
    assert "ranks 0 and 2 did not finish, and were here:" in result.stderr
    assert result.stderr.index("in <module>") < result.stderr.index("in étape")
    assert result.stderr.endswith("0 and 2 of 3 did not finish within the job's timeout of 2 s\n")


@pytest.mark.parametrize(("restarts", "code"), [(1, 6), (5, 0)])
def test_restarts(run, restarts, code):
    source = """
        restart = int(os.environ["DISTOPS_RESTART"])
        total = comm.allreduce(restart)
        if rank == 1:
            print(total)
            sys.exit([5, 6, 0][restart])
    """
    result = run(2, JOIN, source, flags=["--restarts", str(restarts)])
    assert result.returncode == code
    assert result.stdout.split() == ["0", "2", "4"][: restarts + 1]
    assert f"exited with code 5\ndistops run: restart 1 of {restarts}\n" in result.stderr


def test_signal_ends_the_restarts(start):
    job = start(1, "print('started')\ntime.sleep(600)", flags=["--restarts", "3"])
    assert job.stdout.readline() == "started\n"
    job.terminate()
    assert (job.wait(30), job.stdout.read()) == (128 + signal.SIGTERM, "")


@pytest.mark.parametrize("end", ["os.kill(os.getpid(), signal.SIGKILL)", "1 / 0"])
def test_keep_going_lets_survivors_finish(run, end):
    source = f"if rank == 1: {end}\ntime.sleep(1.2)"  # past the usual time of grace
    result = run(3, JOIN, source, SURVIVE, flags=["--keep-going"])
    assert (result.returncode, result.stdout) == (0, "[0, 2]\n" * 2)
    assert result.stderr.startswith("distops run: keep")
    assert result.stderr.endswith("the job finished without rank 1\n")


def test_keep_going_gives_the_code_of_a_survivor_that_fails(run):
    result = run(
        3, JOIN, "rank == 1 and os._exit(7)", SURVIVE, "sys.exit(2 * rank)", flags=["--keep-going"]
    )
    assert result.returncode == 4
    assert result.stderr.endswith("rank 2 of 3 exited with code 4\n")


def test_keep_going_fails_when_nobody_survives(run):
    result = run(2, JOIN, "sys.exit(7) if rank else comm.barrier()", flags=["--keep-going"])
    assert result.returncode == 7
    assert result.stderr.endswith("rank 1 of 2 exited with code 7\n")


def test_keep_going_shows_a_traceback_once(run):
    source = "1 / (1 - rank)\ntime.sleep(0.5)\ncomm.barrier()"
    result = run(2, JOIN, source, flags=["--keep-going"])
    assert (result.returncode, result.stderr.count("Traceback")) == (1, 1)
    assert "rank 1 of 2 raised" in result.stderr.split("distops run: ")[-1]


def test_keep_going_does_not_wait_for_a_frozen_rank(run, tmp_path):
    source = """
        comm.timeout = 0.5
        if rank == 1:
            pathlib.Path("pid").write_text(str(os.getpid()))
            time.sleep(600)
    """
    result = run(2, JOIN, source, "comm.barrier()", flags=["--keep-going"])
    assert result.returncode == 1
    assert result.stderr.count("Traceback") == 1
    assert "rank 1 did not arrive, and was here" in result.stderr
    assert not is_running((tmp_path / "pid").read_text())


def test_failed_job_still_writes_its_trace(run, tmp_path):
    result = run(2, JOIN, "comm.allreduce(1)\nsys.exit(3 * rank)", flags=["--trace", "new/t.json"])
    assert result.stderr.endswith("rank 1 of 2 exited with code 3\n")
    assert "allreduce" in json.dumps(json.loads((tmp_path / "new/t.json").read_text()))


def test_killed_launcher_leaves_its_trace_and_no_folder(start, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    source = "comm.allreduce(1)\nprint(os.getppid())\ntime.sleep(600)"
    job = start(2, JOIN, source, flags=["--trace", "t.json"], env=os.environ | {"TMPDIR": scratch})
    subreaper = job.stdout.readline().strip()
    job.kill()
    assert_all_end([subreaper], seconds=30)
    assert "allreduce" in json.dumps(json.loads((tmp_path / "t.json").read_text()))
    assert os.listdir(scratch) == []


@pytest.mark.parametrize(
    ("flags", "end", "code", "words"),
    [
        (["--timeout", "2"], "time.sleep(600)", 124, "time.sleep(600)"),
        ([], "time.sleep(0.5); sys.exit(7)", 7, "rank 1 of 2 exited with code 7"),
    ],
)
def test_stalled_reader_does_not_keep_ranks_alive(start, tmp_path, either, flags, end, code, words):
    source = f"""
        os.symlink(str(os.getpid()), f"pid{{rank}}")
        while rank == 0:
            print("x" * 1000)
        {end}
    """
    job = start(2, source, flags=[*flags, *either])
    links = [tmp_path / f"pid{rank}" for rank in range(2)]
    while not all(link.is_symlink() for link in links):
        assert job.poll() is None
        time.sleep(0.01)
    assert_all_end(list(map(os.readlink, links)), seconds=20)
    assert job.poll() is None  # it is still waiting to write
    _, err = job.communicate(timeout=30)
    assert job.returncode == code
    assert words in err


def test_job_that_ends_in_time_succeeds_however_late_its_output_is_read(start):
    job = start(2, "print('x' * 50_000)", flags=["--timeout", "3"])
    time.sleep(4.5)
    out, err = job.communicate(timeout=30)
    assert (job.returncode, out.count("x"), err) == (0, 100_000, "")


def test_frozen_rank_is_stopped_after_the_others_catch_the_timeout(start):
    source = """
        comm.timeout = 0.5
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        try:
            comm.barrier()
        except distops.CollectiveTimeout:
            pass
    """
    # Side by side, since each waits for seconds.
    for job in [start(2, JOIN, source, flags=flags) for flags in ([], ["--keep-going"])]:
        _, err = job.communicate(timeout=40)
        assert job.returncode == 1
        assert "rank 1 did not arrive, and was stopped by a signal" in err
        assert "signal.SIGSTOP" in err
        assert "rank 1 of 2 caused a CollectiveTimeout" in err.splitlines()[-1]


@pytest.mark.parametrize("closed", [[0], [1], [2], [0, 1, 2]])
def test_closed_standard_streams(run, closed):
    source = "print(sys.stdin.read(), comm.allreduce(rank))\nprint('note', file=sys.stderr)"
    result = run(2, JOIN, source, preexec_fn=lambda: list(map(os.close, closed)))
    assert result.returncode == 0
    assert result.stdout == " 1\n" * 2 * (1 not in closed)
    assert result.stderr == "note\n" * 2 * (2 not in closed)


def test_failed_log_gives_one_warning(run):
    source = "rank or os.rename('logs', 'gone')\ncomm.barrier()\nprint('trained')"
    result = run(2, JOIN, source, flags=["--log-dir", "logs"])
    assert (result.returncode, result.stdout) == (0, "trained\n" * 2)
    [warning] = result.stderr.splitlines()
    assert "will be incomplete: [Errno 2]" in warning
