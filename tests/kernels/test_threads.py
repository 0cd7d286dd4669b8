"""The kernels' threads: how many there are, and how they live with `fork` and Python's own."""

import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import inputs
from support.kernel_inputs import LARGE
from support.oracle import assert_same_bits

import distops

PRELUDE = """
import os, signal, threading
import numpy as np
import distops

def threads_started_by(call):
    before = len(os.listdir("/proc/self/task"))
    call()
    return len(os.listdir("/proc/self/task")) - before

def in_a_child(call):
    if not (child := os.fork()):
        signal.alarm(30)
        print(call(), flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def add_up():
    assert distops.reduce(np.arange(2**21)) == 2**20 * (2**21 - 1)
"""


def run(source, threads):
    return subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(source)],
        env=os.environ | {"DISTOPS_NUM_THREADS": threads},
        capture_output=True,
        text=True,
        timeout=120,
    )


def printed(source, threads):
    done = run(source, threads)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize(("threads", "started"), [("1", "0"), ("3", "2")])
def test_the_variable_sets_the_threads(threads, started):
    assert printed("print(threads_started_by(add_up))", threads) == [started]


def test_the_default_is_the_cores_that_the_process_may_use():
    source = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(threads_started_by(add_up))
    """
    assert printed(source, "") == ["0"]


@pytest.mark.parametrize("threads", ["0", "many"])
def test_a_bad_number_of_threads_is_named(threads):
    assert f"ValueError: DISTOPS_NUM_THREADS is '{threads}'" in run("add_up()", threads).stderr


def test_the_large_test_shapes_are_split_between_threads():
    source = f"""
        reduce, extreme = distops.reduce, distops.reduce_extreme
        for shape, axis in {LARGE}:
            x = np.ones(shape, np.float32)
            for call in (lambda: reduce(x, "sum", axis), lambda: extreme(x, axis or 0, "max")):
                in_a_child(lambda: threads_started_by(call))
    """
    assert printed(source, "2") == ["1", "1"] * len(LARGE)


def test_a_forked_child_gets_threads_of_its_own():
    source = """
        def keep_busy():
            while not done.is_set():
                distops.reduce(x)

        add_up()
        x, done = np.ones(2**22), threading.Event()
        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(10):
            in_a_child(lambda: threads_started_by(add_up))
        done.set()
        add_up()
    """
    assert printed(source, "2") == ["1"] * 10


def test_calls_from_several_python_threads_at_once(every_engine):
    def reduce_often(seed):
        x = inputs.values((500, 700 + seed), "int32", seed)
        sums, indices = x.sum(0, dtype=np.int32), x.argmax(0).astype(np.int32)
        for _ in range(30):
            assert_same_bits(distops.reduce(x, "sum", 0), sums)
            assert_same_bits(distops.reduce_extreme(x, 0, "argmax"), indices)

    with ThreadPoolExecutor(3) as executor:
        list(executor.map(reduce_often, range(3)))


@pytest.mark.parametrize(
    "call",
    [lambda x: distops.reduce(x), lambda x: distops.reduce_extreme(x, 0, "argmax")],
    ids=["reduce", "reduce_extreme"],
)
def test_the_gil_is_released(call):
    x, may_run, has_run = np.ones(2**22, np.float32), threading.Event(), threading.Event()
    call(x)  # imports release it too
    other = threading.Thread(target=lambda: may_run.wait() and has_run.set())
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so the other thread runs only if the kernel lets it
    try:
        other.start()
        may_run.set()
        for _ in range(1000):
            if released := has_run.is_set():
                break
            call(x)
    finally:
        sys.setswitchinterval(usual)
        other.join()
    assert released
