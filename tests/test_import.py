import subprocess
import sys


def output_of(source):
    command = [sys.executable, "-c", source]
    return subprocess.check_output(command, text=True, timeout=60).strip()


def test_importing_starts_nothing():
    source = """
import os
import numpy  # its BLAS starts threads of its own

def held():
    return os.listdir("/proc/self/task"), os.listdir("/proc/self/fd")

before = held()
from distops import *
print(held() == before)
"""
    assert output_of(source) == "True"


def test_a_job_of_one_needs_no_launcher_and_no_optional_package():
    source = """
import sys
import numpy
from distops import *

with init() as comm:
    print(comm.rank, comm.size, comm.transport, comm.allreduce({"x": numpy.arange(3)})["x"])
print(sys.modules.keys() & {"mpi4py", "cupy", "ml_dtypes", "onnx", "torch"})
"""
    assert output_of(source).splitlines() == ["0 1 shm [0 1 2]", "set()"]


def test_the_thread_that_joining_starts_is_not_the_programs_nor_its_childs():
    source = """
import _thread, os, signal, threading, distops

# As gevent does, whose threads are all the main one.
_thread.start_new_thread = threading._start_new_thread = lambda *_: 1 / 0
descriptors = os.listdir("/proc/self/fd")
distops.init().close()
if os.fork() == 0:
    print(len(os.listdir("/proc/self/fd")) - len(descriptors), flush=True)
    os._exit(0)
os.wait()
print(threading.active_count(), signal.pthread_sigmask(signal.SIG_BLOCK, []))
"""
    assert output_of(source).splitlines() == ["0", "1 set()"]
