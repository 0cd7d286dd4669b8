import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import distops


@dataclass
class Point:
    x: int


def shift(comm, point):
    return Point(point.x + comm.rank)


def test_results_come_in_rank_order():
    scale = 10

    def work(comm, offset):
        time.sleep(0.02 * (comm.size - comm.rank))
        return comm.rank * scale + offset, comm is distops.init()

    assert distops.spawn(work, 3, args=(1,)) == [(1, True), (11, True), (21, True)]


def test_functions_and_classes_of_a_test_file():
    assert distops.spawn(shift, 2, args=(Point(5),)) == [Point(5), Point(6)]


def test_large_arguments_and_results():
    values = np.arange(2_000_000)
    results = distops.spawn(lambda comm, x: x + comm.rank, 2, args=(values,))
    np.testing.assert_array_equal(results, [values, values + 1])


def test_from_threads_at_once():
    with ThreadPoolExecutor() as threads:
        results = threads.map(
            distops.spawn, [lambda comm: comm.allreduce(comm.rank + 1)] * 2, [1, 2]
        )
    assert list(results) == [[1], [3, 3]]


@pytest.mark.parametrize("start", [["script.py"], ["-c", "import script"]])
def test_from_a_script_with_no_main_guard(tmp_path, start):
    (tmp_path / "script.py").write_text(
        "import distops\ndef rank(comm): return comm.rank\nprint(distops.spawn(rank, 2))"
    )
    output = subprocess.check_output([sys.executable, *start], cwd=tmp_path, timeout=60)
    assert output == b"[0, 1]\n"


def test_output_goes_to_the_callers_streams(capsys):
    distops.spawn(lambda comm: print("é", comm.rank, file=[sys.stdout, sys.stderr][comm.rank]), 2)
    assert capsys.readouterr() == ("é 0\n", "é 1\n")


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8"])
def test_output_keeps_the_callers_encoding(encoding):
    source = "import distops; distops.spawn(lambda _: print('caf\\xe9'), 1)"
    env = os.environ | {"PYTHONIOENCODING": encoding}
    printed = subprocess.check_output([sys.executable, "-c", source], env=env, timeout=60)
    assert printed == "café\n".encode(encoding)


def test_ctrl_c_leaves_ranks_the_time_to_clean_up(tmp_path):
    def work(comm, caller):
        try:
            comm.barrier()
            comm.rank or os.kill(caller, signal.SIGINT)
            time.sleep(600)
        finally:
            time.sleep(2.5 * comm.rank)
            (tmp_path / f"saved{comm.rank}").touch()

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            distops.spawn(work, 2, args=(os.getpid(),), timeout=60)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert (tmp_path / "saved1").exists()


def test_sigterm_reaches_the_ranks_before_it_ends_the_caller():
    source = """if True:
        import os, signal, sys, time, distops
        def work(comm, caller):
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
            os.kill(caller, signal.SIGTERM)
            time.sleep(600)
        distops.spawn(work, 1, args=(os.getpid(),))
    """
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, b"saved\n")


def test_exception_names_its_rank_and_not_the_echoes():
    def work(comm):
        with comm:
            if comm.rank == 2:
                comm.close()
                time.sleep(0.3)  # the others' errors arrive first
                raise KeyError("the cause")
            comm.barrier()

    with pytest.raises(distops.RankError, match=r"(?s)rank 2 of 3.*in work.*the cause") as caught:
        distops.spawn(work, 3)
    assert caught.value.rank == 2


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL before it returned"),
        (lambda: os._exit(0), "exited with code 0 before it returned"),
        (lambda: sys.exit(3), "SystemExit: 3"),
    ],
)
def test_rank_that_ends_early(end, message):
    with pytest.raises(distops.RankError, match=message) as caught:
        distops.spawn(lambda comm: end() if comm.rank else comm.barrier(), 2)
    assert caught.value.rank == 1


def test_result_that_cannot_be_pickled():
    with pytest.raises(distops.RankError, match="cannot pickle"):
        distops.spawn(lambda comm: threading.Lock(), 1)


def test_timeout_limits_the_job():
    with pytest.raises(distops.RankError, match=r"ranks 0 and 1 of 2 .* timeout=0\.5 s") as caught:
        distops.spawn(lambda comm: time.sleep(600), 2, timeout=0.5)
    assert isinstance(caught.value, TimeoutError)


def test_timeout_shows_the_stack_of_the_rank_that_did_not_arrive():
    def dawdle(comm):
        comm.barrier()
        comm.timeout = 0.2
        time.sleep(600) if comm.rank else comm.barrier()

    pattern = r"(?s)CollectiveTimeout.*rank 1 did not arrive, and was here.*in dawdle"
    with pytest.raises(distops.RankError, match=pattern):
        distops.spawn(dawdle, 2)


@pytest.mark.parametrize("code", [0, 3])
def test_abort(code):
    with pytest.raises(distops.RankError, match=rf"rank 1 of 2 called abort\({code}\)"):
        distops.spawn(lambda comm: comm.abort(code) if comm.rank else comm.barrier(), 2)


def test_from_a_notebook(tmp_path, monkeypatch):
    from jupyter_client.manager import run_kernel

    cells = [
        "import distops\nscale = 10\ndef work(comm): return comm.allreduce(scale * comm.rank)",
        "print(distops.spawn(work, 3))",
        "distops.spawn(lambda comm: comm.rank and print('from rank 1'), 2);",
        "def fail(comm):\n    return 1 / (1 - comm.rank)\ndistops.spawn(fail, 2)",
    ]
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    messages = []
    with run_kernel(cwd=tmp_path) as kernel:
        for cell in cells:
            reply = kernel.execute_interactive(cell, output_hook=messages.append, timeout=60)
    shown = [m["content"]["text"] for m in messages if m["content"].get("name") == "stdout"]
    assert "".join(shown) == "[30, 30, 30]\nfrom rank 1\n"
    assert reply["content"]["ename"] == "RankError"
    assert "rank 1 of 2" in reply["content"]["evalue"]
    assert "ZeroDivisionError" in reply["content"]["evalue"]


def test_no_descriptor_or_process_is_left():
    before = os.listdir("/proc/self/fd")
    [pids] = distops.spawn(lambda comm: (os.getpid(), os.getppid()), 1)
    assert os.listdir("/proc/self/fd") == before
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"n": 0}, ValueError, "from 1 to 1024, not 0"),
        ({"n": 10**9}, ValueError, "from 1 to 1024"),
        ({"n": 2.0}, TypeError, "an integer, not 2.0"),
        ({"fn": "main"}, TypeError, "fn must be a function"),
        ({"args": "abc"}, TypeError, "args must be a tuple"),
        ({"args": (threading.Lock(),)}, TypeError, "cannot be sent to the ranks"),
        ({"timeout": float("nan")}, ValueError, "more than 0 seconds"),
        ({"timeout": "5"}, TypeError, "a number of seconds"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=f"^spawn: .*{message}"):
        distops.spawn(**{"fn": print, "n": 2} | arguments)


def test_a_rank_that_returns_is_gone_even_if_its_thread_runs_on(tmp_path):
    def leave_early(comm):
        if comm.rank == 1:
            threading.Thread(target=wait_for_peer).start()
            return None
        try:
            comm.barrier()
        except distops.PeerLostError as error:
            return error.ranks
        finally:
            (tmp_path / "seen").touch()

    def wait_for_peer():
        while not (tmp_path / "seen").exists():
            time.sleep(0.01)

    assert distops.spawn(leave_early, 2, timeout=30) == [[1], None]


def test_a_result_that_cannot_be_unpickled_names_its_rank():
    class Fragile:
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(distops.RankError, match="cannot be unpickled") as caught:
        distops.spawn(lambda comm: Fragile() if comm.rank == 1 else 0, 2)
    assert caught.value.rank == 1
