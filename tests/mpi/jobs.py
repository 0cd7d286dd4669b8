"""Programs under a bare mpiexec, with none of the launcher's help."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager

from distops.launcher import mpiexec

SECONDS = 40  # far below the sleeps and timeouts of the programs, which a hang would meet

PRELUDE = """
import os, signal, sys, time
import numpy as np
import distops

def say(*words):  # in one write, since mpiexec mixes pieces of lines
    os.write(1, f"{' '.join(map(str, words))}\\n".encode())
"""


def python(source):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]


@contextmanager
def started(size, program, **variables):
    words, needed = mpiexec.command(size)
    with subprocess.Popen(
        [*words, *program],
        env=os.environ | needed | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        try:
            yield job
        finally:
            job.terminate()  # after SIGKILL, mpiexec could not stop its ranks


def finish(job):
    out, err = job.communicate(timeout=SECONDS)
    return subprocess.CompletedProcess(job.args, job.returncode, out, err)


def mpirun(size, program, **variables):
    with started(size, program, **variables) as job:
        return finish(job)
