import pickle
import subprocess
import sys

import numpy as np
import pytest

import distops

DAEMON = """
import threading, time
import numpy as np, distops

x, comm = np.ones((512, 512), "float32"), distops.init()
whole = x.astype("int32")[:8]

def loop():
    while True:
        {call}

threading.Thread(target=loop, daemon=True).start()
time.sleep(0.1)
"""


@pytest.mark.parametrize(
    "call",
    [
        "distops.reduce(x)",
        "distops.elementwise(x, x, 'sum')",
        "distops.matrix_multiply(x, x)",
        "distops.matrix_multiply(whole, whole, 'none', 'transpose')",
        "comm.allreduce(x)",
    ],
)
def test_the_interpreter_can_end_while_a_daemon_thread_is_in_the_core(call):
    command = [sys.executable, "-c", DAEMON.format(call=call)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_lowest_float32_fits_as_it_is_printed():
    result = distops.elementwise(np.float32([1, -np.inf]), -3.4028235e38, "max")
    assert result.tolist() == [1, np.finfo("float32").min]


@pytest.mark.parametrize(
    "arguments", [{"axis": ""}, {"scale": 10**400}, {"scale": np.ones(2)}, {"scale": np.True_}]
)
def test_odd_arguments_of_reduce_are_named(arguments):
    with pytest.raises((TypeError, ValueError), match=f"reduce: {next(iter(arguments))} is"):
        distops.reduce(np.ones(3, "int8"), **arguments)


def test_reduce_extreme_pickles_by_its_public_home():
    assert b"distops.kernels.extreme" in pickle.dumps(distops.reduce_extreme)
