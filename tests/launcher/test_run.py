"""`distops run`, as a terminal sees it."""

import json
import os
import pty
import signal
import subprocess
import sys
from collections import Counter

import pytest
from launcher.jobs import assert_all_end, distops, is_running

from distops.job import MAX_RANKS

THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "DISTOPS_NUM_THREADS")
# Each rank ignores SIGTERM and starts a child in another session, which no group signal reaches.
STUBBORN = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "60"], start_new_session=True)
print(os.getppid(), os.getpid(), child.pid)
"""


def test_ranks_form_one_job(run):
    result = run(3, "import distops; c = distops.init(); print(c.rank, c.allreduce(10**rank))")
    assert sorted(result.stdout.splitlines()) == ["0 111", "1 111", "2 111"]
    assert (result.returncode, result.stderr) == (0, "")


def test_arguments_reach_the_script_untouched(run):
    args = ["-n", "9", "--help", "two words", "$HOME;", "--", "-m", ""]
    result = run(2, "print(json.dumps([__name__, *sys.argv[1:]]))", args=args)
    assert list(map(json.loads, result.stdout.splitlines())) == [["__main__", *args]] * 2


def test_module(tmp_path):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/tool.py").write_text("import sys; print(__spec__.name, *sys.argv[1:])")
    result = distops("run", "-n", "2", "-m", "pkg.tool", "-n", "x", cwd=tmp_path)
    assert result.stdout == "pkg.tool -n x\n" * 2


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["-n", "0", __file__], f"from 1 to {MAX_RANKS}, not 0"),
        (["-n", str(MAX_RANKS + 1), __file__], f"from 1 to {MAX_RANKS}, not {MAX_RANKS + 1}"),
        (["-n", "two", __file__], "'two' is not a whole number"),
        ([__file__], "required: -n"),
        (["-n", "2"], "name a script"),
        (["-n", "2", "--timeout", "nan", __file__], "more than 0 seconds, not nan"),
        (["-n", "2", "--timeout", "5m", __file__], "'5m' is not a number of seconds"),
        (["-n", "2", "--restarts", "-1", __file__], "0 or more, not -1"),
        (["-n", "2", "--log-dir", __file__, __file__], "File exists"),
        (["-n", "2", "--trace", ".", __file__], "needs the name of a file"),
        (["-n", "2", "python", "train.py"], "there is no file 'python'"),
    ],
)
def test_bad_command_lines_are_refused(args, message):
    result = distops("run", *args)
    assert result.returncode == 2
    assert message in result.stderr


def test_launcher_does_not_import_numpy(tmp_path):
    (tmp_path / "empty.py").touch()
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    imports = distops("run", "-n", "1", tmp_path / "empty.py", env=env).stderr
    assert "distops.launcher.ranks" in imports
    assert "numpy" not in imports


def test_only_rank_0_reads_standard_input(run):
    result = run(3, "time.sleep(0.1 * (rank == 0)); print(rank, [sys.stdin.read()])", text="hi")
    assert sorted(result.stdout.splitlines()) == ["0 ['hi']", "1 ['']", "2 ['']"]


def test_rank_0_may_read_the_controlling_terminal(start):
    keyboard, terminal = pty.openpty()
    job = start(1, "print(input())", stdin=terminal, preexec_fn=lambda: os.login_tty(os.dup(0)))
    os.write(keyboard, b"typed\n")
    try:
        assert job.wait(30) == 0
        assert os.read(keyboard, 100).split() == [b"typed", b"typed"]  # the echo, then the rank
    finally:
        os.close(keyboard)
        os.close(terminal)


def test_lines_are_whole_and_survive_a_crash(run):
    source = """
        for i in range(1000):
            print(rank, i, str(rank) * 5000)
        print("unfinished", end="", file=sys.stderr)
        open(f"done{rank}", "w")
        wait_for(*(f"done{r}" for r in range(4)))
        os.kill(os.getpid(), signal.SIGKILL)
    """
    result = run(4, source)
    expected = [f"{rank} {i} {str(rank) * 5000}" for rank in range(4) for i in range(1000)]
    assert Counter(result.stdout.splitlines()) == Counter(expected)
    assert result.stderr.splitlines()[:-1] == ["unfinished"] * 4
    assert result.stderr.endswith("of 4 was killed by SIGKILL\n")
    assert result.returncode == 128 + signal.SIGKILL


def test_bytes_that_are_not_text_pass_through(run):
    result = run(1, r"os.write(1, b'\xff\x00\n')", encoding="latin-1")
    assert result.stdout == "\xff\x00\n"


def test_closed_output_ends_the_job_quietly(start):
    job = start(2, "while True: print(os.getpid())")
    pid = job.stdout.readline().strip()
    job.stdout.close()
    assert job.wait(30) == 128 + signal.SIGPIPE
    assert job.stderr.read() == ""
    assert not is_running(pid)


def test_first_failure_gives_the_code_and_the_rest_are_stopped_in_steps(run):
    source = """
        from distops import job
        if rank == 3:
            signal.signal(signal.SIGTERM, lambda *_: print("got SIGTERM"))
        open(f"ready{rank}", "w")
        wait_for(*(f"ready{r}" for r in range(4)))
        if rank == 2:
            sys.exit(7)
        if rank == 0:
            while not job.current().has_exited(2):
                time.sleep(0.005)
            print("cleaned up")
            sys.exit(1)
        time.sleep(600)
    """
    result = run(4, source)
    assert result.returncode == 7
    assert result.stdout == "cleaned up\ngot SIGTERM\n"
    assert result.stderr == "distops run: rank 2 of 4 exited with code 7\n"


def test_first_failure_gives_the_code_however_slowly_it_exits(run):
    source = """
        import distops
        try:
            with distops.init() as comm:
                if rank == 1:
                    sys.exit(7)
                comm.barrier()
        finally:
            time.sleep(1.5 * rank)
    """
    result = run(2, source)
    assert "PeerLostError" in result.stderr
    assert result.returncode == 7


def test_rank_that_exits_before_joining_does_not_hang_the_rest(run):
    result = run(2, "import distops; rank == 1 or distops.init()")
    assert result.returncode == 1
    assert "PeerLostError" in result.stderr


@pytest.mark.parametrize("code", [0, 5])
def test_no_orphans_when_ranks_end(run, code):
    ending = f"""
        open(f"ready{{rank}}", "w")
        wait_for("ready0", "ready1")
        time.sleep(600) if rank == 0 and {code} else sys.exit({code})
    """
    result = run(2, STUBBORN, ending)
    assert result.returncode == code
    assert len(result.stdout.split()) == 6
    assert not list(filter(is_running, result.stdout.split()))


@pytest.mark.parametrize("sig", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_orphans_when_the_launcher_is_signalled(start, sig):
    job = start(2, STUBBORN, "time.sleep(600)", flags=["--grace", "0.2"])
    pids = job.stdout.readline().split() + job.stdout.readline().split()
    job.send_signal(sig)
    assert job.wait(30) == (-sig if sig == signal.SIGKILL else 128 + sig)
    assert_all_end(pids)


def test_a_killed_ranks_shared_memory_is_removed(start):
    source = """
        from multiprocessing.shared_memory import SharedMemory
        print((memory := SharedMemory(create=True, size=8)).name)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print("deaf")
        time.sleep(600)
    """
    job = start(1, source, flags=["--grace", "0"])
    path = f"/dev/shm/{job.stdout.readline().strip()}"
    assert (job.stdout.readline(), os.path.exists(path)) == ("deaf\n", True)
    job.terminate()
    job.wait(30)
    assert not os.path.exists(path)


def test_interrupt_runs_finally_blocks(start):
    source = """
        try:
            print("ready")
            time.sleep(600)
        finally:
            print("finally")
    """
    job = start(2, source)
    assert [job.stdout.readline(), job.stdout.readline()] == ["ready\n"] * 2
    job.send_signal(signal.SIGINT)
    assert job.stdout.read() == "finally\n" * 2


def test_two_jobs_at_once(start):
    source = """
        import distops
        comm = distops.init()
        open(f"joined{sys.argv[1]}", "w")
        wait_for("joined1", "joined2")
        print(comm.allreduce(int(sys.argv[1]) * (rank + 1)))
    """
    jobs = [start(2, source, args=[name]) for name in "12"]
    assert [job.communicate(timeout=60)[0] for job in jobs] == ["3\n3\n", "6\n6\n"]


def test_ranks_inherit_only_their_own_streams_and_pass_on_only_the_standard_ones(run):
    source = """
        print(*sorted(os.listdir("/proc/self/fd")))
        os.system("echo $(ls /proc/self/fd) >&2")
    """
    result = run(3, source)
    assert result.stdout == "0 1 2 3 4\n" * 3  # 3 is the listing's own, and 4 carries stacks
    assert result.stderr == "0 1 2 3\n" * 3


def test_ranks_get_their_own_cores_and_threads(run):
    cores = sorted(os.sched_getaffinity(0))[:4]
    env = {name: value for name, value in os.environ.items() if name not in THREADS}
    source = f"print(*os.sched_getaffinity(0), *(os.environ[name] for name in {THREADS}))"
    result = run(len(cores), source, env=env, preexec_fn=lambda: os.sched_setaffinity(0, cores))
    assert sorted(result.stdout.splitlines()) == sorted(f"{core} 1 1 1 1" for core in cores)


def test_ranks_learn_their_place_from_the_environment(run):
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "DISTOPS_RESTART"]
    result = run(2, f"print(rank, *map(os.getenv, {names}))", env=os.environ | {"RANK": "9"})
    assert sorted(result.stdout.splitlines()) == ["0 0 0 2 0", "1 1 1 2 0"]


@pytest.mark.parametrize("has_customisation", [False, True])
def test_program_starts_as_under_plain_python(tmp_path, has_customisation):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if has_customisation:
        (tmp_path / "sitecustomize.py").write_text("print('customised')")
        env["PYTHONPATH"] = str(tmp_path)
    script = tmp_path / "show.py"
    script.write_text("import os, sys; print(sys.path, os.getenv('PYTHONPATH'), sorted(globals()))")
    plain = subprocess.check_output([sys.executable, script], env=env, text=True)
    result = distops("run", "-n", "1", "--no-mpi4py", script, env=env)
    assert result.stdout == "customised\n" * has_customisation + plain  # first, the launcher's own
    assert result.stderr == ""


def test_a_wrapper_may_add_to_the_import_path():
    script = 'PYTHONPATH=/first:$PYTHONPATH exec "$0" -c "import sys; print(sys.path[1])"'
    result = distops("run", "-n", "1", "--no-python", "sh", "-c", script, sys.executable)
    assert (result.stdout, result.stderr) == ("/first\n", "")


def test_help_explains_every_option():
    text = distops("run", "--help").stdout
    options = ["--timeout", "--tag-output", "--log-dir", "--restarts", "--keep-going", "--trace"]
    assert [word for word in [*options, "job.toml", "exit code"] if word not in text] == []
