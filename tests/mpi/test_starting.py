"""Starting MPI: on hosts that restrict it, beside the program's own tools, and in vain."""

import ctypes
import platform
import struct
import subprocess
import sys

import pytest
from mpi.jobs import SECONDS, mpirun, python

from distops.launcher import mpiexec

PROCESS_VM_READV = {"x86_64": 310, "aarch64": 270}


def refuse_reading_processes():
    """Install the filter of a container that forbids process_vm_readv and process_vm_writev."""
    first = PROCESS_VM_READV[platform.machine()]
    load, jump_if_equal, answer = 0x20, 0x15, 0x06
    steps = [
        (load, 0, 0, 0),
        (jump_if_equal, 2, 0, first),
        (jump_if_equal, 1, 0, first + 1),
        (answer, 0, 0, 0x7FFF0000),  # allow
        (answer, 0, 0, 0x00050001),  # EPERM
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, no_new_privileges, seccomp, filtering = ctypes.CDLL(None).prctl, 38, 22, 2
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    assert prctl(seccomp, ctypes.c_ulong(filtering), program) == 0


@pytest.mark.parametrize("launcher", ["mpiexec", "distops run"])
def test_large_messages_where_processes_may_not_read_each_other(launcher):
    source = """
        comm = distops.init("mpi")
        x = np.arange(1 << 20)
        assert (comm.allreduce(x + comm.rank) == 2 * x + 1).all()
        """
    if launcher == "mpiexec":
        command = [*mpiexec.command(2)[0], *python(source)]
    else:  # which also serves a program that starts MPI itself
        program = python("        from mpi4py import MPI" + source)
        command = [sys.executable, "-m", "distops", "run", "--mpi", "-n", "2", "--no-python"]
        command += program
    subprocess.run(command, preexec_fn=refuse_reading_processes, timeout=SECONDS, check=True)


def test_the_programs_own_faulthandler_stays():
    source = """
        import faulthandler
        distops.init  # loads NumPy, which takes longer than MPI
        faulthandler.dump_traceback_later(2, exit=True)
        distops.init("mpi")
        time.sleep(600)
        """
    done = subprocess.run(python(source), capture_output=True, text=True, timeout=SECONDS)
    assert "Timeout (0:00:02)!" in done.stderr


def test_the_programs_own_signal_handlers_stay():
    source = """
        import faulthandler, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable()
        signal.signal(signal.SIGHUP, lambda *_: say("hung up"))
        distops.init("mpi")
        signal.raise_signal(signal.SIGHUP)
        signal.raise_signal(signal.SIGSEGV)
        """
    done = subprocess.run(python(source), capture_output=True, text=True, timeout=SECONDS)
    assert done.stdout == "hung up\n"
    assert done.stderr.startswith("Fatal Python error: Segmentation fault")


def test_a_rank_that_never_starts_mpi_is_waited_for_until_the_timeout():
    source = """
        import distops.job
        time.sleep(600) if distops.job.current().rank else distops.init(timeout=0.5)
        """
    done = mpirun(2, python(source))
    assert done.returncode != 0
    assert "init on rank 0: MPI did not start within 0.5 s" in done.stderr
