import signal
import subprocess
import textwrap

import pytest
from launcher.jobs import COMMAND

PRELUDE = """
import json, os, pathlib, signal, subprocess, sys, time
rank = int(os.environ["DISTOPS_RANK"])

def wait_for(*names):
    while not all(map(os.path.exists, names)):
        time.sleep(0.005)
"""


def default_signals():
    """Undo the SIG_IGN that a test run in the background, or under nohup, inherits."""
    for sig in (signal.SIGINT, signal.SIGHUP):
        signal.signal(sig, signal.SIG_DFL)


@pytest.fixture(params=["direct", pytest.param("mpi", marks=pytest.mark.mpi)])
def either(request):
    """The flags of a job that the launcher starts itself, and of one through mpiexec."""
    return ["--mpi"] * (request.param == "mpi")


@pytest.fixture
def start(tmp_path):
    jobs = []

    def start(n, *sources, args=(), flags=(), **options):
        script = tmp_path / f"job{len(jobs)}.py"
        script.write_text(PRELUDE + "".join(map(textwrap.dedent, sources)))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options.setdefault("preexec_fn", default_signals)
        command = [*COMMAND, "run", "-n", str(n), *flags, script, *args]
        jobs.append(subprocess.Popen(command, cwd=tmp_path, text=True, **pipes | options))
        return jobs[-1]

    yield start
    for job in jobs:
        with job:
            job.kill()


@pytest.fixture
def run(start):
    def run(*args, text=None, **options):
        job = start(*args, **options)
        out, err = job.communicate(text, timeout=60)
        return subprocess.CompletedProcess(job.args, job.returncode, out, err)

    return run
